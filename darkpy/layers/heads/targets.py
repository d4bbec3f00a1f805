"""The losses of [softmax], [logistic] and [cost]."""

import numpy as np

from darkpy.graph.ops import Array
from darkpy.layers.heads.base import Loss, squares

MASKED = -1234  # Darknet's mark for a target to leave alone
TINY = 1e-38


class SquaredError(Loss):
    def __init__(
        self, scale: float = 1.0, masked: bool = False, background: float = 1.0,
        smooth: float = 0.0, thresh: float = 0.0,
    ) -> None:  # fmt: skip
        """`background` weighs the targets of zero. Deltas under `thresh` / inputs are dropped."""
        self.scale, self.masked, self.background = scale, masked, background
        self.smooth, self.thresh = smooth, thresh

    def loss(self, delta: Array, output: Array, truth: Array) -> float:
        truth = truth.reshape(len(output), -1, *output.shape[1:3]).transpose(0, 2, 3, 1)
        ignored = truth == MASKED if self.masked else None
        if self.smooth:
            truth = truth * (1 - self.smooth) + self.smooth / output[0].size
        np.subtract(truth, output, out=delta)
        if ignored is not None:
            delta[ignored], truth = 0, np.where(ignored, 0, truth)
        cost = self.cost(delta, output, truth)
        if self.thresh:
            delta[abs(delta) < self.thresh / output[0].size] = 0
        if self.scale != 1:
            delta *= self.scale
        return cost

    def cost(self, error: Array, output: Array, truth: Array) -> float:
        """Also turns `error`, in place, into the delta."""
        if self.background == 1:
            return squares(error)
        weights = np.where(truth == 0, self.background, 1)
        cost = float((weights * error * error).sum())
        error *= weights
        return cost


class CrossEntropy(SquaredError):
    """The delta is the same difference, taken as the gradient of the softmax's input."""

    def cost(self, error: Array, output: Array, truth: Array) -> float:
        return float(-np.log(np.maximum(output[truth != 0], TINY)).sum())


class BinaryCrossEntropy(SquaredError):
    def cost(self, error: Array, output: Array, truth: Array) -> float:
        hit, miss = (np.log(np.maximum(p, TINY)) for p in (output, 1 - output))
        return float(-(truth * hit + (1 - truth) * miss).sum())


class SmoothError(SquaredError):
    def cost(self, error: Array, output: Array, truth: Array) -> float:
        size = abs(error)
        np.clip(error, -1, 1, out=error)
        return float(np.where(size < 1, size * size, 2 * size - 1).sum())


class AbsoluteError(SquaredError):
    def cost(self, error: Array, output: Array, truth: Array) -> float:
        cost = float(abs(error).sum())
        error[:] = np.sign(error)
        return cost


class Wasserstein(SquaredError):
    def cost(self, error: Array, output: Array, truth: Array) -> float:
        error[:] = np.where(truth > 0, 1, -1)
        return float(np.where(truth != 0, -output, output).sum())


COSTS: dict[str, type[SquaredError]] = {
    "sse": SquaredError,
    "masked": SquaredError,
    "seg": SquaredError,
    "smooth": SmoothError,
    "l1": AbsoluteError,
    "wgan": Wasserstein,
}
