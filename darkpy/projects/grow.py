"""`darkpy add`: more images and new classes for a project, all at once or not at all."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darkpy import limits
from darkpy.arguments import find_names
from darkpy.errors import DataError
from darkpy.formats.cfg import edited, write_cfg
from darkpy.formats.data import DataFile, read_names
from darkpy.formats.files import Names, PathLike, read_lines
from darkpy.formats.labels import find_label, format_labels
from darkpy.formats.project import ProjectFolder, open_project
from darkpy.formats.transactions import Transaction, transaction
from darkpy.layers.network import Network
from darkpy.layers.retarget import with_classes, with_more_classes
from darkpy.layers.storage import load_arrays, save_arrays
from darkpy.projects import joining, recipe, sources
from darkpy.projects.readers.base import Choices
from darkpy.projects.samples import NO_BOXES, Account, Sample, Source
from darkpy.projects.splits import SPLITS, by_split, set_aside
from darkpy.projects.writing import needs_ignoring, write_lines, write_samples
from darkpy.training.audit import some_of
from darkpy.training.checkpoints import RunFiles
from darkpy.training.datasets import difficult_key, read_datasets

log = logging.getLogger("darkpy")


class Addition(NamedTuple):
    source: Source  # what was taken, with all of the project's classes, and the account
    counts: dict[str, int]  # new images in each split
    classes: list[str]  # the new ones


def add(
    project: PathLike,
    dataset: PathLike | Iterable[PathLike],
    seed: int = 0,
    link: bool = False,
    relabel: bool = False,
    **choices: Any,
) -> Addition:
    """The project's images keep their splits, and its classes their numbers.

    With `relabel`, an image that the project already has takes the data set's labels.
    `choices` are the fields of `Choices`, which settle how a data set is read.
    """
    folder, paths = open_project(project), sources.as_paths(dataset)
    if any(folder.folder.resolve().is_relative_to(path.resolve()) for path in paths):
        raise DataError(f"{folder.folder} is inside the data set; give the new images' own folder")
    with (
        RunFiles(folder.runs, folder.cfg.stem).locked(),
        sources.opened(paths, Choices(**choices), link) as source,
    ):
        network, data = Network.read(folder.cfg), DataFile(folder.data, cwd=False)
        held = _contents(network, data)
        joined = joining.join(held, source, relabel)
        copies = joining.copies(sample.image for sample in joined.new)
        source.account.remarks[sources.COPIES] += len(copies)
        source.account.remarks[sources.IGNORED] += sum(len(s.ignored) for s in joined.new)
        splits = set_aside(by_split(joined.new), seed, copies, fewest=0)
        sources.tell(source)
        if source.detects and source.account.boxes[f"their images {joining.DISAGREEING}"]:
            log.warning("With --relabel, the duplicates' labels would replace the project's")
        taken = source._replace(names=joined.names, samples=joined.new + joined.gains)
        counts = {split: len(samples) for split, samples in splits.items()}
        if not joined.new and not joined.relabelled:
            return Addition(taken, counts, [])
        if source.detects and joined.new and joined.lacking:
            log.warning(
                "The new images have no labels of %s; any that they show count as background",
                some_of(joined.lacking),
            )
        with transaction(folder.folder) as changes:
            growth = Growth(folder, data, changes)
            growth.add_images(held, splits, growth.add_names(held, joined.names), link)
            growth.relabel(joined.relabelled)
            growth.adapt_model(network, held, joined.names, counts.get("train", 0))
            growth.write_data_file()
    return Addition(taken, counts, joined.names[len(held.names) :])


def _contents(network: Network, data: DataFile) -> Source:
    """The project, as a data set."""
    keys, samples = [key for key in SPLITS if key in data.options], []
    for key, dataset in zip(keys, read_datasets(data, network, keys), strict=True):
        for image, truth in zip(dataset.images, dataset.truths, strict=True):
            boxes, class_id = (truth, -1) if network.heads else (NO_BOXES, truth)
            samples.append(Sample(image.absolute(), (0, 0), key, boxes, class_id=class_id))
    numbers = list(map(str, range(network.classes)))
    names = find_names(network, data, None) or numbers
    if len(set(names)) < len(names) or not np.array_equal(network.class_map, range(len(names))):
        raise DataError(f"{data.path}: to add to it, each class needs a number and name of its own")
    return Source("the project", names, samples, Account(), named=names != numbers)


class Growth:
    """Stages each of the project's files as it will be."""

    def __init__(self, project: ProjectFolder, data: DataFile, changes: Transaction) -> None:
        self.project, self.data, self.changes = project, data, changes
        self.name = project.data.stem
        self.keys: dict[str, str] = {}  # of the data file, where they change

    def _new_file(self, key: str, name: str) -> Path:
        """The data file's `key` will name it."""
        self.keys[key] = Names(path.name for path in self.project.folder.iterdir()).new(name)
        return self.project.folder / self.keys[key]

    def add_names(self, held: Source, names: list[str]) -> list[str]:
        """Returns each class's folder, for a classifier."""
        if "classes" in self.data.options:
            self.keys["classes"] = str(len(names))
        found = self.data.names()
        path = found[0] if found else self._new_file("names", f"{self.name}.names")
        write_lines(self.changes.stage(path), names)
        if held.detects:
            return names
        labels = self.data.file("labels") if "labels" in self.data.options else path
        folders = read_names(labels)[: len(held.names)]
        folders += map(Names(folders).new, names[len(held.names) :])
        if labels == path and folders != names:  # one file can no longer serve for both
            self.keys["names"] = os.path.relpath(path, self.project.folder)
            labels = self._new_file("labels", f"{self.name}_folders.txt")
        if labels != path:
            write_lines(self.changes.stage(labels), folders)
        return folders

    def add_images(
        self, held: Source, splits: dict[str, list[Sample]], folders: list[str], link: bool
    ) -> None:
        if not splits:
            return
        places = (f"{self.name}_added{number}" for number in itertools.count(1))
        place = next(place for place in places if not (self.project.folder / place).exists())
        staged = self.changes.stage(self.project.folder / place)
        for split, samples in splits.items():
            second = difficult_key(split)
            ignoring = needs_ignoring(split, samples) or second in self.data.options
            written = write_samples(
                staged / split, f"{place}/{split}", samples, folders, link, ignoring
            )
            self._extend(split, written.images)
            if ignoring and second not in self.data.options:
                (staged / "nothing.txt").touch()
                earlier = sum(sample.split == split for sample in held.samples)
                written.ignored[:0] = [f"{place}/nothing.txt"] * earlier
            if ignoring:
                self._extend(second, written.ignored)

    def _extend(self, key: str, lines: list[str]) -> None:
        if key in self.data.options:
            path = self.data.file(key)
            lines = [*filter(str.strip, read_lines(path, limits.LIST_BYTES, DataError)), *lines]
        else:
            path = self._new_file(key, f"{self.name}_{key}.txt")
        write_lines(self.changes.stage(path), lines)

    def relabel(self, samples: list[Sample]) -> None:
        for sample in samples:
            label = find_label(sample.image) or sample.image.with_suffix(".txt")
            self.changes.stage(label).write_text(format_labels(sample.boxes))

    def adapt_model(self, network: Network, held: Source, names: list[str], images: int) -> None:
        """The cfg for `images` more and these classes, and weights that know what the best do."""
        grown = with_classes(network, len(names)) if names != held.names else network
        sections, before = grown.sections, sum(sample.split == "train" for sample in held.samples)
        if network.options.integer("max_batches", 0) == recipe.iterations_for(before):
            longer = {"max_batches": recipe.iterations_for(before + images)}
            sections = edited(sections, {grown.options: dict(longer)})
        write_cfg(self.changes.stage(self.project.cfg), sections)
        if not (trained := self.project.trained()):
            return
        # Whatever `pretrained` names may be the user's own file, so it is not written over.
        self.keys["pretrained"] = f"{self.name}_start.weights"
        start = self.changes.stage(self.project.folder / self.keys["pretrained"])
        if grown is network:
            shutil.copyfile(trained, start)
            return
        save_arrays(
            grown, start, with_more_classes(network, load_arrays(network, trained), grown), 0
        )
        # The earlier run's weights fit only the earlier cfg and names, so those go with them.
        run = RunFiles(self.project.runs, self.project.cfg.stem)
        aside = run.next_aside()
        for path in run.existing(numbered_after=0):
            self.changes.move(path, aside / path.name)
        shutil.copyfile(self.project.cfg, self.changes.stage(aside / self.project.cfg.name))
        write_lines(self.changes.stage(aside / f"{self.name}.names"), held.names)
        shutil.copyfile(start, self.changes.stage(run.best))

    def write_data_file(self) -> None:
        lines = read_lines(self.data.path, limits.CFG_BYTES, DataError)
        while lines and not lines[-1].strip():
            lines.pop()
        for key, value in self.keys.items():
            if key in self.data.options:
                lines[self.data.options[key].line - 1] = f"{key} = {value}"
            else:
                lines.append(f"{key} = {value}")
        write_lines(self.changes.stage(self.data.path), lines)
