"""Start or resume a run."""

import contextlib
import logging
import math
from collections.abc import Callable
from pathlib import Path

from darkpy.errors import TrainingError
from darkpy.formats.data import DataFile
from darkpy.formats.files import PathLike
from darkpy.formats.weights import read_header
from darkpy.graph.ops import Arrays
from darkpy.layers.network import Network
from darkpy.layers.retarget import starting_arrays
from darkpy.training import tasks, text
from darkpy.training.checkpoints import Position, RunFiles, State
from darkpy.training.run import Progress, Result, Run
from darkpy.training.schedule import Budget
from darkpy.training.settings import Habits, Settings, read_settings
from darkpy.training.team import current

log = logging.getLogger("darkpy")


def train(
    cfg: PathLike,
    data: PathLike | DataFile,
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
    habits: Habits = Habits(),  # noqa: B008
    precision: str = "auto",
) -> Result:
    """Train from nothing, fine-tune `weights` from iteration 0, or `resume` the run in `out`.

    `freeze` stands in for the cfg's key: the number of leading layers that keep `weights`.
    `patience` ends the run after so many validations without a better score.
    Under an MPI launcher, the ranks share each batch.
    """
    if seed is not None and not 0 <= seed < 2**63:
        raise TrainingError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
    if patience is not None and patience < 0:
        raise TrainingError(f"patience counts validations, and cannot be {patience}")
    team = current()
    job = cfg, getattr(data, "path", data), weights, out, max_batches, minutes, resume, seed
    with team.together([*map(str, job), lineage, freeze, patience]):
        backend = team.open_backend(device, precision=precision, threads=threads)
        backend.check_training()
        network = Network.read(Path(cfg), None, lineage)
        settings = read_settings(network, freeze, team.size)
        source = data if isinstance(data, DataFile) else Path(data)
        if isinstance(source, Path) and not (text.is_text(source) or text.reads_bytes(network)):
            source = DataFile(source)
        folder = out or (source.backup() if isinstance(source, DataFile) else "backup")
        files = RunFiles(Path(folder), network.path.stem)
        start = None if weights is None else Path(weights)

        def first_state() -> tuple[State, bool]:
            """With whether the run is a fresh one."""
            own = habits.continues and start and start.resolve() == files.last.resolve()
            done = read_header(start).seen // settings.batch if start and habits.continues else 0
            if (resume or own) and files.state.is_file():
                state = files.load_state(network, settings.optimiser.moments)
                if resume or state.position.iteration == done:
                    earlier = state.position.budget if resume else None
                    budget = _budget(network, max_batches, minutes, earlier)
                    position = state.position._replace(budget=budget)
                    position = _resumed(position, files, seed, freeze, patience)
                    if start and not own:
                        log.warning("Resuming from %s, so %s is not read", files.state, start)
                    return state._replace(position=position), False
            elif resume:
                log.warning("%s holds no run to resume, so this one starts afresh", files.folder)
            budget = _budget(network, max_batches, minutes)
            position = Position(seed or 0, budget, done, patience=patience or 0)
            if position.ended:
                raise TrainingError(
                    f"{start} has had {done} iterations, and max_batches is {budget.iterations}; "
                    "raise that, or start counting again with -clear"
                )
            return _fresh_state(network, settings, position, start or _pretrained(source)), True

        state, fresh = team.share(first_state)
        setting = network, settings, habits, state.position.seed
        if isinstance(source, DataFile):
            task = tasks.image_task(source, *setting, backend.threads)
        else:
            task = tasks.text_task(source, *setting)
        with contextlib.closing(task.loader):
            run = Run(network, settings, state, files, task, backend, team)
            numbered_after = state.position.iteration if habits.keep_every else math.inf
            team.share(lambda: files.prepare(fresh, numbered_after))
            return run.finish(report or (lambda progress: None), habits.keep_every)


def _pretrained(source: DataFile | Path) -> Path | None:
    named = isinstance(source, DataFile) and "pretrained" in source.options
    return source.file("pretrained") if named else None  # type: ignore[union-attr]


def _fresh_state(
    network: Network, settings: Settings, position: Position, weights: Path | None
) -> State:
    arrays = starting_arrays(network, weights, position.seed)
    frozen = _freezable(arrays, settings.frozen, weights is not None)
    return State(position._replace(frozen=frozen), arrays, [])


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
