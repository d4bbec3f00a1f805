"""A run's files: weights that Darknet loads, and the state that `--resume` needs."""

import contextlib
import itertools
import json
import logging
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darkpy.errors import TrainingError, WeightsError
from darkpy.formats.files import reason, replacing
from darkpy.graph.ops import Arrays, Parameter
from darkpy.layers.network import Network
from darkpy.training.schedule import Budget

STATE_VERSION = 2  # version 1 has no `flip` and no `basis`

log = logging.getLogger("darkpy")


class Basis(NamedTuple):
    """What a run was last started on, so that a resume can tell what has changed."""

    max_batches: int  # the cfg's, as is `freeze`
    freeze: int
    names: list[str] | None
    marks: list[int]  # some of `Material.marks`


class Position(NamedTuple):
    """How far a run has come. Its random numbers all follow from `seed` and `iteration`."""

    seed: int
    budget: Budget
    iteration: int = 0
    elapsed: float = 0.0
    loss: float | None = None  # a moving average
    best: float | None = None
    frozen: int = 0  # layers
    patience: int = 0  # validations without a better score after which the run ends; 0 for never
    stale: int = 0  # validations since the best
    flip: bool | None = None  # as decided from the data
    basis: Basis | None = None

    @property
    def ended(self) -> bool:
        return (
            self.budget.spent(self.iteration, self.elapsed) >= 1 or 0 < self.patience <= self.stale
        )


class State(NamedTuple):
    position: Position
    arrays: Arrays
    moments: list[Arrays]  # see `Optimiser.moments`


class RunFiles:
    def __init__(self, folder: Path, stem: str) -> None:
        self.folder, self.stem = folder, stem
        self.last, self.best, self.final = (
            folder / f"{stem}_{k}.weights" for k in ("last", "best", "final")
        )
        self.state = folder / f"{stem}_last.state"
        self.table, self.chart = folder / f"{stem}_log.csv", folder / f"{stem}_chart.png"

    def numbered(self, iteration: int) -> Path:
        return self.folder / f"{self.stem}_{iteration}.weights"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs from these files. The system frees the lock of a process that dies."""
        import filelock

        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
            lock = filelock.FileLock(self.folder / f".{self.stem}.lock", blocking=False)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise TrainingError(
                    f"{self.folder}: another run of {self.stem} is using this folder; "
                    "wait for it to end, or choose another with --out"
                ) from None
        try:
            yield
        finally:
            lock.release()

    def existing(self, numbered_after: float = math.inf) -> list[Path]:
        """An earlier run's files. Of its numbered checkpoints, only those past `numbered_after`."""
        own = self.state, self.last, self.best, self.final, self.table, self.chart
        found = [path for path in own if path.exists()]
        for path in self.folder.iterdir():
            match = re.fullmatch(re.escape(self.stem) + r"_(\d+)\.weights", path.name)
            found += [path] if match and int(match[1]) > numbered_after else []
        return found

    def next_aside(self) -> Path:
        names = (self.folder / f"{self.stem}_run{number}" for number in itertools.count(1))
        return next(name for name in names if not name.exists())

    def move_aside(self, numbered_after: float = math.inf) -> None:
        """Move whatever a new run could overwrite to a folder of its own."""
        with self._writing():
            if earlier := self.existing(numbered_after):
                aside = self.next_aside()
                aside.mkdir()
                for path in earlier:
                    path.rename(aside / path.name)
                log.warning("Moved an earlier run's files to %s", aside)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            raise TrainingError(
                f"{self.folder}: cannot write here: {reason(problem)}; use --out"
            ) from None

    def save_state(self, state: State) -> None:
        """An .npz archive. It holds the weights too, so that one rename replaces everything."""
        position = state.position._asdict() | {
            "version": STATE_VERSION,
            "moments": len(state.moments),
        }
        members = {
            _member(group, parameter): array
            for group, arrays in enumerate([state.arrays, *state.moments])
            for parameter, array in arrays.items()
        }
        with replacing(self.state) as file:
            np.savez(file, allow_pickle=False, position=json.dumps(position), **members)

    def load_state(self, network: Network, moments: int) -> State:
        misfit = WeightsError(
            f"{self.state}: its layers or optimiser differ from those of {network.path}"
        )
        parameters = [*network.parameters, *network.constants]
        try:
            with np.load(self.state) as archive:
                position = json.loads(str(archive["position"]))
                members = {name: archive[name] for name in archive.files if name != "position"}
                version, stored_moments = position.pop("version"), position.pop("moments", None)
        except Exception as problem:  # zipfile, NumPy and json each have their own kinds
            raise WeightsError(
                f"{self.state}: damaged ({reason(problem)}); train from {self.last} instead"
            ) from None
        if version not in (1, STATE_VERSION):
            raise WeightsError(f"{self.state}: written by a newer darkpy; upgrade to resume it")
        wanted = {_member(group, p): p.shape for group in range(1 + moments) for p in parameters}
        if stored_moments != moments or wanted != {
            name: array.shape for name, array in members.items()
        }:
            raise misfit
        arrays, *rest = (
            {p: members[_member(group, p)] for p in parameters} for group in range(1 + moments)
        )
        position["budget"] = Budget(*position["budget"])
        position["basis"] = Basis(*position["basis"]) if position.get("basis") else None
        return State(Position(**position), arrays, rest)


def _member(group: int, parameter: Parameter) -> str:
    kind = f"moment{group}" if group else "value"
    return f"{kind}.{parameter.layer}.{parameter.role}{parameter.block}"
