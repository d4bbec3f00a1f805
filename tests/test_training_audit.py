"""Boxes and images that would drop out of training, or flatter its score, are counted aloud."""

import shutil

import numpy as np
import pytest
from helpers import network_from

from darkpy.formats.data import DataFile, read_list
from darkpy.training import audit
from darkpy.training.datasets import Dataset

NET = "[net] width=64 height=64 channels=3 [max] stride=8 size=8 "
ANCHORS = " classes=1 num=3 anchors=4,4,16,16,40,40 "


def detector(keys, filters=12):
    return network_from(f"{NET} [conv] filters={filters} activation=linear [yolo] {ANCHORS} {keys}")


def squares(*sides):
    """Each in a cell of its own."""
    places = (np.arange(len(sides)) + 0.5) / 8
    return np.float32([[x, 0.5, s / 64, s / 64, 0] for x, s in zip(places, sides, strict=True)])


def notices(network, *truths):
    return " ".join(audit.box_notices(network, Dataset([], list(truths))))


@pytest.mark.parametrize("keys", ["", "iou_thresh=.2", "iou_thresh=.1 iou_thresh_kind=giou"])
def test_untaken_boxes_are_those_that_the_loss_ignores(keys):
    network, rng = detector("mask=1,2 " + keys), np.random.default_rng(0)
    boxes = np.float32([[0.5, 0.5, *rng.uniform(0.03, 0.3, 2), 0] for _ in range(60)])
    raw, delta = np.zeros((2, 1, 8, 8, 12), np.float32)
    ignored = []
    for box in boxes:
        network.heads[0].loss(delta, raw, [box[None]], 0)
        ignored.append(not (delta[..., 4::6] > 0).any())
    assert audit.untaken(network, boxes).tolist() == ignored and 0 < sum(ignored) < 60


def test_each_way_of_losing_boxes_is_counted():
    whole = detector("", filters=18)
    assert notices(whole, squares(4, 16, 40)) == ""
    text = notices(detector("mask=1,2"), squares(4, 16), squares(5, 40, 40))
    assert "2 of the 5 training boxes (40%) teach nothing, because no head takes them" in text
    assert "1 of the 2 training boxes (50%) are dropped, because they are under a pixel" in notices(
        whole, squares(0.5, 16)
    )
    text = notices(detector("max=2", filters=18), squares(4, 4, 4, 4, 4), squares(4))
    assert "3 of the 6 training boxes (50%) are dropped" in text and "max=2" in text
    text = notices(whole, np.concatenate([squares(16), squares(17, 16)]), squares(16))
    assert "2 of the 4 training boxes (50%) share their cell and anchor" in text


def test_shared_images_are_found_by_content(tmp_path):
    paths = {name: tmp_path / name for name in ("a", "b", "copy", "other start", "longer")}
    paths["a"].write_bytes(b"a" + bytes(20_000))
    paths["b"].write_bytes(b"b")
    shutil.copy(paths["a"], paths["copy"])
    paths["other start"].write_bytes(b"x" + bytes(20_000))
    paths["longer"].write_bytes(b"a" + bytes(20_001))
    a, b, copy, *others = paths.values()
    assert audit.shared_images([a, b], [copy, *others, b]) == [(copy, a), (b, b)]


def test_a_path_that_is_in_two_places_is_told(tmp_path, monkeypatch, caplog):
    for name in "ab":
        (tmp_path / name / "backup").mkdir(parents=True)
        for file, text in ("x.data", "valid = v.txt"), ("v.txt", "1.jpg\n2.jpg"), ("1.jpg", name):
            (tmp_path / name / file).write_text(text)
    monkeypatch.chdir(tmp_path / "a")
    own = DataFile(tmp_path / "a/x.data")
    read_list(own.file("valid"), own.path, [])
    own.backup()
    assert not caplog.messages
    other = DataFile(tmp_path / "b/x.data")
    read_list(other.file("valid"), other.path, [])
    other.file("valid")
    other.backup()
    for message, name in zip(caplog.messages, ("v.txt", "1.jpg", "backup"), strict=True):
        assert f"taking {tmp_path / 'a' / name}, not {tmp_path / 'b' / name}" in message


def test_unknown_data_keys_are_reported(tmp_path, caplog):
    DataFile(tmp_path / "x.data", ["vaild = v.txt", "savelast = 5", "colour = red"])
    assert [message.split(": ", 1)[1] for message in caplog.messages] == [
        'vaild has no effect; did you mean "valid"?',
        "colour has no effect",
    ]
