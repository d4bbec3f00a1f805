"""Schedules, the update rule, and whole runs with their checkpoints."""

import math
import signal

import cv2
import numpy as np
import pytest
import reference
from helpers import ROOT, copied, network_from, random_arrays, write_cfg
from PIL import Image

import darkpy
from darkpy import DarkpyError
from darkpy.backends import Conditions, Optimiser
from darkpy.backends.cpu.training import Training
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays, save_arrays
from darkpy.training.schedule import Budget, Schedule, Sizes

BODY = (
    " [conv] filters=8 size=3 stride=4 pad=1 batch_normalize=1 activation=leaky [dropout] [max] "
    "stride=4"
)
YOLO = " [conv] filters=8 activation=linear [yolo] classes=3 anchors=20,20 "


def tiny_cfg(folder, net="", head=YOLO):
    text = (
        f"[net] {net} batch=4 subdivisions=2 width=64 height=64 channels=3 hue=.1 mosaic=1 "
        "max_batches=30"
    )
    return write_cfg(folder / "tiny.cfg", text + BODY + head)


def schedule_of(keys):
    return Schedule(
        network_from(f"[net] inputs=1 learning_rate=.1 max_batches=100 {keys} [conn]").options
    )


@pytest.mark.parametrize(
    ("keys", "iteration", "expected"),
    [
        ("", 50, 0.1),
        ("burn_in=10", 5, 0.1 / 16),
        ("policy=step step=20 scale=.5", 45, 0.025),
        ("policy=steps steps=10,50,60 scales=2,.1,.1", 50, 0.02),
        ("policy=exp gamma=.9", 2, 0.081),
        ("policy=poly power=2", 25, 0.1 * 0.75**2),
        ("policy=sigmoid gamma=.5 step=40", 42, 0.1 / (1 + math.e)),
        ("policy=sgdr learning_rate_min=.02", 50, 0.06),
        ("policy=sgdr learning_rate_min=0 sgdr_cycle=10", 20, 0.05),
    ],
)
def test_policies(keys, iteration, expected):
    assert schedule_of(keys).rate(iteration, iteration / 100, Budget(100, 0)) == pytest.approx(
        expected
    )


def test_the_random_policy_has_the_right_mean():
    schedule = schedule_of("policy=random power=2")
    assert np.mean([schedule.rate(i, 0.5, Budget(100, 0)) for i in range(1000)]) == pytest.approx(
        0.1 / 3, rel=0.1
    )


@pytest.mark.parametrize("budget", [Budget(10, 0), Budget(0, 60)])
def test_a_budget_holds_the_whole_schedule(budget):
    schedule = schedule_of("burn_in=20 power=1 policy=steps steps=80,90 scales=.1,.1")
    rates = [schedule.rate(i, i / 10, budget) for i in (1, 2, 7, 8, 9)]
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.01, 0.001])


def test_multi_scale_sizes():
    sizes = Sizes(network_from("[net] width=416 height=416 channels=3" + YOLO + "random=1"), 0)
    assert sizes.at(0, 0, False) == sizes.at(500, 1, True) == (608, 608)
    assert {sizes.at(i, 0.5, False)[0] for i in range(0, 5000, 10)} == set(range(320, 609, 32))


def test_small_images_grow_to_the_full_size():
    sizes = Sizes(network_from("[net] width=320 height=128 channels=3 first_scale=.5" + YOLO), 0)
    grown = [sizes.at(0, spent, False) for spent in (0, 0.32, 0.8)]
    assert grown == [(160, 64), (224, 96), (320, 128)]


def test_frozen_layers_run_as_at_inference_and_the_average_follows():
    block = " [conv] filters=8 batch_normalize=1 [conv] filters=8 groups=8 size=3 pad=1"
    network = network_from("[net] width=9 height=9 channels=3" + block + " [dropout] [conv]")
    rng = np.random.default_rng(0)
    start, x = random_arrays(network, rng), rng.random((2, 3, 9, 9), np.float32)
    optimiser = Optimiser(2, 0, 0, ema_alpha=0.1)
    engine = Training(network.graph, copied(start), network.rates, optimiser, 2, frozen=3)
    engine.resize(network.graph, 2)
    history = [start]
    for iteration in 1, 2, 3:
        engine.forward(x, Conditions(rolling_rate=0.1))
        (expected,) = reference.forward(network.graph, history[-1], x)
        np.testing.assert_allclose(engine.outputs[0].transpose(0, 3, 1, 2), expected, atol=1e-5)
        engine.deltas[0][:] = 1
        engine.backward()
        engine.update(0.01, iteration)
        history.append(engine.arrays())
    for p, average in engine.arrays(averaged=True).items():
        assert np.array_equal(history[3][p], start[p]) == (p.layer < 3)
        expected = 0.1 * (history[1][p] + 10 * history[2][p]) / 11 + 0.9 * history[3][p]
        np.testing.assert_allclose(average, expected, atol=1e-6)


def test_untrained_layers_are_not_frozen(shapes, tmp_path, caplog):
    cfg = tiny_cfg(tmp_path, "freeze=3")
    first = darkpy.train(cfg, shapes, out=tmp_path / "a", max_batches=2)
    assert "not frozen" in caplog.text
    second = darkpy.train(cfg, shapes, first.final, out=tmp_path / "b", max_batches=2)
    before, after = (load_arrays(Network.read(cfg), run.final) for run in (first, second))
    assert {p.layer for p in before if not np.array_equal(before[p], after[p])} == {3}


def test_adam_and_frozen_layers():
    network = network_from(
        "[net] inputs=5 [conn] output=4 stopbackward=1 [conn] output=3 learning_rate=.5"
    )
    rng = np.random.default_rng(0)
    expected = random_arrays(network, rng)
    engine = Training(
        network.graph, copied(expected), network.rates, Optimiser(2, 0.9, 0.1, (0.8, 0.9, 1e-6)), 1
    )
    engine.resize(network.graph, 2)
    mean, square = (dict.fromkeys(expected, 0.0) for _ in range(2))
    for t in 1, 2, 3:
        engine.forward(rng.random((2, 5, 1, 1), np.float32), Conditions())
        engine.deltas[0][:] = rng.standard_normal(engine.deltas[0].shape)
        engine.backward()
        for p, delta in engine.parameter_deltas().items():
            if p.layer == 1:
                g = delta - 0.1 * 2 * expected[p]
                mean[p], square[p] = 0.8 * mean[p] + 0.2 * g, 0.9 * square[p] + 0.1 * g * g
                expected[p] += (
                    0.5 * 0.01 * mean[p] / (1 - 0.8**t) / (np.sqrt(square[p] / (1 - 0.9**t)) + 1e-6)
                )
        engine.update(0.01, t)
    for parameter, array in engine.arrays().items():
        np.testing.assert_allclose(array, expected[parameter], atol=1e-6)


def interrupt_at(iteration):
    return lambda progress: progress.iteration == iteration and signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("net", ["", "adam=1 ema_alpha=.9 first_scale=.5"])
def test_an_interrupted_run_resumes_to_the_same_weights(shapes, tmp_path, net):
    cfg = tiny_cfg(tmp_path, net, YOLO + "random=1")
    whole = darkpy.train(cfg, shapes, out=tmp_path / "a", seed=3, max_batches=24)
    with pytest.raises(KeyboardInterrupt):
        darkpy.train(
            cfg, shapes, out=tmp_path / "b", seed=3, max_batches=24, report=interrupt_at(12)
        )
    assert not (tmp_path / "b/tiny_final.weights").exists()
    with (tmp_path / "b/tiny_log.csv").open("a") as table:
        table.write("14,1,1,1,\n15,")  # as a killed run leaves it
    resumed = darkpy.train(cfg, shapes, out=tmp_path / "b", resume=True)
    assert resumed.final.read_bytes() == whole.final.read_bytes()
    tables = [np.genfromtxt(tmp_path / run / "tiny_log.csv", delimiter=",") for run in "ab"]
    np.testing.assert_array_equal(*(np.delete(table, 1, axis=1) for table in tables))
    assert (resumed.iterations, resumed.best_score) == (24, whole.best_score)
    other = darkpy.train(cfg, shapes, out=tmp_path / "c", seed=4, max_batches=24)
    assert other.final.read_bytes() != whole.final.read_bytes()
    with pytest.raises(DarkpyError, match="ended at iteration 24"):
        darkpy.train(cfg, shapes, out=tmp_path / "b", resume=True)


def test_a_new_run_moves_the_old_one_aside_even_when_it_starts_from_it(shapes, tmp_path, caplog):
    cfg = tiny_cfg(tmp_path)
    first = darkpy.train(cfg, shapes, out=tmp_path, max_batches=3)
    before = {path.name: path.read_bytes() for path in tmp_path.glob("tiny_*")}
    assert darkpy.train(cfg, shapes, first.final, out=tmp_path, max_batches=2).iterations == 2
    assert {path.name: path.read_bytes() for path in (tmp_path / "tiny_run1").iterdir()} == before
    assert len(before) == 6 and "tiny_run1" in caplog.text


def test_patience_ends_a_run_that_does_not_improve(shapes, tmp_path):
    start = darkpy.train(tiny_cfg(tmp_path, "adam=1"), shapes, out=tmp_path, max_batches=150)
    cfg = tiny_cfg(tmp_path, "freeze=3 learning_rate=0")
    result = darkpy.train(cfg, shapes, start.final, out=tmp_path, max_batches=999, patience=2)
    assert result.iterations == 3 * 120 and result.final.exists()


def test_weights_for_other_classes_start_only_the_heads_afresh(shapes, tmp_path, caplog):
    other = Network.read(tiny_cfg(tmp_path, head=YOLO.replace("=8", "=85").replace("=3", "=80")))
    arrays = random_arrays(other, np.random.default_rng(0))
    save_arrays(other, tmp_path / "w", arrays, 0)
    cfg = tiny_cfg(tmp_path, "freeze=3")
    result = darkpy.train(cfg, shapes, tmp_path / "w", out=tmp_path, max_batches=1)
    assert "trained for 80 classes, not 3, so these layers start afresh: 3" in caplog.text
    for parameter, array in load_arrays(Network.read(cfg), result.final).items():
        assert parameter.layer == 3 or np.array_equal(array, arrays[parameter])


def test_divergence_keeps_the_last_good_checkpoint(shapes, tmp_path):
    cfg = tiny_cfg(tmp_path, "max_batches=200 policy=steps steps=110 scales=1e25")
    with pytest.raises(DarkpyError, match=r"diverged.*last good checkpoint"):
        darkpy.train(cfg, shapes, out=tmp_path)
    last = tmp_path / "tiny_last.weights"
    assert int.from_bytes(last.read_bytes()[12:20], "little") == 100 * 4
    assert np.isfinite(darkpy.load(cfg, last).forward(np.ones((1, 3, 64, 64)))[0]).all()


def test_a_failed_write_leaves_the_old_checkpoint(shapes, tmp_path, monkeypatch):
    cfg = tiny_cfg(tmp_path)
    darkpy.train(cfg, shapes, out=tmp_path, max_batches=2)
    before = {path: path.read_bytes() for path in tmp_path.glob("*_[lbf][aei]*")}

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(DarkpyError, match="No space left"):
        darkpy.train(cfg, shapes, out=tmp_path, max_batches=4, resume=True)
    assert {path: path.read_bytes() for path in before} == before and len(before) == 4


def test_resume_refuses_what_it_cannot_continue(shapes, tmp_path, caplog):
    darkpy.train(tiny_cfg(tmp_path), shapes, out=tmp_path, max_batches=1, resume=True)
    assert "no run to resume" in caplog.text
    with pytest.raises(DarkpyError, match="optimiser differ"):
        darkpy.train(tiny_cfg(tmp_path, "adam=1"), shapes, out=tmp_path, resume=True)
    (tmp_path / "tiny_last.state").write_bytes(b"PK\3\4")
    with pytest.raises(DarkpyError, match="damaged"):
        darkpy.train(tiny_cfg(tmp_path), shapes, out=tmp_path, resume=True)


def test_rolling_statistics_are_right_after_a_short_run(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "on.png")
    for name, text in (
        ("a.txt", "on.png"),
        ("a.names", "on\noff"),
        ("a.data", "train=a.txt\nlabels=a.names"),
    ):
        (tmp_path / name).write_text(text)
    text = (
        "[net] batch=2 width=32 height=32 channels=1 max_crop=32 learning_rate=.1 [conv] "
        "filters=2 batch_normalize=1 [avg] [softmax]"
    )
    cfg = write_cfg(tmp_path / "a.cfg", text)
    result = darkpy.train(cfg, tmp_path / "a.data", out=tmp_path, max_batches=100)
    *_, mean, variance, weights = load_arrays(Network.read(cfg), result.final).values()
    np.testing.assert_allclose(mean, weights.ravel() * (pixels / 255).mean(), rtol=0.01)
    np.testing.assert_allclose(variance, weights.ravel() ** 2 * (pixels / 255).var(), rtol=0.01)
    assert result.best_score == 1


@pytest.mark.parametrize("name", ["region", "small-yolov1"])
def test_the_older_heads_learn(shapes, tmp_path, name):
    region = " [conv] filters=8 activation=linear [region] classes=3 anchors=1,1 softmax=1"
    cfg = (
        tiny_cfg(tmp_path, "adam=1 learning_rate=.01", region)
        if name == "region"
        else ROOT / f"cfg/{name}.cfg"
    )
    losses = []
    darkpy.train(
        cfg, shapes, out=tmp_path, max_batches=60, report=lambda now: losses.append(now.loss)
    )
    assert losses[-1] < 0.7 * losses[0]


def test_a_trained_detector_is_good_and_opencv_agrees(shapes, tmp_path):
    cfg = tmp_path / "small.cfg"
    text = (ROOT / "cfg/small-yolo.cfg").read_text().replace("batch=16", "batch=8")
    cfg.write_text(text.replace("width=256", "width=128").replace("height=192", "height=128"))
    result = darkpy.train(cfg, shapes, out=tmp_path, max_batches=700)
    assert darkpy.evaluate(cfg, shapes, result.best)["map50"] == result.best_score > 0.7

    with Image.open(shapes.parent / "valid/00001.jpg") as photo:
        pixels = np.asarray(photo.resize((128, 128)))
    theirs = cv2.dnn.readNetFromDarknet(str(cfg), str(result.best))
    theirs.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255))
    rows = theirs.forward()
    slots, classes = np.nonzero(rows[:, 5:] > 0.25)
    order = np.argsort(-rows[slots, 5 + classes])
    ours = darkpy.load(cfg, result.best).detect(pixels, nms=0)
    assert len(ours) and ours.class_id.tolist() == classes[order].tolist()
    # OpenCV's batch norm adds 1e-6 to the variance where Darknet's adds 1e-5.
    np.testing.assert_allclose(ours.relative, rows[slots[order], :4], atol=0.002)
    np.testing.assert_allclose(ours.confidence, rows[slots, 5 + classes][order], atol=0.002)
