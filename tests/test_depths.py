"""Images of more than 8 bits a sample."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from darkpy.vision.images import read_geometry, read_image

COLOUR = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = COLOUR[..., :1]


def write_png(path, samples, significant=None):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    height, width, channels = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    stated = chunk(b"sBIT", bytes([significant] * channels)) if significant else b""
    data = chunk(b"IHDR", header) + stated + chunk(b"IDAT", zlib.compress(rows))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + data + chunk(b"IEND", b""))
    return path


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(("used", "stated"), [(10, 10), (12, 12), (16, 12), (16, None)])
def test_a_png_is_read_at_its_stated_depth(tmp_path, caplog, channels, used, stated):
    pixels = GREY if channels < 3 else COLOUR
    samples = np.dstack([pixels, GREY])[..., :channels].astype(int) << (used - 8)
    path = write_png(tmp_path / "a.png", samples, stated)
    np.testing.assert_array_equal(read_image(path, pixels.shape[2]), pixels)
    assert not caplog.text


@pytest.mark.parametrize(("kind", "tag", "bits"), [("uint16", 281, 12), ("int32", 281, 8)])
def test_a_tiff_is_read_up_to_its_stated_largest_value(tmp_path, kind, tag, bits):
    image = Image.fromarray(GREY[..., 0].astype(kind) << (bits - 8))
    image.save(tmp_path / "a.tif", tiffinfo={tag: 2**bits - 1})
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", 1), GREY)


def test_all_32_bits_are_read(tmp_path):
    Image.fromarray(GREY[..., 0].astype(np.int32) << 23).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", 1), GREY)


@pytest.mark.parametrize(
    ("name", "samples", "bits"),
    [
        ("a.png", GREY.astype(np.uint16) << 2, 10),
        ("a.png", COLOUR.astype(np.uint16) << 4, 12),
        ("a.tif", COLOUR.astype(np.uint16) << 2, 10),
        ("a.tif", GREY.astype(np.int32), 8),
    ],
)
def test_a_nearly_black_image_that_states_no_depth_is_named(tmp_path, caplog, name, samples, bits):
    cv2.imwrite(tmp_path / name, samples)
    read_image(tmp_path / name), read_image(tmp_path / name)
    assert caplog.text.count(f"{name} is nearly black: its values use only {bits} of") == 1


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_turned_image_is_upright_at_any_depth(tmp_path, name, bits):
    exif = Image.Exif()
    exif[274] = 6
    stored = np.rot90(GREY[..., 0]).astype(f"uint{bits}") << (bits - 8)
    Image.fromarray(stored).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / name, 1), GREY)
    assert read_geometry(tmp_path / name) == ((8, 6), 6)
