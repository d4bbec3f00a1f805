"""Suppression, average precision, and the detection losses that are true gradients."""

import numpy as np
import pytest
from helpers import network_from, write_cfg

import darkpy
from darkpy.layers.storage import initial_arrays, save_arrays
from darkpy.training import metrics
from darkpy.vision.boxes import pairwise_iou, suppress, to_corners
from darkpy.vision.detections import Detections


@pytest.mark.parametrize("threshold", [0.01, 0.2, 0.45, 0.9])
def test_suppression_equals_the_quadratic_loop(checked, threshold):
    rng = np.random.default_rng(0)
    boxes = np.hstack(
        [rng.uniform(-0.1, 1.1, (1500, 2)), 0.6 ** rng.uniform(0, 8, (1500, 2))]
    ).astype(np.float32)
    scores, classes = rng.random(1500, np.float32), rng.integers(2, size=1500)
    corners = to_corners(boxes.astype(float))
    clashes = (pairwise_iou(corners, corners) > threshold) & (classes[:, None] == classes)
    expected = []
    for index in np.argsort(-scores):
        if not clashes[index, expected].any():
            expected.append(index)
    assert suppress(boxes, scores, classes, threshold).tolist() == expected


def box(x, width=0.1):
    return [x, 0.5, width, 0.1]


def average_precision(boxes, truths, metric, difficult=()):
    scores = np.linspace(0.9, 0.1, len(boxes), dtype=np.float32)
    found = Detections(
        np.array(boxes, np.float32).reshape(-1, 4),
        scores,
        np.zeros(len(boxes), int),
        (100, 100),
        "ab",
    )
    truth, hard = (
        np.array([[*b, 0] for b in rows], np.float32).reshape(-1, 5) for rows in (truths, difficult)
    )
    matches = metrics.match(found, truth, hard, metric)
    curves = metrics.class_curves(matches, np.array([len(truths), 0]))
    return [metrics.average_precision(curve, 11 * (metric == "voc07")) for curve in curves]


def test_average_precision_by_each_rule():
    truths = [box(0.1), box(0.3), box(0.5), box(0.7)]
    found = [box(0.1), box(0.1), box(0.9), box(0.3), box(0.5)]  # hit, duplicate, miss, hit, hit
    assert average_precision(found, truths, "darknet") == pytest.approx([(1 + 0.6 + 0.6) / 4, 0])
    assert average_precision(found, truths, "voc07") == pytest.approx([(3 * 1 + 5 * 0.6) / 11, 0])
    assert average_precision(found, truths, "darknet", [box(0.9)])[0] == pytest.approx(
        (1 + 0.75 + 0.75) / 4
    )
    assert average_precision([], truths, "voc07") == [0, 0]


def test_there_is_no_second_choice_and_voc_counts_end_pixels():
    assert average_precision([box(0.5), box(0.5)], [box(0.5), box(0.51)], "darknet")[0] == 0.5
    narrow = [box(0.5, 0.048)]  # IoU 0.48, or 5.8 / 11 in whole pixels
    assert [average_precision(narrow, [box(0.5)], rule)[0] for rule in ("darknet", "voc07")] == [
        0,
        1,
    ]


def slope_of(function, raw, direction):
    return (function(raw + 1e-2 * direction) - function(raw - 1e-2 * direction)) / 2e-2


TRUTH = np.array([[0.3, 0.6, 0.2, 0.3, 1], [0.8, 0.1, 0.5, 0.4, 0]], np.float32)


@pytest.mark.parametrize(
    ("head", "shape"),
    [("[detection] side=2 num=1 classes=2 coords=4 sqrt=1", (1, 1, 28)), ("[cost]", (2, 3, 4)),
     ("[region] classes=2 num=1 anchors=1,1 thresh=1", (2, 3, 7))],
)  # fmt: skip
def test_squared_losses_give_half_their_negative_gradient(head, shape):
    network = network_from("[net] height={} width={} channels={} ".format(*shape) + head)
    rng = np.random.default_rng(0)
    raw, direction, target = rng.uniform(-1, 1, (3, 1, *shape)).astype(np.float32)
    if "region" in head:
        direction[..., 5:] = 0  # Darknet leaves the classes' Jacobian out
        truth = np.array([[0.5, 0.5, 1, 1, 0]], np.float32)  # for which the box weight 2 - wh is 1
    else:
        truth = TRUTH
    delta = np.empty_like(raw)

    def cost(x):
        return (
            network.loss.loss(delta, x, target)
            if network.loss
            else network.heads[0].loss(delta, x, [truth], 10**6)
        )

    slope = slope_of(cost, raw, direction)
    cost(raw)
    assert -2 * (delta * direction).sum() == pytest.approx(slope, rel=2e-3)


def test_softmax_delta_is_the_gradient_of_cross_entropy(tmp_path):
    model = darkpy.load(write_cfg(tmp_path / "a.cfg", "[net] inputs=6 [softmax] [cost]"))
    raw, direction = np.random.default_rng(0).standard_normal((2, 1, 6, 1, 1), np.float32)
    delta, target = np.empty((1, 1, 1, 6), np.float32), np.eye(6, dtype=np.float32)[[2]]

    def cost(x):
        return model.network.loss.loss(delta, model.forward(x)[0].reshape(delta.shape), target)

    slope = slope_of(cost, raw, direction)
    cost(raw)
    assert -(delta.ravel() * direction.ravel()).sum() == pytest.approx(slope, rel=2e-3)


def test_yolo_delta_is_the_gradient_of_cross_entropy_and_squared_sizes():
    (head,) = network_from(
        "[net] height=2 width=3 channels=7 [yolo] classes=2 anchors=1,1 ignore_thresh=1"
    ).heads
    raw, direction = np.random.default_rng(0).uniform(-1, 1, (2, 1, 2, 3, 7)).astype(np.float32)

    def entropy(x, target):
        return (np.logaddexp(0, x) - target * x).sum()

    def cost(x):
        x, present, total = x[0].astype(float), np.zeros((2, 3)), 0
        for cx, cy, width, height, label in TRUTH:
            cell = int(cy * 2), int(cx * 3)
            sizes = ((np.log([width * 3, height * 2]) - x[cell][2:4]) ** 2).sum() / 2
            total += (
                0.75
                * (2 - width * height)
                * (entropy(x[cell][:2], np.array([cx * 3, cy * 2]) % 1) + sizes)
            )
            total += entropy(x[cell][5:], np.eye(2)[int(label)])
            present[cell] = 1
        return total + entropy(x[..., 4], present)

    head.loss(delta := np.empty_like(raw), raw, [TRUTH], 0)
    assert -(delta * direction).sum() == pytest.approx(slope_of(cost, raw, direction), rel=2e-3)


def test_detections_map_back_through_the_crop(tmp_path):
    text = "[net] width=20 height=10 channels=3 [crop] crop_width=10 crop_height=8"
    network = network_from(
        text := text + " [conn] output=6 activation=linear [detection] side=1 coords=4"
    )
    arrays = {parameter: 0 * array for parameter, array in initial_arrays(network).items()}
    arrays[network.stored[0].parameter][:] = 1, 1, 0.5, 0.5, 1, 1  # a box that fills the window
    save_arrays(network, tmp_path / "w", arrays, 0)
    found = darkpy.load(write_cfg(tmp_path / "a.cfg", text), tmp_path / "w").detect(
        np.zeros((100, 200), np.uint8)
    )
    np.testing.assert_allclose(found.xyxy, [[50, 10, 150, 90]], atol=1e-3)
