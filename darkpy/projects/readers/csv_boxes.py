"""A table with a row for each box, or for each image of a classifier. Open Images is one."""

import functools
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from darkpy.errors import DataError
from darkpy.formats.data import read_names
from darkpy.projects.folder import path_parts
from darkpy.projects.readers import shapes
from darkpy.projects.readers.base import Reader
from darkpy.projects.readers.shapes import Corners, Shape, number
from darkpy.projects.readers.tables import Columns, Row, Table, find_columns, read_table
from darkpy.projects.splits import SPLIT_WORDS

BOX_FORMS = "xyxy", "xywh", "cxcywh"
OPEN_IMAGES_ID = re.compile(r"/[mg]/\w+")
LARGEST_FRACTION = 1.05

Cells = dict[str, str]  # a row's, by meaning


class CsvBoxes(Reader):
    key, title, suffixes = "csv", "CSV", (".csv", ".tsv")

    def recognises(self, document: Table) -> bool:
        columns, header, rows = find_columns(document)
        if _box_columns(columns)[0]:
            return True
        # Many tables mention images. Only one that gives these images a class labels them.
        names = (path_parts(_cells(row, columns)["image"])[-1] for row in rows[:100])
        labels = "class" in columns or _is_one_hot(columns, header, rows)
        ratings = header and "Confidence" in header.cells  # Open Images' labels of whole images
        return labels and not ratings and any(map(self.folder.has_image, names))

    def read(self, path: Path, document: Table) -> None:
        columns, header, rows = find_columns(document)
        keys, form = _box_columns(columns)
        if keys and not (form := form or self.choices.boxes):
            raise DataError(
                "a box's four numbers could be two corners, a corner and a size, or a centre and "
                "a size; give --boxes xyxy, --boxes xywh or --boxes cxcywh"
            )
        if keys and "class" not in columns and len(self._given_names) != 1:
            raise DataError(
                "no column is headed class or label; for one class, name it in a file for --names"
            )
        by_image = defaultdict(list)
        for row in rows:
            if not header or row.cells != header.cells:  # joined files repeat it
                by_image[_cells(row, columns)["image"]].append(row)
        fractions = _are_fractions([_values(_cells(row, columns), keys) for row in rows])
        # Open Images lists millions of images, of which people download a few.
        partial = bool(header and {"ImageID", "LabelName"} <= set(header.cells))
        for name, own in by_image.items():
            if partial and not self.folder.has_image(name):
                self.account.boxes["their images are not here"] += len(own)
                continue
            with self.record(f"{path}:{own[0].line}"):
                first = _cells(own[0], columns)
                split = SPLIT_WORDS.get(first.get("split", "").lower(), "")
                image = self.find(name, path, split)
                split = split or self.folder.split_named_by(path)
                if form:
                    found = self._shapes(path, own, columns, keys, form)
                    self.add(image, found, split, _stated_size(first, keys), fractions)
                else:
                    self.add(image, [], split, tags=self._tags_in(own, columns, header))

    def _shapes(
        self, path: Path, rows: list[Row], columns: Columns, keys: list[str], form: str
    ) -> list[Shape]:
        found = []
        for row in rows:
            cells = _cells(row, columns)
            if any(values := _values(cells, keys)):  # else the row is an image with no objects
                try:
                    corners = _corners([number(value) for value in values], form)
                    name = self._class(cells.get("class", "0"))
                except ValueError as problem:
                    raise DataError(f"line {row.line} of {path.name}: {problem}") from None
                found.append(Shape(name, corners, shapes.is_true(cells.get("crowd"))))
        return found

    def _tags_in(self, rows: list[Row], columns: Columns, header: Row | None) -> list[str]:
        if "class" in columns:
            return [self._class(name) for row in rows if (name := _cells(row, columns)["class"])]
        pairs = (zip(header.cells if header else [], row.cells, strict=True) for row in rows)
        return [heading for pair in pairs for heading, cell in pair if cell == "1"]

    def _class(self, text: str) -> str:
        if self._given_names and text.isdecimal():
            if int(text) >= len(self._given_names):
                raise ValueError(f"class {text} has no line in {self.choices.names}")
            return self._given_names[int(text)]
        if OPEN_IMAGES_ID.fullmatch(text):
            if text not in self._descriptions:
                raise ValueError(f"no class-descriptions.csv gives {text} a name")
            return self._descriptions[text]
        return text

    @functools.cached_property
    def _given_names(self) -> list[str]:
        return read_names(self.choices.names) if self.choices.names else []

    @functools.cached_property
    def _descriptions(self) -> dict[str, str]:
        """Open Images' names for its classes' ids."""
        paths = [path for path in self.folder.files(".csv") if "class" in path.name.lower()]
        rows = (row.cells for path in paths for row in read_table(path).rows)
        return {cells[0]: cells[1] for cells in rows if len(cells) == 2}


def _cells(row: Row, columns: Columns) -> Cells:
    return {key: row.cells[at] if at < len(row.cells) else "" for key, at in columns.items()}


def _box_columns(columns: Columns) -> tuple[list[str], str | None]:
    """Which hold the box, and in which of `BOX_FORMS`, if their headings say."""
    sides = ["box width", "box height"] if "box width" in columns else ["width", "height"]
    for keys, form in (
        (["left", "top", "right", "bottom"], "xyxy"),
        (["left", "top", *sides], "xywh"),
        (["centre x", "centre y", *sides], "cxcywh"),
        (["x", "y", *sides], None),
        (["box"], None),
    ):
        if all(key in columns for key in keys):
            return keys, form
    return [], None


def _values(cells: Cells, keys: list[str]) -> list[str]:
    if keys == ["box"]:
        return re.findall(r"[^\s,;()\[\]]+", cells["box"])
    return [cells[key] for key in keys]


def _corners(values: list[float], form: str) -> Corners:
    if len(values) != 4:
        raise ValueError(f"a box has {len(values)} numbers, not 4")
    if form == "xyxy":
        return values[0], values[1], values[2], values[3]
    return (shapes.from_corner if form == "xywh" else shapes.from_centre)(*values)


def _stated_size(cells: Cells, keys: list[str]) -> list[float]:
    sides = "image width", "image height"
    if sides[0] not in cells and "width" not in keys:
        sides = "width", "height"
    return [number(cells.get(side) or 0, side) for side in sides]


def _are_fractions(boxes: list[list[str]]) -> bool:
    """No table of pixels has all its boxes within the first pixel."""

    def is_large(text: Any) -> bool:
        try:
            return number(text) > LARGEST_FRACTION
        except ValueError:  # it is reported with its row
            return False

    return not any(is_large(value) for box in boxes for value in box)


def _is_one_hot(columns: Columns, header: Row | None, rows: list[Row]) -> bool:
    """Roboflow's _classes.csv has a column of 0 and 1 for each class."""
    if not header or columns["image"] or len(header.cells) < 3:
        return False
    return all(set(row.cells[1:]) <= {"0", "1"} for row in rows[:100])
