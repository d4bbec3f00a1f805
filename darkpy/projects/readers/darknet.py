"""A text file of boxes for each image, with or without a .data file, lists and a names file."""

import contextlib
import functools
from collections import defaultdict
from pathlib import Path

from darkpy import limits
from darkpy.errors import DarkpyError, DataError
from darkpy.formats.data import DataFile, locate, read_names
from darkpy.formats.files import read_lines
from darkpy.formats.labels import find_label
from darkpy.projects.folder import Folder, path_parts
from darkpy.projects.readers.base import SPLIT_RANKS, Choices
from darkpy.projects.readers.numbered import NumberedLabels
from darkpy.projects.readers.ultralytics import read_yaml, yaml_names
from darkpy.projects.splits import SPLITS

NAME_FILES = "classes.txt", "labels.txt", "_classes.txt", "classes.list", "names.txt"


class Darknet(NumberedLabels):
    key, title = "darknet", "Darknet labels"

    def __init__(self, folder: Folder, choices: Choices, scratch: Path) -> None:
        super().__init__(folder, choices, scratch)
        self._names_by_file: dict[Path, list[str]] = {}
        self._names_by_home: dict[Path, list[str] | None] = {}

    def read_all(self, labels: dict[Path, Path], given: Path | None) -> None:
        """`labels` has each image's file. The user may have `given` a .data file or a list."""
        data = self._data_file(given)
        listed, covered = self._listed(data, given)
        labels = labels | {i: own for i in listed if i not in labels and (own := find_label(i))}
        own_names = self.choices.names or (data and self._named_by(data, "names"))
        if data and "names" in data.options and not own_names and self._name_files:
            raise DataError(
                f"{data.path}: its names file, {data.text('names', '')!r}, is not here; "
                "give the right one with --names"
            )
        for image, label in labels.items():
            split = listed.get(image, self.folder.split_of(image))
            if image not in listed and (split or "train") in covered:
                self.leave_unlisted(image, label)
                continue
            names = self._names_in(own_names) if own_names else self._names_for(label.parent)
            self.add_labelled(image, label, split, names)
        self.declare_numbers()
        homes, used = {label.parent for label in labels.values()}, set(labels.values())
        self.account.remarks["{} label files have no image"] += sum(
            path.parent in homes
            and path not in used
            and path.name.lower() not in NAME_FILES
            and not path.name.lower().startswith("readme")
            and self.folder.split_named_by(path) == self.folder.split_of(path)
            for path in self.folder.files(".txt")
        )

    def _data_file(self, given: Path | None) -> DataFile | None:
        if given:
            return DataFile(given) if given.suffix.lower() == ".data" else None
        usable = {}
        for path in self.folder.files(".data"):
            with contextlib.suppress(DarkpyError):  # other programs use this suffix too
                data = DataFile(path)
                files = tuple(self._named_by(data, key) for key in ("names", *SPLITS))
                if any(files[1:]) or len(self.folder.files(".data")) == 1:
                    usable[files] = data
        if len(usable) > 1:
            first, second, *_ = usable.values()
            raise DataError(
                f"{first.path} and {second.path} describe different data sets; "
                "give the one that is meant in place of the folder"
            )
        return next(iter(usable.values()), None)

    def _named_by(self, data: DataFile, key: str) -> Path | None:
        """The file of a key, whose path may start with folders that are not here."""
        parts = path_parts(data.text(key, ""))
        tails = [data.text(key, ""), *("/".join(parts[start:]) for start in range(len(parts)))]
        found = (locate(tail, data.path, self.folder.root / "_", cwd=False) for tail in tails)
        if path := next(filter(None, found), None):
            return path.absolute()
        moved = self.folder.files(Path(parts[-1]).suffix.lower())
        moved = [path for path in moved if path.name == parts[-1]]
        return moved[0] if len(moved) == 1 else None

    def _listed(
        self, data: DataFile | None, given: Path | None
    ) -> tuple[dict[Path, str], set[str]]:
        """The split of each listed image, and the splits that have lists."""
        lists = [(path, key) for key in SPLITS if data and (path := self._named_by(data, key))]
        if given and not data and self._is_list(given):
            lists = [(given, "train")]
        if not lists:
            texts = self.folder.files(".txt", ".list")
            named = [(path, self.folder.split_named_by(path)) for path in texts]
            lists = [
                (path, split)
                for path, split in named
                if split and not self.folder.has_image(path.stem) and self._is_list(path)
            ]
        listed: dict[Path, str] = {}
        for path, split in lists:
            for image in self.read_list(path):
                listed[image] = max(listed.get(image, ""), split, key=SPLIT_RANKS.index)
        return listed, {split for _, split in lists}

    def _is_list(self, path: Path) -> bool:
        if "imagesets/" in path.as_posix().lower() and path.parent.name.lower() != "main":
            return False  # VOC's lists for its other tasks
        with contextlib.suppress(DarkpyError):
            lines = read_lines(path, limits.LIST_BYTES, DataError)[:100]
            return any(self.folder.has_image(path_parts(line)[-1]) for line in lines)
        return False

    def _names_for(self, home: Path) -> list[str] | None:
        """From the files in the folders around a label, or else from any. They must agree."""
        if home not in self._names_by_home:
            files = self._name_files
            around = [path for top in (home, *home.parents) for path in files.get(top, [])]
            paths = around or [path for own in files.values() for path in own]
            for other in paths[1:]:
                if self._names_in(other) != self._names_in(paths[0]):
                    raise DataError(
                        f"{paths[0]} and {other} name different classes; "
                        "give the right one with --names"
                    )
            self._names_by_home[home] = self._names_in(paths[0]) if paths else None
        return self._names_by_home[home]

    @functools.cached_property
    def _name_files(self) -> dict[Path, list[Path]]:
        """By their folders."""
        paths = self.folder.files(".names", ".labels")
        paths += [
            path
            for path in self.folder.files(".txt", ".list")
            if path.name.lower() in NAME_FILES and not self.folder.has_image(path.stem)
        ]
        for path in self.folder.files(".yaml", ".yml"):
            with contextlib.suppress(DarkpyError, ValueError, RecursionError):
                paths += [path] * ("names" in read_yaml(path))
        files = defaultdict(list)
        for path in paths:
            files[path.parent].append(path)
        return files

    def _names_in(self, path: Path) -> list[str]:
        if path not in self._names_by_file:
            try:
                is_yaml = path.suffix.lower() in (".yaml", ".yml")
                names = yaml_names(read_yaml(path)) if is_yaml else read_names(path)
                self.declare(names)
            except (ValueError, KeyError) as problem:
                raise DataError(f"{path}: {problem}") from None
            self._names_by_file[path] = names
        return self._names_by_file[path]
