"""Box arithmetic on arrays, and non-maximum suppression."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from darkpy.jit.cache import Kernel, usually_needed

SUPPRESS = usually_needed(Kernel("darkpy.vision.kernels.boxes", "suppress"))
Boxes = NDArray[Any]  # [n, 4]


def to_corners(boxes: Boxes) -> Boxes:
    """From centre and size to left, top, right, bottom."""
    centres, half = boxes[..., :2], boxes[..., 2:4] / 2
    return np.concatenate([centres - half, centres + half], axis=-1)


def to_centres(corners: Boxes) -> Boxes:
    return np.concatenate(
        [(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], axis=1
    )


def pairwise_iou(a: Boxes, b: Boxes) -> NDArray[Any]:
    """[len(a), len(b)], for boxes given by their corners."""
    low, high = np.maximum(a[:, None, :2], b[:, :2]), np.minimum(a[:, None, 2:], b[:, 2:])
    common_area = np.maximum(high - low, 0).prod(2)
    areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (a, b))
    result: NDArray[Any] = common_area / np.maximum(np.add.outer(*areas) - common_area, 1e-30)
    return result


def suppress(
    boxes: Boxes,
    scores: NDArray[np.float32],
    classes: NDArray[np.int64],
    threshold: float,
    exponent: float = 0,
) -> NDArray[np.int64]:
    """The indices that survive per-class suppression, best first.

    Boxes are centres and sizes in image fractions. A non-zero `exponent` gives DIoU suppression.
    """
    order = np.lexsort((-scores, classes))
    if threshold > 0 and len(order) > 1:  # 0 turns suppression off, as in Darknet
        kept, links = np.ones(len(order), np.int64), np.empty(2 * len(order), np.int64)
        SUPPRESS(kept, boxes[order], classes[order], links, threshold, exponent)
        order = order[kept > 0]
    return order[np.argsort(-scores[order], kind="stable")]
