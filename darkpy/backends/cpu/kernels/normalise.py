"""Functions that divide each row by its sum: softmax and Darknet's normalize_channels family."""

import math

from darkpy.jit.language import Floats2, Floats3, inline, kernel

RECTIFIED, EXPONENTIAL, SHIFTED = range(3)  # what is summed: relu(x), exp(x), exp(x - max(x))


@inline
def _peak(x: Floats2, row: int) -> int:
    best = 0
    for column in range(x.shape[1]):
        if x[row, column] > x[row, best]:
            best = column
    return best


@kernel
def normalise(out: Floats3, x: Floats3, kind: int, sharpness: float, epsilon: float) -> None:
    """out = f(x * sharpness) / (epsilon + its sum), along the last axis."""
    for i in range(x.shape[0]):
        for row in range(x.shape[1]):
            shift = x[i, row, _peak(x[i], row)] if kind == SHIFTED else 0.0
            total = 0.0 + epsilon
            for column in range(x.shape[2]):
                value = (x[i, row, column] - shift) * sharpness
                out[i, row, column] = max(value, 0.0) if kind == RECTIFIED else math.exp(value)
                total += out[i, row, column]
            for column in range(x.shape[2]):
                out[i, row, column] /= total


@kernel
def normalise_gradient(
    out: Floats2,
    gradient: Floats2,
    x: Floats2,
    y: Floats2,
    base: Floats2,
    kind: int,
    epsilon: float,
) -> None:
    """out = the gradient of x + base, for a sharpness of 1."""
    for row in range(x.shape[0]):
        along = mass = 0.0
        rectified_sum = 0.0 + epsilon
        for column in range(x.shape[1]):
            along += gradient[row, column] * y[row, column]
            mass += y[row, column]
            rectified_sum += max(x[row, column], 0.0)
        for column in range(x.shape[1]):
            gain = (x[row, column] > 0) / rectified_sum if kind == RECTIFIED else y[row, column]
            out[row, column] = gain * (gradient[row, column] - along) + base[row, column]
        if kind == SHIFTED:  # epsilon keeps the shift from cancelling exactly
            out[row, _peak(x, row)] -= along * (1 - mass)
