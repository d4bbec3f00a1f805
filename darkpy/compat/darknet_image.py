"""darknet.py's IMAGE, and the functions that make one."""

import ctypes as ct
import os
from ctypes import POINTER, c_char_p, c_float, c_int
from typing import Any

import numpy as np

from darkpy.errors import ImageError
from darkpy.graph.ops import Array
from darkpy.vision import resize
from darkpy.vision.images import Pixels, read_image, require_size

AnyPath = str | bytes | os.PathLike[str]


class IMAGE(ct.Structure):
    """Planes of floats from 0 to 1."""

    _fields_ = ("w", c_int), ("h", c_int), ("c", c_int), ("data", POINTER(c_float))

    def planes(self, images: int = 1) -> Array:
        if not self.data or min(self.w, self.h, self.c) < 1:
            raise ImageError("the IMAGE is empty; make one with make_image or load_image")
        return np.ctypeslib.as_array(self.data, (images * self.c, self.h, self.w))

    def pixels(self) -> Pixels:
        rounded = np.rint(self.planes() * 255).clip(0, 255).astype(np.uint8)
        return np.ascontiguousarray(rounded.transpose(1, 2, 0))


def array_to_image(arr: Any) -> tuple[IMAGE, Array]:
    """From [height, width, channels] of 0 to 255. The array returned is the image's own memory."""
    height, width, channels = np.shape(arr)
    image = make_image(width, height, channels)
    np.divide(np.transpose(arr, (2, 0, 1)), np.float32(255), out=image.planes())
    return image, image.planes().reshape(-1)


def make_image(w: int, h: int, c: int) -> IMAGE:
    require_size(max(w, 0), max(h, 0), "the image")
    return IMAGE(w, h, c, (c_float * (w * h * c))())  # the structure keeps its array alive


def copy_image_from_bytes(image: IMAGE, data: Any) -> None:
    """`data` is interleaved bytes, or their address as a c_char_p."""
    size = image.w * image.h * image.c
    pixels = np.frombuffer(ct.string_at(data, size) if type(data) is c_char_p else data, np.uint8)
    if len(pixels) != size:
        raise ImageError(
            f"a {image.w}x{image.h}x{image.c} image takes {size} bytes, not {len(pixels)}"
        )
    resize.stretch(image.planes(), pixels.reshape(image.h, image.w, image.c))


def load_image(path: AnyPath, w: int = 0, h: int = 0) -> IMAGE:
    pixels = read_image(os.fsdecode(path))
    w, h = (w, h) if w and h else (pixels.shape[1], pixels.shape[0])
    image = make_image(w, h, 3)
    resize.stretch(image.planes(), pixels)
    return image


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    boxed = make_image(w, h, image.c)
    resize.letterbox(boxed.planes(), image.pixels())
    return boxed


def rgbgr_image(image: IMAGE) -> None:
    image.planes()[:] = image.planes()[::-1]
