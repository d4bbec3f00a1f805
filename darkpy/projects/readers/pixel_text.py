"""Text labels in pixels: those of the Open Images toolkit, KITTI, DOTA and keras-yolo3."""

import contextlib
import os
import re
from collections import defaultdict
from pathlib import Path

from darkpy import limits
from darkpy.errors import DarkpyError, DataError
from darkpy.formats.cfg import NUMBER
from darkpy.formats.data import read_names
from darkpy.formats.files import read_lines
from darkpy.formats.labels import LARGEST_SIDE
from darkpy.projects.readers import shapes
from darkpy.projects.readers.base import Reader
from darkpy.projects.readers.shapes import Shape, number

KERAS_FILE = "_annotations.txt"  # Roboflow's name for it
DOTA_HEADER = re.compile(r"(imagesource|gsd):")


class PixelText(Reader):
    key, title = "pixel-text", "text labels in pixels"

    def read_all(self, labels: dict[Path, Path]) -> None:
        """`labels` has each image's file."""
        # The toolkit stores an image once for each class that it shows, with that class's boxes.
        copies = defaultdict(list)
        for image, label in labels.items():
            with self.record(label, image):
                toolkit = label.parent.name == "Label" and re.fullmatch(r"[0-9a-f]{16}", image.stem)
                key = (image.parent.parent, image.name) if toolkit else image
                found = self._read(label)
                copies[key].append((image, label, found))
        for (image, label, found), *others in copies.values():
            with self.record(label, image):
                more = [shape for *_, own in others for shape in own if shape not in found]
                self.add(image, found + more)
                for copy, *_ in others:
                    self.account.images[copy] = "are copies, whose boxes went to the first"

    def _read(self, label: Path) -> list[Shape]:
        found = []
        for line_number, line in enumerate(read_lines(label, limits.LABEL_BYTES, DataError), 1):
            if line.strip() and not DOTA_HEADER.match(line):
                try:
                    shape = _parse(line)
                except ValueError as problem:
                    raise DataError(f"{label}:{line_number}: {problem}") from None
                if shape.name == "DontCare":
                    self.account.boxes["they are labelled DontCare"] += 1
                else:
                    found.append(shape)
        return found

    def read_keras(self, path: Path) -> None:
        """Each line is an image, then `left,top,right,bottom,class` for each of its boxes."""
        names = read_names(self.choices.names or path.with_name("_classes.txt"))
        self.declare(names)
        for line_number, line in enumerate(read_lines(path, limits.LIST_BYTES, DataError), 1):
            words, found = line.split(), list[Shape]()
            with self.record(f"{path}:{line_number}"):
                while words[1:] and words[-1].count(",") == 4:
                    left, top, right, bottom, label = map(number, words.pop().split(","))
                    if label not in range(len(names)):
                        raise ValueError(f"class {label:g} is not one of the {len(names)} classes")
                    found.insert(0, Shape(names[int(label)], (left, top, right, bottom)))
                if words:
                    self.add(self.find(" ".join(words), path), found, self.folder.split_of(path))


def are_pixel_labels(labels: list[Path]) -> bool:
    """Whether most of the first files that hold anything have names and pixels."""
    votes = []
    for label in labels:
        with contextlib.suppress(DarkpyError, OSError):
            if os.path.getsize(label):
                lines = read_lines(label, limits.LABEL_BYTES, DataError)
                votes += [_holds_pixels(line) for line in lines if line.strip()][-1:]
        if len(votes) == 20:
            break
    return sum(votes) > len(votes) / 2


def _holds_pixels(line: str) -> bool:
    try:
        shape = _parse(line)
    except ValueError:
        return False
    return not NUMBER.fullmatch(shape.name) and max(shape.corners) > LARGEST_SIDE


def _parse(line: str) -> Shape:
    words = line.split()
    kinds = "".join("N" if NUMBER.fullmatch(word) else "T" for word in words)
    if re.fullmatch("N{8}T+N?", kinds):  # DOTA: four corners, a name, and whether it is difficult
        flagged = kinds.endswith("N")
        name = " ".join(words[8 : -1 if flagged else None])
        return Shape(name, shapes.extent(shapes.paired(words[:8])), flagged and words[-1] != "0")
    if re.fullmatch("TN{14,15}", kinds):  # KITTI
        name, edges = words[0], words[4:8]
    elif re.fullmatch("T+N{4}", kinds):
        name, edges = " ".join(words[:-4]), words[-4:]
    else:
        raise ValueError("expected a class's name, then left, top, right and bottom in pixels")
    left, top, right, bottom = map(number, edges)
    if right < left or bottom < top:
        raise ValueError("a box's right and bottom must lie past its left and top")
    return Shape(name, (left, top, right, bottom))
