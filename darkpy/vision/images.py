"""Whatever a user calls an image, as uint8 [height, width, channels]."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from darkpy import limits
from darkpy.errors import DarkpyError, ImageError, LimitError
from darkpy.formats.files import PathLike, admit_input, reason
from darkpy.vision.depths import eight_bits

Pixels = NDArray[np.uint8]
ImageLike = PathLike | Image.Image | Pixels | bytes | bytearray | memoryview | IO[bytes]

FORMATS = "JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF"
SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".mpo",
    ".png",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
    ".avif",
    ".webp",
    ".tif",
    ".tiff",
}


def read_image(
    source: ImageLike, channels: int = 3, bgr: bool = False, at_least: tuple[int, int] | None = None
) -> Pixels:
    """Upright, contiguous, and RGB or grey. `bgr` describes an array's channel order.

    Given `at_least`, a width and a height, a JPEG file may be decoded at down to an eighth of its
    size, which is faster.
    """
    if channels not in (1, 3):
        raise ImageError(
            f"the network takes {channels} channels, and images have 1 or 3; call forward"
        )
    if isinstance(source, np.ndarray):
        return _from_array(source, channels, bgr)
    if isinstance(source, Image.Image):
        with _naming_faults("the image"):
            return _from_pillow(source, channels, "the image")
    name = str(source) if isinstance(source, str | os.PathLike) else "the image's data"
    # Pillow imports all its decoders, in 25 ms, if it tries another before the file's own.
    formats = sorted(FORMATS, key=lambda kind: not name.upper().endswith(f".{kind}"))
    with _naming_faults(name), _opened(source) as file, Image.open(file, formats=formats) as image:
        if at_least and image.format in ("JPEG", "MPO"):
            require_size(*image.size, name)
            on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            image.draft(None, at_least[::-1] if on_its_side else at_least)
        return _from_pillow(image, channels, name)


def _opened(source: Any) -> contextlib.AbstractContextManager[Any]:
    """What Pillow opens. Given a path, it imports only the one decoder that the ending suggests."""
    if isinstance(source, str | os.PathLike):
        admit_input(source, ImageError)
        return contextlib.nullcontext(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        return contextlib.nullcontext(source)
    raise ImageError(
        "expected a path, a Pillow image, a uint8 array, or an image file's bytes or binary file "
        f"object, not {type(source).__name__}"
    )


class Geometry(NamedTuple):
    size: tuple[int, int]  # (width, height), upright
    orientation: int  # EXIF's

    def upright(self, points: NDArray[Any]) -> NDArray[Any]:
        """[..., (x, y)] in fractions, from an image that is stored on its side."""
        mirrored = {6: (1, 0), 7: (1, 1), 8: (0, 1)}.get(self.orientation, (0, 0))
        turned = points[..., ::-1] if self.orientation > 4 else points
        return np.where(mirrored, 1 - turned, turned)


def read_geometry(path: PathLike) -> Geometry:
    """From the file's header alone."""
    admit_input(path, ImageError)
    with _naming_faults(str(path)), Image.open(path, formats=FORMATS) as image:
        require_size(*image.size, str(path))
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        on_its_side = 4 < orientation < 9 and image.format != "TIFF"  # Pillow turns a TIFF's size
        return Geometry(image.size[::-1] if on_its_side else image.size, orientation)


@contextlib.contextmanager
def _naming_faults(name: str) -> Iterator[None]:
    try:
        yield
    except DarkpyError:
        raise
    except Image.DecompressionBombError:
        raise LimitError(f"{name}: more than {limits.IMAGE_PIXELS:,} pixels; shrink it") from None
    except UnidentifiedImageError:
        raise ImageError(f"{name}: not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as problem:  # Pillow's decoders raise many kinds on damaged files
        raise ImageError(f"{name}: cannot be read: {reason(problem)}") from None


def require_size(width: int, height: int, name: str) -> None:
    if width * height == 0:
        raise ImageError(f"{name} has no pixels")
    if width * height > limits.IMAGE_PIXELS:
        raise LimitError(
            f"{name}: {width}x{height} is more than {limits.IMAGE_PIXELS:,} pixels; shrink it"
        )


def _from_pillow(image: Image.Image, channels: int, name: str) -> Pixels:
    require_size(*image.size, name)
    reduced = eight_bits(image, name)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    image = reduced
    if orientation != 1:
        from PIL import ImageOps  # slow to import, and most images are upright

        image.getexif()[ExifTags.Base.Orientation] = orientation
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ImageError(
            f"{name}: its pixels are floats of unknown range; save it with 8 or 16 bits"
        )
    if image.mode == "P":
        image = image.convert("RGBA")
    mode = "RGB" if channels == 3 else "L"
    return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(
        image.height, image.width, channels
    )


def _from_array(array: NDArray[Any], channels: int, bgr: bool) -> Pixels:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise ImageError(
            f"expected a uint8 array [height, width] or [height, width, 1, 3 or 4 channels], "
            f"not {array.dtype} {list(array.shape)}"
        )
    require_size(pixels.shape[1], pixels.shape[0], "the array")
    if pixels.shape[2] == channels and not (bgr and channels == 3):
        return np.ascontiguousarray(pixels)
    raw_mode = {1: "L", 3: "BGR" if bgr else "RGB", 4: "BGRX" if bgr else "RGBX"}[pixels.shape[2]]
    mode, size = "L" if raw_mode == "L" else "RGB", (pixels.shape[1], pixels.shape[0])
    image = Image.frombytes(mode, size, np.ascontiguousarray(pixels).data, "raw", raw_mode)
    return _from_pillow(image, channels, "the array")
