"""Data sets without annotation files: Darknet's text labels, and a folder for each class."""

import logging
import os
from pathlib import Path
from typing import Any

import yaml

from darkpy import limits
from darkpy.errors import DataError
from darkpy.formats.data import DataFile, locate, read_list, read_names
from darkpy.formats.files import read_lines
from darkpy.formats.labels import find_label, read_labels
from darkpy.projects.sources import NO_BOXES, SPLIT_WORDS, Folder, Sample, Source, one_line

MOST_CLASSES = 1 << 16
NAME_FILES = "classes.txt", "_darknet.labels", "labels.txt", "_classes.txt"

log = logging.getLogger("darkpy")


def read_ultralytics(folder: Folder) -> Source | None:
    """As Ultralytics does, it takes an image without a label file as one without objects."""
    for path in sorted(folder.files(".yaml", ".yml"), key=lambda path: len(path.parts)):
        try:
            document = yaml.safe_load("\n".join(read_lines(path, limits.CFG_BYTES, DataError)))
        except (yaml.YAMLError, RecursionError, ValueError) as problem:
            raise DataError(f"{path}: not readable as plain YAML: {one_line(problem)}") from None
        if isinstance(document, dict) and "names" in document:
            if not document.get("train"):
                raise DataError(f"{path}: add a line `train: FOLDER`")
            names = _yaml_names(path)
            splits: dict[Path, str] = {}
            for key, split in (
                ("train", "train"),
                ("val", "valid"),
                ("valid", "valid"),
                ("test", "test"),
            ):
                for image in _yaml_images(folder, path, document, key):
                    splits.setdefault(image, split)
            return Source("an Ultralytics export", names, _labelled(folder, splits, len(names)))
    return None


def _yaml_names(path: Path) -> list[str]:
    # This loader builds only strings, so that classes named "no" or "007" keep their names.
    names = yaml.load("\n".join(read_lines(path, limits.CFG_BYTES, DataError)), yaml.BaseLoader)[
        "names"
    ]
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not isinstance(names, list) or not all(
        isinstance(name, str) and name.strip() for name in names
    ):
        raise DataError(f"{path}: names must be a list, or be numbered from 0 without gaps")
    return list(map(one_line, names))


def _yaml_images(folder: Folder, path: Path, document: dict[str, Any], key: str) -> list[Path]:
    entries, images = document.get(key) or [], []
    root = document["path"] if isinstance(document.get("path"), str) else ""
    for entry in entries if isinstance(entries, list) else [entries]:
        if not isinstance(entry, str):
            raise DataError(f"{path}: {key} must name folders or lists")
        parts = Path(entry.replace("\\", "/")).parts
        # Exports often hold ../ or another machine's folders before the part that matters.
        places = [path.parent.joinpath(*parts[start:]) for start in range(len(parts))]
        places.insert(1, path.parent / root / entry)
        inside = [
            p for p in map(Path, map(os.path.normpath, places)) if p.is_relative_to(folder.root)
        ]
        place = next((place for place in inside + places[:2] if place.exists()), None)
        if place and place.is_file():
            images += read_list(place, path, folder.faults)
        elif place:
            images += Folder(place).images
        elif key != "test":
            folder.faults.append(f"{path}: {key}: no such folder or list: {entry!r}")
    return images


def read_darknet(folder: Folder) -> Source | None:
    images = [image for image in folder.images if find_label(image)]
    if not images:
        return None
    if skipped := len(folder.images) - len(images):
        log.warning("Left out %d images that have no label file", skipped)
    listed: dict[Path, str] = {}
    names, data = None, next(map(DataFile, folder.files(".data")), None)
    lists = [(path, SPLIT_WORDS.get(path.stem.lower())) for path in folder.files(".txt")]
    if data:
        keys = (key for key in ("train", "valid", "test") if key in data.options)
        lists = [
            (path, k) for k in keys if (path := locate(data.options[k].value, data.path, cwd=False))
        ] + lists
    for path, split in lists:
        for line in read_lines(path, limits.LIST_BYTES, DataError) if split else ():
            if line.strip() and split and (image := folder.find_image(line.strip(), path)):
                listed.setdefault(image, split)
    named = [path for path in folder.files(".txt", ".labels") if path.name.lower() in NAME_FILES]
    if files := folder.files(".names") or named:
        names = read_names(files[0])
        if other := next((path for path in files[1:] if read_names(path) != names), None):
            raise DataError(f"{files[0]} and {other} name different classes; remove one")
    splits = {image: listed.get(image) or folder.split_of(image) for image in images}
    samples = _labelled(folder, splits, len(names) if names else MOST_CLASSES)
    if not names:
        log.warning("Found no .names file or classes.txt, so the classes are numbers")
        count = 1 + max((int(sample.boxes[:, 4].max(initial=0)) for sample in samples), default=0)
        names = list(map(str, range(count)))
    return Source("Darknet labels", names, samples)


def _labelled(folder: Folder, splits: dict[Path, str], classes: int) -> list[Sample]:
    samples = []
    for image, split in splits.items():
        before, label = len(folder.faults), find_label(image)
        boxes, empty = read_labels(label, classes, folder.faults)[:2] if label else (NO_BOXES, [])
        folder.empty_boxes += len(empty)
        if len(folder.faults) == before:
            samples.append(Sample(image, split, boxes))
    return samples


def read_class_folders(folder: Folder) -> Source | None:
    """CLASS/..., or SPLIT/CLASS/..., below the folder that all the images share."""
    if not folder.images:
        return None
    top = Path(os.path.commonpath([image.parent for image in folder.images]))
    found = []
    for image in folder.images:
        parts = image.parent.relative_to(top).parts
        split = SPLIT_WORDS.get(parts[0].lower(), "") if parts else ""
        if name := "".join(parts[bool(split) :][:1]):
            found.append((image, split, one_line(name)))
    names = sorted({name for *_, name in found})
    if len(names) < 2:
        return None
    if skipped := len(folder.images) - len(found):
        log.warning("Left out %d images that are in no class's folder", skipped)
    numbers = {name: number for number, name in enumerate(names)}
    samples = [Sample(image, split, class_id=numbers[name]) for image, split, name in found]
    return Source("a folder for each class", names, samples)
