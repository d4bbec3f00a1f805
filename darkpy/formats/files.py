"""Read users' text files, and write ours so that a crash leaves the old one whole."""

import contextlib
import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import webencodings

from darkpy.errors import DarkpyError, DataError, LimitError
from darkpy.formats.addresses import is_address, public_name
from darkpy.formats.inputs import note_input, require_not_input
from darkpy.limits import describe_bytes

PathLike = str | os.PathLike[str]

FOREIGN_MODELS = {
    ".caffemodel": "Caffe",
    ".engine": "TensorRT",
    ".h5": "Keras",
    ".hef": "Hailo",
    ".keras": "Keras",
    ".mlmodel": "Core ML",
    ".mlpackage": "Core ML",
    ".onnx": "ONNX",
    ".param": "ncnn",
    ".pb": "TensorFlow",
    ".prototxt": "Caffe",
    ".pt": "PyTorch",
    ".pth": "PyTorch",
    ".rknn": "RKNN",
    ".safetensors": "safetensors",
    ".tflite": "TensorFlow Lite",
    ".torchscript": "PyTorch",
    ".trt": "TensorRT",
}


def refuse_foreign_model(path: PathLike, error: type[DarkpyError] = DarkpyError) -> None:
    if kind := FOREIGN_MODELS.get(os.path.splitext(path)[1].lower()):
        raise error(
            f"{public_name(path)}: {kind} is a model format that darkpy does not read; "
            "give a Darknet .cfg file and its .weights"
        )


def admit_input(path: PathLike, error: type[DarkpyError]) -> None:
    """Every reader calls this before it opens a user's file, which is then safe from outputs."""
    if is_address(os.fspath(path)):
        raise error(f"{public_name(path)}: expected a file, not an address; download it first")
    refuse_foreign_model(path, error)
    note_input(path)


def read_lines(path: Path, limit: int, error: type[DarkpyError]) -> list[str]:
    """The file is UTF-8 unless a byte-order mark says UTF-16."""
    admit_input(path, error)
    try:
        with path.open("rb") as file:
            raw = file.read(min(limit, os.fstat(file.fileno()).st_size or limit) + 1)
    except (OSError, ValueError) as problem:
        raise error(f"{path}: {reason(problem)}") from None
    return split_lines(raw, path, limit, error)


def split_lines(raw: bytes, path: PathLike, limit: int, error: type[DarkpyError]) -> list[str]:
    """Of the bytes that were read from `path`."""
    if len(raw) > limit:
        raise LimitError(
            f"{path}: larger than {describe_bytes(limit)}, the limit for its kind of file"
        )
    if impostor := identify_impostor(raw):
        raise error(f"{path}: {impostor}")
    text, _ = webencodings.decode(raw, "utf-8", errors="replace")
    if "\0" in text:
        raise error(f"{path}: holds NUL bytes, so it is damaged or not UTF-8; save it as UTF-8")
    return re.split(r"\r*\n|\r", text.removesuffix("\x1a"))


def require_legible(path: Path, number: int, text: str) -> None:
    """Bytes of some other encoding are harmless in a comment, but ambiguous in a name or a path."""
    if "\ufffd" in text:
        raise DataError(f"{path}:{number}: {text[:60]!r} is not UTF-8; save the file as UTF-8")


def reason(problem: Exception) -> str:
    if isinstance(problem, FileNotFoundError):
        return "no such file; check the path"
    return getattr(problem, "strerror", None) or str(problem)


def identify_impostor(start: bytes) -> str | None:
    """What a download gave in place of the file, if it is one of the usual things."""
    start = start[:200].lstrip().lower()
    if start.startswith((b"<!doctype", b"<html")):
        return "this is a web page, not the file itself; download the raw file"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
    return None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    require_not_input(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as problem:
        raise DarkpyError(f"{path}: cannot be written: {reason(problem)}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class Names:
    """File names made from users' text: harmless on any system, and never the same twice."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(map(str.casefold, taken), 1)

    def new(self, text: str) -> str:
        plain = re.sub(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffd<>:"/\\|?*]', "_", text)
        plain = plain.encode()[:200].decode(errors="ignore").strip(" .") or "_"
        plain = re.sub(
            r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", r"\1_", plain
        )  # Windows' devices
        name = plain
        while name.casefold() in self._counts:
            self._counts[plain.casefold()] += 1
            name = f"{plain}{self._counts[plain.casefold()]}"
        self._counts[name.casefold()] = 1
        return name


def inert(cell: str) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    return re.sub(r"^(?=\s*[=+\-@])", "'", cell)


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(
        [inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    with replacing(path) as file:
        file.write(text.getvalue().encode("utf-8-sig"))


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        raise DarkpyError(f"{folder}: cannot be written: {reason(problem)}; use --out") from None
