"""Start or resume a run."""

import contextlib
import logging
import math
from collections.abc import Callable
from pathlib import Path

from darkpy.errors import TrainingError
from darkpy.formats.data import DataFile
from darkpy.formats.files import PathLike
from darkpy.graph.ops import Arrays
from darkpy.layers.network import Network
from darkpy.layers.retarget import starting_arrays
from darkpy.model import choose_threads
from darkpy.training import tasks, text
from darkpy.training.checkpoints import Position, RunFiles, State
from darkpy.training.run import Progress, Result, Run
from darkpy.training.schedule import Budget
from darkpy.training.settings import read_settings

log = logging.getLogger("darkpy")


def train(
    cfg: PathLike,
    data: PathLike,
    weights: PathLike | None = None,
    out: PathLike | None = None,
    max_batches: int | None = None,
    minutes: float | None = None,
    resume: bool = False,
    seed: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    lineage: str | None = None,
    freeze: int | None = None,
    patience: int | None = None,
    report: Callable[[Progress], None] | None = None,
) -> Result:
    """Train from nothing, fine-tune `weights` from iteration 0, or `resume` the run in `out`.

    `freeze` stands in for the cfg's key: the number of leading layers that keep `weights`.
    `patience` ends the run after so many validations without a better score.
    """
    thread_count = choose_threads(threads, device)
    network = Network.read(Path(cfg), None, lineage)
    data_file = None if text.is_text(Path(data)) else DataFile(Path(data))
    settings = read_settings(network, freeze)
    folder = out or (data_file.backup() if data_file else "backup")
    files = RunFiles(Path(folder), network.path.stem)
    if seed is not None and not 0 <= seed < 2**63:
        raise TrainingError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
    if patience is not None and patience < 0:
        raise TrainingError(f"patience counts validations, and cannot be {patience}")
    if resume and not files.state.is_file():
        log.warning(
            "%s holds no run to resume, so this one starts from the beginning", files.folder
        )
        resume = False
    if resume:
        state = files.load_state(network, settings.optimiser.moments)
        budget = _budget(network, max_batches, minutes, state.position.budget)
        position = _resumed(state.position._replace(budget=budget), files, seed, freeze, patience)
        if weights is not None:
            log.warning("Resuming from %s, so %s is not read", files.state, weights)
        state = state._replace(position=position)
    else:
        position = Position(
            seed or 0, _budget(network, max_batches, minutes), patience=patience or 0
        )
        start = None if weights is None else Path(weights)
        if not start and data_file and "pretrained" in data_file.options:
            start = data_file.file("pretrained")
        arrays = starting_arrays(network, start, position.seed)
        frozen = _freezable(arrays, settings.frozen, start is not None)
        state = State(position._replace(frozen=frozen), arrays, [])
    if data_file:
        task = tasks.image_task(data_file, network, settings, state.position.seed, thread_count)
    else:
        task = tasks.text_task(Path(data), network, settings, state.position.seed)
    with contextlib.closing(task.loader):
        run = Run(network, settings, state, files, task, thread_count)
        files.prepare(fresh=not resume)
        return run.finish(report or (lambda progress: None))


def _resumed(
    position: Position, files: RunFiles, seed: int | None, freeze: int | None, patience: int | None
) -> Position:
    for option, given, own in ("seed", seed, position.seed), ("freeze", freeze, position.frozen):
        if given not in (None, own):
            raise TrainingError(f"the run being resumed has --{option} {own}; leave that out")
    position = position if patience is None else position._replace(patience=patience)
    if position.ended:
        raise TrainingError(
            f"{files.state}: this run ended at iteration {position.iteration}; "
            "to go on, give a larger --max-batches, --minutes or --patience"
        )
    return position


def _freezable(arrays: Arrays, wanted: int, pretrained: bool) -> int:
    """Layers that have never been trained are not worth keeping as they are."""
    untrained = (p.layer for p, array in arrays.items() if p.role == "variance" and not array.any())
    frozen = max(0, min(wanted, *untrained, wanted if pretrained else 0))
    if frozen < wanted:
        log.warning("Layer %d has no trained weights, so it and later ones are not frozen", frozen)
    return frozen


def _budget(
    network: Network, max_batches: int | None, minutes: float | None, earlier: Budget | None = None
) -> Budget:
    if (max_batches is not None and max_batches < 1) or (
        minutes is not None and not 0 < minutes < math.inf
    ):
        raise TrainingError("max_batches and minutes must be above 0")
    if max_batches or minutes:
        return Budget(max_batches or 0, 60 * (minutes or 0))
    budget = earlier or Budget(network.options.integer("max_batches", 0), 0)
    if not any(budget):
        raise network.options.error(
            "max_batches", "set max_batches above 0, or give --max-batches or --minutes"
        )
    return budget
