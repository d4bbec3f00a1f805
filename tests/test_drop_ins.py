"""The less used names of darknet.py and cv2.dnn, and scripts that change only their import."""

import ctypes

import cv2
import numpy as np
import pytest
from checks import conv, net
from PIL import Image
from scenes import GREEN, RED, scene, write_detector
from test_export import files_for

import darkpy
from darkpy.compat import cv2 as ours
from darkpy.compat import darknet, dnn

PIXELS = scene((8, 16, RED), (40, 16, GREEN))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "netMain", "metaMain", "altNames", "_main_files":
        monkeypatch.setattr(darknet, name, getattr(darknet, name))
    Image.fromarray(PIXELS).save("a.png")
    return list(map(str, write_detector(tmp_path)))


def test_perform_detect_keeps_its_model_until_it_is_given_another(files, tmp_path):
    assert darknet.performDetect("", 0.25, *files, "m.data", initOnly=True) is None
    first = darknet.netMain
    found = darknet.performDetect("a.png", showImage=False)
    assert sorted((name, box) for name, _, box in found) == [
        ("green", (44, 20, 8, 8)),
        ("red", (12, 20, 8, 8)),
    ]
    shown = darknet.performDetect("a.png", makeImageOnly=True)
    assert shown["detections"] == found and "red: 100.0%" in shown["caption"]
    assert shown["image"].shape == PIXELS.shape and (shown["image"] != PIXELS).any()
    assert darknet.netMain is first
    (tmp_path / "b").mkdir()
    other = *write_detector(tmp_path / "b", "x\ny\n"), tmp_path / "b/b.data"
    other[2].write_text(f"names={tmp_path}/b/m.names")
    assert {name for name, *_ in darknet.performDetect("a.png", 0.25, *other, False)} == {"x", "y"}
    with pytest.raises(ValueError, match="no such file"):
        darknet.performDetect("missing.png")


def test_predicting_from_arrays_and_pointers(files):
    network, count = darknet.load_net(*files), ctypes.pointer(ctypes.c_int())
    image, floats = darknet.array_to_image(PIXELS)
    np.testing.assert_array_equal(floats, np.float32(PIXELS.transpose(2, 0, 1).ravel() / 255))
    expected = darkpy.load(*files).forward(floats.reshape(1, 3, 32, 64))[0].ravel()
    for data in image.data, floats, darknet.c_array(ctypes.c_float, floats):
        np.testing.assert_allclose(darknet.network_predict(network, data), expected, atol=1e-4)
    empty = darknet.make_network_boxes(network, 0.5, count)
    assert count[0] == 2 and isinstance(empty[0], darknet.DETECTION) and not empty[1].prob.any()
    boxes = darknet.get_network_boxes(network, 64, 32, 0.5, 0.5)
    assert [name for name, *_ in darknet.remove_negatives_faster(boxes, "rg", 2)] == ["r", "g"]
    assert darknet.lib.network_width(network) == 64 and darknet.sample([0, 3, 0]) == 1


def test_fast_suppression_keeps_the_lowest_box_and_measures_by_the_other():
    large, inside, apart = (50, 50, 40, 40), (50, 50, 10, 10), (90, 10, 10, 10)
    found = [("a", 0, 0.9, inside), ("b", 1, 0.1, large), ("c", 2, 0.5, apart)]
    assert darknet.non_max_suppression_fast(found, 0.9) == [found[1], found[2]]
    assert darknet.non_max_suppression_fast([], 0.5) == []


@pytest.fixture
def detector(tmp_path):
    head = conv(7, 1, activation="linear") + " [yolo] classes=2 num=1 mask=0 anchors=8,8"
    return list(map(str, files_for(tmp_path, net(32, 32, 3) + conv(4, 3) + head)[:2]))


def script(cv, cfg, weights):
    buffers = np.fromfile(cfg, np.uint8), np.fromfile(weights, np.uint8)
    nets = [
        cv.dnn.readNetFromDarknet(cfgFile=cfg, darknetModel=weights),
        cv.dnn.readNetFromDarknet(bufferCfg=buffers[0], bufferModel=buffers[1]),
        cv.dnn.readNet(config=cfg, model=weights, framework="darknet"),
        cv.dnn.readNet("darknet", buffers[1], buffers[0]),
        cv.dnn.readNet(framework="darknet", bufferModel=buffers[1], bufferConfig=buffers[0]),
    ]
    results = []
    for one in nets:
        one.enableWinograd(useWinograd=False), one.enableFusion(fusion=True)
        one.setInput(blob=cv.dnn.blobFromImage(PIXELS, size=(32, 32)), scalefactor=1 / 255)
        (name,) = names = one.getUnconnectedOutLayersNames()
        outputs = one.forward(outBlobNames=names) if results else [one.forward(outputName=name)]
        results.append(outputs[0][:, :5])
    facts = (
        one.getLayerTypes(),
        one.getLayersCount("Convolution"),
        one.getLayer(layerName=name).type,
    )
    model = cv.dnn_DetectionModel(network=one).setInputSize(width=64, height=32)
    return results, (*facts, model.predict(frame=PIXELS)[0].shape)


def test_keywords_and_buffers_give_what_opencv_gives(detector):
    (results, facts), (expected, true_facts) = script(ours, *detector), script(cv2, *detector)
    np.testing.assert_allclose(results, expected, atol=2e-3)
    assert facts == true_facts and isinstance(ours.dnn.readNet(*detector), dnn.Net)


def test_constants_are_opencvs():
    for name in dir(cv2.dnn):
        if name.startswith(("DNN_BACKEND", "DNN_TARGET")):
            assert vars(dnn)[name] == getattr(cv2.dnn, name)


def test_indices_suit_old_and_new_scripts(detector):
    network = dnn.readNet(*detector)
    names, ends = network.getLayerNames(), network.getUnconnectedOutLayers()
    expected = list(network.getUnconnectedOutLayersNames())
    assert [names[i[0] - 1] for i in ends] == [names[i - 1] for i in ends.flatten()] == expected
    kept = dnn.NMSBoxes([[0, 0, 9, 9], [0, 0, 9, 8], [20, 0, 9, 9]], [0.5, 0.9, 0.7], 0.1, 0.5)
    assert [i[0] for i in kept] == np.array(list(kept)).tolist() == [1, 2]
    assert [np.eye(3)[i].shape for i in kept] == [(3,), (3,)]


@pytest.mark.parametrize("softmax", [False, True])
def test_classification_model_is_opencvs(tmp_path, softmax):
    cfg, weights = files_for(tmp_path, net(64, 32, 3) + conv(5, 3) + " [avgpool]")[:2]
    answers = []
    for module in dnn, cv2.dnn:
        model = module.ClassificationModel(str(weights), str(cfg))
        model.setInputParams(scale=1 / 255, size=(64, 32))
        model.setEnableSoftmaxPostProcessing(softmax)
        answers.append(model.classify(PIXELS))
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)
