"""Lists of images with their truth, checked whole before anything runs."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darkpy.errors import DataError
from darkpy.formats.data import DataFile, read_list, read_names
from darkpy.formats.labels import PathClasses, find_label, read_labels
from darkpy.graph.ops import Array
from darkpy.layers.network import Network

MOST_LISTED = 200  # faults in one message

log = logging.getLogger("darkpy")


class Dataset(NamedTuple):
    images: list[Path]
    truths: list[Any]  # for a detector, boxes [objects, 5]; for a classifier, a class number


def read_datasets(data: DataFile, network: Network, keys: list[str]) -> list[Dataset]:
    """The lists that `keys` name. Raises one error that lists every fault."""
    faults: list[str] = []
    if (classes := data.integer("classes")) not in (None, network.classes, len(network.class_map)):
        line = data.options["classes"].line
        faults.append(
            f"{data.path}:{line}: classes = {classes}, but {network.path} has {network.classes}"
        )
    paths = [data.file(key) for key in keys]
    sets = {}
    for path in dict.fromkeys(paths):
        images = read_list(path, data.path, faults)
        read = _read_boxes if network.heads else _read_classes
        sets[path] = Dataset(images, read(images, data, network, faults))
    if faults:
        faults = list(dict.fromkeys(faults))
        more = [f"... and {len(faults) - MOST_LISTED} more"] * (len(faults) > MOST_LISTED)
        title = f"{data.path}: {len(faults)} fault{'s' * (len(faults) > 1)} in the data set:"
        raise DataError("\n  ".join([title, *faults[:MOST_LISTED], *more]))
    return [sets[path] for path in paths]


def _read_boxes(
    images: list[Path], data: DataFile, network: Network, faults: list[str]
) -> list[Array]:
    truths, dropped, class_map = [], [], network.class_map
    for image in images:
        if label := find_label(image):
            boxes, empty = read_labels(label, len(class_map), faults, bool(network.heads[-1].tree))
            boxes[:, 4] = class_map[boxes[:, 4].astype(np.int64)]
            dropped += [f"{label}:{line}" for line in empty]
        else:
            boxes = np.zeros((0, 5), np.float32)
            faults.append(
                f"{image}: no {image.stem}.txt beside it or in a labels folder; "
                "an image with no objects needs an empty one"
            )
        truths.append(boxes)
    if dropped:
        places = ", ".join(dropped[:5]) + ", ..." * (len(dropped) > 5)
        log.warning(
            "Dropped %d box%s of zero size: %s", len(dropped), "es" * (len(dropped) > 1), places
        )
    return truths


def _read_classes(
    images: list[Path], data: DataFile, network: Network, faults: list[str]
) -> list[Any]:
    classes = network.classes
    source = data.file(
        "names" if "labels" not in data.options and "names" in data.options else "labels"
    )
    labels = read_names(source)[:classes]
    if len(set(labels)) < classes:
        faults.append(f"{source}: {len(set(labels))} different labels for {classes} classes")
        return []
    finder, truths = PathClasses(labels), []
    for image in images:
        try:
            truths.append(finder.find(image))
        except DataError as problem:
            faults.append(str(problem))
    return truths
