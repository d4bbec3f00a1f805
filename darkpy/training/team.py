"""The processes that an MPI launcher started together. Without one, a team of one."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from darkpy import backends
from darkpy.backends import Backend, Training
from darkpy.errors import DarkpyError, extra, needing
from darkpy.graph.ops import Array, Parameter
from darkpy.jit.machine import allowed_cores, usable_cores

# How MPICH, Open MPI and Slurm tell a process how many were started.
SIZE_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
ALONE = "set DARKPY_MPI=0 for each process to work alone"
GRACE_SECONDS = 3


class Team:
    """Every rank must make the same calls in the same order."""

    def __init__(self, world: Any = None) -> None:
        self._world = world
        self.rank: int = world.rank if world else 0
        self.size: int = world.size if world else 1
        self.leads = self.rank == 0

    def gather[Value](self, value: Value) -> list[Value]:
        return list(self._world.allgather(value)) if self._world else [value]

    def share[Value](self, work: Callable[[], Value]) -> Value:
        """The leader does it, and all get its result."""
        result: Value = work() if self.leads else None  # type: ignore[assignment]
        return self._world.bcast(result) if self._world else result

    def sum(self, array: Array) -> None:
        """In place."""
        if self._world:
            from mpi4py import MPI

            self._world.Allreduce(MPI.IN_PLACE, array)

    def open_backend(self, device: str, *, precision: str, threads: int | None) -> Backend:
        """The ranks on one machine take a card each, and by default divide the cores they share."""
        if not self._world:
            return backends.open(device, precision=precision, threads=threads)
        from mpi4py import MPI

        place = MPI.Get_processor_name(), allowed_cores()
        places = self.gather(place)
        if threads is None:
            threads = max(1, usable_cores() // places.count(place))
        local_rank = sum(machine == place[0] for machine, _ in places[: self.rank])
        return backends.open(device, precision=precision, threads=threads, local_rank=local_rank)

    def begin_batch(self, engine: Training) -> None:
        """Only the leader keeps the old rolling statistics, so that `end_batch` can add all up."""
        if not self.leads:
            engine.set_statistics({p: np.zeros_like(a) for p, a in engine.statistics().items()})

    def end_batch(
        self, engine: Training, cost: float, decay: float, updates: Mapping[Parameter, int]
    ) -> float:
        """Leave every rank as one process would be after all the mini-batches. Returns their cost.

        Rolling statistics are a decaying sum. Later ranks' mini-batches would have left `decay` of
        this rank's part, for each of the `updates` that a statistic has in one pass.
        """
        statistics = engine.statistics()
        parts = [array * decay ** updates[parameter] for parameter, array in statistics.items()]
        totals = np.concatenate([*parts, [cost]], dtype=np.float32)
        self.sum(totals)
        engine.share_deltas(self.sum)
        sums = np.split(totals, np.cumsum([len(part) for part in parts], dtype=int))
        engine.set_statistics(dict(zip(statistics, sums[:-1], strict=True)))
        return float(totals[-1])

    @contextlib.contextmanager
    def together(self, job: Any) -> Iterator[None]:
        """Only the leader logs. After a fault, this process ends all the others as it exits."""
        log = logging.getLogger("darkpy")
        level = log.level
        try:
            log.setLevel(level if self.leads else logging.ERROR)
            if any(other != job for other in self.gather(job)):
                raise DarkpyError(f"the {self.size} ranks were given different jobs; {ALONE}")
            yield
        except BaseException as problem:
            if self._world:
                from mpi4py.run import set_abort_status

                set_abort_status(problem if isinstance(problem, KeyboardInterrupt) else 1)
                if not self.leads:  # if all have the same fault, only the leader tells it
                    time.sleep(GRACE_SECONDS)
            raise
        finally:
            log.setLevel(level)


@functools.cache
def current() -> Team:
    started = int(next(filter(None, map(os.environ.get, SIZE_VARIABLES)), 1))
    if started == 1 or os.environ.get("DARKPY_MPI") == "0":
        return Team()
    with needing(f"running as {started} ranks", f"{extra('mpi')}, or {ALONE}"):
        from mpi4py import MPI
    if MPI.COMM_WORLD.size != started:
        raise DarkpyError(
            f"{started} processes were started, but MPI sees {MPI.COMM_WORLD.size}; "
            f"use the launcher of the MPI library that mpi4py loads, or {ALONE}"
        )
    return Team(MPI.COMM_WORLD)
