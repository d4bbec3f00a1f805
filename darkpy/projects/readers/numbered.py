"""What Darknet's and Ultralytics' layouts share: lists of images, and lines of numbers."""

import os
from pathlib import Path

from darkpy import limits
from darkpy.errors import DataError
from darkpy.formats.files import read_lines
from darkpy.formats.labels import read_labels
from darkpy.projects.folder import path_parts
from darkpy.projects.readers.base import NO_AREA, UNLISTED, Reader
from darkpy.projects.readers.shapes import Shape, from_centre

MOST_CLASSES = 1 << 16


class NumberedLabels(Reader):
    _largest_number = -1  # among classes that have no names

    def read_list(self, path: Path) -> list[Path]:
        """Its images. The paths may be those of another machine."""
        images = []
        for number, line in enumerate(read_lines(path, limits.LIST_BYTES, DataError), 1):
            if not line.strip():
                continue
            written = os.path.normpath(path.parent / line.strip())
            with self.record(f"{path}:{number}"):
                if not self.folder.has_image(path_parts(line)[-1]) and os.path.isfile(written):
                    images.append(Path(written))
                else:
                    images.append(self.find(line, path))
        return images

    def add_labelled(
        self,
        image: Path,
        label: Path | None,
        split: str,
        names: list[str] | None,
        keypoint_values: int = 0,
    ) -> None:
        with self.record(label or image, image):
            faults, found = list[str](), []
            if label:
                classes = len(names) if names else MOST_CLASSES
                read = read_labels(label, classes, faults, keypoint_values=keypoint_values)
                for *box, number in read.boxes.tolist():
                    found.append(Shape(self._class(int(number), names), from_centre(*box)))
                if not self.has(image):
                    self.account.boxes[NO_AREA] += len(read.empty)
                    self.account.remarks["Took the box around each of {} polygons"] += read.polygons
            for fault in faults:
                self.fault(fault)
            self.add(image, found, split, fractions=True)

    def leave_unlisted(self, image: Path, label: Path) -> None:
        self.account.images[image] = UNLISTED
        boxes = read_labels(label, MOST_CLASSES, faults=[]).boxes
        self.account.boxes[f"their images {UNLISTED}"] += len(boxes)

    def _class(self, number: int, names: list[str] | None) -> str:
        if names:
            return names[number]
        self._largest_number = max(self._largest_number, number)
        return str(number)

    def declare_numbers(self) -> None:
        """Classes that have no names keep their numbers."""
        if self._largest_number >= 0:
            self.named = False
            self.declare(range(self._largest_number + 1))
