"""Find out which formats of labels a folder holds, and choose among them."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from defusedxml import ElementTree

from darkpy import limits
from darkpy.errors import DarkpyError, DataError, LimitError
from darkpy.formats.files import identify_impostor, read_lines, reason
from darkpy.formats.labels import find_label
from darkpy.projects.folder import Folder
from darkpy.projects.readers.base import Choices, Reader
from darkpy.projects.readers.class_folders import ClassFolders
from darkpy.projects.readers.coco import Coco, repeats_instances
from darkpy.projects.readers.createml import CreateMl
from darkpy.projects.readers.csv_boxes import CsvBoxes
from darkpy.projects.readers.cvat import Cvat
from darkpy.projects.readers.darknet import Darknet
from darkpy.projects.readers.label_studio import LabelStudio
from darkpy.projects.readers.labelme import LabelMe
from darkpy.projects.readers.pixel_text import KERAS_FILE, PixelText, are_pixel_labels
from darkpy.projects.readers.tables import read_table
from darkpy.projects.readers.ultralytics import Ultralytics, read_yaml
from darkpy.projects.readers.voc import Voc
from darkpy.projects.samples import Sample, Source, same_boxes
from darkpy.training.datasets import fault_list

# A file goes to the first that recognises it. Of two that agree, the first is taken.
FILE_READERS = Ultralytics, Coco, Voc, Cvat, LabelMe, LabelStudio, CreateMl, CsvBoxes
FORMATS = [reader.key for reader in (*FILE_READERS, Darknet, PixelText, ClassFolders)]
AGREEMENT = 0.02  # of the image's side; converters round, and disagree about the first pixel

log = logging.getLogger("darkpy")


class Reading(NamedTuple):
    reader: Reader
    source: Source


def _read_json(path: Path) -> Any:
    if path.stat().st_size > limits.JSON_BYTES:
        raise LimitError(f"{path}: larger than {limits.describe_bytes(limits.JSON_BYTES)}")
    content = path.read_bytes()
    if impostor := identify_impostor(content):
        raise ValueError(impostor)
    return json.loads(content)


def _read_xml(path: Path) -> Any:
    try:
        return ElementTree.fromstring(
            "\n".join(read_lines(path, limits.LIST_BYTES, DataError)).strip()
        )
    except ElementTree.ParseError as problem:
        raise ValueError(str(problem)) from None


PARSERS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    ".json": ("JSON", _read_json),
    ".xml": ("XML", _read_xml),
    ".csv": ("CSV", read_table),
    ".tsv": ("CSV", read_table),
    ".yaml": ("YAML", read_yaml),
    ".yml": ("YAML", read_yaml),
}


def read_folder(folder: Folder, given: Path | None, choices: Choices, scratch: Path) -> Source:
    """Its labels, or only those of the file that was `given`. Every fault is listed at once."""
    wanted = [choices.format] if choices.format else FORMATS
    kinds: list[type[Reader]] = [kind for kind in FILE_READERS if kind.key in wanted]
    readers = [kind(folder, choices, scratch) for kind in kinds]
    paths = [given] if given else [p for p in folder.files(*PARSERS) if not repeats_instances(p)]
    unreadable = _offer_files([path for path in paths if path.suffix.lower() in PARSERS], readers)
    readers = [reader for reader in readers if reader.files]
    if not (given and given.suffix.lower() in PARSERS):
        readers += _read_text_labels(folder, given, choices, scratch, readers)
    readings = [Reading(reader, reader.source()) for reader in readers]
    if any(_box_count(reading.source) for reading in readings):
        readings = [reading for reading in readings if reading.source.detects]
    # Folders are classes only where nothing suggests boxes, not even a damaged file.
    damaged = any(path.suffix.lower() in (".json", ".xml") for path in unreadable)
    tagged = all(not reading.source.detects for reading in readings)
    if ClassFolders.key in wanted and not given and not damaged and tagged:
        readings = _read_class_folders(folder, choices, scratch, bool(readings)) + readings

    chosen = _choose(folder, readings)
    faults, suffixes = list[str](), tuple(PARSERS)
    if chosen:
        faults, suffixes = chosen.reader.faults, chosen.reader.suffixes
        if not chosen.source.named:  # a damaged YAML file may be the one that has the names
            suffixes += Ultralytics.suffixes
    faults += [fault for path, fault in unreadable.items() if path.suffix.lower() in suffixes]
    if faults:
        listed = fault_list(given or folder.root, faults)
        if not choices.skip_faulty:
            raise DataError(f"{listed}\nMend them, or leave those images out with --skip-faulty")
        log.warning("%s\nThose images are left out, and their boxes are not counted", listed)
    if not chosen or not chosen.source.samples:
        raise DataError(
            f"{given or folder.root}: found {len(folder.images):,} images, and labels for none of "
            f"them. darkpy reads these formats: {', '.join(wanted)}"
        )
    return chosen.source


def _offer_files(paths: list[Path], readers: list[Reader]) -> dict[Path, str]:
    """Each is parsed once. Returns the fault of each that cannot be parsed."""
    unreadable = {}
    for path in paths:
        if not (takers := [reader for reader in readers if path.suffix.lower() in reader.suffixes]):
            continue
        language, parse = PARSERS[path.suffix.lower()]
        try:
            document = parse(path)
        except DarkpyError as problem:
            unreadable[path] = str(problem)
            continue
        except (OSError, ValueError, RecursionError) as problem:
            unreadable[path] = f"{path}: not readable as {language}: {reason(problem)}"
            continue
        if reader := next((taker for taker in takers if taker.recognises(document)), None):
            reader.files.append(path)
            with reader.record(path):
                reader.read(path, document)
    for reader in readers:
        reader.finish()
    return unreadable


def _read_text_labels(
    folder: Folder, given: Path | None, choices: Choices, scratch: Path, others: list[Reader]
) -> list[Reader]:
    """The reader of the folder's .txt labels, if it has any. `others` have found theirs."""
    if choices.format not in (None, Darknet.key, PixelText.key):
        return []
    darknet, pixels = Darknet(folder, choices, scratch), PixelText(folder, choices, scratch)
    texts = folder.files(".txt")
    for path in (path for path in texts if path.name == KERAS_FILE):
        pixels.files.append(path)
        with pixels.record(path):
            pixels.read_keras(path)
    namesakes = [path for path in texts if folder.has_image(path.stem)]
    if pixels.files or (others and not namesakes):
        return [pixels] * bool(pixels.files)
    has_yaml = any(isinstance(reader, Ultralytics) for reader in others)
    if has_yaml and not are_pixel_labels(namesakes):
        return []  # its reader has taken these labels
    labels = {image: label for image in folder.images if (label := find_label(image))}
    in_pixels = are_pixel_labels(list(labels.values()) or namesakes)
    reader = pixels if in_pixels else darknet
    for path in () if labels else namesakes:  # they are in a folder of some other name
        with reader.record(path):
            if labels.setdefault(reader.find_beside(path), path) != path:
                raise DataError("another text file labels the same image")
    if in_pixels:
        pixels.read_all(labels)
    elif labels or given:
        darknet.read_all(labels, given)
    return [reader] if labels or given or reader.faults else []


def _read_class_folders(
    folder: Folder, choices: Choices, scratch: Path, tagged: bool
) -> list[Reading]:
    """If the images are `tagged` with classes anyway, folders that are not classes do no harm."""
    reader = ClassFolders(folder, choices, scratch)
    try:
        reader.read_all()
    except DataError:
        if not tagged:
            raise
    source = reader.source()
    return [Reading(reader, source)] if source.samples or reader.faults else []


def _choose(folder: Folder, readings: list[Reading]) -> Reading | None:
    """The first that holds all that the others do. Those that label no image do not count."""
    usable = [r for r in readings if any(s.classes or s.box_count for s in r.source.samples)]
    if not usable:
        return next(iter(readings), None)
    for reading in usable:
        others = [other for other in usable if other is not reading]
        if all(_holds(reading.source, other.source) for other in others):
            for other in readings:
                if other is not reading:
                    why = (
                        "adds nothing"
                        if any(other is o for o in others)
                        else "labels none of these images"
                    )
                    log.warning("Also found %s, which %s", other.source.kind, why)
            return reading
    options = "".join(
        f"\n  --format {reader.key}: {source.kind}, with {len(source.samples):,} images, "
        f"{_box_count(source):,} boxes and {len(source.names):,} classes"
        for reader, source in usable
    )
    raise DataError(f"{folder.root} holds labels that disagree; choose one:{options}")


def _box_count(source: Source) -> int:
    return sum(sample.box_count for sample in source.samples)


def _holds(whole: Source, part: Source) -> bool:
    """Whether `whole` has every image of `part`, with the same labels."""
    samples = {sample.image: sample for sample in whole.samples}
    pairs = [(samples.get(theirs.image), theirs) for theirs in part.samples]
    if not whole.detects:  # one may have numbers where the other has names
        classes = {(ours.class_id if ours else -1, theirs.class_id) for ours, theirs in pairs}
        own = {number for number, _ in classes}
        return -1 not in own and len(classes) == len(own) == len({n for _, n in classes})
    numbers = {name: number for number, name in enumerate(whole.names)}
    as_ours = [numbers.get(name, -1) for name in part.names]
    columns = 5 if whole.named and part.named else 4
    return all(
        _same_objects(ours, theirs.renumbered(as_ours), columns) if ours else not theirs.box_count
        for ours, theirs in pairs
    )


def _same_objects(ours: Sample, theirs: Sample, columns: int) -> bool:
    """A converter may have kept the difficult objects, or dropped them."""
    other = np.concatenate([theirs.boxes, theirs.ignored])[:, :columns]
    versions = np.concatenate([ours.boxes, ours.ignored]), ours.boxes
    return any(same_boxes(boxes[:, :columns], other, AGREEMENT) for boxes in versions)
