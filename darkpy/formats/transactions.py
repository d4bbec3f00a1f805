"""Change several files of a folder together, so that an interruption changes all or none."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from darkpy.errors import DarkpyError
from darkpy.formats.files import reason

STAGED, COMMITTED = ".darkpy-staged", ".darkpy-committed"
JOURNAL, JOURNAL_VERSION = "moves.json", 1


class Transaction:
    """New files wait in a hidden folder. Renaming that folder commits them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.moves: list[tuple[str, str]] = []  # (from, to), relative to the folder

    def stage(self, target: Path) -> Path:
        """Where to write the file, or the new folder, that will take the place of `target`."""
        name = str(len(self.moves))
        self.moves.append((f"{COMMITTED}/{name}", self._relative(target)))
        return self.folder / STAGED / name

    def move(self, source: Path, target: Path) -> None:
        """`target` must not exist. Steps are taken in the order in which they were asked for."""
        self.moves.append((self._relative(source), self._relative(target)))

    def _relative(self, path: Path) -> str:
        if not _inside(path, self.folder):
            raise DarkpyError(f"{path} would have to change, but it is outside {self.folder}")
        return os.path.relpath(path, self.folder)


@contextlib.contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """The caller sees to it that only one is open on a folder."""
    staged, changes = folder / STAGED, Transaction(folder)
    shutil.rmtree(staged, ignore_errors=True)  # a killed process leaves it behind
    try:
        staged.mkdir()
        yield changes
        journal = {"version": JOURNAL_VERSION, "moves": changes.moves}
        (staged / JOURNAL).write_text(json.dumps(journal))
        staged.rename(folder / COMMITTED)
    except OSError as problem:
        raise DarkpyError(f"{problem.filename or folder}: {reason(problem)}") from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        finish_commit(folder)


def finish_commit(folder: Path) -> None:
    """Take whichever steps of a committed transaction are left. It is safe to repeat."""
    journal = folder / COMMITTED / JOURNAL
    if not os.path.isdir(journal.parent):
        return
    try:
        steps = json.loads(journal.read_text()) if journal.exists() else {}
        if steps.get("version", JOURNAL_VERSION) != JOURNAL_VERSION:
            raise ValueError("a newer darkpy began it")
        for source, target in steps.get("moves", []):
            paths = [Path(os.path.normpath(folder / path)) for path in (source, target)]
            if not all(_inside(path, folder) for path in paths):
                raise ValueError(f"{source} or {target} is outside the folder")
            # A file that was moved aside may already have a successor under its old name.
            if paths[0].exists() and (source.startswith(COMMITTED) or not paths[1].exists()):
                paths[1].parent.mkdir(parents=True, exist_ok=True)
                paths[0].replace(paths[1])
        shutil.rmtree(journal.parent)
    except (OSError, ValueError, TypeError, AttributeError) as problem:
        raise DarkpyError(f"{journal}: cannot finish this change: {reason(problem)}") from None


def _inside(path: Path, folder: Path) -> bool:
    return (path.parent.resolve() / path.name).is_relative_to(folder.resolve())
