"""Object code on disk, filed under a digest of everything that it was compiled from and for."""

import functools
import hashlib
import importlib.util
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import platformdirs

from darkpy.errors import DarkpyError
from darkpy.jit.target import Target

FORMAT = 2  # of an entry: a SHA-256, a line of JSON with the argument kinds, then the object file
PACKAGE = Path(__file__).parents[1]
# The files in this folder that only find, load and run code. The others shape it.
NOT_COMPILED_IN = {"__init__", "cache", "compiler_pool", "machine", "memory", "store"}
# A package of kernels imports from `jit`, from itself and from these. A test checks that.
ALSO_IMPORTS = {"darkpy.layers.heads.kernels": ["darkpy.vision.kernels"]}

KernelName = tuple[str, str, tuple[Any, ...]]  # its module, its function and its variant


class ObjectCode(NamedTuple):
    kinds: list[Any]  # for each argument "int", "float" or [dtype, ndim, contiguous]
    image: bytes


def cache_root() -> Path:
    try:
        return Path(os.environ.get("DARKPY_CACHE") or platformdirs.user_cache_dir("darkpy"))
    except RuntimeError:
        raise DarkpyError("this user has no home folder, and DARKPY_CACHE is not set") from None


def package_files(package: str) -> list[Path]:
    return sorted(PACKAGE.joinpath(*package.split(".")[1:]).glob("*.py"))


def source_files(package: str) -> list[Path]:
    """The files of ours that can change the object code of this package's kernels."""
    files = [f for f in sorted((PACKAGE / "jit").glob("*.py")) if f.stem not in NOT_COMPILED_IN]
    for name in package, *ALSO_IMPORTS.get(package, ()):
        files += package_files(name)
    return files


@functools.cache
def _digest(package: str, machine: Target) -> str:
    """Covers the kernels' source, the processor and the versions of Numba and llvmlite."""
    numba, files = importlib.util.find_spec("numba"), source_files(package)
    assert numba is not None and numba.origin is not None
    if not files:
        raise DarkpyError("darkpy's source files, which name the cache's entries, are not on disk")
    digest = hashlib.sha256(repr((FORMAT, machine, llvmlite.__version__)).encode())
    for file in Path(numba.origin).with_name("_version.py"), *files:
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:24]


def _path(kernel: KernelName, machine: Target) -> Path:
    module, function, variant = kernel
    package, _, file = module.rpartition(".")
    name = "-".join(map(str, (file, function, *variant)))
    return Path(cache_root(), "kernels", _digest(package, machine), name + ".code")


def _checksum(path: Path, payload: bytes) -> bytes:
    """With the entry's name, so that code moved here from another processor's folder fails it."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + payload).digest()


def read(kernel: KernelName, machine: Target) -> ObjectCode | None:
    """The entry, if it is whole: one flipped bit in object code can give wrong results."""
    try:
        path = _path(kernel, machine)
        stored = path.read_bytes()
    except OSError, DarkpyError:
        return None
    checksum, payload = stored[:32], stored[32:]
    if checksum != _checksum(path, payload):
        return None
    kinds, _, image = payload.partition(b"\n")
    return ObjectCode(json.loads(kinds), image)


def write(compiled: dict[KernelName, ObjectCode], machine: Target) -> str | None:
    """Returns why an entry could not be kept, if one could not."""
    try:
        for package in {module.rpartition(".")[0] for module, _, _ in compiled}:
            if _digest.__wrapped__(package, machine) != _digest(package, machine):
                return "darkpy's files have changed since this program started"
        for kernel, (kinds, image) in compiled.items():
            _write_entry(_path(kernel, machine), json.dumps(kinds).encode() + b"\n" + image)
    except (OSError, DarkpyError) as problem:
        return _explained(problem)
    return None


def _write_entry(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not named by process id: containers that share a cache often share that too.
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(_checksum(path, payload) + payload)
        partial.replace(path)
    except PermissionError:
        # Windows refuses while another process, which compiled the same kernel, reads the entry.
        if not path.exists():
            raise
    finally:
        partial.unlink(missing_ok=True)


def why_unwritable(kernel: KernelName, machine: Target) -> str | None:
    """What would stop `write`, found out before compiling."""
    try:
        folder = _path(kernel, machine).parent
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f"{os.urandom(4).hex()}.partial"
        probe.touch()
        probe.unlink()
    except (OSError, DarkpyError) as problem:
        return _explained(problem)
    return None


def _explained(problem: OSError | DarkpyError) -> str:
    if isinstance(problem, OSError):
        return f"{cache_root()} cannot be written ({problem.strerror})"
    return str(problem)
