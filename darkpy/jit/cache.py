"""Name a kernel; find its object code in the cache or have it compiled; load it; call it."""

import ctypes
import functools
import logging
import re
import struct
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from darkpy.errors import DarkpyError
from darkpy.jit import store, target
from darkpy.jit.target import Target
from darkpy.locks import ForkSafeLock

ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
COMPILING = "Compiling kernels for this processor; later runs load them from a cache."
COMPILING_EACH_RUN = (
    "Compiling kernels for this processor, as every run will have to: {}. "
    "Set DARKPY_CACHE to a writable folder, or to one that `darkpy compile` has filled."
)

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
        machine = target.current()
        if (machine, self) not in _Loader.loaded:
            load([self], machine)
        return _Loader.loaded[machine, self]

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


def usually_needed(kernel: Kernel) -> Kernel:
    """Compile `kernel` along with whichever is first missed: starting Numba takes a second."""
    _Loader.usually_needed.append(kernel)
    return kernel


class _Loader:
    loaded: ClassVar[dict[tuple[Target, Kernel], Code]] = {}
    usually_needed: ClassVar[list[Kernel]] = []
    announced: ClassVar[set[str]] = set()
    lock = ForkSafeLock()


def load(kernels: Iterable[Kernel], machine: Target | None = None) -> None:
    """Make `kernels` callable, compiling side by side those that the cache lacks."""
    with _Loader.lock:
        machine = machine or target.current()
        missing = _load_cached(kernels, machine)
        if not missing:
            return
        from darkpy.jit.compiler_pool import compile_all

        obstacle = store.why_unwritable(missing[0], machine)
        _announce(obstacle)
        missing = list(dict.fromkeys(missing + _load_cached(_Loader.usually_needed, machine)))
        compiled = compile_all(missing, machine)
        if not obstacle:
            _announce(store.write(compiled, machine))
        for kernel in missing:
            _link(kernel, machine, compiled[kernel])


def plain_kernels(package: str) -> list[Kernel]:
    """Those that belong to no family. They are read from the source, so as not to import Numba."""
    return [
        Kernel(f"{package}.{file.stem}", name)
        for file in store.package_files(package)
        for name in re.findall(r"^@kernel\ndef (\w+)", file.read_text("utf-8"), re.MULTILINE)
    ]


def fill(kernels: Iterable[Kernel]) -> None:
    """See that the cache holds `kernels`, and all that are loaded."""
    from darkpy.jit.compiler_pool import compile_all

    with _Loader.lock:
        machine = target.current()
        loaded = [kernel for its_machine, kernel in _Loader.loaded if its_machine == machine]
        wanted = dict.fromkeys([*kernels, *_Loader.usually_needed, *loaded])
        if missing := [kernel for kernel in wanted if not store.read(kernel, machine)]:
            obstacle = store.why_unwritable(missing[0], machine)
            if not obstacle:
                _announce(None)
                obstacle = store.write(compile_all(missing, machine), machine)
            if obstacle:
                raise DarkpyError(f"{obstacle}; set DARKPY_CACHE to a writable folder")


def _announce(obstacle: str | None) -> None:
    """Say once why the program waits, and whether it will have to again."""
    notice = COMPILING_EACH_RUN.format(obstacle) if obstacle else COMPILING
    if notice not in _Loader.announced:
        _Loader.announced.add(notice)
        log.warning("%s", notice)


def _load_cached(kernels: Iterable[Kernel], machine: Target) -> list[Kernel]:
    """Returns those that the cache lacks."""
    missing = []
    for kernel in dict.fromkeys(kernels):
        if (machine, kernel) in _Loader.loaded:
            continue
        if stored := store.read(kernel, machine):
            _link(kernel, machine, stored)
        else:
            missing.append(kernel)
    return missing


@functools.cache
def _jit() -> Any:
    """LLVM's ORC, which raises on a missing symbol, where MCJIT crashes."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Arm code reaches its constants only within 4 GiB. JITLink maps an object in one piece, where
    # the default linker maps each section apart, and aborts if they land too far from each other.
    arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    return llvm.create_lljit_compiler(use_jit_link=arm)


def _link(kernel: Kernel, machine: Target, code: store.ObjectCode) -> None:
    builder = llvm.JITLibraryBuilder().add_object_img(code.image).add_current_process()
    library = builder.export_symbol("entry").link(_jit(), f"kernel{len(_Loader.loaded)}")
    address = library["entry"]
    _Loader.loaded[machine, kernel] = Code(code.kinds, address, ENTRY(address), library)
