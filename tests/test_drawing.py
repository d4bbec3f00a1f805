"""Drawings, and names as a mask."""

import json
import os
import signal
import threading

import numpy as np
import pytest
from PIL import Image, ImageFont
from scenes import CFG, GREEN, RED, run, scene, write_detector

import darkpy
from darkpy.compat import darknet


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_detector(tmp_path)


def test_names_make_a_mask_and_are_still_a_list(files):
    found = darkpy.load(*files).detect(scene((8, 16, RED), (40, 16, GREEN), (56, 0, GREEN)))
    assert found[found.names == "green"].names == ["green", "green"]
    assert found[found.names != "green"].names == ["red"] and found.names != ["red"]
    assert len(found[(found.names == "red") & (found.confidence > 0.5)]) == 1
    assert not found[:0][found[:0].names == "red"] and isinstance(found.names, list)
    assert sorted(json.loads(json.dumps(found.names))) == ["green", "green", "red"]


def test_the_older_detect_image_takes_metadata(files):
    Image.fromarray(scene((40, 16, GREEN))).save("a.png")
    net, meta = darknet.load_net_custom(*map(bytes, files), 0, 1), darknet.load_meta(b"m.data")
    found = darknet.detect_image(net, meta, darknet.load_image(b"a.png", 0, 0))
    assert found == [(b"green", pytest.approx(1, abs=0.01), (44, 20, 8, 8))]


def test_a_one_channel_networks_picture_is_in_colour(files, tmp_path):
    write_detector(tmp_path, cfg=CFG.replace("channels=3", "channels=1"))
    Image.new("RGB", (64, 32), "blue").save("a.png")
    run("detector", "test", "m.data", *files, "a.png")
    np.testing.assert_allclose(Image.open("predictions.jpg").getpixel((9, 9)), (0, 0, 255), atol=3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_draws_though_another_thread_was_drawing_at_the_fork(files, monkeypatch):
    found = darkpy.load(*files, names=["unseen", "before"]).detect(scene((8, 16, RED)))
    inside, forked, measure = threading.Event(), threading.Event(), ImageFont.FreeTypeFont.getlength

    def pausing(font, *arguments):
        if not inside.is_set():
            inside.set(), forked.wait()
        return measure(font, *arguments)

    monkeypatch.setattr(ImageFont.FreeTypeFont, "getlength", pausing)
    threading.Thread(target=found.draw).start()
    assert inside.wait(30)
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            found.draw()
            os._exit(0)
        finally:
            os._exit(1)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
