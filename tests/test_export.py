"""ONNX files, run in ONNX Runtime, against the engine."""

import json

import numpy as np
import onnx
import pytest
from checks import conv, net
from helpers import AWKWARD, ROOT, random_arrays, relative_error, run_cli, write_cfg
from test_layers import LAYERS, RECURRENT

import darkpy
from darkpy.layers.activations import ACTIVATIONS
from darkpy.layers.network import Network
from darkpy.layers.storage import save_arrays

ANCHORS = " classes=3 num=2 anchors=9,14,20,11 "
HEADS = {
    "yolo": conv(16, 1, "", "linear") + "[yolo] scale_x_y=1.2" + ANCHORS,
    "greedynms": conv(16, 1, "", "linear") + "[yolo] nms_kind=greedynms" + ANCHORS,
    "new_coords": conv(8, 1, "", "logistic")
    + "[yolo] new_coords=1 mask=1"
    + ANCHORS
    + "[route] layers=-3"
    + conv(8, 3, "stride=2", "logistic")
    + "[yolo] new_coords=1 mask=0"
    + ANCHORS,
    "gaussian": conv(24, 1, "", "linear") + "[Gaussian_yolo] yolo_point=left_top" + ANCHORS,
    "region": "[reorg] stride=2" + conv(16, 1, "", "linear") + "[region] softmax=1" + ANCHORS,
    "detection": "[conn] output=117 [detection] side=3 num=2 classes=3 sqrt=1 softmax=1",
}
COMMON = {
    "activations": "".join(conv(36, 1, "", name) + "[shortcut] from=0" for name in ACTIVATIONS),
    "fused": conv(8, 3, "batch_normalize=1") + "[max] size=2 stride=2 [upsample] scale=2",
    "shortcuts": conv(9, 3, "stride=2") + "[shortcut] from=0 [route] layers=0 [shortcut] from=1",
    "gate": "[avgpool]"
    + conv(36, 1, "", "logistic")
    + "[scale_channels] from=0 [upsample] stride=-2",
    "binary": conv(6, 3, "xnor=1") + "[dropout] [conn] output=6 [softmax] groups=2 temperature=2",
    "spatial": "[softmax] spatial=1",
}


def files_for(folder, text):
    cfg, weights = write_cfg(folder / "n.cfg", text), folder / "n.weights"
    network = Network.read(cfg)
    save_arrays(network, weights, random_arrays(network, np.random.default_rng(0)), 0)
    return cfg, weights


def session_for(files, folder, heads="raw", **options):
    darkpy.export_onnx(*files, folder / "n.onnx", heads, **options)
    onnx.checker.check_model(folder / "n.onnx", full_check=True)
    onnxruntime = pytest.importorskip(
        "onnxruntime", reason="needs ONNX Runtime, which has no build for Python 3.15"
    )
    return onnxruntime.InferenceSession(folder / "n.onnx")


def assert_same_maps(files, folder):
    model, session = darkpy.load(*files, precision="float32"), session_for(files, folder)
    x = np.random.default_rng(0).random((3, *model.network.graph.input.shape), np.float32)
    for theirs, ours in zip(session.run(None, {"images": x}), model.forward(x), strict=True):
        assert relative_error(theirs, ours) < 1e-4


@pytest.mark.parametrize("name", LAYERS | COMMON)
def test_layers(tmp_path, name):
    text = net(12, 10) + conv(36, activation="tanh") + (LAYERS | COMMON)[name]
    assert_same_maps(files_for(tmp_path, text), tmp_path)


def test_a_softmax_tree(tmp_path):
    (tmp_path / "t.tree").write_text("a -1\nb -1\nc 0\nd 0\ne 0\nf 1\n")
    files = files_for(tmp_path, net(4, 4) + "[conn] output=6 [softmax] tree=t.tree")
    assert_same_maps(files, tmp_path)


@pytest.mark.parametrize("name", RECURRENT)
def test_states_go_in_and_out(tmp_path, name):
    files = files_for(tmp_path, net(6, 5, 4) + RECURRENT[name])
    model, session = darkpy.load(*files, precision="float32"), session_for(files, tmp_path)
    feed = {i.name: np.zeros((2, *i.shape[1:]), np.float32) for i in session.get_inputs()}
    for x in np.random.default_rng(0).random((3, 2, 4, 5, 6), np.float32):
        y, *states = session.run(None, feed | {"images": x})
        names = (output.name.removeprefix("next_") for output in session.get_outputs()[1:])
        feed = dict(zip(names, states, strict=True))
        assert relative_error(y, model.forward(x)[0]) < 1e-4


def rows_of(found):
    return np.column_stack([found.xyxy, found.confidence, found.class_id])


def assert_same_rows(rows, found):
    np.testing.assert_allclose(rows[np.argsort(-rows[:, 4])], rows_of(found), 1e-3, 1e-3)


@pytest.mark.parametrize("name", HEADS)
def test_heads_decode_and_suppress_as_detect_does(tmp_path, name):
    start = net(28, 20) + "[crop] crop_width=24 crop_height=16" + conv(8, 3, "stride=4")
    files = files_for(tmp_path, start + HEADS[name])
    pixels = np.random.default_rng(1).integers(256, size=(2, 20, 28, 3), dtype=np.uint8)
    model, feed = darkpy.load(*files), {"images": pixels.transpose(0, 3, 1, 2) / np.float32(255)}
    boxes, scores = session_for(files, tmp_path, "boxes").run(None, feed)
    (kept,) = session_for(files, tmp_path, "nms", thresh=0.15, nms=0.2).run(None, feed)
    for index, image in enumerate(pixels):
        slots, classes = np.nonzero(scores[index] > 0.15)
        rows = np.column_stack([boxes[index, slots], scores[index, slots, classes], classes])
        assert_same_rows(rows, model.detect(image, 0.15, 0))
        assert_same_rows(kept[kept[:, 0] == index, 1:], model.detect(image, 0.15, 0.2))
    assert 0 < len(kept) < (scores > 0.15).sum()
    assert session_for(files, tmp_path, "nms", thresh=1).run(None, feed)[0].shape == (0, 7)


@pytest.mark.parametrize("tied", [False, True])
def test_diou_suppression_does_not_take_a_turn_for_each_box(tmp_path, tied):
    head = conv(16, 3, "", "linear") + "[yolo] nms_kind=greedynms classes=3 num=2 anchors=3,4,7,5"
    files = files_for(tmp_path, net(48, 40) + head)
    pixels = np.random.default_rng(1).integers(256, size=(2, 40, 48, 3), dtype=np.uint8) * (
        not tied
    )
    model = darkpy.load(*files, precision="float32")
    session_for(files, tmp_path, "nms", thresh=0.1)
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(tmp_path / "n.onnx", options)
    (kept,) = session.run(None, {"images": pixels.transpose(0, 3, 1, 2) / np.float32(255)})
    for index, image in enumerate(pixels):
        ours, theirs = rows_of(model.detect(image, 0.1)), kept[kept[:, 0] == index, 1:]
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(np.sort(theirs, axis=0), np.sort(ours, axis=0), atol=1e-3)
    with open(session.end_profiling()) as profile:
        nodes_run = sum(event["cat"] == "Node" for event in json.load(profile))
    assert nodes_run < len(kept)


def test_the_command_writes_names_and_preprocessing(tmp_path):
    (tmp_path / "n.names").write_text('a "b"\né\n', "utf-8")
    files = AWKWARD / "cfg/clean.cfg", AWKWARD / "weights/clean.weights", tmp_path / "n.names"
    run_cli("export", *files, "--out", tmp_path / "n.onnx", "--size", "96x32", check=True)
    metadata = {p.key: json.loads(p.value) for p in onnx.load(tmp_path / "n.onnx").metadata_props}
    assert metadata["names"] == ['a "b"', "é"]
    assert [metadata["preprocessing"][k] for k in ("width", "height", "fit")] == [96, 32, "stretch"]


def test_refusals(tmp_path):
    (tmp_path / "t.tree").write_text("a -1\nb -1\nc 0\n")
    files = files_for(tmp_path, net(8, 8) + HEADS["region"].split("stride=2")[1] + "tree=t.tree")
    with pytest.raises(darkpy.DarkpyError, match=r"\[region\] tree=t.tree: cannot be decoded"):
        darkpy.export_onnx(*files, tmp_path / "n.onnx", "boxes")
    with pytest.raises(darkpy.DarkpyError, match="must end in"):
        darkpy.export_onnx(*files, files[1])
    with pytest.raises(darkpy.DarkpyError, match="no detection head"):
        darkpy.export_onnx(ROOT / "cfg/small-classifier.cfg", None, tmp_path / "n.onnx", "nms")
    assert not list(tmp_path.glob("*.onnx"))


def test_published_models(shared, tmp_path):
    for folder in (shared / "models").iterdir():
        assert_same_maps((next(folder.glob("*.cfg")), min(folder.glob("*.weights"))), tmp_path)
