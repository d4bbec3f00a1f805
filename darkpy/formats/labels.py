"""Detection labels, `class cx cy w h` on each line, and the class that a path stands for."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy import limits
from darkpy.errors import DarkpyError, DataError
from darkpy.formats.cfg import NUMBER
from darkpy.formats.files import read_lines, reason, replacing

IMAGE_FOLDERS = "images", "JPEGImages", "raw"
NO_BOX = 999999.0  # Darknet's coordinates for a label that is only a class
LARGEST_SIDE = 1.5  # of the image's; rounding and sloppy boxes overshoot, but not by this much


class Labels(NamedTuple):
    boxes: NDArray[np.float32]  # [objects, 5]: centre x and y, width, height, class
    empty: list[int]  # lines whose box has no area, and was dropped
    polygons: int = 0  # lines that were reduced to their extent


def find_label(image: Path) -> Path | None:
    """Beside the image, or with its last images folder renamed to labels, or by pjreddie's rule."""
    stem = os.path.splitext(image)[0]
    candidates = [stem]
    parts = os.path.abspath(stem).split(os.sep)
    for at in reversed(range(len(parts) - 1)):
        if parts[at].lower() in map(str.lower, IMAGE_FOLDERS):
            candidates += [
                os.sep.join([*parts[:at], name, *parts[at + 1 :]]) for name in ("labels", "Labels")
            ]
    parent, name = os.path.split(stem)
    for folder in IMAGE_FOLDERS:
        parent = parent.replace(folder, "labels", 1)
    for candidate in [*candidates, os.path.join(parent, name)]:
        for suffix in ".txt", ".TXT":
            if os.path.isfile(candidate + suffix):
                return Path(candidate + suffix)
    return None


def read_labels(
    path: Path, classes: int, faults: list[str], boxless: bool = False, keypoint_values: int = 0
) -> Labels:
    """Boxes are clipped to the image. Each line that cannot be trusted is added to `faults`.

    With `boxless`, an empty box in the top left corner labels the whole image, as in YOLO9000.
    A line may have `keypoint_values` after its box. Other long lines are polygons.
    """
    rows, empty, polygons = [], [], 0
    try:
        lines = read_lines(path, limits.LABEL_BYTES, DataError)
    except DarkpyError as problem:
        faults.append(str(problem))
        lines = []
    for number, line in enumerate(lines, 1):
        try:
            values = _numbers(line)
            if not values:
                continue
            if _is_polygon(values, keypoint_values):
                values, polygons = _extent(values), polygons + 1
            row = _checked(values[:5], classes)
        except ValueError as problem:
            faults.append(f"{path}:{number}: {problem}")
            continue
        if row[2] > 0 and row[3] > 0:
            rows.append(row)
        elif boxless and not any(row[:4]):
            rows.append((*[NO_BOX] * 4, row[4]))
        else:
            empty.append(number)
    return Labels(np.array(rows, np.float32).reshape(-1, 5), empty, polygons)


def format_labels(boxes: NDArray[np.float32], decimals: int = 7) -> str:
    line = "{4:.0f} " + " ".join(f"{{{column}:.{decimals}f}}" for column in range(4)) + "\n"
    return "".join(line.format(*row) for row in boxes)


def save_labels(
    image: Path, boxes: NDArray[np.float32], overwrite: bool, decimals: int = 7
) -> bool:
    """Beside the image, or over its label file. Returns False if that one was left alone."""
    existing = find_label(image)
    path = existing or image.with_suffix(".txt")
    if existing and overwrite:
        with replacing(path) as file:
            file.write(format_labels(boxes, decimals).encode())
        return True
    try:
        with path.open("xb") as file:
            file.write(format_labels(boxes, decimals).encode())
    except FileExistsError:
        return False
    except OSError as problem:
        raise DataError(f"{path}: cannot be written: {reason(problem)}") from None
    return True


def _numbers(line: str) -> list[float]:
    line = line.partition("#")[0].replace('"', "").strip().strip(",;")
    fields = [field for field in re.split(r"\s*;\s*|,?\s+,?", line) if field]
    # With another separator present, a comma is a decimal mark.
    fields = line.split(",") if len(fields) == 1 else [field.replace(",", ".") for field in fields]
    for position, field in enumerate(fields):
        if not NUMBER.fullmatch(field):
            hint = "" if position else "; give the class's number, counting from 0, not its name"
            raise ValueError(f"{field[:30]!r} is not a number{hint}")
    return list(map(float, fields))


def _is_polygon(values: list[float], keypoint_values: int) -> bool:
    """False for a box, with or without keypoints after it. Raises for a line that is neither."""
    extra = values[5:]
    if len(values) in (5, 5 + keypoint_values):
        return False
    paired = len(values) >= 7 and len(values) % 2 == 1
    # Keypoints may be (x, y, visibility), where visibility is 0, 1 or 2. No polygon holds a 2.
    visibility = set(extra[2::3])
    if extra and not len(extra) % 3 and visibility <= {0, 1, 2} and (2 in visibility or not paired):
        return False
    if keypoint_values:
        raise ValueError(
            f"{len(values)} values where a box and its keypoints are {5 + keypoint_values}"
        )
    if not paired:
        raise ValueError(f"{len(values)} values where 5 are needed: class cx cy w h")
    return True


def _extent(polygon: list[float]) -> list[float]:
    label, xs, ys = polygon[0], polygon[1::2], polygon[2::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    return [label, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _checked(values: list[float], classes: int) -> tuple[float, ...]:
    label, x, y, width, height = values
    if not (0 <= label < classes and label.is_integer()):
        raise ValueError(f"class {label:g} is not one of the {classes} classes, 0 to {classes - 1}")
    if not all(value <= LARGEST_SIDE for value in (x, y, width, height)):
        raise ValueError("these look like pixels; divide them by the image's width and height")
    if min(width, height) < 0:
        raise ValueError("a box cannot have a negative width or height")
    left, right = max(x - width / 2, 0), min(x + width / 2, 1)
    top, bottom = max(y - height / 2, 0), min(y + height / 2, 1)
    if left > right or top > bottom:
        raise ValueError("the box lies outside the image; its values must be fractions from 0 to 1")
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, label


class PathClasses:
    """A classifier's image belongs to the class whose label occurs in its path."""

    def __init__(self, labels: list[str]) -> None:
        self.labels = labels
        self.numbers = {label: number for number, label in enumerate(labels)}
        self.lengths = sorted({len(label) for label in labels}, reverse=True)

    def find(self, image: Path) -> int:
        """A folder named exactly for a class decides; else the longest label in the file's name."""
        if image.parent.name in self.numbers:
            return self.numbers[image.parent.name]
        for text in image.stem, *reversed(image.parent.parts), image.as_posix():
            for length in self.lengths:
                pieces = {text[at : at + length] for at in range(len(text) - length + 1)}
                matches = sorted(pieces & self.numbers.keys())
                if len(matches) > 1:
                    raise DataError(f"{image}: its path holds several labels, {matches}; rename it")
                if matches:
                    return self.numbers[matches[0]]
        raise DataError(f"{image}: its path holds none of the labels, so its class is unknown")
