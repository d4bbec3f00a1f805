"""A folder for each class, which makes a classifier."""

import os
import re
from collections import defaultdict
from pathlib import Path

from darkpy.errors import DataError
from darkpy.projects.folder import MASK_FOLDER, Parts
from darkpy.projects.readers.base import Reader
from darkpy.projects.splits import named_splits

PHOTO_FOLDER = re.compile(r"(?i)((train|test|val|valid)_?)?(jpeg)?(images?|imgs?)")
LABEL_FOLDER = re.compile(r"(?i).*masks?|labels?|annotations?|gt|ground_?truth")
LABEL_SUFFIXES = ".json", ".xml", ".txt", ".csv", ".mat"


class ClassFolders(Reader):
    key, title = "folders", "a folder for each class"

    def read_all(self) -> None:
        """CLASS/..., SPLIT/CLASS/... or CLASS/SPLIT/..., below the folder that all images share."""
        by_folder = defaultdict(list)
        for image in self.folder.images:
            by_folder[image.parent].append(image)
        top = Path(os.path.commonpath([*by_folder] or [self.folder.root]))
        places = _classes_and_splits([folder.relative_to(top).parts for folder in by_folder])
        names = {name for name, _ in places.values()}
        if not self.choices.format:
            self._refuse_other_layouts(names)
        if len(names) < 2 or named_splits(names).keys() == names:
            return
        for folder, images in by_folder.items():
            name, split = places.get(folder.relative_to(top).parts, ("", ""))
            for image in images:
                if not name:
                    self.account.images[image] = "are in no class's folder"
                    continue
                with self.record(folder, image):
                    self.add(image, [], split, tags=[name])

    def split_of(self, image: Path) -> str:
        return ""  # a class may be called train

    def _refuse_other_layouts(self, names: set[str]) -> None:
        remedy = "If the folders are classes after all, give --format folders"
        masks = sorted(n for n in names if MASK_FOLDER.fullmatch(n) or LABEL_FOLDER.fullmatch(n))
        photos = sorted(filter(PHOTO_FOLDER.fullmatch, names))
        if photos and masks:
            raise DataError(
                f"{self.folder.root}: {masks[0]} seems to hold a mask for each image in "
                f"{photos[0]}. darkpy learns from boxes, so export those instead. {remedy}"
            )
        if photos and len(names) > 1:
            raise DataError(
                f"{self.folder.root}: found no labels for the images in {photos[0]}. {remedy}"
            )
        files = self.folder.files(*LABEL_SUFFIXES)
        beside = [path for path in files if self.folder.has_image(path.stem)]
        if len(names) > 1 and 2 * len(beside) > len(self.folder.images):
            raise DataError(
                f"{beside[0]} and others seem to be labels, in a form that darkpy does not read; "
                f"export them as COCO, VOC or YOLO. {remedy}"
            )


def _classes_and_splits(folders: list[Parts]) -> dict[Parts, tuple[str, str]]:
    """For those of the folders of images that belong to a class."""
    outer = named_splits({parts[0] for parts in folders if parts})
    # A split holds classes, so a folder named train that holds only images is a class.
    if not any(parts[1:] and parts[0] in outer for parts in folders):
        inner = named_splits({parts[1] for parts in folders if parts[1:]})
        return {parts: (parts[0], inner.get("".join(parts[1:2]), "")) for parts in folders if parts}
    places: dict[Parts, tuple[str, str]] = {}
    for name, split in outer.items():
        own = [parts for parts in folders if parts[:1] == (name,)]
        # Unpacking often wraps a split once more, as in seg_train/seg_train/forest.
        wrappers = {parts[1:2] for parts in own}
        wrapper = "".join(min(wrappers)) if len(wrappers) == 1 else ""
        wrapped = wrapper == name or bool(PHOTO_FOLDER.fullmatch(wrapper))
        depth = 2 if wrapped else 1
        places |= {parts: (parts[depth], split) for parts in own if parts[depth:]}
    return places
