"""What in a data set would teach nothing, or flatter a score. `train` and `check` both say it."""

import hashlib
import io
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from darkpy.errors import ImageError
from darkpy.formats.files import reason
from darkpy.formats.labels import NO_BOX
from darkpy.graph.ops import Array
from darkpy.layers.network import Network
from darkpy.training.datasets import Dataset

CROWDED_SHARE = 0.05  # of boxes; any data set has a few that share a slot until jitter parts them
GLANCE_BYTES = 4096
MOST_NAMED = 10


def untaken(network: Network, boxes: Array) -> NDArray[np.bool_]:
    """For each of `boxes`, [objects, 5]: whether its anchor is in no head's mask."""
    return np.all([(head.places_for(boxes) < 0).all(1) for head in network.heads], axis=0)


def box_notices(network: Network, dataset: Dataset) -> list[str]:
    """A sentence for each way in which a detector's training boxes drop out, with the remedy."""
    counts = np.array([len(truth) for truth in dataset.truths], np.int64)
    if not counts.any():
        return []
    boxes, images = np.concatenate(dataset.truths), np.repeat(np.arange(len(counts)), counts)
    last, size = network.heads[-1], "{}x{}".format(*network.size)
    notices = []

    def tell(lost: int | np.integer, cause: str) -> None:
        if lost:
            total = counts.sum()
            notices.append(f"{lost:,} of the {total:,} training boxes ({lost / total:.0%}) {cause}")

    class_only = boxes[:, 0] >= NO_BOX
    hidden = np.isin(images, images[class_only]) & ~class_only
    tell(hidden.sum(), "teach nothing, because their images also have a label with no box")
    boxes, images = boxes[~class_only & ~hidden], images[~class_only & ~hidden]
    if not len(boxes):
        return notices
    tell(
        0 if network.aligned else untaken(network, boxes).sum(),
        "teach nothing, because no head takes them: their nearest anchor is in no mask. "
        f"Put every anchor in a mask in {network.path}",
    )
    tell(
        ((boxes[:, 2:4] * network.size).min(1) < 1).sum(),
        f"are dropped, because they are under a pixel wide or high at {size}. "
        "Raise width and height, or cut the images into tiles",
    )
    if last.most_boxes:
        cause = f"{last.section.where('max')} has max={last.most_boxes}; remove that line"
        tell(
            np.maximum(counts - last.most_boxes, 0).sum(),
            f"are dropped each time their images are shown, because {cause}",
        )
        if counts.max() <= last.most_boxes < _most_mixed(network) * counts.max():
            notices.append(f"Boxes may be dropped where images are mixed, because {cause}")
    crowded = 0 if network.aligned else _crowded(network, boxes, images)
    if crowded >= CROWDED_SHARE * len(boxes):
        tell(
            crowded,
            f"share their cell and anchor with another at {size}, and one slot can find only one "
            "object. Raise width and height",
        )
    return notices


def _most_mixed(network: Network) -> int:
    """About how many images' worth of boxes one sample can hold. A mosaic shows four corners."""
    return 2 if network.options.is_set("mixup") or network.options.is_set("mosaic") else 1


def _crowded(network: Network, boxes: Array, images: NDArray[np.int64]) -> int:
    """How many boxes are taken, but have no slot to themselves in any head."""
    taken, alone = np.zeros((2, len(boxes)), bool)
    for head in network.heads:
        places = head.places_for(boxes)
        rows, choices = np.nonzero(places >= 0)
        slots = images[rows] * (places.max() + 1) + places[rows, choices]
        _, which, sharers = np.unique(slots, return_inverse=True, return_counts=True)
        taken[rows] = True
        alone[rows[sharers[which] == 1]] = True
    return int((taken & ~alone).sum())


def absent_classes(network: Network, dataset: Dataset) -> list[int]:
    counts = dataset.class_counts(network.classes)
    return [number for number in np.unique(network.class_map).tolist() if not counts[number]]


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


def shared_images(first: Iterable[Path], second: Iterable[Path]) -> list[tuple[Path, Path]]:
    """Each file of `second` that is one of `first`, or a copy of one, paired with that.

    Only files whose sizes and middles agree are read whole.
    """
    ours, theirs = list(first), list(second)
    pairs = []
    stages: list[Callable[[Path], Hashable]] = [os.path.getsize, _glance, _digest]
    for describe in stages:
        our_marks = {path: describe(path) for path in ours}
        owners = {mark: path for path, mark in our_marks.items()}
        their_marks = {path: describe(path) for path in theirs}
        pairs = [(path, owners[mark]) for path, mark in their_marks.items() if mark in owners]
        theirs, wanted = [path for path, _ in pairs], set(their_marks.values())
        ours = [path for path, mark in our_marks.items() if mark in wanted]
    return pairs


def _glance(path: Path) -> bytes:
    with _opened(path) as file:
        file.seek(os.path.getsize(path) // 2)
        return hashlib.sha256(file.read(GLANCE_BYTES)).digest()


def _digest(path: Path) -> bytes:
    with _opened(path) as file:
        return hashlib.file_digest(file, "sha256").digest()


def _opened(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as problem:
        raise ImageError(f"{path}: cannot be read: {reason(problem)}") from None
