"""Cut a large picture into overlapping tiles, so that small objects stay large enough to find."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from darkpy.errors import LimitError
from darkpy.vision.boxes import to_corners
from darkpy.vision.images import Pixels
from darkpy.vision.resize import Frame

OVERLAP = 0.25  # of a tile's side
EDGE = 0.01  # a box this near a tile's inner edge has been cut by it
MOST_TILES = 10_000


def cut(pixels: Pixels, width: int, aspect: float) -> Iterator[tuple[Pixels, Frame]]:
    """Tiles `width` pixels wide and of the network's aspect, each with its place in the picture."""
    rows, columns, _ = pixels.shape
    sides = min(rows, max(1, round(width / aspect))), min(columns, max(1, width))
    counts = [
        1 + math.ceil((n - side) / (side * (1 - OVERLAP)))
        for n, side in zip((rows, columns), sides, strict=True)
    ]
    if math.prod(counts) > MOST_TILES:
        raise LimitError(f"that makes more than {MOST_TILES:,} tiles; use larger ones")
    if counts == [1, 1]:
        return
    for top in np.linspace(0, rows - sides[0], counts[0]).round().astype(int).tolist():
        for left in np.linspace(0, columns - sides[1], counts[1]).round().astype(int).tolist():
            frame = Frame(left / columns, top / rows, sides[1] / columns, sides[0] / rows)
            yield np.ascontiguousarray(pixels[top : top + sides[0], left : left + sides[1]]), frame


def whole(boxes: NDArray[np.float32], frame: Frame) -> NDArray[np.bool_]:
    """Which of a tile's boxes it has not cut. A neighbour or the whole picture finds the rest."""
    corners = to_corners(boxes)
    touching = np.concatenate([corners[:, :2] < EDGE, corners[:, 2:] > 1 - EDGE], axis=1)
    margins = frame.left, frame.top, 1 - frame.left - frame.width, 1 - frame.top - frame.height
    return np.asarray(~(touching & (np.array(margins) > 1e-9)).any(1))
