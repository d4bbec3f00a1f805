"""What every reader shares: finding an image, naming a class, and checking and counting boxes."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from darkpy.errors import DarkpyError, DataError
from darkpy.formats.labels import LARGEST_SIDE
from darkpy.projects.folder import Folder, Match, Parts, is_mask, path_parts
from darkpy.projects.readers.shapes import Shape, class_name, without_case
from darkpy.projects.samples import NO_BOXES, Account, Sample, Source, same_boxes
from darkpy.vision.images import Geometry

# Where an image is in two lists, the later split holds: trainval includes val.
SPLIT_RANKS = "", "test", "train", "valid"
MOST_STRETCH = 0.02  # between the shapes of an image and of a resized copy, which is rounded
NO_AREA = "they have no area"
NOT_AREAS = "they are points or lines"
UNLISTED = "are in none of the data set's lists"


class Choices(NamedTuple):
    """What the user settles, where a data set could be read in two ways."""

    format: str | None = None
    names: Path | None = None  # a file of names, for classes that are only numbers
    images: Path | None = None  # their folder, if the labels do not lead to it
    boxes: str | None = None  # what a table's four numbers are: xyxy, xywh or cxcywh
    trust_size: str | None = None  # where the labels and the images disagree about it
    rename: Mapping[str, str] | None = None
    classes: Sequence[str] | None = None  # to take, leaving the others out
    skip_faulty: bool = False


class Reader:
    """A subclass is offered each parsed file with one of its `suffixes`, and calls `add`."""

    key: ClassVar[str]  # for --format
    title: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: Folder, choices: Choices, scratch: Path) -> None:
        self.folder, self.choices = folder, choices
        self.scratch = scratch  # for images that are stored inside label files
        self.files: list[Path] = []  # those that it recognised
        self.faults: list[str] = []
        self.account = Account()
        self.named = True
        self._numbers: dict[str, int] = {}
        self._declared: dict[str, None] = {}
        self._spellings: dict[str, str] = {}
        self._samples: dict[Path, Sample] = {}
        self._tags: dict[Path, tuple[str, set[str]]] = {}
        self._faulty: set[Path] = set()
        self._current: Path | None = None
        self._where = ""
        self._matches: defaultdict[tuple[Parts, Parts], list[tuple[Match, str]]] = defaultdict(list)

    def recognises(self, document: Any) -> bool:
        raise NotImplementedError

    def read(self, path: Path, document: Any) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Called after the last file."""

    @contextlib.contextmanager
    def record(self, where: object, image: Path | None = None) -> Iterator[None]:
        """Whatever is wrong inside becomes a fault, and keeps the image in hand out."""
        self._where, self._current = str(where), image
        try:
            yield
        except (DarkpyError, ValueError) as problem:
            self.fault(str(problem))
        except (LookupError, TypeError, AttributeError, ArithmeticError) as problem:
            self.fault(f"not in the form of {self.title}; missing or wrong: {problem}")
        finally:
            self._current = None

    def fault(self, text: str) -> None:
        self.faults.append(text if text.startswith(self._where) else f"{self._where}: {text}")
        if self._current:
            self._faulty.add(self._current)

    def find(self, name: str, index: Path, split: str = "") -> Path:
        """The image that a file of many images' labels names."""
        parts = path_parts(name)
        # cam1.json may well mean the images in cam1/.
        parts = parts if parts[1:] else (index.stem, *parts)
        return self._find(parts, index, split or self.folder.split_named_by(index))

    def find_beside(self, label: Path, stated: str = "") -> Path:
        """The image that a file is named for, or else the one that it names."""
        name = path_parts(stated)[-1]
        if self.folder.has_image(label.stem) and not name.startswith(f"{label.stem}."):
            name = label.stem
        parts = *label.parts[:-1], name or label.stem
        if not self.folder.has_image(parts[-1]):
            parts = *label.parts[:-1], label.stem
        return self._find(parts, label, self.folder.split_of(label))

    def _find(self, name: Parts, near: Path, split: str) -> Path:
        match = self.folder.find_image(name, near, split)
        self._matches[near.parts[:-1], name[:-1]].append((match, self._where))
        self._current = match.image
        return match.image

    def split_of(self, image: Path) -> str:
        """For an image whose labels name none."""
        return self.folder.split_of(image)

    def has(self, image: Path) -> bool:
        return image in self._samples

    def declare(self, names: Iterable[Any]) -> None:
        """These classes come first, in this order, whether or not they have examples."""
        self._declared |= dict.fromkeys(map(self._renamed, names))

    def _renamed(self, value: Any) -> str:
        name = class_name(value)
        return class_name(self.choices.rename.get(name, name)) if self.choices.rename else name

    def _name(self, value: Any) -> str:
        """Names that were typed for each box are one class if they differ only by case."""
        if (name := self._renamed(value)) in self._declared:
            return name
        if (first := self._spellings.setdefault(without_case(name), name)) != name:
            self.account.remarks[f"Took {{}} labels of the class {name} to mean {first}"] += 1
        return first

    def _number(self, value: Any) -> int:
        return self._numbers.setdefault(self._name(value), len(self._numbers))

    def add(
        self,
        image: Path,
        shapes: Sequence[Shape],
        split: str = "",
        size: Sequence[float] = (),
        fractions: bool = False,
        tags: Iterable[Any] = (),
    ) -> None:
        """`shapes` are in pixels of an image of the stated `size`, or else in `fractions`.

        `tags` name the whole image. They make a classifier if the data set has no shapes at all.
        """
        self._current = image
        geometry = self.folder.geometry(image)
        canvas, stored = self._canvas(image, geometry, size) if shapes else (geometry.size, False)
        table = np.array(
            [(*shape.corners, self._number(shape.name), shape.ignored) for shape in shapes], float
        ).reshape(-1, 6)
        corners = table[:, :4].reshape(-1, 2, 2) / ((1, 1) if fractions else canvas)
        if not (abs(corners - 0.5) < LARGEST_SIDE - 0.5).all():
            raise DataError(f"a box lies far outside {image.name}")
        corners = np.sort(geometry.upright(corners) if stored else corners, axis=1).clip(0, 1)
        starts, ends = corners[:, 0], corners[:, 1]
        boxes = np.column_stack([(starts + ends) / 2, ends - starts, table[:, 4]])
        boxes, ignored = boxes.astype(np.float32), table[:, 5] > 0
        solid = (boxes[:, 2:4] > 1e-6).all(1)
        sample = Sample(
            image,
            geometry.size,
            split or self.split_of(image),
            boxes[solid & ~ignored],
            boxes[solid & ignored] if ignored.any() else NO_BOXES,
        )
        if image in self._samples:
            self._add_again(sample)
        else:
            self._samples[image] = sample
            self.account.boxes[NO_AREA] += len(solid) - int(solid.sum())
        if names := set(map(self._name, tags)):
            self._tags.setdefault(image, (self._where, set()))[1].update(names)

    def _canvas(
        self, image: Path, geometry: Geometry, size: Sequence[float]
    ) -> tuple[Sequence[float], bool]:
        """The size that the labels were drawn on, and whether that was before EXIF's turn."""
        width, height = actual = geometry.size
        stated = tuple(size)
        if not stated or min(stated) <= 0 or stated == actual:
            return actual, False
        if stated == (height, width) and geometry.orientation > 4:
            return stated, True
        if self.choices.trust_size == "images":
            return actual, False
        stretch = abs(math.log(stated[0] * height / (stated[1] * width)))
        if stretch > MOST_STRETCH and not self.choices.trust_size:
            raise DataError(
                f"says that {image.name} is {stated[0]:g}x{stated[1]:g}, but it is "
                f"{width}x{height}. Give --trust-size labels if it was resized after labelling, "
                "or --trust-size images if the stated size is wrong"
            )
        self.account.remarks["Scaled the boxes of {} images that were resized after labelling"] += 1
        return stated, False

    def _add_again(self, sample: Sample) -> None:
        earlier = self._samples[sample.image]
        if not same_boxes(earlier.boxes, sample.boxes):
            raise DataError(
                f"{sample.image} is labelled twice, with different boxes; "
                "give the file that is meant in place of the folder"
            )
        split = max(earlier.split, sample.split, key=SPLIT_RANKS.index)
        self._samples[sample.image] = earlier._replace(split=split)
        if earlier.split and sample.split and earlier.split != sample.split:
            self.account.remarks["{} images were in two splits, and are now in one"] += 1

    def source(self) -> Source:
        """Everything that was added, once the last file has been read."""
        self._refuse_namesakes()
        if self._tags and not any(sample.box_count for sample in self._samples.values()):
            self._classify()
        samples = [s for s in self._samples.values() if s.image not in self._faulty]
        samples = self._without_blank_tests(samples)
        taken = {sample.image for sample in samples}
        for image in [*self.folder.images, *self._faulty]:
            if image in taken:
                self.account.images.pop(image, None)
            elif image in self._faulty:
                self.account.images[image] = "have faults"
            elif image not in self.account.images:
                self.account.images[image] = "are masks" if is_mask(image) else "have no labels"
        seen = list(self._numbers)
        used = {seen[int(n)] for s in samples for n in (*s.classes, *s.ignored[:, 4])}
        names = [*self._declared, *sorted(used - self._declared.keys())]
        final = {name: number for number, name in enumerate(names)}
        numbers = [final.get(name, -1) for name in seen]
        samples = [sample.renumbered(numbers) for sample in samples]
        return Source(self.title, names, samples, self.account, self.named)

    def _refuse_namesakes(self) -> None:
        """An image that lies farther off than its fellows only stands in for a missing one."""
        for fellows in self._matches.values():
            nearest = max(fellows, key=lambda fellow: fellow[0].closeness)[0]
            for match, where in fellows:
                if match.closeness < nearest.closeness:
                    with self.record(where, match.image):
                        self.fault(
                            f"no image {match.image.name} in {nearest.image.parent}; "
                            f"{match.image} has that name, but is elsewhere"
                        )

    def _classify(self) -> None:
        untagged, self._samples = self._samples, {}
        for image, (where, tags) in self._tags.items():
            with self.record(where, image):
                if len(tags) > 1:
                    raise DataError(f"{image.name} has {len(tags)} classes; a classifier needs one")
                number = self._numbers.setdefault(min(tags), len(self._numbers))
                self._samples[image] = untagged[image]._replace(class_id=number)

    def _without_blank_tests(self, samples: list[Sample]) -> list[Sample]:
        """Competitions publish their test images without the answers."""
        tests = [sample for sample in samples if sample.split == "test"]
        if any(sample.classes or sample.box_count for sample in tests):
            return samples
        return [sample for sample in samples if sample.split != "test"]
