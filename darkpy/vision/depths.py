"""Reduce images of more than 8 bits a sample to bytes.

Cameras often put 10 or 12 bits of data into samples of 16. Read at the samples' depth, such an
image is nearly black.
"""

import logging
import os
import re
from collections import defaultdict
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

DARK_BITS = 2  # with so many of the top bits unused, no pixel passes a quarter of white
NOTICES_IN_A_FOLDER = 10
TIFF_LARGEST_SAMPLE = ExifTags.Base.MaxSampleValue, ExifTags.Base.SMaxSampleValue

log = logging.getLogger("darkpy")
_noticed: defaultdict[str, set[str]] = defaultdict(set)  # the dark images named, by folder


def eight_bits(image: Image.Image, name: str) -> Image.Image:
    """`image` itself if its samples are bytes. A colour image must not have been loaded yet."""
    grey = image.mode.startswith("I")
    if not grey and not _has_16_bit_colour(image):
        return image
    file, stated = getattr(image, "fp", None), _stated_depth(image)
    if grey:
        samples = np.asarray(image).clip(0, None).astype(np.uint32)
    else:
        assert file
        if np.asarray(image)[..., :3].max() >> (8 - DARK_BITS) and not stated:
            return image
        samples = _colour_samples(image, file)
    used = int(samples.max()).bit_length()
    depth = 16 if used <= 16 else 31 if used <= 31 else 32
    if stated and used <= stated < depth:  # else the samples were scaled up, as PNG's rules ask
        depth = max(stated, 8)
    elif 0 < used <= depth - DARK_BITS:
        _notice_darkness(name, used, depth)
    return Image.fromarray((samples >> (depth - 8)).astype(np.uint8))


def _raw_mode(tile: Any) -> str:
    """How a piece of the file lays out its samples, such as RGB;16B."""
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _has_16_bit_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "TIFF") else None
    return bool(tiles and re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", _raw_mode(tiles[0])))


def _colour_samples(image: Image.Image, file: IO[bytes]) -> NDArray[Any]:
    """Pillow keeps each sample's high byte. Told the opposite byte order, it gives the low one."""
    samples = np.asarray(image)[..., :3].astype(np.uint32) << 8
    path = getattr(image, "filename", "")  # Pillow closes a file that it opened, once it is read
    if file.closed and not os.path.isfile(path):
        return samples
    again = Image.open(path if file.closed else file, formats=[str(image.format)])
    layout, _, order = _raw_mode(again.tile[0]).partition(";16")
    swapped = "RGBA" if layout == "LA" else f"{layout};16{'L' if order == 'B' else 'B'}"
    again.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in again.tile
    ]
    low_bytes = np.asarray(again)[..., slice(1, 2) if layout == "LA" else slice(3)]
    return np.asarray(samples | low_bytes)


def _stated_depth(image: Image.Image) -> int | None:
    """The bits that the file says are in use, if they are fewer than its samples hold."""
    if tags := getattr(image, "tag_v2", None):
        largest = [int(np.max(tags[tag])) for tag in TIFF_LARGEST_SAMPLE if tag in tags]
        stored = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 16)))
        depth = min([stored, *(value.bit_length() for value in largest)])
        return depth if depth not in (16, 32) else None
    file = getattr(image, "fp", None)
    if image.format != "PNG" or not file:
        return None
    from PIL.PngImagePlugin import ChunkStream

    file.seek(8)  # past the signature
    chunks = ChunkStream(file)
    while (chunk := chunks.read())[0] != b"IDAT":
        kind, start, length = chunk
        if kind == b"sBIT" and length:
            return depth if (depth := file.read(1)[0]) < 16 else None
        file.seek(start + length + 4)  # past the checksum
    return None


def _notice_darkness(name: str, used: int, depth: int) -> None:
    named = _noticed[os.path.dirname(name)]
    if name not in named and len(named) < NOTICES_IN_A_FOLDER:
        named.add(name)
        log.warning(
            "%s is nearly black: its values use only %d of %d bits, and the file states no "
            "other depth; scale it to the full range, or save it with 8 bits",
            *(name, used, depth),
        )
