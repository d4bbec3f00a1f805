"""Draw detections on their image."""

import colorsys
import functools

from PIL import Image, ImageDraw, ImageFont

from darkpy.vision.detections import Detections
from darkpy.vision.images import Pixels


def class_colour(class_id: int) -> tuple[int, ...]:
    """Light enough for black text. Steps of the golden ratio keep neighbours' hues apart."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + class_id * 0.618) % 1, 0.6, 1)
    )


@functools.lru_cache(maxsize=16)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def draw(pixels: Pixels, found: Detections) -> Image.Image:
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2))
    pen = ImageDraw.Draw(picture)
    size = max(11, sum(picture.size) // 80)
    font, margin = _font(size), max(1, size // 7)
    boxes = found.xyxy.clip(0, [picture.width - 1, picture.height - 1] * 2).tolist()
    rows = zip(boxes, found.class_id.tolist(), found.names, found.confidence, strict=True)
    for (x0, y0, x1, y1), class_id, name, score in reversed(list(rows)):  # the best on top
        (left, right), (top, bottom) = sorted((x0, x1)), sorted((y0, y1))
        colour, label = class_colour(class_id), f"{name} {score:.0%}"
        pen.rectangle((left, top, right, bottom), outline=colour, width=margin)
        width, height = pen.textlength(label, font) + 2 * margin, size + 2 * margin
        x, y = max(0, min(left, picture.width - width)), top - height if top >= height else top
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + margin, y), label, fill="black", font=font)
    return picture
