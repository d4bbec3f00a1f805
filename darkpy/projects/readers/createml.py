"""Create ML's JSON, as LabelImg, RectLabel and Roboflow write it. It gives boxes' centres."""

from pathlib import Path
from typing import Any

from darkpy.projects.readers.base import Reader
from darkpy.projects.readers.shapes import Shape, from_centre, numbers

IMAGE_KEYS = "image", "imagefilename", "imageFilename"
OBJECT_KEYS = "annotations", "annotation"


class CreateMl(Reader):
    key, title, suffixes = "createml", "Create ML JSON", (".json",)

    def recognises(self, document: Any) -> bool:
        first = document[0] if isinstance(document, list) and document else None
        return isinstance(first, dict) and all(
            first.keys() & keys for keys in (IMAGE_KEYS, OBJECT_KEYS)
        )

    def read(self, path: Path, document: Any) -> None:
        # LabelImg writes a file for each image, whose name says nothing about a split.
        alone = self.folder.has_image(path.stem) and len(document) == 1
        split = self.folder.split_of(path) if alone else self.folder.split_named_by(path)
        for position, entry in enumerate(document, 1):
            with self.record(f"{path}: entry {position}"):
                name = _first(entry, IMAGE_KEYS)
                image = self.find_beside(path, name) if alone else self.find(name, path)
                found = [
                    Shape(
                        thing["label"],
                        from_centre(*numbers(thing["coordinates"], "x y width height")),
                    )
                    for thing in _first(entry, OBJECT_KEYS)
                ]
                self.add(image, found, split)


def _first(entry: Any, keys: tuple[str, ...]) -> Any:
    return entry[next((key for key in keys if key in entry), keys[0])]
