"""The folders, archives and files that a user gives, read as one data set."""

import contextlib
import logging
import os
import re
import shutil
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from darkpy.errors import DarkpyError, DataError, LimitError
from darkpy.formats.files import PathLike, reason
from darkpy.limits import describe_bytes
from darkpy.projects.folder import Folder
from darkpy.projects.formats import FORMATS, PARSERS, read_folder
from darkpy.projects.joining import merged, only_classes
from darkpy.projects.readers.base import Choices
from darkpy.projects.readers.csv_boxes import BOX_FORMS
from darkpy.projects.readers.shapes import without_case
from darkpy.projects.samples import Source
from darkpy.projects.splits import named_splits
from darkpy.training.audit import some_of
from darkpy.vision.images import SUFFIXES

FILE_SUFFIXES = *PARSERS, ".data", ".txt", ".zip"  # of a file that stands for a data set
UNREAD_IMAGES = ".heic", ".heif", ".dng", ".jp2", ".jxl", ".dcm", ".exr", ".svg"
COPIES = "{} images are exact copies of others, and were kept; `darkpy check` lists them"
IGNORED = "{} boxes are marked as difficult or as crowds, so training and scoring skip them"

log = logging.getLogger("darkpy")


def as_paths(datasets: PathLike | Iterable[PathLike]) -> list[Path]:
    given = [datasets] if isinstance(datasets, str | os.PathLike) else list(datasets)
    if not given:
        raise DataError("give a data set")
    return [Path(path) for path in given]


@contextlib.contextmanager
def opened(paths: list[Path], choices: Choices, link: bool) -> Iterator[Source]:
    """The paths as one data set. Images that had to be unpacked last until the block ends."""
    _check_choices(choices)
    choices = choices._replace(names=Path(choices.names) if choices.names else None)
    # Several paths, such as train.json and val.json, may be named for their splits.
    splits = named_splits(path.absolute().stem for path in paths) if paths[1:] else {}
    with tempfile.TemporaryDirectory(prefix="darkpy-") as temporary:
        sources, scratch = [], Path(temporary).resolve()
        for number, path in enumerate(paths):
            source = _read(path, choices, scratch / str(number))
            if link and any(str(s.image).startswith(str(scratch)) for s in source.samples):
                raise DataError(f"{path}: its images are packed, so --link has none to point to")
            split = splits.get(path.absolute().stem, "")
            samples = [s._replace(split=s.split or split) for s in source.samples]
            sources.append(source._replace(samples=samples))
        whole = merged(sources)
        yield only_classes(whole, choices.classes) if choices.classes else whole


def _check_choices(choices: Choices) -> None:
    allowed = {"format": FORMATS, "boxes": BOX_FORMS, "trust_size": ("labels", "images")}
    for key, values in allowed.items():
        if (value := getattr(choices, key)) not in (None, *values):
            raise DataError(f"{key} must be one of {', '.join(values)}, not {value!r}")


def _read(path: Path, choices: Choices, scratch: Path) -> Source:
    if not path.exists():
        raise DataError(f"{path}: no such folder or file")
    root, given = path.resolve(), None
    if path.is_file() and path.suffix.lower() == ".zip":
        root = _unpack(path, scratch / path.stem)
    elif path.is_file():
        root = path.absolute().parent.resolve()
        given = root / path.name if path.suffix.lower() in FILE_SUFFIXES else None
    images = Path(choices.images).resolve() if choices.images else None
    folder = Folder(root, images)
    if not folder.images and not images and re.match(r"(?i)ann|label", root.name) and given:
        folder = Folder(root.parent)  # as with annotations/instances_val2017.json
    source = read_folder(folder, given, choices, scratch / "embedded")
    unread = f"are in a format other than {', '.join(sorted(SUFFIXES))}"
    source.account.images |= dict.fromkeys(folder.files(*UNREAD_IMAGES), unread)
    return source


def _unpack(archive: Path, folder: Path) -> Path:
    folder.mkdir(parents=True)
    try:
        with zipfile.ZipFile(archive) as packed:
            needed = sum(member.file_size for member in packed.infolist())
            if needed > shutil.disk_usage(folder).free / 2:
                raise LimitError(
                    f"{archive}: it unpacks to {describe_bytes(needed)}, which is too much for "
                    f"{tempfile.gettempdir()}; unpack it yourself"
                )
            packed.extractall(folder)  # which keeps every member inside the folder
    except DarkpyError:
        raise
    except Exception as problem:  # each decompressor has its own kinds
        raise DataError(f"{archive}: cannot be unpacked: {reason(problem)}") from None
    return folder


def tell(source: Source) -> None:
    """Say what was left out and why, and what is odd about the classes."""
    for sentence in source.account.sentences():
        log.warning("%s", sentence)
    if not source.named:
        log.warning("Found no class names, so the classes are numbers; --names gives them")
    spellings = defaultdict(list)
    for name in source.names:
        spellings[without_case(name)].append(name)
    if alike := [" and ".join(own) for own in spellings.values() if own[1:]]:
        log.warning("These differ only by case, and --rename joins them: %s", some_of(alike))
