"""A data.yaml that names folders or lists of images, as Ultralytics, Roboflow and CVAT write it."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from darkpy import limits
from darkpy.errors import DataError
from darkpy.formats.data import read_names
from darkpy.formats.files import read_lines
from darkpy.formats.labels import find_label
from darkpy.projects.folder import Folder, Parts, path_parts
from darkpy.projects.readers.numbered import NumberedLabels
from darkpy.projects.splits import SPLIT_WORDS, named_splits
from darkpy.vision.images import SUFFIXES

KEY_SPLITS = SPLIT_WORDS | {"default": "train"}  # CVAT's name for a task with no subset
NOTHING = "", "~", "null", "None"


def read_yaml(path: Path) -> dict[str, Any]:
    """Keys are in lower case. Values stay text, so that a class named no or 007 keeps its name."""
    try:
        text = "\n".join(read_lines(path, limits.CFG_BYTES, DataError))
        document = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as problem:
        raise ValueError(" ".join(str(problem).split())) from None
    return {k.lower(): v for k, v in document.items()} if isinstance(document, dict) else {}


def yaml_names(document: dict[str, Any]) -> list[str]:
    names = document["names"]
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("names must be a list, or be numbered from 0 without gaps")
    if document.get("nc", str(len(names))) != str(len(names)):
        raise ValueError(f"nc is {str(document['nc'])[:30]}, but there are {len(names)} names")
    return names


class Ultralytics(NumberedLabels):
    key, title, suffixes = "ultralytics", "an Ultralytics export", (".yaml", ".yml")

    def recognises(self, document: dict[str, Any]) -> bool:
        return bool(document.keys() & {"names", "nc"} and document.keys() & KEY_SPLITS.keys())

    def read(self, path: Path, document: dict[str, Any]) -> None:
        """Nothing yet: `finish` chooses among the files."""

    def finish(self) -> None:
        by_folder = defaultdict(list)
        for path in self.files:
            by_folder[path.parent].append(path)
        for folder, paths in by_folder.items():
            if any(outer in by_folder for outer in folder.parents):
                continue
            documents = {path: read_yaml(path) for path in paths}
            meanings = {self._meaning(path, one): path for path, one in documents.items()}
            if len(meanings) > 1:
                first, second, *_ = meanings.values()
                raise DataError(
                    f"{first} and {second} describe different data sets; "
                    "give the one that is meant in place of the folder"
                )
            with self.record(paths[0]):
                self._read_yaml(paths[0], documents[paths[0]])

    def _meaning(self, path: Path, document: dict[str, Any]) -> str:
        with self.record(path):
            places = [(split, place) for split, _, place in self._places(path, document)]
            return repr([self._names(document), sorted(map(str, places))])
        return str(path)

    def _names(self, document: dict[str, Any]) -> list[str] | None:
        if self.choices.names:
            return read_names(self.choices.names)
        return yaml_names(document) if "names" in document else None

    def _read_yaml(self, path: Path, document: dict[str, Any]) -> None:
        names = self._names(document)
        self.declare(names or [])
        points, values = map(int, document.get("kpt_shape") or (0, 0))
        listed: set[Path] = set()
        absent = []
        for split, entry, place in self._places(path, document):
            if not place:
                absent.append((split, entry))
                continue
            images = self._images_in(place)
            labels = {image: find_label(image) for image in images}
            listed.update(images)
            if images and not any(labels.values()):
                if split != "test":
                    self.faults.append(f"{path}: no image in {entry} has a label file")
                continue
            for image, label in labels.items():
                # As in Ultralytics, an image without a label file is one without objects.
                self.add_labelled(image, label, split, names, points * values)
            blank = sum(label is None for label in labels.values())
            self.account.remarks["Took {} images without a label file as showing nothing"] += blank
        unlisted = (image for image in self.folder.images if image not in listed)
        others = {image: label for image in unlisted if (label := find_label(image))}
        for image, label in others.items():
            self.leave_unlisted(image, label)
        for split, entry in absent:
            # Roboflow names all three splits even if it made one.
            if split == "train" or (others and split == "valid"):
                self.faults.append(f"{path}: no such folder or list: {entry!r}")
        self.declare_numbers()

    def _images_in(self, place: Path) -> list[Path]:
        """Of a folder or a list, or the image that it is."""
        if place.is_file():
            return [place] if place.suffix.lower() in SUFFIXES else self.read_list(place)
        inside = place.is_relative_to(self.folder.root) and not self.choices.images
        start = os.path.join(place, "")
        images = [i for i in self.folder.images if str(i).startswith(start)] if inside else []
        return images or Folder(place).images

    def _places(self, path: Path, document: dict[str, Any]) -> list[tuple[str, str, Path | None]]:
        """Each folder or list that it names: its split, its text, and where it is."""
        top, places = document.get("path", ""), []
        for key, value in document.items():
            for entry in (value if isinstance(value, list) else [value]) * (key in KEY_SPLITS):
                if not isinstance(entry, str) or not isinstance(top, str):
                    raise ValueError(f"path and {key} must name folders or lists")
                if entry not in NOTHING:
                    place = self._locate(path.parent, "" if top in NOTHING else top, entry)
                    places.append((KEY_SPLITS[key], entry, place))
        return places

    def _locate(self, home: Path, top: str, entry: str) -> Path | None:
        """Exports often hold ../ or another machine's folders before the part that matters."""
        own = path_parts(entry)
        whole = (*path_parts(top), *own) if top else own
        # A path may lose any of its start, but not the part that tells one split from another.
        telling = [at for at, part in enumerate(own) if named_splits([part])] or [len(own) - 1]
        tails = [whole[start:] for start in range(len(whole) - len(own) + telling[-1] + 1)]
        written = [home / top.replace("\\", "/") / entry.replace("\\", "/"), home / entry]
        places = [written[0], home.joinpath(*own), *(home.joinpath(*tail) for tail in tails)]
        places = [Path(os.path.normpath(place)) for place in places]
        inside = [place for place in places if place.is_relative_to(self.folder.root)]
        outside = [Path(os.path.normpath(place)) for place in written]
        return next(filter(os.path.exists, inside + outside), None) or self._only_folder(tails[-1])

    def _only_folder(self, tail: Parts) -> Path | None:
        found = [path for path in self.folder.directories if path.parts[-len(tail) :] == tail]
        found = [path for path in found if "labels" not in path.parts[-2:]]
        return found[0] if len(found) == 1 else None
