"""Winograd's fast algorithms for a three-tap filter, each as three matrices.

In one dimension, outputs = output @ ((weights @ filter) * (input @ samples)). The products are
called points. A 3x3 convolution applies each matrix along both axes.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]


class Tiling(NamedTuple):
    kind: str  # "plain": stride 1; "down": stride 2; "up": the transpose of stride 2, padded by 1
    size: int  # a tile's side on the smaller of the two maps
    low_noise: bool = False  # by nodes that magnify rounding less, but take longer to transform

    def __str__(self) -> str:
        return f"{self.kind}{self.size}"

    @property
    def points(self) -> int:
        return self.size + 2 if self.kind == "plain" else 2 * self.size + 1

    @property
    def input_step(self) -> int:
        return 2 * self.size if self.kind == "down" else self.size

    @property
    def output_step(self) -> int:
        return 2 * self.size if self.kind == "up" else self.size


TILINGS = (*(Tiling("plain", size) for size in (4, 5, 6)), Tiling("down", 4), Tiling("up", 4))
FIXED_POINT_TILINGS = (
    *(Tiling("plain", size) for size in (2, 4)),
    *(Tiling("plain", size, low_noise=True) for size in (3, 5)),
    Tiling("down", 4, low_noise=True),
)

# Where the polynomials are evaluated, besides infinity. Pairs of opposite sign share their sums.
NODES = {
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 1, -1, 0.5, -0.5, 2),
    8: (0, 1, -1, 2, -2, 0.5, -0.5),
}
LOW_NOISE_NODES = {
    5: (0.375, -0.375, 1.25, -1.25),
    7: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75),
}


def cook_toom(outputs: int, taps: int, low_noise: bool) -> tuple[Matrix, Matrix, Matrix]:
    """(input, weights, output) for `outputs` results of a filter with `taps` taps."""
    points = outputs + taps - 1
    nodes = (LOW_NOISE_NODES if low_noise else NODES)[points]

    def evaluate(terms: int) -> Matrix:
        return np.vstack([np.vander(nodes, terms, increasing=True), np.eye(terms)[-1]])

    interpolate = np.linalg.inv(evaluate(points)).T
    # Scale each row to end in 1, which costs no multiplication; the weights take the factor.
    scale = np.array([[row[abs(row) > 1e-9][-1]] for row in interpolate])
    return (interpolate / scale).round(12), evaluate(taps) * scale, evaluate(outputs).T


@functools.cache
def matrices(tiling: Tiling) -> dict[str, Matrix]:
    size = tiling.size
    if tiling.kind == "plain":
        samples, weights, output = cook_toom(size, 3, tiling.low_noise)
        return {"input": samples, "weights": weights, "output": output}
    # At stride 2 the outer taps form a two-tap filter on every second sample, and the middle tap
    # multiplies the samples in between.
    pair_samples, pair_weights, pair_output = cook_toom(size, 2, tiling.low_noise)
    pair, middle = slice(size + 1), slice(size + 1, None)
    samples = np.zeros((tiling.points, tiling.input_step + 1))
    weights = np.zeros((tiling.points, 3))
    output = np.zeros((tiling.output_step, tiling.points))
    weights[pair, ::2], weights[middle, 1] = pair_weights, 1
    if tiling.kind == "down":
        samples[pair, ::2], samples[middle, 1::2] = pair_samples, np.eye(size)
        output[:, pair], output[:, middle] = pair_output, np.eye(size)
    else:
        samples[pair], samples[middle, :size] = pair_samples, np.eye(size)
        output[1::2, pair], output[::2, middle] = pair_output, np.eye(size)
    return {"input": samples, "weights": weights, "output": output}


@functools.cache
def noise_gain(tiling: Tiling) -> float:
    """How much larger a 3x3 convolution's error is when its points are rounded, not its operands.

    It holds for uncorrelated inputs and weights. Each axis multiplies the variance by this.
    """
    samples, weights, output = (matrix**2 for matrix in matrices(tiling).values())
    return float((output @ (samples.sum(1) * weights.sum(1))).mean() / 3)
