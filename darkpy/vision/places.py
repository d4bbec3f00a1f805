"""The lines and zones at which objects are counted."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from darkpy.errors import DarkpyError

type Point = tuple[float, float]
type Coordinates = str | Sequence[Any]  # "0,200,640,200", or those numbers, flat or in pairs

MOST_CORNERS = 1000
FARTHEST = 1e6  # pixels


def _points(given: Coordinates, kind: str) -> list[Point]:
    try:
        words = re.split(r"[\s,;]+", given.strip()) if isinstance(given, str) else given
        points = np.array(words, float).reshape(-1, 2)
    except TypeError, ValueError:
        points = np.empty((0, 2))
    if not 2 <= len(points) <= MOST_CORNERS or not (np.abs(points) < FARTHEST).all():
        raise DarkpyError(
            f"a {kind} is points such as 0,200,640,200 in pixels, or 0,0.5,1,0.5 in fractions of "
            f"the frame, not {str(given)[:80]!r}"
        )
    return [(x, y) for x, y in points.tolist()]


def _in_pixels(points: Sequence[Point], size: tuple[int, int], kind: str) -> list[Point]:
    """They are fractions if none is above 1."""
    array = np.array(points) * (size if np.max(points) <= 1 else 1)
    if (array.min(0) > size).any() or (array.max(0) < 0).any():
        raise DarkpyError(f"a {kind} lies outside the frame, which is {size[0]}x{size[1]} pixels")
    return [(x, y) for x, y in array.tolist()]


def _offset(start: Point, end: Point, point: Point) -> float:
    """How far `point` is to the right of someone who walks from `start` to `end` on the screen."""
    dx, dy = end[0] - start[0], end[1] - start[1]
    return (dx * (point[1] - start[1]) - dy * (point[0] - start[0])) / (math.hypot(dx, dy) or 1)


class Line(NamedTuple):
    start: Point
    end: Point

    @classmethod
    def parse(cls, given: Coordinates) -> Self:
        points = _points(given, "line")
        if len(points) != 2 or points[0] == points[1]:
            raise DarkpyError(f"a line is two different points, X1,Y1,X2,Y2, not {given!r}")
        return cls(*points)

    def in_pixels(self, size: tuple[int, int]) -> Line:
        """Flat lines come to run rightward and steep ones upward, whichever way they were given."""
        start, end = _in_pixels(self, size, "line")
        line = Line(start, end)
        backward = start[0] > end[0] if line.is_flat else start[1] < end[1]
        return Line(end, start) if backward else line

    @property
    def is_flat(self) -> bool:
        return abs(self.end[0] - self.start[0]) >= abs(self.end[1] - self.start[1])

    @property
    def directions(self) -> tuple[str, str]:
        """Toward a negative `depth`, and toward a positive one."""
        return ("up", "down") if self.is_flat else ("left", "right")

    def depth(self, point: Point) -> float:
        return _offset(self.start, self.end, point)

    def event(self, before: Point | None, after: Point) -> str | None:
        """The direction of a step that passes between the line's ends."""
        if before is None or (self.depth(before) > 0) == (self.depth(after) > 0):
            return None
        between = _offset(before, after, self.start) * _offset(before, after, self.end) <= 0
        return self.directions[self.depth(after) > 0] if between else None


class Zone(NamedTuple):
    corners: list[Point]

    @classmethod
    def parse(cls, given: Coordinates) -> Self:
        """Two points are a rectangle's opposite corners."""
        points = _points(given, "zone")
        if len(points) == 2:
            (left, top), (right, bottom) = points
            points = [(left, top), (right, top), (right, bottom), (left, bottom)]
        if np.linalg.matrix_rank(np.subtract(points, points[0])) < 2:
            raise DarkpyError(f"the zone {str(given)[:80]!r} has no area")
        return cls(points)

    def in_pixels(self, size: tuple[int, int]) -> Zone:
        return Zone(_in_pixels(self.corners, size, "zone"))

    def depth(self, point: Point) -> float:
        """The distance to the nearest edge, which is negative outside."""
        (x, y), nearest, inside = point, math.inf, False
        for (x1, y1), (x2, y2) in itertools.pairwise([*self.corners, self.corners[0]]):
            dx, dy = x2 - x1, y2 - y1
            along = min(1, max(0, ((x - x1) * dx + (y - y1) * dy) / (dx * dx + dy * dy or 1)))
            nearest = min(nearest, math.hypot(x - x1 - along * dx, y - y1 - along * dy))
            if (y1 > y) != (y2 > y) and x < x1 + (y - y1) * dx / dy:  # a ray to the right meets it
                inside = not inside
        return nearest if inside else -nearest


class Counting(NamedTuple):
    """What a user has asked to be counted, besides the objects themselves."""

    lines: Sequence[Line]
    zones: Sequence[Zone]

    @staticmethod
    def parse(
        track: bool, lines: Iterable[Coordinates], zones: Iterable[Coordinates]
    ) -> Counting | None:
        """None if nothing is to be tracked."""
        counting = Counting(list(map(Line.parse, lines)), list(map(Zone.parse, zones)))
        return counting if track or counting.lines or counting.zones else None
