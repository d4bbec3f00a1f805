"""The stand-ins for OpenCV's importer, against OpenCV 4, and for Darknet's Python module."""

import ctypes
import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from checks import conv, net
from helpers import AWKWARD
from test_export import HEADS, files_for

import darkpy
from darkpy.compat import darknet, dnn

FILES = str(AWKWARD / "cfg/clean.cfg"), str(AWKWARD / "weights/clean.weights")
PHOTO = str(AWKWARD / "images/reference.png")
BODY = (
    conv(8, 3, "batch_normalize=1 stride=2") + conv(8, 1, "", "mish") + "[shortcut] from=0"
    " activation=leaky [route] layers=-1 groups=2 group_id=1 [route] layers=-1 [maxpool] size=2"
    " stride=2 [upsample] stride=2 [dropout] probability=.1 [sam] from=-2"
    " [route] layers=-1,0 "
)  # fmt: skip
ENDS = {
    "yolo": HEADS["yolo"] + "mask=0,1 [route] layers=-3" + HEADS["yolo"] + "mask=0,1 thresh=.3",
    "region": HEADS["region"] + "coords=4 thresh=.1",
    "classifier": conv(4) + "[connected] output=5 activation=leaky [softmax] groups=1 [cost]",
}


@pytest.mark.parametrize("end", ENDS)
def test_names_and_rows_are_opencvs(tmp_path, end):
    files = [str(path) for path in files_for(tmp_path, net(16, 16) + BODY + ENDS[end])]
    ours, theirs = dnn.readNetFromDarknet(*files), cv2.dnn.readNetFromDarknet(*files)
    names = theirs.getUnconnectedOutLayersNames()
    assert ours.getLayerNames() == theirs.getLayerNames()
    assert ours.getUnconnectedOutLayersNames() == names
    assert repr(ours.getUnconnectedOutLayers()) == repr(theirs.getUnconnectedOutLayers())
    for shape in (1, 3, 16, 16), (2, 3, 16, 16 if end == "classifier" else 24):
        blob = np.random.default_rng(0).random(shape, np.float32)
        results = [], []
        for each, outputs in zip((ours, theirs), results, strict=True):
            each.setInput(blob, "", 0.2, (0.1, 0.2, 0.3))
            outputs += each.forward(names)
            each.setInput(blob / 5)
            outputs.append(each.forward())
        for actual, expected in zip(*results, strict=True):
            np.testing.assert_allclose(actual, expected, 1e-3, 1e-4, strict=True)


def test_published_models_have_opencvs_names(shared):
    for folder in set((shared / "models").iterdir()) - {shared / "models/himax-person-160"}:
        files = str(next(folder.glob("*.cfg"))), str(min(folder.glob("*.weights")))
        ours, theirs = dnn.readNetFromDarknet(*files), cv2.dnn.readNetFromDarknet(*files)
        assert ours.getLayerNames() == theirs.getLayerNames()


def test_buffers_and_refusals():
    network = dnn.readNetFromDarknet(*(np.fromfile(path, np.uint8) for path in FILES))
    with pytest.raises(darkpy.DarkpyError, match="setInput"):
        network.forward()
    network.setInput(np.zeros((1, 3, 96, 32)))
    assert network.forward().shape[1] == 7
    with pytest.raises(darkpy.DarkpyError, match="conv_0"):
        network.forward("conv_0")
    check = "import sys, darkpy.compat.dnn, darkpy.compat.darknet; sys.exit('cv2' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("crop", [False, True])
def test_detection_model_finds_opencvs_boxes(shared, crop):
    files = [
        str(shared / f"models/yolo-fastest-1.1/yolo-fastest-1.1.{s}") for s in ("weights", "cfg")
    ]
    frame, results = cv2.imread(str(shared / "data/images/dog.png")), []
    for model in dnn.DetectionModel(*files), cv2.dnn.DetectionModel(*files):
        model.setInputParams(scale=1 / 255, size=(352, 288), swapRB=True, crop=crop)
        results.append(model.detect(frame, 0.4, 0.4))
        assert model.detect(frame, 0.9999) == ((), (), ())
    assert len(results[1][0]) > 1
    # OpenCV rounds the resized image to bytes.
    for ours, theirs, tolerance in zip(*results, (0, 0.02, 1), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, strict=True)


@pytest.fixture
def fastest(shared, tmp_path):
    folder = shared / "models/yolo-fastest-1.1"
    (tmp_path / "c.data").write_text(f"names = {folder / 'coco.names'}")
    files = (
        folder / "yolo-fastest-1.1.cfg",
        tmp_path / "c.data",
        folder / "yolo-fastest-1.1.weights",
    )
    return files, json.loads((folder / "expected.json").read_text())


def assert_darknets(found, expected, image):
    expected = sorted(expected, key=lambda wanted: wanted["confidence"])
    for (name, confidence, box), wanted in zip(found, expected, strict=True):
        assert (name, confidence) == (
            wanted["name"],
            pytest.approx(wanted["confidence"], abs=0.002),
        )
        fractions = np.divide(box, [image.w, image.h] * 2)
        assert fractions == pytest.approx(list(wanted["relative_coordinates"].values()), abs=0.002)


def test_both_darknet_modules_give_darknets_boxes(shared, fastest):
    (cfg, data, weights), expected = fastest
    network, names, _ = darknet.load_network(str(cfg), str(data), str(weights))
    path = bytes(shared / "data/images/person.png")
    image = darknet.load_image(path, 0, 0)
    found = darknet.detect_image(network, names, image, thresh=0.25)
    fractions = [(name, float(percent) / 100, box) for name, percent, box in found]
    assert_darknets(fractions, expected["stretch"]["person.png"], image)
    older = darknet.load_net(bytes(cfg), bytes(weights), 0), darknet.load_meta(bytes(data))
    found = [(name.decode(), *rest) for name, *rest in darknet.detect(*older, path, 0.25)]
    assert_darknets(found[::-1], expected["letterbox"]["person.png"], image)


def test_low_level_calls_and_batches_agree_with_detect(tmp_path):
    files = files_for(tmp_path, net(16, 12) + conv(8, 3, "stride=4") + HEADS["yolo"])
    network, model = darknet.load_net_custom(*map(bytes, files), 0, 1), darkpy.load(*files)
    size = darknet.network_width(network), darknet.network_height(network)
    pixels, image = cv2.resize(cv2.imread(PHOTO), size), darknet.make_image(*size, 3)
    darknet.copy_image_from_bytes(image, pixels.tobytes())
    darknet.predict_image(network, image)
    count = ctypes.pointer(ctypes.c_int(0))
    single = darknet.get_network_boxes(network, *size, 0.2, 0.5, None, 0, count, 0)
    both = np.stack([pixels * 0, pixels]).transpose(0, 3, 1, 2).copy() / np.float32(255)
    batch = darknet.IMAGE(*size, 3, both.ctypes.data_as(darknet.POINTER(darknet.c_float)))
    second = darknet.network_predict_batch(network, batch, 2, *size, 0.2, 0.5, None, 0, 0)[1]
    expected = model.detect(pixels, 0.2)
    for boxes, number in (single, count[0]), (second.dets, second.num):
        darknet.do_nms_sort(boxes, number, 3, 0.45)
        found = darknet.remove_negatives(boxes, "abc", number)
        assert len(found) > 1 and boxes[0].bbox.w > 0
        assert sorted(-score for _, score, _ in found) == pytest.approx(-expected.confidence, 1e-3)
    with pytest.raises(darkpy.DarkpyError, match="bytes, not 3"):
        darknet.copy_image_from_bytes(image, b"abc")


def test_drawing_and_printing(capsys):
    image, found = np.zeros((100, 100, 3), np.uint8), [("a", "9.5", (50, 60, 40, 20))]
    assert darknet.draw_boxes(found, image, {"a": (1, 2, 3)}) is image
    assert image[70, 50].tolist() == image[60, 30].tolist() == [1, 2, 3] and not image[60, 50].any()
    darknet.print_detections(found, True)
    line = "a: 9.5%    (left_x: 50   top_y:  60   width:   40   height:  20)"
    assert capsys.readouterr().out == f"\nObjects:\n{line}\n"
