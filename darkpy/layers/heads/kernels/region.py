"""YOLOv2's loss, as in pjreddie's forward_region_layer, before the sigmoids' derivatives."""

import math

from darkpy.jit.language import Floats1, Floats2, Floats4, inline, kernel
from darkpy.layers.heads.kernels.common import best_truth, cell_of, centred, sigmoid
from darkpy.vision.kernels.boxes import Box, box_at, iou


@inline
def _predicted(raw: Floats4, anchors: Floats2, y: int, x: int, anchor: int) -> Box:
    slot = raw[y, x, anchor]
    return (
        (x + sigmoid(slot[0])) / raw.shape[1],
        (y + sigmoid(slot[1])) / raw.shape[0],
        math.exp(slot[2] + 0.0) * anchors[anchor, 0],
        math.exp(slot[3] + 0.0) * anchors[anchor, 1],
    )


@inline
def _pull_box(delta: Floats1, slot: Floats1, target: Box, scale: float) -> None:
    for i in range(4):
        delta[i] = scale * (target[i] - (sigmoid(slot[i]) if i < 2 else slot[i]))


@inline
def _pull_classes(delta: Floats1, slot: Floats1, label: int, softmax: int, scale: float) -> None:
    assigned = delta[5] != 0 and not softmax
    peak, total = slot[5], 0.0
    for i in range(5, len(slot)):
        peak = max(peak, slot[i])
    for i in range(5, len(slot)):
        total += math.exp(slot[i] - peak)
    for i in range(5, len(slot)):
        if i - 5 == label or not assigned:
            probability = math.exp(slot[i] - peak) / total if softmax else sigmoid(slot[i])
            delta[i] = scale * ((i - 5 == label) - probability)


@kernel
def region_loss(
    delta: Floats4,
    raw: Floats4,  # [height, width, anchors, 5 + classes]
    truths: Floats2,
    anchors: Floats2,  # in image fractions
    pull_to_anchors: int,
    softmax: int,
    bias_match: int,
    rescore: int,
    thresh: float,
    coord_scale: float,
    object_scale: float,
    noobject_scale: float,
    class_scale: float,
) -> None:
    height, width, count, _ = raw.shape
    for y in range(height):
        for x in range(width):
            for anchor in range(count):
                if not best_truth(_predicted(raw, anchors, y, x, anchor), truths)[0] > thresh:
                    delta[y, x, anchor, 4] = -noobject_scale * sigmoid(raw[y, x, anchor, 4])
                if pull_to_anchors:
                    _pull_box(delta[y, x, anchor], raw[y, x, anchor], (0.5, 0.5, 0.0, 0.0), 0.01)
    for row in range(len(truths)):
        truth = box_at(truths, row)
        x, y = cell_of(truth[0], width), cell_of(truth[1], height)
        best, best_overlap = 0, 0.0
        for anchor in range(count):
            box = _predicted(raw, anchors, y, x, anchor)
            shape = (
                centred(anchors[anchor, 0], anchors[anchor, 1])
                if bias_match
                else centred(box[2], box[3])
            )
            overlap = iou(shape, centred(truth[2], truth[3]))
            if overlap > best_overlap:
                best, best_overlap = anchor, overlap
        slot, slot_delta = raw[y, x, best], delta[y, x, best]
        sizes = math.log(truth[2] / anchors[best, 0]), math.log(truth[3] / anchors[best, 1])
        target = truth[0] * width - x, truth[1] * height - y, sizes[0], sizes[1]
        _pull_box(slot_delta, slot, target, coord_scale * (2 - truth[2] * truth[3]))
        wanted = iou(_predicted(raw, anchors, y, x, best), truth) if rescore else 1.0
        slot_delta[4] = object_scale * (wanted - sigmoid(slot[4]))
        _pull_classes(slot_delta, slot, int(truths[row, 4]), softmax, class_scale)
