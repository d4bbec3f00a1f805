"""The guard that keeps an output from replacing an input.

While a command runs inside `guarding_inputs`, every reader notes its file here and every writer
asks first. Files are known by identity, so links, letter case and `..` make no difference.
"""

import contextlib
import os
from collections.abc import Iterator

from darkpy.errors import DarkpyError

type File = str | os.PathLike[str] | int  # a path or a descriptor
type Identity = tuple[int, int, int, int]

# One set for each open guard. They belong to the process, since workers' threads read too.
_guards: list[set[Identity]] = []


def _identity(file: File) -> Identity | None:
    """The size and time tell a deleted input from a new file that was given its number."""
    try:
        status = os.stat(file)
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def guarding_inputs() -> Iterator[None]:
    _guards.append(set())
    try:
        yield
    finally:
        _guards.pop()


def note_input(file: File) -> None:
    """Readers call this. So does a command, for files that it will read after its first write."""
    if _guards and (identity := _identity(file)):
        _guards[-1].add(identity)


def forget_input(file: File) -> None:
    """For a file that is read in order to be replaced, as a run's checkpoints are."""
    for noted in _guards:
        noted.discard(_identity(file))


def is_input(output: File, *others: File) -> bool:
    """Whether it has been noted as an input, or is one of the `others`."""
    identity = _identity(output)
    return identity is not None and (
        any(identity in noted for noted in _guards) or identity in map(_identity, others)
    )


def require_not_input(output: File, *others: File) -> None:
    if is_input(output, *others):
        raise DarkpyError(f"{output} is one of the files being read; write to another file")
