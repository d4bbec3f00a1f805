"""Blur, or cut out, the part of a picture that each box holds."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from darkpy.vision.images import Pixels

BLUR_CELLS = 5  # along a box's longer side. Only each cell's mean colour is left of it


def blurred(pixels: Pixels, boxes: Iterable[Sequence[int]]) -> Pixels:
    """A copy of the RGB `pixels`. Boxes are from `drawing.whole_pixels`."""
    result = pixels.copy()
    for left, top, right, bottom in boxes:
        size = right - left, bottom - top
        if min(size) > 0:
            across, down = (max(1, min(side // 4, BLUR_CELLS * side // max(size))) for side in size)
            part = Image.fromarray(result[top:bottom, left:right])
            means = part.resize((across, down), Image.Resampling.BOX)
            result[top:bottom, left:right] = np.asarray(
                means.resize(size, Image.Resampling.BILINEAR)
            )
    return result


def cut_out(pixels: Pixels, box: Sequence[int]) -> Image.Image:
    """At least one pixel, even for a box that lies outside."""
    left, top = min(box[0], pixels.shape[1] - 1), min(box[1], pixels.shape[0] - 1)
    return Image.fromarray(pixels[top : max(box[3], top + 1), left : max(box[2], left + 1)])
