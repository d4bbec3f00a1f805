"""What each kind of data set is read into, and what their readers share."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darkpy.errors import DarkpyError
from darkpy.formats.labels import LARGEST_SIDE
from darkpy.graph.ops import Array
from darkpy.vision.boxes import to_centres
from darkpy.vision.images import SUFFIXES, read_geometry

SPLIT_WORDS = {
    "train": "train", "training": "train", "trainval": "train",
    "val": "valid", "valid": "valid", "validation": "valid",
    "test": "test", "testing": "test",
}  # fmt: skip
NO_BOXES = np.zeros((0, 5), np.float32)


class Sample(NamedTuple):
    image: Path
    split: str  # "train", "valid", "test", or "" if the data set does not say
    boxes: Array = NO_BOXES  # [objects, (centre x and y, width, height, class)]
    ignored: Array = NO_BOXES  # difficult objects and crowds
    class_id: int = -1  # for a classifier


class Source(NamedTuple):
    kind: str
    names: list[str]
    samples: list[Sample]


class Folder:
    """A data set's files, listed once, and the faults found in them."""

    def __init__(self, root: Path) -> None:
        self.root, self.faults = root, list[str]()
        self.empty_boxes = 0
        self._by_suffix: defaultdict[str, list[Path]] = defaultdict(list)
        visited = set()
        for parent, folders, names in os.walk(root, followlinks=True):
            again = os.path.realpath(parent) in visited
            visited.add(os.path.realpath(parent))
            folders[:] = sorted(
                f for f in folders if not (again or f.startswith((".", "__MACOSX")))
            )
            for name in sorted(name for name in names if not (again or name.startswith("."))):
                self._by_suffix[os.path.splitext(name)[1].lower()].append(Path(parent, name))
        self.images = self.files(*SUFFIXES)
        self._by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[image.stem.casefold()].append(image)

    def files(self, *suffixes: str) -> list[Path]:
        return sorted(path for suffix in suffixes for path in self._by_suffix[suffix])

    def find_image(self, name: str, near: Path) -> Path | None:
        """The image of this stem whose path agrees best with `name`, then with `near`."""
        wanted = Path(name.replace("\\", "/"))
        split = self.split_of(near, by_name=True)

        def likeness(image: Path) -> tuple[int, ...]:
            ends = zip(reversed(image.parent.parts), reversed(wanted.parent.parts), strict=False)
            return (
                sum(a == b for a, b in ends),
                len(os.path.commonpath([image, near])),
                self.split_of(image) == split,
                image.name == wanted.name,
                "segmentation" not in image.parent.name.lower(),  # VOC's masks share their stems
            )

        return max(self._by_stem.get(wanted.stem.casefold(), []), key=likeness, default=None)

    def split_of(self, path: Path, by_name: bool = False) -> str:
        """By its innermost folder with a name such as val2017; with `by_name`, first by its own."""
        parts = Path(os.path.relpath(path, self.root)).with_suffix("").parts
        for part in reversed(parts if by_name else parts[:-1]):
            for word in re.findall("[a-z]+", part.lower()):
                if word in SPLIT_WORDS:
                    return SPLIT_WORDS[word]
        return ""

    def pixel_sample(
        self, image: Path, split: str, rows: list[list[float]], size: Iterable[float], where: str
    ) -> Sample | None:
        """`rows` are (left, top, right, bottom, class, ignored) in pixels of an image of `size`."""
        try:
            geometry = read_geometry(image)
        except DarkpyError as problem:
            self.faults.append(str(problem))
            return None
        stated = tuple(size)
        stated = stated if all(stated) else geometry.size
        table = np.array(rows, float).reshape(-1, 6)
        corners = np.sort(table[:, :4].reshape(-1, 2, 2), axis=1) / stated
        if not (abs(corners - 0.5) < LARGEST_SIDE - 0.5).all():
            self.faults.append(f"{where}: a box lies far outside {image.name}")
            return None
        if stated == geometry.size[::-1] != geometry.size:  # labelled as stored, not as shown
            corners = np.sort(geometry.upright(corners), axis=1)
        boxes = np.column_stack([to_centres(corners.clip(0, 1).reshape(-1, 4)), table[:, 4]])
        solid, ignored = (boxes[:, 2:4] > 0).all(1), table[:, 5] > 0
        self.empty_boxes += int((~solid).sum())
        kept = (boxes[solid & chosen].astype(np.float32) for chosen in (~ignored, ignored))
        return Sample(image, split, next(kept), next(kept))


def one_line(name: object) -> str:
    return " ".join(str(name).replace("\0", "").split())
