"""YOLOv2's loss, as in pjreddie's forward_region_layer, before the sigmoids' derivatives."""

import math

from darkpy.jit.language import Floats1, Floats2, Floats4, Ints2, inline, kernel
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
def _group_softmax(slot: Floats1, first: int, end: int) -> tuple[float, float]:
    """The largest of these classes' logits, and the sum of their powers relative to it."""
    peak, total = slot[5 + first], 0.0
    for i in range(5 + first, 5 + end):
        peak = max(peak, slot[i])
    for i in range(5 + first, 5 + end):
        total += math.exp(slot[i] - peak)
    return peak, total


@inline
def _pull_classes(
    delta: Floats1, slot: Floats1, label: int, family: Ints2, softmax: int, scale: float
) -> None:
    """In the label's group, and in that of each of its ancestors."""
    assigned = delta[5] != 0 and not softmax
    while label >= 0:
        peak, total = _group_softmax(slot, family[label, 0], family[label, 1])
        for i in range(5 + family[label, 0], 5 + family[label, 1]):
            if i - 5 == label or not assigned:
                probability = math.exp(slot[i] - peak) / total if softmax else sigmoid(slot[i])
                delta[i] = scale * ((i - 5 == label) - probability)
        label = family[label, 2]


@inline
def _teach_class_only(
    delta: Floats4, raw: Floats4, label: int, family: Ints2, noobject_scale: float, scale: float
) -> None:
    """An image with a class and no box teaches the slot that most believes in that class."""
    best, best_score = (0, 0, 0), -1.0
    for y in range(raw.shape[0]):
        for x in range(raw.shape[1]):
            for anchor in range(raw.shape[2]):
                slot, node = raw[y, x, anchor], label
                score = sigmoid(slot[4])
                delta[y, x, anchor, 4] = -noobject_scale * score
                while node >= 0:
                    peak, total = _group_softmax(slot, family[node, 0], family[node, 1])
                    score, node = score * math.exp(slot[5 + node] - peak) / total, family[node, 2]
                if score > best_score:
                    best, best_score = (y, x, anchor), score
    _pull_classes(delta[best], raw[best], label, family, 1, scale)
    delta[best][4] = 0


@kernel
def region_loss(
    delta: Floats4,
    raw: Floats4,  # [height, width, anchors, 5 + classes]
    truths: Floats2,
    anchors: Floats2,  # in image fractions
    family: Ints2,  # for each class: where its softmax group starts and ends, and its parent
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
    for row in range(len(truths)):
        if truths[row, 0] > 2:  # far outside the image: a class with no box
            _teach_class_only(delta, raw, int(truths[row, 4]), family, noobject_scale, class_scale)
            return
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
        _pull_classes(slot_delta, slot, int(truths[row, 4]), family, softmax, class_scale)
