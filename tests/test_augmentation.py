"""Boxes must stay on their objects, whatever is done to the pixels."""

import contextlib

import numpy as np
import pytest
from helpers import network_from
from PIL import Image

from darkpy.jit.memory import allocate
from darkpy.training.datasets import Dataset
from darkpy.training.loader import Loader
from darkpy.training.settings import read_settings
from darkpy.vision import crop
from darkpy.vision.boxes import to_corners

pytestmark = pytest.mark.usefixtures("checked")
HEAD = " [conv] filters=6 [yolo] classes=1 anchors=9,9 jitter=.3 "


def batches(network, dataset, count, threads=2):
    with contextlib.closing(Loader(dataset, read_settings(network), 0, threads)) as loader:
        for number in range(count):
            yield loader.get(number, network, network)


@pytest.fixture
def red_block(tmp_path):
    pixels = np.zeros((150, 200, 3), np.uint8)
    pixels[30:75, 110:170, 0] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    return Dataset([tmp_path / "a.png"], [np.array([[0.7, 0.35, 0.3, 0.3, 0]], np.float32)])


def covered(truth, shape, margin):
    mask = np.zeros(shape, bool)
    for left, top, right, bottom in (
        to_corners(truth) * (shape[::-1] * 2) + np.array([-1, -1, 1, 1]) * margin
    ):
        mask[
            max(0, round(top)) : max(0, round(bottom)), max(0, round(left)) : max(0, round(right))
        ] = True
    return mask


@pytest.mark.parametrize(
    ("text", "lineage"),
    [(HEAD, None), ("mosaic=1" + HEAD + "resize=1.5", None), (HEAD, "pjreddie"),
     ("letter_box=1 mosaic=1" + HEAD, None),
     ("flip=0 [crop] crop_width=70 crop_height=50 flip=1 noadjust=1" + HEAD, None)],
)  # fmt: skip
def test_boxes_follow_the_pixels(red_block, text, lineage):
    network = network_from("[net] batch=8 width=96 height=64 channels=3 " + text, lineage)
    centres = []
    for batch in batches(network, red_block, 8):
        for image, truth, draw in zip(batch.images, batch.truths, batch.crop_draws, strict=True):
            if network.crop:
                whole, image = image, np.empty((3, 50, 70), np.float32)
                crop.CROP(image, whole, allocate(whole.size).reshape(whole.shape), draw, 0)
            red = image[0] - image[1] > 0.5
            assert red[covered(truth, red.shape, -1)].all()
            stray = red & ~covered(truth, red.shape, 1)  # slivers under a pixel wide lose their box
            assert not (stray[1:, 1:] & stray[:-1, :-1]).any()
            centres += truth[:, 0].tolist()
    assert 0.25 < np.mean(np.array(centres) < 0.5) < 0.75  # flipped about half the time


def test_a_turned_box_encloses_its_object():
    layer, rng = crop.Crop((64, 96), (60, 80), True, 40, 1, 1, 0), np.random.default_rng(0)
    image, out = np.zeros((1, 64, 96), np.float32), np.empty((1, 60, 80), np.float32)
    image[0, 24:40, 36:66] = 1
    for _ in range(20):
        crop.CROP(out, image, allocate(image.size).reshape(image.shape), draw := layer.draw(rng), 0)
        y, x = np.nonzero(out[0] > 0.3)
        moved = layer.move(np.array([[36 / 96, 24 / 64, 66 / 96, 40 / 64]]), draw)[0] * (
            80,
            60,
            80,
            60,
        )
        np.testing.assert_allclose(moved, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1.2)


def test_classifier_targets_follow_area(tmp_path):
    for level in 0, 1:
        Image.new("L", (40, 40), 255 * level).save(tmp_path / f"{level}.png")
    network = network_from(
        "[net] batch=16 width=20 height=20 channels=1 min_crop=30 mosaic=1 [conn] output=2 "
        "[softmax]"
    )
    for batch in batches(network, Dataset([tmp_path / "0.png", tmp_path / "1.png"], [0, 1]), 2):
        shares = np.array(batch.truths)[:, 1]
        np.testing.assert_allclose(batch.images.mean((1, 2, 3)), shares, atol=0.01)
        assert ((shares > 0.01) & (shares < 0.99)).any()


def test_a_classifier_with_no_augmentation_sees_the_image_or_its_mirror(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(20, 20), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    network = network_from(
        "[net] batch=16 width=20 height=20 channels=1 max_crop=20 [conn] output=2 [softmax]"
    )
    (images,) = (
        (255 * batch.images).round()
        for batch in batches(network, Dataset([tmp_path / "a.png"], [0]), 1)
    )
    assert {image.astype(np.uint8).tobytes() for image in images} == {
        pixels.tobytes(),
        pixels[:, ::-1].tobytes(),
    }


def test_samples_do_not_depend_on_threads(red_block):
    network = network_from("[net] batch=5 width=96 height=96 channels=3 mosaic=1 hue=.1" + HEAD)
    one, three = (
        [b.images.copy() for b in batches(network, red_block, 3, threads)] for threads in (1, 3)
    )
    np.testing.assert_array_equal(one, three)
