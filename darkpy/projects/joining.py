"""Data sets joined or narrowed by their classes' names, with each image taken once."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darkpy.errors import DataError
from darkpy.formats.files import reason
from darkpy.graph.ops import Array
from darkpy.projects.readers.shapes import without_case
from darkpy.projects.samples import NO_BOXES, Account, Sample, Source, same_boxes
from darkpy.training.audit import some_of

DISAGREEING = "are duplicates whose labels differ from those already taken"

log = logging.getLogger("darkpy")


class Joined(NamedTuple):
    """What a second data set brings to a first. Its classes are numbered as in `names`."""

    names: list[str]
    new: list[Sample]
    gains: list[Sample]  # duplicates, with only the boxes that are taken from them
    relabelled: list[Sample]  # the first's images that take those boxes
    lacking: list[str]  # the first's classes that the second does not have


def merged(sources: Sequence[Source]) -> Source:
    """One data set. Classes are matched by name, and an image that two hold is taken once."""
    whole, *others = sources
    for source in others:
        joined = join(whole, source)
        changed = {sample.image: sample for sample in joined.relabelled}
        whole.account.include(source.account)
        whole.account.images |= {s.image: "are duplicates" for s in joined.gains}
        whole = whole._replace(
            kind=whole.kind if source.kind in whole.kind else f"{whole.kind} and {source.kind}",
            names=joined.names,
            samples=[*(changed.get(s.image, s) for s in whole.samples), *joined.new],
        )
    for sample in whole.samples:  # one list's image is unlabelled to another
        whole.account.images.pop(sample.image, None)
    return whole


def join(first: Source, second: Source, relabel: bool = False) -> Joined:
    """The account of `second` is told what became of the images that both hold.

    Such an image keeps its labels and gains the boxes of new classes. With `relabel`, it takes
    the boxes of `second` for every class that `second` has.
    """
    if first.detects != second.detects:
        raise DataError("boxes cannot be joined with a class for each whole image")
    if first.named != second.named:
        raise DataError(
            "one data set names its classes and the other only numbers them, perhaps in another "
            "order; give --names with a file that has a name on each line"
        )
    names = _joined_names(first.names, second)
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*first.names, *names]))}
    held = {sample.image: sample for sample in first.samples}
    originals = copies([*held, *(sample.image for sample in second.samples)])
    renumbering, account = [numbers[name] for name in names], second.account
    shared = [number for number in renumbering if number < len(first.names)]
    new, gains, relabelled = [], [], {}
    for sample in (sample.renumbered(renumbering) for sample in second.samples):
        earlier = held.get(sample.image) or held.get(originals.get(sample.image, sample.image))
        if not earlier:
            new.append(sample)
        elif boxes := _kept_and_gained(earlier, sample, shared, relabel, account):
            relabelled[earlier.image] = earlier._replace(boxes=np.concatenate(boxes))
            gains.append(sample._replace(boxes=boxes[1], ignored=NO_BOXES))
    lacking = sorted(set(first.names) - set(names), key=numbers.__getitem__)
    return Joined(list(numbers), new, gains, list(relabelled.values()), lacking)


def _joined_names(known: list[str], source: Source) -> list[str]:
    """The source's names, spelled as they already are."""
    spellings, exact = {without_case(name): name for name in known}, set(known)
    names = [n if n in exact else spellings.get(without_case(n), n) for n in source.names]
    for given, name in zip(source.names, names, strict=True):
        if given != name:
            log.warning("Took the class %s to mean %s", given, name)
    return names


def _kept_and_gained(
    earlier: Sample, sample: Sample, shared: list[int], relabel: bool, account: Account
) -> tuple[Array, Array] | None:
    """The boxes of `earlier`, if its duplicate changes them. Both have the `shared` classes."""
    ours, theirs = (np.isin(one.boxes[:, 4], shared) for one in (earlier, sample))
    agrees = same_boxes(earlier.boxes[ours], sample.boxes[theirs], 1e-3)
    if relabel and not agrees:
        return earlier.boxes[~ours], sample.boxes
    why = "are duplicates" if agrees and earlier.class_id == sample.class_id else DISAGREEING
    account.boxes[f"their images {why}"] += sample.box_count - int((~theirs).sum())
    if theirs.all():
        account.images[sample.image] = why
        return None
    return earlier.boxes, sample.boxes[~theirs]


def only_classes(source: Source, wanted: Sequence[str]) -> Source:
    """A detector keeps the images that are left with no boxes: they show what is background."""
    names = list(dict.fromkeys([wanted] if isinstance(wanted, str) else wanted))
    for name in names:
        if name not in source.names:
            raise DataError(f"the data set has no class {name!r}; it has {some_of(source.names)}")
    numbers = [names.index(name) if name in names else -1 for name in source.names]
    samples = []
    for given in source.samples:
        sample = given.renumbered(numbers)
        if sample.class_id < 0 <= given.class_id:
            source.account.images[sample.image] = "are of other classes"
            continue
        boxes, ignored = (rows[rows[:, 4] >= 0] for rows in (sample.boxes, sample.ignored))
        samples.append(sample._replace(boxes=boxes, ignored=ignored))
        source.account.boxes["they are of other classes"] += given.box_count - samples[-1].box_count
    return source._replace(names=names, samples=samples)


def copies(images: Iterable[Path]) -> dict[Path, Path]:
    """Each file that has the same bytes as an earlier one, with the first of them."""
    by_size, found = defaultdict(list), dict[Path, Path]()
    try:
        for image in dict.fromkeys(images):
            by_size[os.path.getsize(image)].append(image)
        for alike in by_size.values():
            firsts: dict[bytes, Path] = {}
            for image in alike if alike[1:] else ():
                first = firsts.setdefault(hashlib.sha256(image.read_bytes()).digest(), image)
                if first is not image:
                    found[image] = first
    except OSError as problem:
        raise DataError(f"{problem.filename}: cannot be read: {reason(problem)}") from None
    return found
