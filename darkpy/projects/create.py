"""`darkpy init`: copy a data set into a project, with a cfg and weights to start from."""

import logging
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darkpy import surgery, zoo
from darkpy.arguments import Size, parse_size
from darkpy.errors import DarkpyError, DataError
from darkpy.formats.cfg import write_cfg
from darkpy.formats.files import Names, PathLike, reason
from darkpy.formats.labels import format_labels
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays
from darkpy.projects import coco, pascal, plain, recipe
from darkpy.projects.sources import Folder, Sample, Source
from darkpy.training.datasets import difficult_key, fault_list
from darkpy.vision.images import read_geometry

READERS = plain.read_ultralytics, coco.read, pascal.read, plain.read_darknet
VALID_SHARE = 0.15

log = logging.getLogger("darkpy")


class Project(NamedTuple):
    cfg: Path
    data: Path
    best: Path  # where training will put its best weights
    source: Source
    counts: dict[str, int]  # images in each split


def init(
    dataset: PathLike, out: PathLike, cfg: PathLike | None = None, weights: PathLike | None = None,
    size: Size | None = None, seed: int = 0, link: bool = False, skip_faulty: bool = False,
) -> Project:  # fmt: skip
    """Set up fine-tuning of `cfg` and `weights`, or else of the bundled detector.

    With `link`, the project points to the images instead of holding copies.
    """
    root, out = Path(dataset).absolute(), Path(out)
    root = root.parent if root.is_file() else root
    if not root.is_dir():
        raise DataError(f"{dataset}: no such folder")
    if out.resolve().is_relative_to(root.resolve()):
        raise DataError(
            f"{out} is inside the data set, which darkpy never changes; choose another --out"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} is not an empty folder; choose another --out")
    source, sizes = read_source(Folder(root.resolve()), skip_faulty)
    splits = split_samples(source.samples, seed)
    detects = source.samples[0].class_id < 0
    boxes = np.concatenate([sample.boxes for sample in splits["train"]])[:, 2:4]
    if detects and not len(boxes):
        raise DataError(f"{dataset}: no training image has a labelled object")
    base, start = _starting_point(cfg, weights, detects)
    images = np.array([sizes[sample.image] for sample in splits["train"]], np.float32)
    network = recipe.adapt(
        base, len(source.names), images, boxes, parse_size(size) if size else None, seed
    )

    name, existed = (
        re.sub(r"[^\w-]+", "_", out.resolve().name).strip("_-") or "project",
        out.exists(),
    )
    # Darknet looks in the working directory first, so every name here is the project's own.
    keys = {"classes": str(len(source.names)), "names" if detects else "labels": f"{name}.names"}
    try:
        (out / f"{name}_runs").mkdir(parents=True)
        folders = Names()
        classes = [folders.new(class_name) for class_name in source.names]
        for split, samples in splits.items():
            keys |= write_split(out, name, split, samples, classes, link)
        (out / f"{name}.names").write_text("".join(f"{n}\n" for n in source.names), "utf-8")
        if not detects and classes != source.names:
            keys |= {"labels": f"{name}_folders.txt", "names": f"{name}.names"}
            (out / keys["labels"]).write_text("".join(f"{n}\n" for n in classes), "utf-8")
        if start:
            keys["pretrained"] = f"{name}_start.weights"
            if cfg or detects:
                shutil.copyfile(start, out / keys["pretrained"])
            else:
                whole = Network.read(start.with_suffix(".cfg"))
                surgery.partial(whole, start, zoo.BACKBONE_LAYERS, out / keys["pretrained"])
        write_cfg(
            out / f"{name}.cfg", network.sections, f"Adapted from {base.path.name} by darkpy init."
        )
        keys["backup"] = f"{name}_runs"
        (out / f"{name}.data").write_text("".join(f"{k} = {v}\n" for k, v in keys.items()), "utf-8")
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


def read_source(folder: Folder, skip_faulty: bool) -> tuple[Source, dict[Path, tuple[int, int]]]:
    """With each image's size."""
    source = next(filter(None, (read(folder) for read in READERS)), None)
    if not source and not folder.faults:
        source = plain.read_class_folders(folder)
    sizes, samples = dict[Path, tuple[int, int]](), dict[Path, Sample]()
    for sample in source.samples if source else ():
        if not np.array_equal(samples.setdefault(sample.image, sample).boxes, sample.boxes):
            folder.faults.append(f"{sample.image}: annotated twice, with different boxes")
            sizes.pop(sample.image, None)
            continue
        try:
            sizes[sample.image] = read_geometry(sample.image).size
        except DarkpyError as problem:
            folder.faults.append(str(problem))
    if folder.faults:
        listed = fault_list(folder.root, folder.faults)
        if not skip_faulty:
            raise DataError(f"{listed}\nMend them, or leave those images out with --skip-faulty")
        log.warning("%s\nThose images are left out", listed)
    if not source or len(sizes) < 2:
        raise DataError(
            f"{folder.root}: found fewer than two labelled images; darkpy reads Darknet labels, "
            "data.yaml, VOC XML, COCO JSON, and a folder for each class"
        )
    if folder.empty_boxes:
        log.warning("Dropped %d boxes of zero size", folder.empty_boxes)
    return source._replace(samples=[samples[image] for image in sizes]), sizes


def split_samples(samples: list[Sample], seed: int) -> dict[str, list[Sample]]:
    """The data set's own splits. Without one to validate on, a share of each class is set aside."""
    splits = {
        key: [s for s in samples if (s.split or "train") == key]
        for key in ("train", "valid", "test")
    }
    if not splits["train"]:
        splits = {"train": samples, "valid": [], "test": []}
    if splits["test"] and not splits["valid"]:
        splits["valid"], splits["test"] = splits["test"], []
    if not splits["valid"]:
        order = np.random.default_rng(seed).permutation(len(splits["train"])).tolist()
        order.sort(key=lambda index: splits["train"][index].class_id)
        count = max(1, round(VALID_SHARE * len(order)))
        aside = {order[(2 * i + 1) * len(order) // (2 * count)] for i in range(count)}
        splits["valid"] = [s for index, s in enumerate(splits["train"]) if index in aside]
        splits["train"] = [s for index, s in enumerate(splits["train"]) if index not in aside]
    return {key: chosen for key, chosen in splits.items() if chosen}


def write_split(
    out: Path, name: str, split: str, samples: list[Sample], classes: list[str], link: bool
) -> dict[str, str]:
    """Returns the .data file's keys for it. Scoring ignores what `ignored` holds."""
    stems, lists = Names(), {split: list[Path]()}
    ignoring = split != "train" and any(len(sample.ignored) for sample in samples)
    for sample in samples:
        place = Path(f"{name}_{split}", classes[sample.class_id] if sample.class_id >= 0 else "")
        stem = stems.new(sample.image.stem)
        image = place / f"{stem}{sample.image.suffix.lower()}"
        (out / place).mkdir(parents=True, exist_ok=True)
        if link:
            (out / image).symlink_to(sample.image.absolute())
        else:
            shutil.copyfile(sample.image, out / image)
        lists[split].append(image)
        if sample.class_id < 0:
            (out / place / f"{stem}.txt").write_text(format_labels(sample.boxes))
        if ignoring:
            label = place / f"{stems.new(stem + '_difficult')}.txt"
            (out / label).write_text(format_labels(sample.ignored))
            lists.setdefault(difficult_key(split), []).append(label)
    for key, paths in lists.items():
        (out / f"{name}_{key}.txt").write_text("".join(f"{p.as_posix()}\n" for p in paths), "utf-8")
    return {key: f"{name}_{key}.txt" for key in lists}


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
