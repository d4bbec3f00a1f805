"""PASCAL VOC's XML, as LabelImg, CVAT and Roboflow also write it, and LabelMe's web tool."""

import functools
import math
from pathlib import Path
from typing import Any

from darkpy import limits
from darkpy.errors import DataError
from darkpy.formats.files import read_lines
from darkpy.projects.folder import image_stem, path_parts
from darkpy.projects.readers import shapes
from darkpy.projects.readers.base import NOT_AREAS, SPLIT_RANKS, UNLISTED, Reader
from darkpy.projects.readers.shapes import Corners, Shape
from darkpy.projects.splits import SPLIT_WORDS

LIST_SPLITS = SPLIT_WORDS | {"default": ""}  # CVAT's name for a task with no subset


class Voc(Reader):
    key, title, suffixes = "voc", "VOC XML", (".xml",)

    def recognises(self, document: Any) -> bool:
        return bool(document.tag.lower() == "annotation")

    def read(self, path: Path, document: Any) -> None:
        things = [
            thing
            for thing in document.findall("object")
            if not shapes.is_true(thing.findtext("deleted"))
        ]
        stem = image_stem(path.stem).casefold()
        listed = next((self._lists[top] for top in path.parents if top in self._lists), None)
        split = self.folder.split_of(path) if listed is None else listed.get(stem)
        if split is None:
            self.account.boxes[f"their images {UNLISTED}"] += len(things)
            if self.folder.has_image(path.stem):
                self.account.images[self.find_beside(path)] = UNLISTED
            return
        image = self.find_beside(path, document.findtext("filename", ""))
        found = []
        for thing in things:
            if corners := _corners(thing):
                difficult = shapes.is_true(thing.findtext("difficult"))
                found.append(Shape(thing.findtext("name", ""), corners, difficult))
            else:
                self.account.boxes[NOT_AREAS] += 1
        sides = ("size/width", "imagesize/ncols"), ("size/height", "imagesize/nrows")
        size = [_number(document, own, 0) or _number(document, other, 0) for own, other in sides]
        self.add(image, found, split, size)

    @functools.cached_property
    def _lists(self) -> dict[Path, dict[str, str]]:
        """For each folder that holds ImageSets, the split of each stem that it lists."""
        tops: dict[Path, dict[str, str]] = {}
        for path in self.folder.files(".txt"):
            holder = path.parent.parent if path.parent.name.lower() == "main" else path.parent
            if holder.name.lower() != "imagesets" or path.stem.lower() not in LIST_SPLITS:
                continue
            for line in filter(str.strip, read_lines(path, limits.LIST_BYTES, DataError)):
                splits, name = tops.setdefault(holder.parent, {}), path_parts(line)[-1].casefold()
                both = splits.get(image_stem(name), ""), LIST_SPLITS[path.stem.lower()]
                splits[image_stem(name)] = max(both, key=SPLIT_RANKS.index)
        return tops


def _number(element: Any, path: str, default: float | None = None) -> float:
    text = (element.findtext(path) or "").strip()
    return default if default is not None and not text else shapes.number(text, f"<{path}>")


def _corners(thing: Any) -> Corners | None:
    """None for a point or a line."""
    for tag in "bndbox", "segm/box":
        if thing.find(tag) is not None:
            edges = "xmin", "ymin", "xmax", "ymax"
            left, top, right, bottom = (_number(thing, f"{tag}/{edge}") for edge in edges)
            return left, top, right, bottom
    if (box := thing.find("robndbox")) is not None:  # roLabelImg's
        upright = shapes.from_centre(*(_number(box, key) for key in ("cx", "cy", "w", "h")))
        return shapes.turned(upright, math.degrees(_number(box, "angle")))
    if (polygon := thing.find("polygon")) is not None:
        points = [(_number(point, "x"), _number(point, "y")) for point in polygon.findall("pt")]
        return shapes.extent(points or shapes.paired([child.text for child in polygon]))
    if thing.find("point") is None and thing.find("line") is None:
        raise ValueError("an <object> has no <bndbox>")
    return None
