"""A project's copies of images and labels, and its text files."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from darkpy.formats.files import Names
from darkpy.formats.labels import format_labels
from darkpy.projects.samples import Sample


class Written(NamedTuple):
    """Lines for a split's list, and for the parallel list of boxes that scoring ignores."""

    images: list[str]
    ignored: list[str]


def write_samples(
    folder: Path, place: str, samples: list[Sample], classes: list[str], link: bool, ignoring: bool
) -> Written:
    """Into `folder`, which the lists will call `place`. `classes` names a classifier's folders."""
    stems, written = Names(), Written([], [])
    for name in {classes[sample.class_id] if sample.class_id >= 0 else "" for sample in samples}:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for sample in samples:
        stem = stems.new(sample.image.stem)
        image = f"{stem}{sample.image.suffix.lower()}"
        if sample.class_id >= 0:
            image = f"{classes[sample.class_id]}/{image}"
        else:
            (folder / f"{stem}.txt").write_text(format_labels(sample.boxes))
        if link:
            (folder / image).symlink_to(sample.image)
        else:
            shutil.copyfile(sample.image, folder / image)
        written.images.append(f"{place}/{image}")
        if ignoring:
            label = f"{stems.new(stem + '_difficult')}.txt"
            (folder / label).write_text(format_labels(sample.ignored))
            written.ignored.append(f"{place}/{label}")
    return written


def needs_ignoring(split: str, samples: list[Sample]) -> bool:
    return split != "train" and any(len(sample.ignored) for sample in samples)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
