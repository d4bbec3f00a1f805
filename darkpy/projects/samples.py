"""The plain records that every format of labels is read into."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darkpy.graph.ops import Array

NO_BOXES = np.zeros((0, 5), np.float32)


class Sample(NamedTuple):
    image: Path
    size: tuple[int, int]  # upright
    split: str  # "train", "valid", "test", or "" if the data set does not say
    boxes: Array = NO_BOXES  # [objects, (centre x and y, width, height, class)], in fractions
    ignored: Array = NO_BOXES  # difficult objects and crowds
    class_id: int = -1  # for a classifier

    @property
    def classes(self) -> list[int]:
        """Of each of its objects, or of the whole image."""
        return [self.class_id] if self.class_id >= 0 else list(map(int, self.boxes[:, 4].tolist()))

    @property
    def box_count(self) -> int:
        return len(self.boxes) + len(self.ignored)

    def renumbered(self, numbers: Sequence[int]) -> Sample:
        if self.class_id >= 0:
            return self._replace(class_id=numbers[self.class_id])
        boxes, ignored = self.boxes.copy(), self.ignored.copy()
        for rows in boxes, ignored:
            rows[:, 4] = [numbers[int(number)] for number in rows[:, 4].tolist()]
        return self._replace(boxes=boxes, ignored=ignored)


@dataclass
class Account:
    """What was found and not taken."""

    images: dict[Path, str] = field(default_factory=dict)  # each completes "because they ..."
    boxes: Counter[str] = field(default_factory=Counter)  # by what completes "because ..."
    remarks: Counter[str] = field(default_factory=Counter)  # each has {} where its count goes

    def include(self, other: Account) -> None:
        self.images |= other.images
        self.boxes += other.boxes
        self.remarks += other.remarks

    def sentences(self) -> list[str]:
        examples = {why: image for image, why in reversed(self.images.items())}
        lines = [
            f"Left out {count:,} of the images because they {why}, such as {examples[why]}"
            for why, count in Counter(self.images.values()).items()
        ]
        lines += [
            f"Left out {count:,} of the boxes because {why}" for why, count in (+self.boxes).items()
        ]
        return lines + [text.replace("{}", f"{n:,}", 1) for text, n in (+self.remarks).items()]


class Source(NamedTuple):
    kind: str  # the format's name, for people
    names: list[str]
    samples: list[Sample]
    account: Account
    named: bool = True  # False if the names are only the classes' numbers

    @property
    def detects(self) -> bool:
        return all(sample.class_id < 0 for sample in self.samples)


def same_boxes(first: Array, second: Array, tolerance: float = 1e-4) -> bool:
    """Whether two sets of rows are alike, in any order."""
    if len(first) != len(second):
        return False
    if (abs(first - second) <= tolerance).all():
        return True
    return all(
        (abs(others - row).max(1) <= tolerance).any()
        for rows, others in ((first, second), (second, first))
        for row in rows
    )
