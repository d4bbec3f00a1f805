"""Models by name, downloaded from a server on loopback; the bundled and the classic ones."""

import functools
import hashlib
import http.server
import json
import shutil
import threading

import numpy as np
import pytest
from helpers import AWKWARD, ROOT, run_cli

import darkpy
from darkpy import zoo
from darkpy.backends.cpu.inference import Inference
from darkpy.graph.ops import Activation
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays
from darkpy.vision import resize
from darkpy.vision.images import read_image


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The folder of a mirror that publishes the model "tiny"."""
    folder = tmp_path / "served"
    folder.mkdir()
    shutil.copy(AWKWARD / "cfg/clean.cfg", folder)
    shutil.copy(AWKWARD / "weights/clean.weights", folder)
    (folder / "two.names").write_text("a\nb\n")
    cfg, weights, names = (
        zoo.Download(path.name, "sha1:" + hashlib.sha1(path.read_bytes()).hexdigest())
        for path in sorted(folder.iterdir())
    )
    monkeypatch.setattr(zoo, "PUBLISHED", {"tiny": (cfg, weights)})
    monkeypatch.setattr(zoo, "_COCO_NAMES", names)
    monkeypatch.setattr(zoo, "cache_root", lambda: tmp_path / "cache")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("DARKPY_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder, server
        server.shutdown()


def test_a_model_is_fetched_once_and_mended_by_pull(served):
    folder, _ = served
    assert darkpy.load("tiny").names == ["a", "b"]
    (folder / "clean.cfg").unlink()
    assert darkpy.load("tiny").size == (96, 64)
    cached = zoo.cache_folder("tiny") / "clean.weights"
    cached.write_bytes(b"damaged")
    zoo.pull("tiny")
    assert cached.read_bytes() == (folder / "clean.weights").read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"other bytes", "checksum is wrong"),
        (b"<!DOCTYPE html><p>Sign in", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (None, "404"),
    ],
)
def test_a_bad_download_is_named_and_not_kept(served, content, message):
    path = served[0] / "clean.weights"
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(darkpy.DarkpyError, match=message):
        zoo.pull("tiny")
    assert [path.name for path in zoo.cache_folder("tiny").iterdir()] == ["clean.cfg"]


def test_offline(served):
    served[1].shutdown()
    served[1].server_close()
    with pytest.raises(darkpy.DarkpyError, match=r"offline\?\nSet DARKPY_MIRROR"):
        darkpy.load("tiny")


def test_checksums_match_the_published_files(shared):
    files = [file for pair in zoo.PUBLISHED.values() for file in pair] + [zoo._COCO_NAMES]
    table = (shared / "downloads.md").read_text()
    assert all(f"| {file.url} | {file.checksum} |" in table for file in files)


def test_models_lists_every_name():
    printed = run_cli("models", check=True).stdout
    assert all(name in printed for name in [*zoo.PUBLISHED, "voc", "tvmonitor"])


def test_detect_needs_no_model():
    result = run_cli("detect", ROOT / "data/astronaut.jpg", "--json", check=True)
    assert "bundled detector, which knows 20 classes" in result.stderr
    assert json.loads(result.stdout)[0]["objects"][0]["name"] == "person"
    assert (zoo.BUNDLED_FOLDER / "voc.weights").stat().st_size <= 16e6


def test_the_bundled_detector_finds_darknets_examples(shared):
    images = [shared / "data/images" / name for name in ("dog.jpg", "person.png")]
    dog, person = darkpy.load().detect(images)
    assert {"dog", "bicycle", "car"} <= set(dog.names) and "person" in person.names


@pytest.mark.parametrize(
    "name", ["pjreddie/yolov1", "pjreddie/yolov2", "pjreddie/yolov3", "alexeyab/yolov4"]
)
def test_the_classics_match_the_published_networks(shared, name):
    def essence(cfg):
        network = Network.read(cfg)
        numbers = {node.output: number for number, node in enumerate(network.graph.nodes)}
        nodes = [
            (node.layer, node.op, node.output.shape, [numbers.get(x) for x in node.inputs])
            for node in network.graph.nodes
        ]
        keys = "anchors mask classes num side sqrt softmax scale_x_y nms_kind"
        heads = [{key: head.section.text(key) for key in keys.split()} for head in network.heads]
        return nodes, network.stored, heads

    published = shared / "cfg" / f"{name}-tiny.cfg"
    wanted = essence(published)
    if name == "pjreddie/yolov3":  # its weights were trained before the cfg's mask was changed
        wanted[2][-1]["mask"] = "1,2,3"
    assert essence(ROOT / "cfg" / published.name) == wanted


def test_the_bundled_swish_inputs_stay_where_darknets_exp_is_finite():
    network = Network.read(zoo.BUNDLED_FOLDER / "voc.cfg")
    inputs = [node.inputs[0] for node in network.graph.nodes if node.op == Activation("swish")]
    arrays = load_arrays(network, zoo.BUNDLED_FOLDER / "voc.weights")
    x = np.empty((1, *network.graph.input.shape), np.float32)
    resize.stretch(x[0], read_image(ROOT / "data/astronaut.jpg"))
    maps = Inference(network.graph._replace(outputs=inputs), arrays, 2).forward(x)
    assert -80 < min(y.min() for y in maps) < -10
