"""Outlines as labelling tools describe them, reduced to the boxes around them."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from darkpy.formats.cfg import NUMBER

Corners = tuple[float, float, float, float]  # left, top, right, bottom
Point = Sequence[float]


class Shape(NamedTuple):
    name: str
    corners: Corners
    ignored: bool = False  # a difficult object or a crowd


def number(value: Any, what: str = "a coordinate") -> float:
    """From a JSON number or from text, which may have a decimal comma."""
    if isinstance(value, str) and NUMBER.fullmatch(text := value.strip().replace(",", ".")):
        value = float(text)
    if type(value) not in (int, float) or not abs(value) < 1e15:
        raise ValueError(f"{what} must be a number, not {str(value)[:30]!r}")
    return float(value)


def numbers(record: Any, keys: str) -> list[float]:
    return [number(record[key], key) for key in keys.split()]


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def class_name(value: Any) -> str:
    """On one line, as a names file needs it."""
    text = str(value) if isinstance(value, str | int | float) else ""
    name = unicodedata.normalize("NFC", " ".join(text.replace("\0", "").split()))
    if not name:
        raise ValueError("a class has no name")
    if any(c == "\ufffd" or "\ud800" <= c <= "\udfff" for c in name):
        raise ValueError(f"the class name {name[:60]!a} is not UTF-8; save or rename it as UTF-8")
    return name


def without_case(name: str) -> str:
    """Equal for two spellings of a word. Short names, such as a and A or Co and CO, stay apart."""
    return unicodedata.normalize("NFKC", name).casefold() if len(name) > 2 else name


def extent(points: Iterable[Point]) -> Corners:
    pairs = [(number(x), number(y)) for x, y in points]
    if not pairs:
        raise ValueError("a shape has no points")
    xs, ys = zip(*pairs, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def paired(values: Sequence[Any]) -> list[Point]:
    """From x, y, x, y and so on."""
    return list(zip(values[::2], values[1::2], strict=True))


def from_corner(left: float, top: float, width: float, height: float) -> Corners:
    return left, top, left + width, top + height


def from_centre(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def turned(corners: Corners, degrees: float, pivot: Point | None = None) -> Corners:
    """The box around a rectangle that is turned clockwise, by default about its centre."""
    if not degrees:
        return corners
    left, top, right, bottom = corners
    x0, y0 = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - x0, y - y0) for x in (left, right) for y in (top, bottom)]
    return extent((x0 + x * cos - y * sin, y0 + x * sin + y * cos) for x, y in offsets)


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Corners:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    return from_centre(x, y, width, 2 * math.hypot(radius_x * sin, radius_y * cos))
