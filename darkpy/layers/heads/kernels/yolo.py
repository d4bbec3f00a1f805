"""The losses of AlexeyAB's forward_yolo_layer and forward_gaussian_yolo_layer."""

import math

from darkpy.jit.language import Floats1, Floats2, Floats4, Ints1, Ints2, inline, kernel
from darkpy.layers.heads.kernels.common import best_truth, cell_of, centred, sigmoid
from darkpy.layers.heads.kernels.options import GIOU, IOU, MSE, YoloOptions
from darkpy.layers.heads.kernels.overlap import measure, overlap_deltas
from darkpy.vision.kernels.boxes import Box, box_at, iou

Cell = tuple[int, int, int, int]  # x, y, and the grid's width and height
LIKELY_CLASS = 0.25


@inline
def _probability(value: float, options: YoloOptions) -> float:
    return value + 0.0 if options.activated else sigmoid(value)


@inline
def _classes_end(slot: Floats1, options: YoloOptions) -> int:
    return len(slot) - (4 if options.gaussian else 0)


@inline
def _point(box: Box, options: YoloOptions) -> Box:
    """The box by the point that is predicted, and its size."""
    return (
        box[0] + options.corner * box[2] / 2,
        box[1] + options.corner * box[3] / 2,
        box[2],
        box[3],
    )


@inline
def _encoded(slot: Floats1, options: YoloOptions) -> Box:
    """The offsets within the cell, and the sizes as the loss compares them."""
    scale = options.scale_x_y
    x = _probability(slot[0], options) * scale - (scale - 1) / 2
    y = _probability(slot[1], options) * scale - (scale - 1) / 2
    if options.new_coords:
        return x, y, _probability(slot[2], options), _probability(slot[3], options)
    return x, y, slot[2] + 0.0, slot[3] + 0.0


@inline
def _decoded(code: Box, cell: Cell, anchor: Floats1, options: YoloOptions) -> Box:
    width = 4 * code[2] * code[2] if options.new_coords else math.exp(code[2])
    height = 4 * code[3] * code[3] if options.new_coords else math.exp(code[3])
    width, height = width * anchor[0], height * anchor[1]
    x = (cell[0] + code[0]) / cell[2] - options.corner * width / 2
    y = (cell[1] + code[1]) / cell[3] - options.corner * height / 2
    return x, y, width, height


@inline
def _bounded(step: float, options: YoloOptions) -> float:
    return min(max(step, -options.max_delta), options.max_delta) if abs(step) < 3e38 else 0.0


@inline
def _likelihood_deltas(error: float, spread: float) -> tuple[float, float]:
    """Of a coordinate and of its uncertainty."""
    ratio = error / spread
    density = math.exp(-ratio * ratio / 2) / (math.sqrt(2 * math.pi) * (spread + 0.3))
    share = density / (density + 1e-9) / 2
    return share * ratio / spread, share * (ratio * ratio / spread - 1 / (spread + 0.3))


@inline
def _pull_box(
    delta: Floats1,
    slot: Floats1,
    truth: Box,
    cell: Cell,
    anchor: Floats1,
    weight: float,
    options: YoloOptions,
) -> float:
    """Returns how far the prediction's overlap with the truth is from 1."""
    code = _encoded(slot, options)
    box = _decoded(code, cell, anchor, options)
    pull = overlap_deltas(box, truth, options.iou_loss)
    point, scale = _point(truth, options), 2 - truth[2] * truth[3]
    for i in range(4):
        if i < 2:
            step = point[i] * cell[2 + i] - cell[i] - code[i]
        else:
            ratio = truth[i] / anchor[i - 2]
            step = (math.sqrt(ratio / 4) if options.new_coords else math.log(ratio)) - code[i]
        if options.gaussian:
            step, doubt = _likelihood_deltas(step, sigmoid(slot[i - 4]))
            delta[i - 4] += _bounded(doubt * scale * options.uc_normalizer, options)
        if options.iou_loss == MSE:
            step *= scale
        elif i < 2:
            step = pull[i] + options.corner * pull[i + 2] / 2
        else:
            step = pull[i] * (1.0 if options.new_coords else math.exp(code[i]))
        step *= options.iou_normalizer * weight
        if options.iou_loss != MSE or options.gaussian:
            step = _bounded(step, options)
        delta[i] = step if options.pjreddie else delta[i] + step
    return 1 - measure(box, truth, GIOU if options.iou_loss == GIOU else IOU)


@inline
def _pull_classes(
    delta: Floats1, slot: Floats1, label: int, weight: float, options: YoloOptions
) -> None:
    own, smoothing = 5 + label, options.label_smooth_eps
    q = _probability(slot[own], options)
    if delta[own] != 0:  # the slot already stands for another truth
        delta[own] = (1 - smoothing / 2 - q) * weight
    elif options.focal_loss:
        focus = -0.5 * (1 - q) * (2 * q * math.log(q + 1e-15) + q - 1)
        for i in range(5, _classes_end(slot, options)):
            delta[i] = ((i == own) - _probability(slot[i], options)) * focus
    else:
        for i in range(5, _classes_end(slot, options)):
            delta[i] = (i == own) * (1 - smoothing) + smoothing / 2 - _probability(slot[i], options)
        delta[own] *= weight * options.cls_normalizer


@inline
def _has_likely_class(slot: Floats1, options: YoloOptions) -> bool:
    peak = slot[5]
    for i in range(6, _classes_end(slot, options)):
        peak = max(peak, slot[i])
    return _probability(peak, options) > LIKELY_CLASS


@inline
def _judge_slot(
    delta: Floats1, slot: Floats1, truths: Floats2, cell: Cell, anchor: Floats1,
    class_weights: Floats1, options: YoloOptions,
) -> None:  # fmt: skip
    """Push objectness down, unless the predicted box already covers a truth."""
    objectness = _probability(slot[4], options)
    overlap, row = best_truth(_decoded(_encoded(slot, options), cell, anchor, options), truths)
    wanted = 0.0
    if overlap > options.ignore_thresh and (options.pjreddie or _has_likely_class(slot, options)):
        wanted = overlap if options.objectness_smooth else objectness
        if options.objectness_smooth and options.gaussian:
            wanted, label = overlap * overlap, int(truths[row, 4])
            _pull_classes(delta, slot, label, class_weights[label], options)
    if overlap > options.truth_thresh:
        label = int(truths[row, 4])
        wanted = overlap * overlap if options.objectness_smooth else 1.0
        _pull_classes(delta, slot, label, class_weights[label], options)
        if options.objectness_smooth:
            delta[5 + label] = class_weights[label] * (
                wanted - _probability(slot[5 + label], options)
            )
        _pull_box(delta, slot, box_at(truths, row), cell, anchor, class_weights[label], options)
    delta[4] = options.obj_normalizer * (wanted - objectness)


@inline
def _best_anchor(anchors: Floats2, shape: Box) -> int:
    best, best_overlap = 0, 0.0
    for anchor in range(len(anchors)):
        overlap = iou(centred(anchors[anchor, 0], anchors[anchor, 1]), shape)
        if overlap > best_overlap:
            best, best_overlap = anchor, overlap
    return best


@inline
def _is_similar(anchor: Floats1, shape: Box, iou_thresh: float, kind: float) -> bool:
    return iou_thresh < 1 and measure(centred(anchor[0], anchor[1]), shape, kind) > iou_thresh


@kernel
def anchors_taking(
    taken: Ints2,  # [truths, len(mask)]: 1 where the loss would assign the truth to the anchor
    truths: Floats2,
    anchors: Floats2,
    mask: Ints1,
    iou_thresh: float,
    iou_thresh_kind: float,
) -> None:
    for row in range(len(truths)):
        shape = centred(truths[row, 2], truths[row, 3])
        best = _best_anchor(anchors, shape)
        for index in range(len(mask)):
            similar = _is_similar(anchors[mask[index]], shape, iou_thresh, iou_thresh_kind)
            taken[row, index] = mask[index] == best or similar


@inline
def _assign_truth(
    delta: Floats4, totals: Floats1, raw: Floats4, truth: Box, label: int, anchors: Floats2,
    mask: Ints1, weight: float, options: YoloOptions,
) -> None:  # fmt: skip
    """The best anchor of all the heads' takes the truth, then any other above iou_thresh."""
    shape = centred(truth[2], truth[3])
    best = _best_anchor(anchors, shape)
    point = _point(truth, options)
    x, y = cell_of(point[0], raw.shape[1]), cell_of(point[1], raw.shape[0])
    for index in range(len(mask)):
        size, slot, slot_delta = anchors[mask[index]], raw[y, x, index], delta[y, x, index]
        similar = _is_similar(size, shape, options.iou_thresh, options.iou_thresh_kind)
        if mask[index] == best or similar:
            cell = x, y, raw.shape[1], raw.shape[0]
            totals[2] += _pull_box(slot_delta, slot, truth, cell, size, weight, options)
            totals[3] += 1
            if slot_delta[4] == 0 or not options.objectness_smooth or options.gaussian:
                slot_delta[4] = (
                    weight * options.obj_normalizer * (1 - _probability(slot[4], options))
                )
            _pull_classes(slot_delta, slot, label, weight, options)


@inline
def _close_slot(delta: Floats1, options: YoloOptions) -> tuple[float, float]:
    """Share the box delta among the slot's classes; return the squares of it and of the rest."""
    box, rest = 0.0, delta[4] * delta[4] + 0.0
    last = delta[_classes_end(delta, options) - 1]
    if delta[0] == 0 and delta[2] == 0 and delta[5] == 0 and last == 0 and delta[4] <= 0:
        return box, rest  # no truth was assigned
    positives = 0
    for i in range(5, _classes_end(delta, options)):
        positives += delta[i] > 0
        rest += delta[i] * delta[i]
    for i in range(-4 if options.gaussian else 0, 4):
        if positives and (options.iou_thresh < 1 or options.gaussian):
            delta[i] /= positives
        box += delta[i] * delta[i]
    return box, rest


@kernel
def yolo_loss(
    delta: Floats4,
    totals: Floats1,  # adds up: squared box deltas, other squared deltas, misfit, assignments
    raw: Floats4,  # [height, width, len(mask), 5 + classes]
    truths: Floats2,
    anchors: Floats2,  # of all heads, in image fractions
    mask: Ints1,
    class_weights: Floats1,
    o: Floats1,  # a `YoloOptions`
) -> None:
    options = YoloOptions(
        o[0], o[1], o[2], o[3], o[4], o[5], o[6], o[7], o[8], o[9],
        o[10], o[11], o[12], o[13], o[14], o[15], o[16], o[17], o[18],
    )  # fmt: skip
    height, width, count, channels = raw.shape
    for y in range(height):
        for x in range(width):
            for index in range(count):
                slot_delta, anchor = delta[y, x, index], anchors[mask[index]]
                for i in range(channels):
                    slot_delta[i] = 0
                cell = x, y, width, height
                _judge_slot(
                    slot_delta, raw[y, x, index], truths, cell, anchor, class_weights, options
                )
    for row in range(len(truths)):
        label = int(truths[row, 4])
        _assign_truth(
            delta,
            totals,
            raw,
            box_at(truths, row),
            label,
            anchors,
            mask,
            class_weights[label],
            options,
        )
    box_squares = other_squares = 0.0
    for y in range(height):
        for x in range(width):
            for index in range(count):
                box, rest = _close_slot(delta[y, x, index], options)
                box_squares, other_squares = box_squares + box, other_squares + rest
    totals[0] += box_squares
    totals[1] += other_squares
