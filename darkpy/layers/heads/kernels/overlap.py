"""The IoU family of measures and their deltas, as AlexeyAB's box.c computes them.

The deltas are not true gradients. Published normalisers were tuned for them, so they are kept.
"""

import math

from darkpy.jit.language import inline
from darkpy.layers.heads.kernels.options import CIOU, DIOU, GIOU
from darkpy.vision.kernels.boxes import Box, areas, iou, spans

PI_SQUARED = math.pi**2


@inline
def _aspect_terms(box: Box, truth: Box, overlap: float) -> tuple[float, float]:
    """CIoU's difference of angles, and its trade-off alpha."""
    angle = math.atan(truth[2] / truth[3]) - math.atan(box[2] / box[3])
    v = 4 * angle * angle / PI_SQUARED
    return angle, v / (1 - overlap + v + 1e-6)


@inline
def measure(box: Box, truth: Box, kind: float) -> float:
    """GIoU; CIoU for boxes with one centre; otherwise IoU."""
    overlap = iou(box, truth)
    if kind == GIOU:
        _, union, enclosing = areas(box, truth)
        return overlap - 1 + union / enclosing
    if kind == CIOU:
        angle, alpha = _aspect_terms(box, truth, overlap)
        return overlap - alpha * 4 * angle * angle / PI_SQUARED
    return overlap


@inline
def _axis_deltas(box: Box, truth: Box, kind: float) -> tuple[float, float]:
    """For the centre and size along x. Each of the two edges moves the overlap or the enclosure."""
    width, outer_width = spans(box[0], box[2], truth[0], truth[2])
    height, outer_height = spans(box[1], box[3], truth[1], truth[3])
    common = width * height  # not clamped
    union, enclosing = box[2] * box[3] + truth[2] * truth[3] - common, outer_width * outer_height
    drop_iou = union <= 0 or (kind >= GIOU and (width <= 0 or height <= 0))
    centre = size = centre_on_width = size_on_width = 0.0
    for sign in (-1.0, 1.0):
        beyond = sign * (box[0] - truth[0]) + (box[2] - truth[2]) / 2  # past the truth's edge
        d_common, d_outer = sign * height * (beyond < 0), sign * (beyond > 0)
        d_union = sign * box[3] - d_common
        slope = 0.0 if drop_iou else (union * d_common - common * d_union) / (union * union)
        if kind == GIOU and enclosing > 0:
            slope += (enclosing * d_union - union * d_outer * outer_height) / (
                enclosing * enclosing
            )
        centre, size = centre + slope, size + sign * slope
        centre_on_width, size_on_width = (
            centre_on_width + d_outer,
            size_on_width + sign * d_outer / 2,
        )
    diagonal = outer_width * outer_width + outer_height * outer_height
    if kind >= DIOU and diagonal > 0:
        x, y = truth[0] - box[0], truth[1] - box[1]
        spread = (x * x + y * y) * 2 * outer_width / (diagonal * diagonal)
        centre += 2 * x / diagonal - spread * centre_on_width
        size += spread * size_on_width
    return centre, size


@inline
def overlap_deltas(box: Box, truth: Box, kind: float) -> Box:
    x, width = _axis_deltas(box, truth, kind)
    y, height = _axis_deltas(
        (box[1], box[0], box[3], box[2]), (truth[1], truth[0], truth[3], truth[2]), kind
    )
    if kind == CIOU:
        common = (
            spans(box[0], box[2], truth[0], truth[2])[0]
            * spans(box[1], box[3], truth[1], truth[3])[0]
        )
        angle, alpha = _aspect_terms(
            box, truth, common / (box[2] * box[3] + truth[2] * truth[3] - common)
        )
        width += 8 * alpha * angle * box[3] / PI_SQUARED
        height -= 8 * alpha * angle * box[2] / PI_SQUARED
    return x, y, width, height
