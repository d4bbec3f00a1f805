"""Draw detections on their image."""

import colorsys
import functools
import importlib.util
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from darkpy.errors import DarkpyError
from darkpy.formats.files import PathLike, make_folder, reason
from darkpy.vision.images import Pixels

if TYPE_CHECKING:
    from darkpy.vision.detections import Detections

DEJAVU = "mpl-data/fonts/ttf/DejaVuSans.ttf"
LONGEST_NAME = 80
_TYPESETTING = threading.Lock()


def class_colour(class_id: int) -> tuple[int, ...]:
    """Light enough for black text. Steps of the golden ratio keep neighbours' hues apart."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + class_id * 0.618) % 1, 0.6, 1)
    )


@functools.lru_cache(maxsize=16)
def _font(path: str | None, size: int) -> ImageFont.FreeTypeFont:
    """By default Matplotlib's DejaVu Sans, found without the wait for importing Matplotlib."""
    package = importlib.util.find_spec("matplotlib")
    assert package and package.origin
    try:
        return ImageFont.truetype(path or Path(package.origin).parent / DEJAVU, size)
    except OSError:
        raise DarkpyError(f"{path}: not a font; give a .ttf or .otf file") from None


@functools.lru_cache(maxsize=256)
def _tag(text: str, colour: tuple[int, ...], font_path: str | None, size: int) -> Image.Image:
    with _TYPESETTING:  # a FreeType face is for one thread at a time
        font, margin = _font(font_path, size), max(1, size // 7)
        extent = round(font.getlength(text)) + 2 * margin, sum(font.getmetrics())
        tag = Image.new("RGB", extent, colour)
        ImageDraw.Draw(tag).text((margin, 0), text, "black" if sum(colour) > 300 else "white", font)
    return tag


def draw(
    pixels: Pixels, found: Detections, font: PathLike | None = None, scores: bool = True,
    colour_of: Callable[[int], tuple[int, ...]] = class_colour,
) -> Image.Image:  # fmt: skip
    """Lines and labels grow with the picture."""
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2))
    pen, size = ImageDraw.Draw(picture), max(11, sum(picture.size) // 80)
    boxes = np.nan_to_num(found.xyxy).clip(0, [picture.width - 1, picture.height - 1] * 2)
    corners = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4).round().astype(int).tolist()
    rows = list(zip(corners, found.class_id.tolist(), found.names, found.confidence, strict=True))
    for box, class_id, _, _ in reversed(rows):
        pen.rectangle(box, outline=colour_of(class_id), width=max(1, size // 6))
    for (left, top, _, _), class_id, name, score in reversed(rows):  # the best on top
        text = " ".join(name.split())[:LONGEST_NAME] + f" {score:.0%}" * scores
        tag = _tag(text, colour_of(class_id), str(font) if font else None, size)
        x = max(0, min(left, picture.width - tag.width))
        picture.paste(tag, (x, top - tag.height if top >= tag.height else top))
    return picture


def sheet(pictures: list[Image.Image], columns: int = 4, gap: int = 4) -> Image.Image:
    width, height = (side + gap for side in pictures[0].size)
    rows = -(-len(pictures) // columns)
    whole = Image.new("RGB", (columns * width - gap, rows * height - gap), "white")
    for index, picture in enumerate(pictures):
        whole.paste(picture, (index % columns * width, index // columns * height))
    return whole


def save(picture: Image.Image, path: Path) -> None:
    make_folder(path.parent)
    try:
        picture.save(path, quality=90)
    except OSError as problem:
        raise DarkpyError(f"{path}: cannot be written: {reason(problem)}; use --out") from None
