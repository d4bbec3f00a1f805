"""The losses of [softmax] and [cost]."""

import numpy as np

from darkpy.graph.ops import Array
from darkpy.layers.heads.base import Loss, squares

MASKED = -1234  # Darknet's mark for a target to leave alone


class SquaredError(Loss):
    def __init__(self, scale: float = 1.0, masked: bool = False) -> None:
        self.scale, self.masked = scale, masked

    def loss(self, delta: Array, output: Array, truth: Array) -> float:
        truth = truth.reshape(len(output), -1, *output.shape[1:3]).transpose(0, 2, 3, 1)
        counted = truth != MASKED if self.masked else np.True_
        error = (truth - output) * counted
        delta[:] = self.scale * error
        return self.cost(error, output, (truth != 0) & counted)

    def cost(self, error: Array, output: Array, positive: np.ndarray) -> float:
        return squares(error)


class CrossEntropy(SquaredError):
    """The delta is the same difference, taken as the gradient of the softmax's input."""

    def cost(self, error: Array, output: Array, positive: np.ndarray) -> float:
        return float(-np.log(np.maximum(output[positive], 1e-38)).sum())
