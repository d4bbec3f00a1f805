"""Results recorded from C Darknet; data/README.md describes them."""

import json

import numpy as np
import pytest
from checks import exact_backend
from helpers import ROOT

import darkpy
from darkpy.backends import Conditions
from darkpy.layers.heads.base import Candidates
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays
from darkpy.training.run import learn
from darkpy.training.schedule import Budget, Schedule
from darkpy.training.settings import read_settings
from darkpy.vision.boxes import suppress
from darkpy.vision.resize import letterbox_frame

FOLDER = ROOT / "tests/data/conformance"
CASES = json.loads((FOLDER / "cases.json").read_text())


def cases(kind):
    chosen = [case for case in CASES if case["case"].startswith(kind)]
    return pytest.mark.parametrize("case", chosen, ids=[case["case"] for case in chosen])


def open_case(case):
    folder, lineage = FOLDER / case["case"], "pjreddie" if "profile" in case else None
    return (
        folder,
        Network.read(folder / "net.cfg", lineage=lineage),
        dict(np.load(folder / "case.npz")),
    )


def assert_close(actual, expected, case):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=case["tolerance"], atol=case["tolerance"])


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def truths_for(network, truth):
    return [rows[rows[:, 2] > 0] for rows in truth] if network.heads else truth


@cases("forward")
def test_forward(case, device):
    folder, network, recorded = open_case(case)
    weights = folder / "net.weights"
    model = darkpy.load(
        network.path,
        weights if weights.exists() else None,
        lineage=network.lineage,
        device=device,
        precision="float32",
    )
    assert_close(model.forward(recorded["input"])[0], recorded["output"], case)


@cases("decode")
def test_decode(case):
    _, network, recorded = open_case(case)
    inputs = (channels_last(recorded[key])[0] for key in ("input", "input2") if key in recorded)
    parts = [
        head.decode(x, float(recorded["thresh"]), float(recorded.get("hier", 0.5)))
        for head, x in zip(network.heads, inputs, strict=True)
    ]
    boxes, scores, classes, _ = Candidates(*map(np.concatenate, zip(*parts, strict=True)))
    if "image_size" in recorded:
        boxes = (
            letterbox_frame(tuple(recorded["image_size"].tolist()), network.size)
            .inverse()
            .outward(boxes)
        )
    for key, threshold in ("scores", 0), ("scores_nms", float(recorded["nms"])):
        kept = suppress(boxes, scores, classes, threshold, network.heads[-1].nms_exponent)
        rows, expected_classes = np.nonzero(recorded[key])
        order = np.argsort(-recorded[key][rows, expected_classes])
        assert classes[kept].tolist() == expected_classes[order].tolist()
        assert_close(scores[kept], recorded[key][rows, expected_classes][order], case)
        assert_close(boxes[kept], recorded["boxes"][rows[order]], case)


@cases("loss")
def test_loss(case, checked):
    _, network, recorded = open_case(case)
    x, truth = recorded["input"], truths_for(network, recorded["truth"])
    if network.layers[-1].kind in ("softmax", "logistic"):
        x = darkpy.load(network.path).forward(x)[0]
    raw = channels_last(x)
    delta = np.full_like(raw, np.nan)
    if network.heads:
        cost = network.heads[-1].loss(delta, raw, truth, int(recorded["seen"]))
    else:
        cost = network.loss.loss(delta, raw, truth)
    assert_close(delta.ravel(), channels_last(recorded["delta"].reshape(x.shape)).ravel(), case)
    assert_close(cost, recorded["cost"].item(), case)


@cases("step")
def test_step(case, device):
    folder, network, recorded = open_case(case)
    settings, schedule = read_settings(network), Schedule(network.options)
    initial = load_arrays(network, folder / "net.weights")
    engine = exact_backend(device).training(
        network.graph, dict(initial), network.rates, settings.optimiser
    )
    engine.resize(network.graph, settings.mini_batch)
    for iteration, (images, truth) in enumerate(
        zip(recorded["input"], recorded["truth"], strict=True), 1
    ):
        costs = [
            learn(
                engine,
                network,
                x,
                truths_for(network, t),
                seen=0,
                conditions=Conditions(rolling_rate=0.01, replace_unset=False),
            )
            for x, t in zip(
                *(np.split(a, settings.subdivisions) for a in (images, truth)), strict=True
            )
        ]
        assert_close(costs, recorded["cost"][iteration - 1], case)
        rate = schedule.rate(iteration, iteration / 10, Budget(schedule.max_batches, 0))
        assert rate == pytest.approx(recorded["rate"][iteration - 1], rel=1e-5)
        engine.update(rate, iteration)
        if iteration in (1, 5):
            actual = engine.arrays()
            for parameter, expected in load_arrays(
                network, folder / f"after{iteration}.weights"
            ).items():
                change = np.linalg.norm(expected - initial[parameter])
                assert np.linalg.norm(actual[parameter] - expected) <= case["tolerance"] * change, (
                    parameter
                )
