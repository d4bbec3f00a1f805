"""Lists of images with their truth, checked whole before anything runs."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.errors import DataError
from darkpy.formats.data import DataFile, read_list, read_names
from darkpy.formats.labels import PathClasses, find_label, read_labels
from darkpy.graph.ops import Array
from darkpy.layers.network import Network
from darkpy.vision.images import Pixels

MOST_LISTED = 200  # faults in one message

log = logging.getLogger("darkpy")


class Dataset(NamedTuple):
    images: list[Path]
    truths: list[Any]  # for a detector, boxes [objects, 5]; for a classifier, a class number
    difficult: list[Array] | None = None  # boxes that count neither as found nor as missed
    read: Callable[[Path], Pixels] | None = None  # if the files are not to be read whole each time

    @property
    def ignored(self) -> list[Array]:
        return self.difficult or [truth[:0] for truth in self.truths]

    def class_counts(self, classes: int) -> NDArray[np.int64]:
        labels = [truth[:, 4] if np.ndim(truth) else [truth] for truth in self.truths]
        numbers = np.concatenate([[], *labels]).astype(np.int64)
        return np.bincount(numbers[numbers >= 0], minlength=classes)


def difficult_key(split: str) -> str:
    """The .data key of the list, parallel to a split's, whose labels are boxes to ignore."""
    return "difficult" if split == "valid" else f"{split}_difficult"


def read_datasets(
    data: DataFile, network: Network, keys: list[str], faults: list[str] | None = None
) -> list[Dataset]:
    """The lists that `keys` name. Every fault is added to `faults`, or else raised in one error."""
    found = [] if faults is None else faults
    if network.heads:
        data.refuse("map", "put map= in the cfg's last head instead")
    else:
        data.refuse("tree", "put tree= in the cfg's [softmax] instead")
        data.refuse("leaves", "remove the line to score the tree's own leaves")
    if (classes := data.integer("classes")) not in (None, network.classes, len(network.class_map)):
        line = data.options["classes"].line
        found.append(
            f"{data.path}:{line}: classes = {classes}, but {network.path} has {network.classes}"
        )

    @functools.cache
    def read(path: Path) -> Dataset:
        images = read_list(path, data.path, found, data.cwd)
        reader = _read_boxes if network.heads else _read_classes
        return Dataset(images, reader(images, data, network, found))

    sets = []
    for key in keys:
        sets.append(read(data.file(key)))
        if network.heads and difficult_key(key) in data.options:
            path = data.file(difficult_key(key))
            sets[-1] = sets[-1]._replace(difficult=read(path).truths)
            if len(read(path).images) != len(sets[-1].images):
                found.append(f"{path}: needs one line for each line of the {key} list")
    if found and faults is None:
        raise DataError(fault_list(data.path, found))
    return sets


def fault_list(source: Path, faults: list[str]) -> str:
    faults = list(dict.fromkeys(faults))
    more = [f"... and {len(faults) - MOST_LISTED} more"] * (len(faults) > MOST_LISTED)
    title = f"{source}: {len(faults)} fault{'s' * (len(faults) > 1)} in the data set:"
    return "\n  ".join([title, *faults[:MOST_LISTED], *more])


def _read_boxes(
    images: list[Path], data: DataFile, network: Network, faults: list[str]
) -> list[Array]:
    truths, dropped, polygons, class_map = [], [], 0, network.class_map
    for image in images:
        if label := find_label(image):
            boxless = bool(network.heads[-1].tree)
            boxes, empty, outlines = read_labels(label, len(class_map), faults, boxless)
            polygons += outlines
            boxes[:, 4] = class_map[boxes[:, 4].astype(np.int64)]
            dropped += [f"{label}:{line}" for line in empty]
        else:
            boxes = np.zeros((0, 5), np.float32)
            faults.append(
                f"{image}: no {image.stem}.txt beside it or in a labels folder; "
                "an image with no objects needs an empty one"
            )
        truths.append(boxes)
    if polygons:
        log.warning("Took the box around each polygon: %d in all", polygons)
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
        return [-1] * len(images)
    finder, truths = PathClasses(labels), []
    for image in images:
        try:
            truths.append(finder.find(image))
        except DataError as problem:
            faults.append(str(problem))
            truths.append(-1)
    return truths
