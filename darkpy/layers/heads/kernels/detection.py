"""YOLOv1's loss, as pjreddie's forward_detection_layer computes it."""

import math

from darkpy.jit.language import Floats2, Floats3, Ints1, inline, kernel
from darkpy.layers.heads.kernels.common import cell_of
from darkpy.vision.kernels.boxes import Box, iou


@inline
def _predicted(boxes: Floats2, box: int, side: int, sqrt: int) -> Box:
    width, height = boxes[box, 2] + 0.0, boxes[box, 3] + 0.0
    if sqrt:
        width, height = width * width, height * height
    return boxes[box, 0] / side, boxes[box, 1] / side, width, height


@inline
def _best_box(boxes: Floats2, truth: Box, side: int, sqrt: int) -> int:
    """The highest IoU or, if none overlaps, the nearest."""
    best, best_overlap, best_distance = 0, 0.0, math.inf
    for box in range(len(boxes)):
        predicted = _predicted(boxes, box, side, sqrt)
        overlap, distance = iou(predicted, truth), 0.0
        for i in range(4):
            distance += (predicted[i] - truth[i]) * (predicted[i] - truth[i])
        if overlap > best_overlap:
            best, best_overlap = box, overlap
        elif best_overlap == 0 and distance < best_distance:
            best, best_distance = box, distance
    return best


@kernel
def detection_loss(
    class_delta: Floats2,
    confidence_delta: Floats2,
    box_delta: Floats3,
    classes: Floats2,  # [cells, classes]
    confidence: Floats2,  # [cells, boxes]
    boxes: Floats3,  # [cells, boxes, 4]
    truths: Floats2,
    responsible: Ints1,  # for each truth, its box, or -1 for the best
    side: int,
    sqrt: int,
    rescore: int,
    coord_scale: float,
    object_scale: float,
    noobject_scale: float,
    class_scale: float,
) -> None:
    for row in range(len(truths) - 1, -1, -1):  # backwards, so that a cell keeps its first truth
        column, line = cell_of(truths[row, 0], side), cell_of(truths[row, 1], side)
        cell = line * side + column
        x, y = truths[row, 0] * side - column, truths[row, 1] * side - line
        width, height = truths[row, 2] + 0.0, truths[row, 3] + 0.0
        truth = x / side, y / side, width, height
        chosen = (
            responsible[row] if responsible[row] >= 0 else _best_box(boxes[cell], truth, side, sqrt)
        )
        for label in range(classes.shape[1]):
            class_delta[cell, label] = class_scale * (
                (label == truths[row, 4]) - classes[cell, label]
            )
        target = (x, y, math.sqrt(width), math.sqrt(height)) if sqrt else (x, y, width, height)
        for box in range(boxes.shape[1]):
            confidence_delta[cell, box] = 0
            for i in range(4):
                box_delta[cell, box, i] = (
                    (box == chosen) * coord_scale * (target[i] - boxes[cell, box, i])
                )
        wanted = iou(_predicted(boxes[cell], chosen, side, sqrt), truth) if rescore else 1.0
        # Less what the loop below adds to every box.
        confidence_delta[cell, chosen] = (
            object_scale * (wanted - confidence[cell, chosen])
            + noobject_scale * confidence[cell, chosen]
        )
    for cell in range(len(confidence)):
        for box in range(confidence.shape[1]):
            confidence_delta[cell, box] -= noobject_scale * confidence[cell, box]
