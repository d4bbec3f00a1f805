"""Polygons and keypoints in label files, and which file belongs to an image."""

import numpy as np
import pytest
from helpers import AWKWARD

from darkpy.formats.labels import find_label, read_labels


def test_a_polygon_gives_its_extent():
    labels = read_labels(AWKWARD / "labels/polygon.txt", 2, faults := [])
    np.testing.assert_allclose(labels.boxes, [[0.245, 0.31, 0.33, 0.38, 0]], 1e-6)
    assert (labels.polygons, faults) == (1, [])


@pytest.mark.parametrize(
    ("rest", "stated"), [(".9 .9 2 .1 .9 1", 0), (".9 .9 1", 0), (".9 .9 .1 .9", 4)]
)
def test_keypoints_are_not_taken_for_a_polygon(tmp_path, rest, stated):
    (tmp_path / "a.txt").write_text(f"1 .5 .4 .2 .1 {rest}")
    labels = read_labels(tmp_path / "a.txt", 2, [], keypoint_values=stated)
    np.testing.assert_allclose(labels.boxes, [[0.5, 0.4, 0.2, 0.1, 1]], 1e-6)


def test_only_folders_are_renamed_to_find_a_label(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.txt").touch()
    (tmp_path / "my_labels").mkdir()
    (tmp_path / "my_labels/raw.txt").touch()
    assert find_label("images.jpg") is None
    assert find_label("my_images/raw.jpg").as_posix() == "my_labels/raw.txt"
