"""`darkpy init`: copy data sets into a project, with a cfg and weights to start from."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darkpy import surgery, zoo
from darkpy.arguments import Size, parse_size
from darkpy.errors import DarkpyError, DataError
from darkpy.formats.cfg import write_cfg
from darkpy.formats.files import Names, PathLike, reason
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays
from darkpy.projects import joining, recipe, sources
from darkpy.projects.readers.base import Choices
from darkpy.projects.samples import Sample, Source
from darkpy.projects.splits import by_split, set_aside
from darkpy.projects.writing import needs_ignoring, write_lines, write_samples
from darkpy.training.datasets import difficult_key

Splits = dict[str, list[Sample]]


class Project(NamedTuple):
    cfg: Path
    data: Path
    best: Path  # where training will put its best weights
    source: Source  # what was taken, and the account of what was not
    counts: dict[str, int]  # images in each split


def init(
    dataset: PathLike | Iterable[PathLike],
    out: PathLike,
    cfg: PathLike | None = None,
    weights: PathLike | None = None,
    size: Size | None = None,
    seed: int = 0,
    link: bool = False,
    skip_faulty: bool = False,
    **choices: Any,
) -> Project:
    """Set up fine-tuning of `cfg` and `weights`, or else of the bundled detector.

    With `link`, the project points to the images instead of holding copies.
    `choices` are the fields of `Choices`, which settle how a data set is read.
    """
    paths, out = sources.as_paths(dataset), Path(out)
    if any(path.is_dir() and out.resolve().is_relative_to(path.resolve()) for path in paths):
        raise DataError(
            f"{out} is inside the data set, which darkpy never changes; choose another --out"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} is not an empty folder; choose another --out")
    with sources.opened(paths, Choices(skip_faulty=skip_faulty, **choices), link) as source:
        splits = _split(source, seed)
        sources.tell(source)
        boxes = np.concatenate([sample.boxes for sample in splits["train"]])[:, 2:4]
        if source.detects and not len(boxes):
            raise DataError(f"{paths[0]}: no training image has a labelled object")
        if not source.detects and len(source.names) < 2:
            raise DataError(f"{paths[0]}: a classifier needs two classes or more")
        base, start = _starting_point(cfg, weights, source.detects)
        images = np.array([sample.size for sample in splits["train"]], np.float32)
        wanted_size = parse_size(size) if size else None
        one_name = not any(map(_names_a_box_twice, source.samples))
        network = recipe.adapt(base, len(source.names), images, boxes, wanted_size, seed, one_name)

        # Darknet looks in the working directory first, so every name here is the project's own.
        name = re.sub(r"[^\w-]+", "_", out.resolve().name).strip("_-") or "project"
        existed = out.exists()
        try:
            (out / f"{name}_runs").mkdir(parents=True)
            keys = _write_data_set(out, name, source, splits, link)
            if start:
                keys["pretrained"] = f"{name}_start.weights"
                _write_start(start, out / keys["pretrained"], whole=bool(cfg) or source.detects)
            title = f"Adapted from {base.path.name} by darkpy init."
            write_cfg(out / f"{name}.cfg", network.sections, title)
            keys["backup"] = f"{name}_runs"
            write_lines(out / f"{name}.data", (f"{key} = {value}" for key, value in keys.items()))
        except BaseException as problem:  # all that is there, this call made
            shutil.rmtree(out, ignore_errors=True)
            if existed:
                out.mkdir(exist_ok=True)
            if isinstance(problem, OSError):
                raise DataError(f"{problem.filename or out}: {reason(problem)}") from None
            raise
    counts = {split: len(samples) for split, samples in splits.items()}
    best = out / f"{name}_runs" / f"{name}_best.weights"
    return Project(out / f"{name}.cfg", out / f"{name}.data", best, source, counts)


def _split(source: Source, seed: int) -> Splits:
    if len(source.samples) < 2:
        sources.tell(source)
        raise DataError(f"only {source.samples[0].image} has labels, and a project needs two")
    splits = by_split(source.samples)
    if not splits["train"]:
        splits = {"train": source.samples, "valid": [], "test": []}
    copies = joining.copies(sample.image for sample in source.samples)
    source.account.remarks[sources.COPIES] += len(copies)
    splits = set_aside(splits, seed, copies, fewest=1)
    source.account.remarks[sources.IGNORED] += sum(len(s.ignored) for s in source.samples)
    return splits


def _names_a_box_twice(sample: Sample) -> bool:
    rows = set(map(tuple, sample.boxes.tolist()))
    return len({row[:4] for row in rows}) < len(rows)


def _write_data_set(
    out: Path, name: str, source: Source, splits: Splits, link: bool
) -> dict[str, str]:
    """Returns the .data file's keys for it."""
    keys = {"classes": str(len(source.names))}
    keys["names" if source.detects else "labels"] = f"{name}.names"
    write_lines(out / f"{name}.names", source.names)
    folders = list(map(Names().new, source.names))
    if not source.detects and folders != source.names:
        keys |= {"labels": f"{name}_folders.txt", "names": f"{name}.names"}
        write_lines(out / keys["labels"], folders)
    for split, samples in splits.items():
        keys |= write_split(out, name, split, samples, folders, link)
    return keys


def write_split(
    out: Path, name: str, split: str, samples: list[Sample], folders: list[str], link: bool
) -> dict[str, str]:
    """Its images, labels and lists. Returns the .data file's keys for them."""
    place, keys = f"{name}_{split}", {}
    ignoring = needs_ignoring(split, samples)
    written = write_samples(out / place, place, samples, folders, link, ignoring)
    for key, lines in (split, written.images), (difficult_key(split), written.ignored):
        if lines:
            keys[key] = f"{name}_{key}.txt"
            write_lines(out / keys[key], lines)
    return keys


def _write_start(start: Path, path: Path, whole: bool) -> None:
    """The bundled classifier takes only the bundled detector's backbone."""
    if whole:
        shutil.copyfile(start, path)
    else:
        surgery.partial(Network.read(start.with_suffix(".cfg")), start, zoo.BACKBONE_LAYERS, path)


def _starting_point(
    cfg: PathLike | None, weights: PathLike | None, detects: bool
) -> tuple[Network, Path | None]:
    if not cfg:
        if weights:
            raise DarkpyError(f"give the .cfg file that goes with {weights}")
        bundled, start = zoo.model_files(zoo.BUNDLED_FOLDER)
        return Network.read(bundled) if detects else recipe.bundled_classifier(), start
    base = Network.read(Path(cfg))
    if bool(base.heads) != detects:
        kinds = ("a classifier", "boxes") if detects else ("a detector", "a class for each image")
        raise DarkpyError("{} is {}, but the data set has {}".format(cfg, *kinds))
    if weights:
        load_arrays(base, Path(weights), allow_backbone=True)
    return base, Path(weights) if weights else None
