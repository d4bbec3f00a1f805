"""A data set's files, listed once, and the way from a name in a label file to its image."""

import functools
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from darkpy.errors import DataError
from darkpy.projects.splits import named_splits
from darkpy.vision.images import SUFFIXES, Geometry, read_geometry

# Folders of pictures that share their stems with the photos, but are not photos.
MASK_FOLDER = re.compile(r"(?i)segmentation.*|panoptic.*|gt(fine|coarse)|masks|scribbles|trimaps")
UPLOAD = re.compile(r"(?!20[0-9]{6})[0-9a-f]{8}(?:-|__)(.+)")  # eight digits that are not a date
MOST_NAMESAKES = 8  # that are compared one by one

Parts = tuple[str, ...]


class Match(NamedTuple):
    image: Path
    # How many folders of the name agree, then how many the image shares with the label file.
    closeness: tuple[int, int]


class Folder:
    def __init__(self, root: Path, images: Path | None = None) -> None:
        """With `images`, the pictures are taken from that folder instead."""
        self.root = root
        self.directories: list[Path] = []
        self._by_suffix: defaultdict[str, list[Path]] = defaultdict(list)
        self._splits: dict[str, str] = {}  # of each folder, and each file that is named for one
        self._list(root, lambda suffix: not images or suffix not in SUFFIXES)
        if images:
            self._list(images, SUFFIXES.__contains__)
        self.images = self.files(*SUFFIXES)
        self._by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[_plain(image.stem)].append(image)
        self._namesakes: dict[str, dict[tuple[str, Parts], list[Path]]] = {}
        self._geometries: dict[Path, Geometry] = {}

    def _list(self, top: Path, wanted: Callable[[str], bool]) -> None:
        def refuse(problem: OSError) -> None:
            raise DataError(f"{problem.filename}: cannot be listed: {problem.strerror}")

        visited = set()
        for parent, folders, names in os.walk(top, onerror=refuse, followlinks=True):
            if (real := os.path.realpath(parent)) in visited:
                folders.clear()
                continue
            visited.add(real)
            self.directories.append(directory := Path(parent))
            folders[:] = sorted(f for f in folders if not f.startswith((".", "__MACOSX")))
            splits = named_splits(folders)
            for name in folders:
                inherited = self._splits.get(parent, "")
                self._splits[os.path.join(parent, name)] = splits.get(name, inherited)
            indexes = {}
            for name in sorted(name for name in names if not name.startswith(".")):
                stem, suffix = os.path.splitext(name)
                if wanted(suffix.lower()):
                    self._by_suffix[suffix.lower()].append(directory / name)
                if suffix.lower() not in SUFFIXES:
                    indexes[name] = stem
            splits = named_splits(indexes.values())
            for name, stem in indexes.items():
                if stem in splits:
                    self._splits[os.path.join(parent, name)] = splits[stem]

    def files(self, *suffixes: str) -> list[Path]:
        paths = (path for suffix in suffixes for path in self._by_suffix[suffix])
        return sorted(paths, key=lambda path: path.parts)

    def has_image(self, name: str) -> bool:
        """Whether an image has this stem, with any suffix."""
        return self._key(name) in self._by_stem

    def _key(self, name: str) -> str:
        """Label Studio gives an upload a prefix, and its exports often come without the images."""
        stem = _plain(image_stem(name))
        if stem in self._by_stem or not (upload := UPLOAD.fullmatch(stem)):
            return stem
        return upload[1] if upload[1] in self._by_stem else self._as_uploaded.get(upload[1], stem)

    @functools.cached_property
    def _as_uploaded(self) -> dict[str, str]:
        """Each stem, by what is left of it once an upload has lost its spaces and brackets."""
        return {re.sub(r"[^-\w.]", "", stem.replace(" ", "_")): stem for stem in self._by_stem}

    def geometry(self, image: Path) -> Geometry:
        if image not in self._geometries:
            self._geometries[image] = read_geometry(image)
        return self._geometries[image]

    def split_of(self, path: Path) -> str:
        """By the innermost folder around it that is named for a split."""
        return self._splits.get(os.path.dirname(path), "")

    def split_named_by(self, path: Path) -> str:
        """For a file that lists many images, such as val.json: by its name, else its folder."""
        return self._splits.get(str(path)) or self.split_of(path)

    def find_image(self, name: Parts, near: Path, split: str) -> Match:
        """The image whose path ends most like `name`, and then lies nearest to the file `near`."""
        stem, folders = self._key(name[-1]), tuple(map(_plain, name[:-1]))
        if stem not in self._by_stem:
            raise DataError(f"no such image: {name[-1][:200]!r}")
        images = self._by_stem[stem]
        if len(images) > MOST_NAMESAKES:
            images = self._nearest_namesakes(stem, folders, near)
        images = [image for image in images if not is_mask(image)] or images
        matches = [Match(image, _closeness(image, folders, near)) for image in images]
        best = max(match.closeness for match in matches)
        nearest = [match.image for match in matches if match.closeness == best]
        return Match(self._likeliest(nearest, name[-1], split), best)

    def _nearest_namesakes(self, stem: str, folders: Parts, near: Path) -> list[Path]:
        """A few of many images with one stem, among them the nearest, without a look at each."""
        if stem not in self._namesakes:
            index: dict[tuple[str, Parts], list[Path]] = defaultdict(list)
            self._namesakes[stem] = index
            for image in self._by_stem[stem]:
                own = image.parts[:-1]
                plain = tuple(map(_plain, own))
                for count in range(1, len(own) + 1):
                    index["ends", plain[-count:]].append(image)
                    index["starts", own[:count]].append(image)
        index = self._namesakes[stem]
        ends = [("ends", folders[start:]) for start in range(len(folders))]
        starts = [("starts", near.parts[:end]) for end in range(len(near.parts) - 1, 0, -1)]
        groups = (next((index[key] for key in keys if key in index), []) for keys in (ends, starts))
        return list(dict.fromkeys(image for group in groups for image in group[:MOST_NAMESAKES]))

    def _likeliest(self, candidates: list[Path], name: str, split: str) -> Path:
        preferences: list[Callable[[Path], bool]] = [
            lambda image: bool(split) and self.split_of(image) == split,
            lambda image: name in (image.name, image.stem),
            lambda image: _plain(name) == _plain(image.name),
            lambda image: image.parent.name.lower() in ("images", "jpegimages"),
        ]
        for prefers in preferences if len(candidates) > 1 else ():
            candidates = list(filter(prefers, candidates)) or candidates
        if len(candidates) > 1:
            raise DataError(
                f"{name!r} could be {candidates[0]} or {candidates[1]}; "
                "name the folder that is meant with --images"
            )
        return candidates[0]


def is_mask(image: Path) -> bool:
    return any(map(MASK_FOLDER.fullmatch, image.parts[-3:-1]))


def path_parts(text: str) -> Parts:
    """Of a path that was written on any system."""
    parts = re.split(r"[\\/]+", text.strip().strip('"'))
    return tuple(part for part in parts if part not in ("", ".")) or ("",)


def _closeness(image: Path, folders: Parts, near: Path) -> tuple[int, int]:
    own = image.parts[:-1]
    return _common(map(_plain, reversed(own)), reversed(folders)), _common(own, near.parts)


def _common(first: Iterable[str], second: Iterable[str]) -> int:
    """The length of their common start."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def image_stem(name: str) -> str:
    """Only an image's suffix is cut off, since a name may come without one and hold dots."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def _plain(text: str) -> str:
    """Without the differences that file systems make to case and accents."""
    return unicodedata.normalize("NFC", text).casefold()
