"""Reading, resizing, colour and the [crop] kernel."""

import colorsys

import cv2
import numpy as np
import pytest
from helpers import AWKWARD
from PIL import Image

import darkpy
from darkpy import DarkpyError, limits
from darkpy.jit.memory import allocate
from darkpy.training.augment import RECOLOUR
from darkpy.vision import crop, resize
from darkpy.vision.images import read_image

IMAGES = AWKWARD / "images"
pytestmark = pytest.mark.usefixtures("checked")


def planes(*shape):
    return allocate(int(np.prod(shape))).reshape(shape)


@pytest.mark.parametrize(
    "name",
    ["exif-rotated.jpg", "cmyk.jpg", "rgba.png", "palette.gif", "png-named.JPG", "photo.webp"],
)
def test_awkward_images_give_the_reference_pixels(name):
    assert (
        np.abs(read_image(IMAGES / name).astype(int) - read_image(IMAGES / "reference.png")).mean()
        < 3
    )


def test_sixteen_bit_grey():
    np.testing.assert_array_equal(
        read_image(IMAGES / "grey16.png"), read_image(IMAGES / "grey8.png")
    )


def test_arrays_and_pillow_images_agree():
    rgb = read_image(IMAGES / "reference.png")
    bgra = np.dstack([rgb[..., ::-1], rgb[..., 0]])
    for channels in 1, 3:
        expected = read_image(Image.fromarray(rgb), channels)
        for array, bgr in (
            (rgb, False),
            (np.asfortranarray(rgb), False),
            (rgb[..., ::-1], True),
            (bgra, True),
        ):
            np.testing.assert_array_equal(read_image(array, channels, bgr), expected)


@pytest.mark.parametrize(
    "image",
    [IMAGES / "truncated.jpg", AWKWARD / "cfg/clean.cfg", IMAGES, None, np.zeros((4, 4, 3)),
     np.zeros((0, 4, 3), np.uint8), np.zeros((3, 8, 8), np.uint8)],
)  # fmt: skip
def test_what_is_not_an_image_is_refused(image):
    with pytest.raises(DarkpyError):
        read_image(image)


def test_an_image_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 1000)
    with pytest.raises(DarkpyError, match="96x64 is more than 1,000 pixels"):
        read_image(IMAGES / "reference.png")


@pytest.mark.parametrize("letterbox", [False, True])
def test_extreme_shapes_run(letterbox):
    model = darkpy.load(AWKWARD / "cfg/clean.cfg", AWKWARD / "weights/clean.weights")
    images = [
        IMAGES / "one-pixel.png",
        np.zeros((1, 5000), np.uint8),
        np.zeros((5000, 1), np.uint8),
    ]
    for found in model.detect(images, thresh=0, letterbox=letterbox):
        assert len(found) and np.isfinite(found.xyxy).all()


@pytest.mark.parametrize(
    ("source", "size"), [((7, 5), (19, 33)), ((240, 31), (416, 8)), ((1, 9), (3, 1))]
)
def test_stretch_aligns_corners(source, size):
    pixels = np.random.default_rng(0).integers(256, size=(*source, 3), dtype=np.uint8)
    expected = pixels.transpose(2, 0, 1) / 255
    for axis in 0, 1:
        at, grid = np.linspace(0, source[axis] - 1, size[axis]), np.arange(source[axis])
        expected = np.apply_along_axis(
            lambda v, a=at, g=grid: np.interp(a, g, v), axis + 1, expected
        )
    resize.stretch(out := planes(3, *size), pixels)
    np.testing.assert_allclose(out, expected, atol=1e-4)


def test_centre_crop_keeps_the_middle():
    pixels = np.random.default_rng(0).integers(256, size=(8, 14, 3), dtype=np.uint8)
    resize.centre_crop(out := planes(3, 8, 8), pixels)
    np.testing.assert_allclose(out, pixels[:, 3:11].transpose(2, 0, 1) / 255, atol=1e-6)


def hsv_reference(image, hue, saturation, exposure):
    def change(rgb):
        h, s, v = colorsys.rgb_to_hsv(*rgb)
        return colorsys.hsv_to_rgb((h + hue) % 1, s * saturation, v * exposure)

    return np.apply_along_axis(change, 0, image.astype(float)).clip(0, 1)


@pytest.mark.parametrize("change", [(0.1, 1.5, 0.7), (-0.4, 0.6, 1.4), (0, 1, 1)])
def test_recolour_matches_hsv(change):
    image = planes(3, 9, 21)
    image[:] = np.random.default_rng(0).integers(5, size=image.shape) / 4  # with greys and ties
    expected = hsv_reference(image, *change)
    RECOLOUR(image, *change)
    np.testing.assert_allclose(image, expected, atol=1e-5)


@pytest.mark.parametrize("adjust", [0, 1])
def test_crop_applies_colour_shift_and_geometry(adjust):
    rng = np.random.default_rng(adjust)
    image = (
        cv2.GaussianBlur(rng.random((30, 40, 3), np.float32), (0, 0), 1).transpose(2, 0, 1).copy()
    )
    draw = crop.Crop((30, 40), (24, 31), True, 30, 1.5, 1.5, 0.4).draw(rng)
    crop.CROP(out := planes(3, 24, 31), image, planes(3, 30, 40), draw, adjust)
    coloured = (
        hsv_reference(image, 0, *draw[6:8]).transpose(1, 2, 0) * (1 + adjust) - adjust + draw[8:]
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    expected = cv2.warpAffine(coloured, draw[:6].reshape(2, 3), (31, 24), flags=flags)
    np.testing.assert_allclose(
        out.transpose(1, 2, 0), expected, atol=0.02
    )  # OpenCV steps by 1/32 pixel
