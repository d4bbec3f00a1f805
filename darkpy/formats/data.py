"""The .data file, and the names and image lists that it points to."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from darkpy import limits
from darkpy.errors import DataError
from darkpy.formats.cfg import INTEGER, Option, log, suggest
from darkpy.formats.files import read_lines, require_legible

KEYS = """backup classes difficult eval labels names pretrained results savelast saveweights test
    test_difficult top train train_difficult valid"""


class DataFile:
    def __init__(self, path: Path, lines: list[str] | None = None, cwd: bool = True) -> None:
        """With `lines`, `path` only names them.

        Without `cwd`, what it names is looked for beside it before the working directory.
        """
        self.path, self.cwd = path, cwd
        self.options: dict[str, Option] = {}
        self._files: dict[str, Path] = {}  # so that a choice between two places is told once
        for number, raw in enumerate(lines or read_lines(path, limits.CFG_BYTES, DataError), 1):
            line = re.sub(r"^\s*[#;].*|\s#(\s.*|$)", "", raw).strip()  # a path may hold a #
            key, equals, value = (part.strip() for part in line.partition("="))
            require_legible(path, number, line)
            if line and not equals:
                raise DataError(f"{path}:{number}: expected key = value, not {raw[:60]!r}")
            if key.lower() in self.options:
                log.warning("%s:%d: duplicate key %s; keeping the first", path, number, key)
            elif value:
                self.options[key.lower()] = Option(value, number)
                if key.lower() not in KEYS.split():
                    hint = suggest(key.lower(), KEYS.split())
                    hint = f"; {hint}" if hint.endswith("?") else ""
                    log.warning("%s:%d: %s has no effect%s", path, number, key, hint)

    def refuse(self, key: str, remedy: str) -> None:
        """For a key with which Darknet would give another result."""
        if key in self.options:
            raise DataError(
                f"{self.path}:{self.options[key].line}: darkpy does not support {key} here, "
                f"and it changes the result; {remedy}"
            )

    def text(self, key: str, default: str) -> str:
        return self.options[key].value if key in self.options else default

    def integer(self, key: str) -> int | None:
        if key not in self.options:
            return None
        value, line = self.options[key]
        match = INTEGER.fullmatch(value.partition("#")[0].strip())
        if not match or int(match[1]) < 1:
            raise DataError(
                f"{self.path}:{line}: {key} must be a whole number above 0, not {value!r}"
            )
        return int(match[1])

    def file(self, key: str) -> Path:
        if key not in self.options:
            raise DataError(f"{self.path}: add a line `{key} = FILE`")
        if key in self._files:
            return self._files[key]
        value, line = self.options[key]
        found = self._locate(value) or self._locate(value.partition(" #")[0])
        if not found:
            raise DataError(
                f"{self.path}:{line}: {key}: "
                f"no file {value!r} in the working directory or beside this one"
            )
        self._files[key] = found
        return found

    def _locate(self, text: str) -> Path | None:
        own = None if self.cwd else locate(text, self.path, cwd=False)
        return own or locate(text, self.path)

    def names(self) -> tuple[Path, list[str]] | None:
        """The class names and their file. A classifier's `labels` stand in for them."""
        for key in "names", "labels":
            if key in self.options:
                return self.file(key), read_names(self.file(key))
        if beside := locate(self.path.with_suffix(".names").name, self.path, cwd=False):
            return beside, read_names(beside)
        return None

    def backup(self) -> Path:
        """Where checkpoints go. A relative folder that exists nowhere yet is in the working one."""
        value = _spellings(self.text("backup", "backup"))[0]
        beside = self.path.parent / value
        if not self.cwd:
            return beside
        folders = _distinct(filter(os.path.isdir, (value, str(beside))))
        if len(folders) > 1:
            _tell_choice(value, folders)
        return Path(folders[0] if folders else value)


def _spellings(text: str) -> list[str]:
    text = text.strip().strip('"')
    forward = text.replace("\\", "/")
    forms = (
        unicodedata.normalize(form, forward) for form in ("NFC", "NFD")
    )  # macOS splits accents
    return list(dict.fromkeys([os.path.expanduser(forward), text, *forms]))


def locate(text: str, *referrers: Path, cwd: bool = True) -> Path | None:
    """Look in the working directory, as Darknet does, then beside each file that led here."""
    found = _matches(text, _search_folders(referrers, cwd))
    if len(found) > 1:
        _tell_choice(text, found)
    return Path(found[0]) if found else None


def _search_folders(referrers: Iterable[Path], cwd: bool = True) -> list[str]:
    folders: dict[str, str] = {}
    for folder in [""] * cwd + [os.path.dirname(referrer) for referrer in referrers]:
        folders.setdefault(os.path.realpath(folder), folder)
    return list(folders.values())


def _matches(text: str, folders: list[str]) -> list[str]:
    """The different files that a path could mean, in the order of `folders`."""
    found: list[str] = []
    spellings = _spellings(text)
    for folder in folders:
        candidates = (os.path.join(folder, spelling) for spelling in spellings)
        found += itertools.islice(filter(os.path.isfile, candidates), 1)
    return _distinct(found)


def _distinct(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in dict.fromkeys(paths):
        if not any(os.path.samefile(path, other) for other in kept):
            kept.append(path)
    return kept


def _tell_choice(text: str, found: list[str], remark: str = "") -> None:
    taken, other = map(os.path.abspath, found[:2])
    log.warning("%s is in two places: taking %s, not %s%s", text.strip(), taken, other, remark)


def read_names(path: Path) -> list[str]:
    lines = read_lines(path, limits.LABEL_BYTES, DataError)
    names = [line.replace("\xa0", " ").strip() for line in lines]
    for number, name in enumerate(names, 1):
        require_legible(path, number, name)
    while names and not names[-1]:
        names.pop()
    if "" in names:
        raise DataError(
            f"{path}:{names.index('') + 1}: a blank line would count as a class; delete or fill it"
        )
    if not names:
        raise DataError(f"{path}: no class names; write one on each line")
    return names


def read_list(path: Path, data_path: Path, faults: list[str], cwd: bool = True) -> list[Path]:
    """The images that a list names. Those that do not exist are added to `faults`.

    See `DataFile` for `cwd`.
    """
    images, ambiguous = [], []
    folders = _search_folders([path, data_path], cwd)
    lines = read_lines(path, limits.LIST_BYTES, DataError)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        require_legible(path, number, line)
        if found := _matches(line, folders) or _matches(line, [""]):
            images.append(Path(found[0]))
            if len(found) > 1:
                ambiguous.append((line, found))
        else:
            faults.append(f"{path}:{number}: no such image: {line.strip()[:300]!r}")
    if ambiguous:
        _tell_choice(*ambiguous[0], f"; {len(ambiguous)} of the images in {path} are like this")
    if not any(map(str.strip, lines)):
        faults.append(f"{path}: the list is empty; write one image path on each line")
    return images
