"""Per-class suppression in ONNX. Both forms give the (image, class, slot) of each box they keep."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from darkpy.export.tensor import END, Tape, Tensor
from darkpy.vision.boxes import to_corners


def by_iou(boxes: Tensor, scores: Tensor, thresh: float, nms: float) -> Tensor:
    """`boxes` are centres and sizes [images, slots, 4], and `scores` [images, classes, slots]."""
    limits = [END], np.array([nms or 1.0]), np.array([float(thresh)])
    return boxes.call("NonMaxSuppression", scores, *limits, center_point_box=1)


def by_diou(boxes: Any, scores: Any, thresh: float, nms: float, exponent: float) -> Any:
    """ONNX has no operator for it, so a loop takes the best box left and drops those it covers."""
    # OpenCV 5 cannot run a loop over nothing, so a last row is added, and left out at the end.
    rows: Any = (scores > thresh).call("NonZero").transpose(1, 0)
    rows = np.concatenate([rows, np.zeros((1, 3), np.int64)], axis=0)
    confidence, boxes = scores.call("GatherND", rows), boxes_at(boxes, rows)
    body = Tape(rows.tape.numbers)

    def inside(name: str) -> Any:
        return Tensor(body, name)

    outer: list[Any] = [to_corners(boxes), boxes[..., :2], rows[..., :2]]
    corners, centres, groups = (inside(tensor.name) for tensor in outer)
    left = inside("left")  # the scores, with zeros for what is taken or dropped
    best = left.call("ArgMax", axis=0)
    rivals = (groups == groups.take(best)).call("Cast", to=TensorProto.FLOAT).sum(1) > 1
    remaining: Any = np.where(rivals & (diou(corners, centres, best, exponent) > nms), 0.0, left)
    remaining = remaining.call("ScatterElements", best, np.zeros(1))
    port = helper.make_tensor_value_info
    inputs = [
        port("turn", TensorProto.INT64, []),
        port("going", TensorProto.BOOL, []),
        port(left.name, TensorProto.FLOAT, [None]),
    ]
    outputs = [
        port((remaining.max(0) > 0).name, TensorProto.BOOL, []),
        port(remaining.name, TensorProto.FLOAT, [None]),
        port(best.name, TensorProto.INT64, [1]),
    ]
    graph = helper.make_graph(body.nodes, "suppress", inputs, outputs, body.constants)
    turns = confidence.call("Size")
    _, kept = rows.tape.calls("Loop", 2, turns, np.array(True), confidence, body=graph)
    kept = kept.reshape(-1)
    return rows.take(kept.take((kept + np.array(1) < turns).call("NonZero").reshape(-1)))


def boxes_at(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes.call("GatherND", rows[..., ::2])


def diou(corners: Any, centres: Any, best: Tensor, exponent: float) -> Any:
    """Of every box with the `best`."""

    def area(sides: Any) -> Any:
        return sides.call("ReduceProd", [1], keepdims=0)

    low, high = corners[..., :2], corners[..., 2:]
    own_low, own_high = low.take(best), high.take(best)
    common = area(np.maximum(np.minimum(high, own_high) - np.maximum(low, own_low), 0))
    iou = common / (area(high - low) + area(own_high - own_low) - common)
    diagonal = np.square(np.maximum(high, own_high) - np.minimum(low, own_low)).sum(1)
    return iou - (np.square(centres - centres.take(best)).sum(1) / diagonal) ** exponent
