"""Name a kernel; find its object code in the cache or have it compiled; load it; call it."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import json
import logging
import os
import struct
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import platformdirs

from darkpy.jit import target
from darkpy.jit.target import Target

PACKAGE = Path(__file__).parents[1]
# Everything that compiled code can depend on; the import check keeps kernels inside these.
SOURCE_FOLDERS = "jit", "backends/cpu/kernels", "layers/heads/kernels", "vision/kernels"
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)

log = logging.getLogger("darkpy")


class Code(NamedTuple):
    kinds: list[Any]  # for each argument "int", "float" or [dtype, ndim, contiguous]
    address: int
    function: Any
    library: Any  # keeps the code mapped


class Kernel(NamedTuple):
    """A kernel, named so that its module, and so Numba, need not be imported."""

    module: str
    name: str
    variant: tuple[Any, ...] = ()

    def of(self, *variant: Any) -> Kernel:
        return self._replace(variant=variant)

    def code(self) -> Code:
        key = target.current(), self
        if key not in _Loader.loaded:
            load([self])
        return _Loader.loaded[key]

    def __call__(self, *arguments: Any) -> None:
        """Run on NumPy arrays, in this thread, without the GIL."""
        code = self.code()
        words = []
        for kind, argument in zip(code.kinds, arguments, strict=True):
            if kind == "int":
                words.append(int(argument))
            elif kind == "float":
                words.append(float_word(argument))
            else:
                strided = argument.strides[-1] != argument.itemsize and argument.shape[-1] > 1
                self.check(kind, argument.dtype, argument.ndim, strided and argument.size > 0)
                words += [argument.ctypes.data, *argument.shape, *argument.strides]
        if code.function(struct.pack(f"{len(words)}q", *words)):
            raise IndexError(f"{self.name} went out of bounds")

    def check(self, kind: Any, dtype: np.dtype[Any], ndim: int, strided: bool) -> None:
        if dtype != kind[0] or ndim != kind[1] or (strided and kind[2]):
            raise TypeError(f"{self.name} takes {kind}, not {dtype} in {ndim} axes, {strided=}")


def float_word(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def common(kernel: Kernel) -> Kernel:
    """Compile `kernel` along with whichever is first missed: starting Numba takes a second."""
    _Loader.common.append(kernel)
    return kernel


class _Loader:
    loaded: ClassVar[dict[tuple[Target, Kernel], Code]] = {}
    common: ClassVar[list[Kernel]] = []
    lock = threading.Lock()
    announced = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_Loader.lock.acquire,
        after_in_parent=_Loader.lock.release,
        after_in_child=_Loader.lock.release,
    )


def load(kernels: Iterable[Kernel]) -> None:
    """Make `kernels` callable, compiling side by side those that the cache lacks."""
    machine = target.current()
    with _Loader.lock:
        missing = _load_cached(kernels, machine)
        if not missing:
            return
        from darkpy.jit.workshop import compile_all

        if not _Loader.announced:
            log.warning("Compiling kernels for this processor; later runs load them from a cache.")
            _Loader.announced = True
        missing = list(dict.fromkeys(missing + _load_cached(_Loader.common, machine)))
        compiled = compile_all(missing)
        unchanged = _digest.__wrapped__(machine) == _digest(machine)  # no upgrade since we started
        for kernel, (kinds, image) in compiled:
            if unchanged:
                _write(_path(kernel, machine), json.dumps(kinds).encode() + b"\n" + image)
            _link(kernel, machine, kinds, image)


def _load_cached(kernels: Iterable[Kernel], machine: Target) -> list[Kernel]:
    missing = []
    for kernel in dict.fromkeys(kernels):
        if (machine, kernel) in _Loader.loaded:
            continue
        if payload := _read(_path(kernel, machine)):
            header, _, image = payload.partition(b"\n")
            _link(kernel, machine, json.loads(header), image)
        else:
            missing.append(kernel)
    return missing


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()  # ORC raises on a missing symbol, where MCJIT crashes


def _link(kernel: Kernel, machine: Target, kinds: list[Any], image: bytes) -> None:
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    library = builder.export_symbol("entry").link(_jit(), f"kernel{len(_Loader.loaded)}")
    _Loader.loaded[machine, kernel] = Code(
        kinds, library["entry"], ENTRY(library["entry"]), library
    )


@functools.cache
def _digest(machine: Target) -> str:
    """Covers the kernels' source, the processor and the versions of Numba and llvmlite."""
    numba = importlib.util.find_spec("numba")
    assert numba is not None and numba.origin is not None
    files = [Path(numba.origin).with_name("_version.py")]
    files += [file for folder in SOURCE_FOLDERS for file in sorted((PACKAGE / folder).glob("*.py"))]
    digest = hashlib.sha256(repr((machine, llvmlite.__version__)).encode())
    for file in files:
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:24]


def cache_root() -> Path:
    return Path(os.environ.get("DARKPY_CACHE") or platformdirs.user_cache_dir("darkpy"))


def _path(kernel: Kernel, machine: Target) -> Path:
    name = "-".join(map(str, (kernel.module, kernel.name, *kernel.variant)))
    return Path(cache_root(), "kernels", _digest(machine), name + ".code")


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    """The payload, if it is whole: one flipped bit in object code can give wrong results."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == _checksum(path, stored[32:]) else None


def _write(path: Path, payload: bytes) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(path, payload) + payload)
        partial.replace(path)
