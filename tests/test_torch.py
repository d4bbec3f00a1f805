"""The PyTorch backend, against the float64 reference and against the CPU engine."""

import subprocess
import sys

import numpy as np
import pytest
import test_layers
import test_operations
from checks import check, conv, exact_backend, net
from helpers import ROOT, copied, network_from, random_arrays, relative_error, torch_device
from hypothesis import given, settings
from test_training import interrupt_at, tiny_cfg

import darkpy
from darkpy import backends
from darkpy.backends import Adam, Conditions, Optimiser
from darkpy.layers.activations import ACTIVATIONS

DEVICE = torch_device()
import torch  # noqa: E402

from darkpy.backends.torch.backend import TorchBackend  # noqa: E402
from darkpy.backends.torch.outlets import LIKELIEST  # noqa: E402

PHOTO = ROOT / "data/astronaut.jpg"
SPREAD = net(7, 5) + conv(19, 1, activation="linear") + "[upsample] stride=1 scale=3"
FIRST = net(12, 10) + conv(36, activation="tanh")
NETWORKS = {
    **{name: f"{SPREAD} [activation] activation={name}" for name in ACTIVATIONS},
    **{name: net(13, 11) + conv(18) + text for name, text in test_operations.LAYERS.items()},
    **{f"{name} layer": FIRST + text for name, text in test_layers.LAYERS.items()},
    **{
        name: net(6, 5) + "time_steps=4" + conv(4, activation="tanh") + text
        for name, text in test_layers.RECURRENT.items()
    },
    "crop": net(15, 12) + "[crop] crop_width=10 crop_height=7" + conv(5),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_values_and_gradients(name):
    check(NETWORKS[name], batch=20 if name in test_layers.RECURRENT else 3, device=DEVICE)


@settings(max_examples=40)
@given(test_operations.random_layers())
def test_random_graphs(layers):
    check(net(12, 8) + layers + conv(3), batch=3, device=DEVICE)


NORM = "batch_normalize=1"
BODY = conv(8, 3, NORM, "mish") + "[max] size=2 stride=2" + conv(8, 3, NORM) + "[shortcut] from=1 "
SGD = Optimiser(batch=8, momentum=0.9, decay=0.01)
RUNS = {
    "sgd": (BODY + conv(3, 1), SGD),
    "adam": (BODY + conv(3, 1), SGD._replace(adam=Adam(0.9, 0.999, 1e-3), ema_alpha=0.9)),
    "dropout": (
        BODY + "[dropout] probability=.3 [dropout] dropblock=1 dropblock_size_abs=3" + conv(3, 1),
        SGD,
    ),
    "keys": (
        conv(4, 3, "stopbackward=3") + conv(4, 3, f"{NORM} learning_rate=.5 dont_update=5")
        + conv(4, 3, "clip=.2") + conv(4, 3, "onlyforward=1") + "[route] layers=-1,-2" + conv(2),
        SGD,
    ),
    "frozen": (BODY + conv(3, 1), SGD._replace(ema_alpha=0.5)),
    "crop": (
        "[crop] crop_width=10 crop_height=8 flip=1 angle=9 saturation=1.5 shift=.1" + BODY, SGD
    ),
    "binary": (conv(6, 3, NORM, "linear") + conv(6, 3, "xnor=1") + conv(3, 3, "binary=1"), SGD),
    "losses": (conv(4) + "[logistic] [conn] output=6 [softmax] temperature=2 groups=2", SGD),
    "recurrent": (f"time_steps=2 [crnn] output=4 hidden=4 pad=1 {NORM} [gru] output=3", SGD),
}  # fmt: skip


def ten_steps(name, backend):
    """Toward random targets. Returns the first weights, the engine and the losses."""
    layers, optimiser = RUNS[name]
    rng, network = np.random.default_rng(0), network_from(net(12, 10) + layers)
    start, frozen = random_arrays(network, rng), 2 * (name == "frozen")
    for parameter in (p for p in start if p.layer == 2 and p.role in ("mean", "variance")):
        start[parameter][:] = 0  # as in a new network
    engine = backend.training(network.graph, copied(start), network.rates, optimiser, frozen)
    losses = []
    for iteration in range(1, 11):
        if iteration == 1 or engine.trained != engine.trained_at(iteration):
            engine.resize(network.graph, 4, network.time_steps, iteration)
        for _ in range(2):
            draws = network.crop and np.stack([network.crop.draw(rng) for _ in range(4)])
            seed = int(rng.integers(2**63))
            conditions = Conditions(seed, rolling_rate=0.1, spent=iteration / 10, crop_draws=draws)
            engine.forward(rng.random((4, 3, 10, 12), np.float32), conditions)
            engine.deltas[0][:] = rng.random(engine.outputs[0].shape) - engine.outputs[0]
            losses.append(np.square(engine.deltas[0]).sum())
            engine.backward()
        engine.update(0.001, iteration)
    return start, engine, losses


def assert_same_training(name, backend):
    start, ours, losses = ten_steps(name, backend)
    _, theirs, expected_losses = ten_steps(name, exact_backend())
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    for averaged in False, True:
        found, expected = ours.arrays(averaged), theirs.arrays(averaged)
        assert found.keys() == expected.keys()
        for parameter, array in expected.items():
            change = np.abs(array - start[parameter]).max()
            np.testing.assert_allclose(found[parameter], array, 1e-6, 1e-3 * change + 1e-7)
    for found, expected in zip(ours.moments(), theirs.moments(), strict=True):
        flat = (np.concatenate([arrays[p].ravel() for p in start]) for arrays in (found, expected))
        assert relative_error(*flat) < 1e-3


@pytest.mark.parametrize("name", RUNS)
def test_ten_steps_match_the_cpu_engine(name):
    assert_same_training(name, exact_backend(DEVICE))


@pytest.mark.parametrize("order", [1, -1], ids=["from the cpu", "to the cpu"])
def test_a_run_resumes_on_the_other_backend(shapes, tmp_path, order):
    first, second = ["cpu", DEVICE][::order]
    cfg = tiny_cfg(tmp_path, "ema_alpha=.9")
    options = {"max_batches": 10, "precision": "float32"}
    whole = darkpy.train(cfg, shapes, out=tmp_path / "a", **options)
    with pytest.raises(KeyboardInterrupt):
        darkpy.train(
            cfg, shapes, out=tmp_path / "b", device=first, report=interrupt_at(5), **options
        )
    resumed = darkpy.train(cfg, shapes, out=tmp_path / "b", device=second, resume=True, **options)
    ours, theirs = (np.fromfile(run.final, np.float32)[5:] for run in (resumed, whole))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


def model_on(backend, text, change=lambda arrays: None):
    network = network_from(text)
    arrays = random_arrays(network, np.random.default_rng(0))
    change(arrays)
    return darkpy.Model(network, arrays, None, backend)


def assert_states_carry(name, backend):
    text = net(6, 5, 4) + "time_steps=6 " + test_layers.RECURRENT[name]
    model, x = model_on(backend, text), np.random.default_rng(0).random((12, 4, 5, 6), np.float32)
    (expected,) = model_on(exact_backend(), text).forward(x)
    for _ in range(2):
        parts = [model.forward(part, len(part) // 2)[0] for part in np.split(x, [2, 4, 10])]
        assert relative_error(np.concatenate(parts), expected) < 1e-4
        model.reset()


@pytest.mark.parametrize("name", test_layers.RECURRENT)
def test_state_carries_across_calls_until_reset(name):
    assert_states_carry(name, exact_backend(DEVICE))


def test_pool_indices_and_a_softmax_tree(tmp_path):
    tree = tmp_path / "t.tree"
    tree.write_text("a -1\nb -1\nc 0\nd 0\ne 0\nf 1\n")
    text = net(9, 7) + f"[max] size=3 stride=2 indices=1 [conn] output=6 [softmax] tree={tree}"
    ours, theirs = (model_on(exact_backend(device), text) for device in (DEVICE, "cpu"))
    x = np.random.default_rng(0).integers(4, size=(7, 3, 7, 9)).astype(np.float32)
    np.testing.assert_array_equal(ours.pool_indices(x)[0], theirs.pool_indices(x)[0], strict=True)
    assert relative_error(ours.forward(x)[0], theirs.forward(x)[0]) < 1e-5


def assert_same_boxes(ours, theirs, score=1e-4, pixels=0.05):
    assert ours.class_id.tolist() == theirs.class_id.tolist()
    np.testing.assert_allclose(ours.confidence, theirs.confidence, atol=score)
    np.testing.assert_allclose(ours.xyxy, theirs.xyxy, atol=pixels)


def test_only_likely_rows_come_back_unless_there_are_many():
    text = net(40, 30) + conv(12, 3, "", "linear") + "[yolo] classes=1 num=2 anchors=1,1,2,2"
    ours, theirs = (model_on(exact_backend(device), text) for device in (DEVICE, "cpu"))
    images = np.random.default_rng(0).integers(256, size=(2, 30, 40, 3), dtype=np.uint8)
    x = np.ascontiguousarray(images[:1].transpose(0, 3, 1, 2) / np.float32(255))
    objectness = np.sort(1 / (1 + np.exp(-theirs.forward(x)[0][0, 4::6].ravel())))
    for thresh, sent in (objectness[-200], LIKELIEST), (0.1, 2400), (objectness[-200], LIKELIEST):
        with ours.run(x, thresh=thresh) as (maps,):
            assert np.isfinite(maps.outputs[0][..., 4::6]).sum() == sent
        for image in images:
            search = theirs.search(thresh, nms=0)
            pair = (m.detect_one(image, search, 1, best_first=False) for m in (ours, theirs))
            assert_same_boxes(*pair)


def test_threads_and_sizes_share_one_model():
    ours = darkpy.load(device=DEVICE, precision="float32", threads=2).resized(160)
    expected = darkpy.load(precision="float32", size=160).detect(PHOTO)
    assert len(expected)
    for found in ours.detect([PHOTO] * 6):
        assert_same_boxes(found, expected)


@pytest.fixture
def halved(monkeypatch):
    """As on a card."""
    monkeypatch.setattr(TorchBackend, "inference_type", lambda self: torch.float16)
    monkeypatch.setattr(TorchBackend, "training_type", lambda self: torch.bfloat16)
    return backends.open(DEVICE)


def test_half_precision_finds_the_same_boxes(halved, caplog):
    expected = darkpy.load(precision="float32", size=160).detect(PHOTO)
    found = darkpy.load(device=DEVICE, size=160).detect(PHOTO)
    assert_same_boxes(found, expected, score=0.01, pixels=1)
    assert (found.confidence != expected.confidence).all() and "overflow" not in caplog.text


@pytest.mark.parametrize("name", NETWORKS)
def test_every_layer_runs_in_half_precision(halved, name):
    text = NETWORKS[name] + " [activation] activation=ramp"  # so that no layer is the last
    model = model_on(halved, text)
    x = np.random.default_rng(0).random((4, *model.network.graph.input.shape), np.float32)
    (expected,) = model_on(exact_backend(DEVICE), text).forward(x)
    assert relative_error(model.forward(x)[0], expected) < 0.02


def test_an_overflow_falls_back_to_float32(halved, caplog):
    def enlarge(arrays):
        for array in arrays.values():
            array *= 1000

    text = net(6, 6) + conv(4) * 3
    x = np.random.default_rng(0).random((7, 3, 6, 6), np.float32)
    (expected,) = model_on(exact_backend(), text, enlarge).forward(x)
    assert relative_error(model_on(halved, text, enlarge).forward(x)[0], expected) < 0.01
    assert caplog.text.count("overflow half precision") == 1


@pytest.mark.parametrize("name", ["sgd", "dropout", "recurrent"])
def test_bfloat16_trains_as_float32_does(halved, name):
    losses, expected = (ten_steps(name, backend)[2] for backend in (halved, exact_backend()))
    np.testing.assert_allclose(losses, expected, rtol=0.03)


@pytest.mark.parametrize(
    ("most", "remedy"), [(5, "set subdivisions=3 in"), (0, "even one image at a time")]
)
def test_out_of_memory_names_the_subdivisions_that_fit(monkeypatch, most, remedy):
    convolve = torch.nn.functional.conv2d

    def on_a_small_card(x, *arguments):
        if len(x) > most:
            raise torch.OutOfMemoryError
        return convolve(x, *arguments)

    monkeypatch.setattr(torch.nn.functional, "conv2d", on_a_small_card)
    network = network_from(net(4, 4) + conv(4))
    arrays, optimiser = random_arrays(network, np.random.default_rng(0)), SGD._replace(batch=12)
    engine = backends.open(DEVICE).training(network.graph, arrays, network.rates, optimiser)
    with pytest.raises(darkpy.DarkpyError, match=f"out of memory; {remedy}"):
        engine.resize(network.graph, 12)
    with pytest.raises(darkpy.DarkpyError, match="out of memory; use a smaller"):
        model_on(backends.open(DEVICE), net(4, 4) + conv(4)).forward(np.ones((8, 3, 4, 4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "use auto, cpu, cuda"),
        ({"device": "torch:abacus"}, "PyTorch has no device 'abacus'"),
        ({"device": "cuda:999"}, "no CUDA card|there is no card 999"),
        ({"device": "torch:cpu", "precision": "int8"}, "only for the CPU engine"),
        ({"device": "torch:meta"}, "meta cannot run this network"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(darkpy.DarkpyError, match=message):
        darkpy.load(ROOT / "cfg/small-classifier.cfg", **options).classify(PHOTO)


def test_only_a_device_that_needs_it_imports_pytorch():
    script = f"""
import sys, darkpy
darkpy.load().detect({str(PHOTO)!r})
assert "torch" not in sys.modules
sys.modules["torch"] = None
darkpy.load(device="cuda")
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "DarkpyError: a GPU or other PyTorch device needs the torch package" in errors
