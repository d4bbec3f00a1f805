"""Weight updates. `delta` is the negative gradient summed over the batch; each update clears it."""

import math

import numpy as np

from darkpy.jit.language import Floats1, inline, kernel


@inline
def _clipped(weight: float, limit: float) -> float:
    """Keeps NaN, so that the trainer sees it."""
    return limit if weight > limit else -limit if weight < -limit else weight


@kernel
def sgd(
    weights: Floats1,
    delta: Floats1,
    velocity: Floats1,
    settings: Floats1,
    gain: float,
    clip: float,
    decays: int,
) -> None:
    """settings = rate / batch, decay * batch, momentum."""
    rate, momentum = settings[0] * gain, settings[2]
    decay = settings[1] if decays else np.float32(0)
    for i in range(len(weights)):
        velocity[i] = momentum * velocity[i] + delta[i] - decay * weights[i]
        weights[i] = _clipped(weights[i] + rate * velocity[i], clip)
        delta[i] = 0


@kernel
def adam(
    weights: Floats1,
    delta: Floats1,
    mean: Floats1,
    square: Floats1,
    settings: Floats1,
    gain: float,
    clip: float,
) -> None:
    """settings = rate / (1 - B1**t), decay * batch, B1, B2, 1 / (1 - B2**t), epsilon."""
    rate, decay, b1, b2 = settings[0] * gain, settings[1], settings[2], settings[3]
    unbias, epsilon = settings[4], settings[5]
    for i in range(len(weights)):
        g = delta[i] - decay * weights[i]
        mean[i] = g + b1 * (mean[i] - g)
        square[i] = g * g + b2 * (square[i] - g * g)
        step = rate * mean[i] / (math.sqrt(square[i] * unbias) + epsilon)
        weights[i] = _clipped(weights[i] + step, clip)
        delta[i] = 0
