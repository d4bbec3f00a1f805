"""The window and colours that a [crop] layer draws for each image, and where boxes go with them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.jit.cache import Kernel

CROP = Kernel("darkpy.vision.kernels.pixels", "crop")
DRAW_SIZE = 11  # a 2x3 matrix from output to input pixels, saturation, exposure, three shifts

Draw = NDArray[np.float32]
Size = tuple[int, ...]  # (height, width)


def central(source: Size, window: Size) -> Draw:
    """What inference uses."""
    top, left = ((whole - part) // 2 for whole, part in zip(source, window, strict=True))
    return np.array([1, 0, left, 0, 1, top, 1, 1, 0, 0, 0], np.float32)


def random_scale(rng: np.random.Generator, limit: float) -> float:
    """Darknet's rand_scale: between 1 and `limit`, inverted half the time."""
    scale = 1 + (limit - 1) * rng.random()
    return scale if rng.random() < 0.5 else 1 / scale


def rotation(degrees: float) -> NDArray[np.float64]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


class Crop(NamedTuple):
    source: Size
    window: Size
    flip: bool
    angle: float
    saturation: float
    exposure: float
    shift: float

    def draw(self, rng: np.random.Generator) -> Draw:
        source, window = np.array(self.source[::-1]), np.array(self.window[::-1])
        corner, axes = rng.random(2) * (source - window), np.eye(2)
        if self.flip and rng.random() < 0.5:
            corner[0], axes[0, 0] = source[0] - 1 - corner[0], -1
        turn = rotation(rng.uniform(-self.angle, self.angle))
        matrix = np.column_stack([turn @ axes, turn @ (corner - source / 2) + source / 2])
        colour = random_scale(rng, self.saturation), random_scale(rng, self.exposure)
        return np.array([*matrix.ravel(), *colour, *(rng.random(3) - 0.5) * self.shift], np.float32)

    def move(self, corners: NDArray[np.floating], draw: Draw) -> NDArray[np.float64]:
        """Boxes [n, (left, top, right, bottom)] from fractions of the input to those of the window.

        A box that is turned becomes the upright box around it.
        """
        matrix = draw[:6].reshape(2, 3)
        points = corners[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] * self.source[::-1] - 0.5
        moved = ((points - matrix[:, 2]) @ matrix[:, :2] + 0.5) / self.window[::-1]  # orthogonal
        return np.concatenate([moved.min(1), moved.max(1)], axis=1)
