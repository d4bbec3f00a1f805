"""The rows of a CSV file, and what its columns mean."""

import csv
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from darkpy import limits
from darkpy.errors import DataError
from darkpy.formats.cfg import NUMBER
from darkpy.formats.files import read_lines
from darkpy.projects.folder import image_stem

MOST_TITLE_ROWS = 10  # above the header

# Each meaning's usual headings, in lower case and without punctuation. Earlier patterns win.
HEADINGS = {
    "image": "(image|img|file)(file)?(name|path) image(id|url)? img file path frame id",
    "class": "(class|label|category|object)name class|label|category (cell|object)?type name "
    "classes|labels|species|breed|object (class|label|category)id target",
    "split": "split|set|subset",
    "left": "(bbox)?(xmin|minx|x1|x0|xtl|left)|bboxx",
    "top": "(bbox)?(ymin|miny|y1|y0|ytl|top)|bboxy",
    "right": "(bbox)?(xmax|maxx|x2|xbr|right)",
    "bottom": "(bbox)?(ymax|maxy|y2|ybr|bottom)",
    "centre x": "xcent(er|re)|cent(er|re)x|cx|xc",
    "centre y": "ycent(er|re)|cent(er|re)y|cy|yc",
    "x": "x",
    "y": "y",
    "image width": "(image|img)w(idth)?",
    "image height": "(image|img)h(eight)?",
    "box width": "b?boxw(idth)?|w",
    "box height": "b?boxh(eight)?|h",
    "width": "width",  # the image's if the box has its own, or has two corners
    "height": "height",
    "box": "b?box(es)?",
    "crowd": "isgroupof|iscrowd|difficult",
}
# Tables with no header, by the kinds of their cells: Image, Number, Text or Empty.
HEADLESS = {
    "I(NNNN[TN]|E{5})": "image,left,top,right,bottom,class",  # keras-retinanet
    "INNNN[TN]NN": "image,left,top,right,bottom,class,image width,image height",  # SKU-110K
    "INN[TN]NNNN": "image,image width,image height,class,left,top,right,bottom",  # TensorFlow
    "TNNNNINN": "class,left,top,box width,box height,image,image width,image height",  # Make Sense
    "[TE]I[TN]NN(EENNEE|N{6})": "split,image,class,left,top,,,right,bottom",  # AutoML
}

Columns = dict[str, int]


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    rows: list[Row]  # none of them blank


def read_table(path: Path) -> Table:
    lines = read_lines(path, limits.LIST_BYTES, DataError)
    # The separator is in the most rows. A comma comes last, since it may be a decimal mark.
    start = [line[:10_000] for line in itertools.islice(filter(str.strip, lines), 20)]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in start]
    separator = max("\t;|,", key=lambda mark: sum(mark in line for line in unquoted))
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    limit = csv.field_size_limit(limits.LABEL_BYTES)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as problem:
        raise ValueError(f"line {reader.line_num}: {problem}") from None
    finally:
        csv.field_size_limit(limit)
    return Table([row for row in rows if any(row.cells)])


def find_columns(table: Table) -> tuple[Columns, Row | None, list[Row]]:
    """The column of each meaning, the header if there is one, and the rows below it."""
    for at, row in enumerate(table.rows[:MOST_TITLE_ROWS]):
        kinds = "".join(map(_kind, row.cells))
        for pattern, meanings in HEADLESS.items():
            if re.fullmatch(pattern, kinds):
                return {m: i for i, m in enumerate(meanings.split(",")) if m}, None, table.rows[at:]
        below = table.rows[at + 1 :]
        columns = _headed(row.cells, below[0].cells if below else [])
        if "I" not in kinds and "image" in columns and len(kinds.strip("E")) > 1:
            return columns, row, below
    return {}, None, []


def _headed(header: list[str], example: list[str]) -> Columns:
    headings = {at: re.sub(r"[\W_]", "", cell.lower()) for at, cell in enumerate(header)}
    columns: Columns = {}
    pictures = [at for at, cell in enumerate(example[: len(header)]) if _kind(cell) == "I"]
    if pictures:  # whatever its heading
        named = (at for at in pictures if re.fullmatch(HEADINGS["image"], headings[at]))
        headings.pop(columns.setdefault("image", next(named, pictures[0])))
    if {"x0", "x1"} <= set(headings.values()):  # then x1 is the second corner, not the first
        later = {"x1": "x2", "y1": "y2"}
        headings = {at: later.get(heading, heading) for at, heading in headings.items()}
    for meaning, patterns in HEADINGS.items():
        for pattern, at in itertools.product(patterns.split(), list(headings)):
            if meaning not in columns and re.fullmatch(pattern, headings[at]):
                columns[meaning] = at
                del headings[at]
    return columns


def _kind(cell: str) -> str:
    if image_stem(cell) != cell:
        return "I"
    return "N" if NUMBER.fullmatch(cell.replace(",", ".")) else "T" if cell else "E"
