"""PASCAL VOC's XML, as LabelImg, CVAT and Roboflow also write it."""

import math
from pathlib import Path
from typing import Any

from defusedxml import ElementTree

from darkpy import limits
from darkpy.errors import DataError
from darkpy.formats.files import read_lines
from darkpy.projects.sources import Folder, Source, one_line


def read(folder: Folder) -> Source | None:
    roots = {}
    for path in folder.files(".xml"):
        try:
            root = ElementTree.fromstring(
                "\n".join(read_lines(path, limits.LABEL_BYTES, DataError)).strip()
            )
        except (ElementTree.ParseError, ValueError, DataError) as problem:
            folder.faults.append(f"{path}: not readable as XML: {problem}")
            continue
        if root.tag == "annotation":
            roots[path] = root
    if not roots:
        return None
    names = sorted(
        {_name(thing) for root in roots.values() for thing in root.findall("object")} - {""}
    )
    numbers, splits, samples = {name: i for i, name in enumerate(names)}, _splits(folder), []
    for path, root in roots.items():
        image = folder.find_image(path.name, path) or folder.find_image(
            root.findtext("filename", ""), path
        )
        try:
            size = [_number(root, f"size/{side}", "0") for side in ("width", "height")]
            rows = [_row(thing, numbers) for thing in root.findall("object")]
        except ValueError as problem:
            folder.faults.append(f"{path}: {problem}")
            continue
        if not image:
            folder.faults.append(f"{path}: no image of this name, or of its <filename>")
            continue
        split = splits.get((path.parent.parent, path.stem)) or folder.split_of(path)
        if sample := folder.pixel_sample(image, split, rows, size, str(path)):
            samples.append(sample)
    return Source("VOC XML", names, samples)


def _name(thing: Any) -> str:
    return one_line(thing.findtext("name", ""))


def _number(element: Any, path: str, default: str = "") -> float:
    text = (element.findtext(path) or "").strip() or default
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError(f"<{path}> must be a number, not {text[:30]!r}")


def _row(thing: Any, numbers: dict[str, int]) -> list[float]:
    if not _name(thing) or "\ufffd" in _name(thing):
        raise ValueError("an <object> has no <name>, or one that is not UTF-8")
    corners = [_number(thing, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
    difficult = thing.findtext("difficult", "").strip().lower() in ("1", "true")
    return [*corners, numbers[_name(thing)], difficult]


def _splits(folder: Folder) -> dict[tuple[Path, str], str]:
    """From ImageSets/Main, for each (the folder that holds it, an image's stem)."""
    splits = {}
    lists = [path for path in folder.files(".txt") if path.parent.name.lower() == "main"]
    for stem, split in (
        ("trainval", "train"),
        ("train", "train"),
        ("val", "valid"),
        ("test", "test"),
    ):
        for path in (path for path in lists if path.stem.lower() == stem):
            for line in read_lines(path, limits.LIST_BYTES, DataError):
                splits[path.parents[2], line.strip()] = split
    return splits
