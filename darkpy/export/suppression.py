"""Per-class suppression in ONNX. Both forms give the (image, class, slot) of each box they keep."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from darkpy.export.tensor import END, Tape, Tensor
from darkpy.vision.boxes import to_corners

NEIGHBOURS = 64  # that each box is compared with in one turn of the loop
IMAGE_SPACING = 8  # sets a batch's images side by side, further apart than any box reaches


def by_iou(boxes: Tensor, scores: Tensor, thresh: float, nms: float) -> Tensor:
    """`boxes` are centres and sizes [images, slots, 4], and `scores` [images, classes, slots]."""
    limits = [END], np.array([nms or 1.0]), np.array([float(thresh)])
    return boxes.call("NonMaxSuppression", scores, *limits, center_point_box=1)


def by_diou(
    boxes: Any, scores: Any, shape: tuple[int, int], thresh: float, nms: float, exponent: float
) -> Any:
    """ONNX has no operator for it. The rows come best first. `shape` is (classes, slots).

    Taking one box at a time would cost the candidates times the boxes kept. Instead, the pairs of
    slots that overlap too much are found once for all classes, and then all settled together.
    """
    classes, slot_count = shape[0], np.array(shape[1])
    # OpenCV 5 cannot work on nothing, so two equal boxes make up one more image. They score 2.
    table: Any = scores.transpose(0, 2, 1).reshape(-1, classes)
    table = np.concatenate([table, np.full((2, classes), 2.0)], axis=0)
    boxes = np.concatenate([boxes.reshape(-1, 4), np.full((2, 4), 0.5)], axis=0)
    slots = _where(table.max(1) > thresh).reshape(-1)  # counting through all the images
    table, images = table.take(slots), _floats(slots / slot_count)
    one, other = _overlapping_pairs(boxes.take(slots), images, nms, exponent)

    # A candidate is a slot and a class, numbered as in the flattened table.
    above, flat, width = table > thresh, table.reshape(-1), np.array(classes)
    contests = _where(above.take(one) & above.take(other))
    pair, shared_class = contests.take(np.array(0)), contests.take(np.array(1))
    a, b = (slot.take(pair) * width + shared_class for slot in (one, other))
    a_wins = (flat.take(a) > flat.take(b)) | ((flat.take(a) == flat.take(b)) & (a < b))
    winners: Any = np.where(a_wins, a, b)
    kept = _where(_settle(_floats(above.reshape(-1)), winners, a + b - winners) > 0).reshape(-1)

    kept = kept.take(_order(flat.take(kept), largest_first=True))
    places = slots.take(kept / width)
    columns = places / slot_count, kept.call("Mod", width), places.call("Mod", slot_count)
    rows: Any = np.concatenate([column.reshape(-1, 1) for column in columns], axis=1)
    return rows.take(_where(flat.take(kept) < 2).reshape(-1))


def boxes_at(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes.call("GatherND", rows[..., ::2])


def _overlapping_pairs(boxes: Any, images: Any, nms: float, exponent: float) -> tuple[Any, Any]:
    """Sorted from left to right, a box is compared only with those that follow within its reach.

    The centres of two boxes whose IoU is above `nms` are within `reach` of each other.
    """
    across = boxes[..., :1].reshape(-1).clip(-1, 2) + IMAGE_SPACING * images
    order = _order(across, largest_first=False)
    boxes, across, count = boxes.take(order), across.take(order), order.call("Size")
    reach = np.minimum(boxes[..., 2:] * ((1 / nms - 1) / 2), 3) + 1e-3
    across = np.concatenate([across, np.array([np.inf])], axis=0)  # which ends every search
    down = np.concatenate([boxes[..., 1:2].reshape(-1), np.zeros(1)], axis=0)
    outer: Any = boxes, across, down, reach, count

    def compare_with_next(turn: Any, searching: Any, pairs: Any) -> list[Any]:
        boxes, across, down, reach, count = _inside(turn.tape, outer)
        steps = turn * np.array(NEIGHBOURS) + np.arange(1, NEIGHBOURS + 1)
        own = searching.reshape(-1, 1)
        others: Any = np.minimum(own + steps, count)  # [boxes, NEIGHBOURS]
        own_reach = reach.take(searching)
        in_column = across.take(others) - across.take(own) < own_reach[..., :1]
        in_row = (down.take(others) - down.take(own)).call("Abs") < own_reach[..., 1:]
        near = _where(in_column & in_row).transpose(1, 0)
        one, other = searching.take(near[..., :1].reshape(-1)), others.call("GatherND", near)
        overlaps = _where(_diou(boxes.take(one), boxes.take(other), exponent) > nms).reshape(-1)
        new = np.concatenate([x.take(overlaps).reshape(-1, 1) for x in (one, other)], axis=1)
        searching = searching.take(_where(in_column[..., -1:].reshape(-1)).reshape(-1))
        return [
            searching.call("Size") > np.array(0),
            searching,
            np.concatenate([pairs, new], axis=0),
        ]

    everyone = boxes.tape.calls("Range", 1, np.array(0), count, np.array(1))[0]
    carried = [(everyone, [None]), (np.zeros((0, 2), np.int64), [None, 2])]
    _, pairs = _loop(boxes.tape, compare_with_next, TensorProto.INT64, carried)
    pairs = order.take(pairs)
    return pairs[..., :1].reshape(-1), pairs[..., 1:].reshape(-1)


def _settle(candidates: Any, winners: Any, losers: Any) -> Any:
    """1 for each candidate that loses to no kept one, and otherwise 0.

    Each round settles at least one more link of every chain of winners and losers.
    """
    outer = candidates, winners, losers.reshape(-1, 1)

    def one_round(turn: Any, kept: Any) -> list[Any]:
        candidates, winners, losers = _inside(turn.tape, outer)
        now: Any = candidates.call("ScatterND", losers, 1 - kept.take(winners), reduction="min")
        return [np.square(now - kept).sum(0) > 0, now]

    first = np.square(candidates)  # a copy, since OpenCV 5 overwrites a loop's first values
    return _loop(candidates.tape, one_round, TensorProto.FLOAT, [(first, [None])])[0]


def _loop(
    tape: Tape, step: Callable[..., list[Any]], kind: int, carried: list[tuple[Any, Any]]
) -> list[Any]:
    """`carried` has the first value and the shape of each tensor that is handed on.

    `step` takes the turn's number and those tensors, and gives whether to go on and their values.
    """
    body, port = Tape(tape.numbers), helper.make_tensor_value_info
    turn, going, *names = (f"loop{next(tape.numbers)}" for _ in range(2 + len(carried)))
    go_on, *results = step(Tensor(body, turn), *(Tensor(body, name) for name in names))
    inputs = [port(turn, TensorProto.INT64, []), port(going, TensorProto.BOOL, [])]
    outputs = [port(go_on.name, TensorProto.BOOL, [])]
    for name, result, (_, shape) in zip(names, results, carried, strict=True):
        inputs.append(port(name, kind, shape))
        outputs.append(port(result.name, kind, shape))
    graph = helper.make_graph(body.nodes, step.__name__, inputs, outputs, body.constants)
    firsts = (first for first, _ in carried)
    return tape.calls("Loop", len(carried), np.array(END), np.array(True), *firsts, body=graph)


def _inside(body: Tape, outer: Any) -> list[Any]:
    """Tensors from outside a loop, such that what is done with them goes into its body."""
    return [Tensor(body, tensor.name) for tensor in outer]


def _diou(a: Any, b: Any, exponent: float) -> Any:
    """Of each row of `a` with that of `b`."""

    def area(sides: Any) -> Any:
        return (sides[..., :1] * sides[..., 1:]).reshape(-1)

    (low_a, high_a), (low_b, high_b) = ((x[..., :2], x[..., 2:]) for x in map(to_corners, (a, b)))
    common = area(np.maximum(np.minimum(high_a, high_b) - np.maximum(low_a, low_b), 0))
    iou = common / (area(a[..., 2:]) + area(b[..., 2:]) - common)
    diagonal = np.square(np.maximum(high_a, high_b) - np.minimum(low_a, low_b)).sum(1)
    return iou - (np.square(a[..., :2] - b[..., :2]).sum(1) / diagonal) ** exponent


def _where(mask: Any) -> Any:
    """[axes, places]."""
    return mask.call("NonZero")


def _floats(x: Any) -> Any:
    return x.call("Cast", to=TensorProto.FLOAT)


def _order(values: Any, largest_first: bool) -> Any:
    return values.tape.calls("TopK", 2, values, values.call("Shape"), largest=largest_first)[1]
