"""Crops, blurring, pixel boxes, styles, and one name for each object."""

import json
import os
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from scenes import CFG, GREEN, RED, run, scene, write_detector, write_video

import darkpy
from darkpy.vision.detections import Detections

BARE = "--line-width", 0, "--no-labels"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = scene((8, 16, RED), (40, 16, GREEN))
    pixels[::2, :, 2] = 200  # detail, which the detector does not see
    Image.fromarray(pixels).save("a.png")
    return write_detector(tmp_path)


def read(path):
    return np.asarray(Image.open(path)).astype(int)


def test_out_may_name_the_one_file(files):
    run("detect", "a.png", *files, "--out", "o/result.png", *BARE)
    assert os.listdir("o") == ["result.png"] and (read("o/result.png") == read("a.png")).all()
    run("detect", write_video("a.mp4", 3), *files, "--out", "result.mp4")
    assert Path("result.mp4").is_file()
    for arguments, status, words in [
        (["a.png", "a.mp4", "--out", "b.png"], 2, "one file, for 2 sources"),
        (["a.mp4", "--out", "b.png"], 2, "into an .mp4 file"),
        (["a.png", "--out", "b.mp4"], 2, "into an image file"),
        (["a.png", "--out", "a.png"], 1, "one of the files being read"),
    ]:
        assert words in run("detect", *arguments, *files, status=status).stderr


def test_blur_hides_its_classes_even_if_they_are_not_reported(files):
    options = "--blur", "red", "--classes", "green", "--out", "b.png"
    assert "red" not in run("detect", "a.png", *files, *options, *BARE).stdout
    before, after = read("a.png"), read("b.png")
    assert np.ptp(after[16:24, 8:16, 2]) <= 1
    after[16:24, 8:16] = before[16:24, 8:16]
    assert (after == before).all()
    blurred = darkpy.load(*files).detect("a.png").filter("red").blur()
    assert (np.asarray(blurred) == read("b.png")).all()


def test_a_tracked_video_is_blurred_from_its_first_frame(files):
    video = write_video("a.mp4", [np.uint8(read("a.png") // [1, 1, 2])] * 4)
    run("detect", video, *files, "--blur", "all", "--track", "--out", "b.mp4", *BARE)
    with av.open("b.mp4") as file:
        brightness = next(file.decode(video=0)).to_ndarray(format="gray").astype(int)
    stripes = np.abs(np.diff(brightness[17:23], axis=0))
    assert stripes[:, 42:46].mean() < stripes[:, 26:30].mean() / 2


def test_crops_are_filed_by_class(files, tmp_path):
    write_detector(tmp_path, "../red\ngreen\n")
    run("detect", "a.png", write_video("v.mp4", 2), *files, "--save-crops", "--json", "--out", "o")
    crops = sorted(Path("o/crops").rglob("*.jpg"))
    assert [(path.parent.name, path.stem[:-2]) for path in crops] == [
        *[("_red", "a"), ("green", "a"), ("green", "v_000001"), ("green", "v_000002")]
    ]
    assert read(crops[0]).shape == (8, 8, 3) and read(crops[0])[..., RED].min() > 200
    (crop,) = darkpy.load(*files).detect("a.png", classes=GREEN).crops()
    assert (np.asarray(crop) == read("a.png")[16:24, 40:48]).all()


def test_json_has_pixel_boxes_clipped_to_the_image(files, tmp_path):
    write_detector(tmp_path, cfg=CFG.replace("anchors=8,8", "anchors=60,8"))
    (entry,) = json.loads(run("detect", "a.png", *files, "--classes", "red", "--json").stdout)
    (red,) = entry["objects"]
    assert red["box"] == {"left": 0, "top": 16, "right": 42, "bottom": 24}
    assert red["relative_coordinates"]["width"] == 60 / 64 and entry["width"] == 64


def detections(*rows):
    rows = np.array(rows, np.float32)
    return Detections(rows[:, :4], rows[:, 4], np.int64(rows[:, 5]), (400, 400), ["aaa", "bbb"])


def test_labels_do_not_hide_each_other_and_lines_have_their_width():
    black = np.zeros((400, 400, 3), np.uint8)
    found = detections((0.5, 0.5, 0.5, 0.5, 0.9, 0), (0.5, 0.5, 0.5, 0.5, 0.8, 1))

    def painted(part):
        return np.asarray(part.draw(black, line_width=0)).any(2).sum()

    assert painted(found) == painted(found[0]) + painted(found[1]) > 0
    outline = np.asarray(found.draw(black, line_width=7, labels=False))
    assert outline[:, 200].any(1).sum() == 14


def test_an_object_has_one_name_if_the_cfg_or_the_user_asks(files, tmp_path):
    yellow = scene((8, 16, RED), (8, 16, GREEN))
    yellow[..., RED] //= 2
    yellow[..., RED] += yellow[..., RED] // 5
    Image.fromarray(yellow).save("y.png")
    model = darkpy.load(*files)
    assert model.detect(yellow).names == ["green", "red"]
    assert model.detect(yellow, across_classes=True).names == ["green"]
    assert "1 object" in run("detect", "y.png", *files, "--across-classes").stdout

    write_detector(tmp_path, cfg=CFG.replace("[net]", "[net] one_name_each=1"))
    model = darkpy.load(*files)
    assert model.detect(yellow).names == ["green"] and not model.detect(yellow, classes="red")
    assert next(darkpy.watch(model, write_video("y.mp4", [yellow]))).found.names == ["green"]
    assert "1 object" in run("detect", "y.png", *files).stdout
    assert "2 objects" in run("detect", "y.png", *files, "--within-classes").stdout
    assert "red: " in run("detector", "test", "m.data", *files, "y.png").stdout

    Path("y.txt").write_text("0 0.1875 0.625 0.125 0.25\n")
    Path("list.txt").write_text("y.png\n")
    Path("y.data").write_text("valid=list.txt\nnames=m.names\n")
    assert json.loads(run("test", "y.data", *files, "--json").stdout)["map50"] >= 0.5


def test_a_rider_keeps_the_horse():
    found = detections((0.5, 0.4, 0.4, 0.6, 0.9, 0), (0.5, 0.6, 0.4, 0.6, 0.8, 1))
    assert len(found.one_name_each()) == 2


def test_the_bundled_detector_gives_the_dog_one_name(shared):
    found = darkpy.load().detect(shared / "data/images/dog.png", thresh=0.1)
    assert len(np.unique(found.relative, axis=0)) == len(found) and "dog" in found.names
