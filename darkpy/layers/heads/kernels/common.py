"""Small pieces of more than one loss."""

import math

from darkpy.jit.language import Floats2, inline
from darkpy.vision.kernels.boxes import Box, box_at, iou


@inline
def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@inline
def cell_of(position: float, cells: int) -> int:
    return min(max(int(position * cells), 0), cells - 1)


@inline
def centred(width: float, height: float) -> Box:
    return 0.0, 0.0, width + 0.0, height + 0.0


@inline
def best_truth(box: Box, truths: Floats2) -> tuple[float, int]:
    """The highest IoU with any truth, and that truth."""
    best, best_row = 0.0, 0
    for row in range(len(truths)):
        overlap = iou(box, box_at(truths, row))
        if overlap > best:
            best, best_row = overlap, row
    return best, best_row
