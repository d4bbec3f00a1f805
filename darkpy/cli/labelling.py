"""Save detections as labels, with the class names that give their numbers a meaning."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path

from darkpy.errors import DataError
from darkpy.formats.data import read_names
from darkpy.formats.files import replacing
from darkpy.formats.labels import find_label, save_labels
from darkpy.vision.detections import Detections

CLASSES_FILE = "classes.txt"  # LabelImg's name for it

log = logging.getLogger("darkpy")


class LabelWriter:
    """Any thread may use it."""

    def __init__(self, names: Sequence[str], overwrite: bool) -> None:
        self.names, self.overwrite = list(names), overwrite
        self._ready: set[Path] = set()
        self._lock = threading.Lock()

    def save(self, image: Path, found: Detections) -> None:
        existing = find_label(image)
        label = existing or image.with_suffix(".txt")
        if label.name.lower() == CLASSES_FILE:
            raise DataError(f"{image}: its labels would replace {label}; rename the image")
        if existing and not self.overwrite:
            log.warning("%s has labels already; --overwrite-labels replaces them", image)
            return
        self.name_classes(label.parent)
        save_labels(image, found.to_labels(), self.overwrite)

    def name_classes(self, folder: Path) -> None:
        """A list that is there may have grown, but must number the model's classes as it does."""
        path = folder / CLASSES_FILE
        with self._lock:
            if folder in self._ready:
                return
            if not path.exists():
                with replacing(path) as file:
                    file.write("".join(f"{name}\n" for name in self.names).encode())
            elif not self._agrees_with(read_names(path)):
                raise DataError(
                    f"{path} names other classes than the model's, so the labels here would mean "
                    "two things; move it and its labels away, or label a copy of the images"
                )
            self._ready.add(folder)

    def _agrees_with(self, listed: list[str]) -> bool:
        """A model without names has only its numbers to compare."""
        return len(listed) >= len(self.names) and all(
            ours in (theirs, str(number))
            for number, (ours, theirs) in enumerate(zip(self.names, listed, strict=False))
        )
