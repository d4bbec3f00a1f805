"""Real models against what C Darknet finds with them."""

import gzip
import json

import numpy as np
import pytest
import reference
from helpers import relative_error, run_cli
from PIL import Image

import darkpy
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays

DETECTORS = (
    "yolo-fastest-1.1",
    "mobilenetv2-yolo-fastest-voc",
    "yolo-lite-voc-trial6",
    "yoloface-500k-v2",
)


def files_of(shared, name):
    folder = shared / "models" / name
    return next(folder.glob("*.cfg")), min(folder.glob("*.weights"))


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
@pytest.mark.parametrize("name", DETECTORS)
def test_detect_gives_darknets_boxes(shared, name, fit, device):
    expected = json.loads((shared / "models" / name / "expected.json").read_text())[fit]
    images = [shared / "data/images" / image for image in expected]
    options = f"--{fit}", "--json", "--device", device, *["--precision=float32"] * (device != "cpu")
    result = run_cli("detect", *images, *files_of(shared, name), *options, check=True)
    for frame, wanted in zip(json.loads(result.stdout), expected.values(), strict=True):
        wanted = sorted(wanted, key=lambda found: -found["confidence"])
        for ours, theirs in zip(frame["objects"], wanted, strict=True):
            assert (ours["class_id"], ours["name"]) == (theirs["class_id"], theirs["name"])
            assert ours["confidence"] == pytest.approx(theirs["confidence"], abs=0.002)
            # Darknet's resize blackens the last row of the letterboxed faces, which moves a box by
            # 0.0013.
            assert ours["relative_coordinates"] == pytest.approx(
                theirs["relative_coordinates"], abs=0.002
            )


@pytest.mark.parametrize("name", [*DETECTORS, "himax-person-160", "tiny-darknet"])
def test_fast_algorithms_agree_with_direct_convolution(shared, name):
    cfg, weights = files_of(shared, name)
    model = darkpy.load(cfg, weights, precision="float32")
    graph = model.network.graph
    x = np.random.default_rng(0).random((1, *graph.input.shape), np.float32)
    expected = reference.forward(graph, load_arrays(model.network, weights), x)
    for ours, exact in zip(model.forward(x), expected, strict=True):
        assert relative_error(ours, exact) < 1e-4


def test_grey_relu6_model_finds_the_person(shared):
    model = darkpy.load(*files_of(shared, "himax-person-160"))
    with Image.open(shared / "data/images/person.png") as photo:
        smooth = model.detect(photo.resize((160, 160), Image.Resampling.BOX))
        aliased = model.detect(photo, thresh=0.04)
    assert smooth.names[0] == "person" and smooth.confidence[0] > 0.9
    # It is upset by Darknet's resize. C Darknet, with its relu6 mended, gives this box 5%.
    np.testing.assert_allclose(aliased.xyxy[0], [201, 38, 263, 432], atol=1)


def test_tiny_darknet_gives_pjreddies_figures(shared):
    names = shared / "models/tiny-darknet/imagenet.shortnames.list"
    model = darkpy.load(*files_of(shared, "tiny-darknet"), names, lineage="pjreddie")
    eagle, dog = model.classify(
        [shared / "data/images" / name for name in ("eagle.png", "dog.png")], top=3
    )
    expected = {"bald eagle": 0.537, "malamute": 0.142, "Newfoundland": 0.061, "dogsled": 0.055}
    assert {p.name: p.confidence for p in (eagle[0], *dog)} == pytest.approx(expected, abs=0.005)


def test_lenet_reads_digits(shared):
    images, labels = (
        np.frombuffer(
            gzip.decompress(next(shared.glob(f"data/mnist/t10k-{kind}*")).read_bytes()), np.uint8
        )
        for kind in ("images", "labels")
    )
    x = images[16:].reshape(-1, 1, 28, 28).repeat(3, 1) / np.float32(255)
    (scores,) = darkpy.load(*files_of(shared, "mnist-lenet")).forward(x)
    assert (scores.argmax(1).ravel() == labels[8:]).mean() == pytest.approx(
        0.9548, abs=2e-4
    )  # C Darknet's


def test_a_header_that_lies_about_its_length(shared):
    cfg, weights = shared / "models/number-lenet/number_lenet.cfg", "number_lenet_6673.weights"
    network = darkpy.load(cfg).network
    biases = load_arrays(network, cfg.with_name(weights))[network.stored[0].parameter]
    assert biases.tobytes() == cfg.with_name(weights).read_bytes()[16:80]


BROKEN_AS_PUBLISHED = {
    "cspx-p7-mish": "num=16 gives anchors 0 to 15",
    "cspx-p7-mish_hp": "is a comma missing",
    "darknet9000": "9k.tree: holds NUL bytes",
    "yolo9000": "9k.tree: holds NUL bytes",
}


def test_every_published_cfg_loads_or_says_what_is_broken(shared):
    """scripts/check_cfgs.py also runs and trains each, which takes minutes."""
    cfgs = list(shared.glob("cfg/*/*.cfg"))
    assert len(cfgs) > 150
    for cfg in cfgs:
        if cfg.stem in BROKEN_AS_PUBLISHED:
            with pytest.raises(darkpy.DarkpyError, match=BROKEN_AS_PUBLISHED[cfg.stem]):
                Network.read(cfg)
        else:
            assert Network.read(cfg).layers
