"""The .data file, and the names and image lists that it points to."""

import os
import re
import unicodedata
from pathlib import Path

from darkpy import limits
from darkpy.errors import DataError
from darkpy.formats.cfg import INTEGER, Option, log
from darkpy.formats.files import read_lines, require_legible


class DataFile:
    def __init__(self, path: Path, lines: list[str] | None = None) -> None:
        """With `lines`, `path` only names them."""
        self.path = path
        self.options: dict[str, Option] = {}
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
        value, line = self.options[key]
        found = locate(value, self.path) or locate(value.partition(" #")[0], self.path)
        if not found:
            raise DataError(
                f"{self.path}:{line}: {key}: "
                f"no file {value!r} in the working directory or beside this one"
            )
        return found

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
        return beside if os.path.isdir(beside) and not os.path.isdir(value) else Path(value)


def _spellings(text: str) -> list[str]:
    text = text.strip().strip('"')
    forward = text.replace("\\", "/")
    forms = (
        unicodedata.normalize(form, forward) for form in ("NFC", "NFD")
    )  # macOS splits accents
    return list(dict.fromkeys([os.path.expanduser(forward), text, *forms]))


def locate(text: str, *referrers: Path, cwd: bool = True) -> Path | None:
    """Look in the working directory, as Darknet does, then beside each file that led here."""
    for folder in [""] * cwd + [os.path.dirname(referrer) for referrer in referrers]:
        for spelling in _spellings(text):
            if os.path.isfile(candidate := os.path.join(folder, spelling)):
                return Path(candidate)
    return None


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


def read_list(path: Path, data_path: Path, faults: list[str]) -> list[Path]:
    """The images that a list names. Those that do not exist are added to `faults`."""
    images = []
    lines = read_lines(path, limits.LIST_BYTES, DataError)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        require_legible(path, number, line)
        if image := locate(line, path, data_path):
            images.append(image)
        else:
            faults.append(f"{path}:{number}: no such image: {line.strip()[:300]!r}")
    if not any(map(str.strip, lines)):
        faults.append(f"{path}: the list is empty; write one image path on each line")
    return images
