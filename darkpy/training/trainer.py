"""The training loop."""

import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darkpy.backends.cpu.training import Training
from darkpy.errors import CfgError, ImageError, LimitError, TrainingError, WeightsError
from darkpy.formats.data import DataFile
from darkpy.formats.files import PathLike
from darkpy.graph.ops import Array, Arrays
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays, save_arrays
from darkpy.model import Model, choose_threads
from darkpy.training import tasks, text
from darkpy.training.checkpoints import Position, RunFiles, State
from darkpy.training.schedule import Budget, Schedule, Sizes, rolling_rate, stream
from darkpy.training.settings import Settings, read_settings

SAVE_ITERATIONS, SAVE_SECONDS = 100, 120  # a checkpoint is written after whichever comes first

log = logging.getLogger("darkpy")


class Progress(NamedTuple):
    """Reported after each iteration."""

    iteration: int
    spent: float  # of the budget, from 0 to 1
    elapsed: float
    loss: float  # a moving average, for one image
    rate: float
    images: int
    score: tuple[str, float] | None  # (the task's metric, value), if the run has just validated


class Result(NamedTuple):
    last: Path
    best: Path
    final: Path
    iterations: int
    best_score: float  # mAP@0.5, top-1 accuracy, or nats for each character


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
    report: Callable[[Progress], None] | None = None,
) -> Result:
    """Train from nothing, fine-tune `weights` from iteration 0, or `resume` the run in `out`.

    `freeze` stands in for the cfg's key: the number of leading layers that keep `weights`.
    """
    thread_count = choose_threads(threads, device)
    network = Network.read(Path(cfg), None, lineage)
    data_file = None if text.is_text(Path(data)) else DataFile(Path(data))
    settings = read_settings(network, freeze)
    folder = out or (data_file.backup() if data_file else "backup")
    files = RunFiles(Path(folder), network.path.stem)
    if seed is not None and not 0 <= seed < 2**63:
        raise TrainingError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
    if resume:
        state = files.load_state(network, settings.optimiser.moments)
        if seed not in (None, state.position.seed):
            raise TrainingError(
                f"the run being resumed has seed {state.position.seed}; leave out --seed"
            )
        if freeze not in (None, state.position.frozen):
            raise TrainingError(
                f"the run being resumed has {state.position.frozen} frozen layers; "
                "leave out --freeze"
            )
        if weights is not None:
            log.warning("Resuming from %s, so %s is not read", files.state, weights)
        budget = _budget(network, max_batches, minutes, state.position.budget)
        if budget.spent(state.position.iteration, state.position.elapsed) >= 1:
            raise TrainingError(
                f"{files.state}: this run ended at iteration {state.position.iteration}; "
                "to go on, give a larger --max-batches or --minutes"
            )
        state = state._replace(position=state.position._replace(budget=budget))
    else:
        position = Position(seed or 0, _budget(network, max_batches, minutes))
        start = None if weights is None else Path(weights)
        arrays = load_arrays(network, start, True, position.seed)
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


def learn(
    engine: Training, network: Network, images: Array, truths: Any, seen: int, *forward: Any
) -> float:
    """One mini-batch forward and backward. Returns its cost: the mean over the heads."""
    engine.forward(images, *forward)
    with np.errstate(all="ignore"):  # the caller stops a run whose cost is not finite
        if network.loss:
            costs = [network.loss.loss(engine.deltas[0], engine.outputs[0], np.asarray(truths))]
        else:
            maps = zip(network.heads, engine.deltas, engine.outputs, strict=True)
            costs = [head.loss(delta, raw, truths, seen) for head, delta, raw in maps]
    engine.backward()
    return sum(costs) / len(costs)


class Run:
    def __init__(
        self,
        network: Network,
        settings: Settings,
        state: State,
        files: RunFiles,
        task: tasks.Task,
        threads: int,
    ) -> None:
        self.network, self.settings, self.files, self.threads = network, settings, files, threads
        self.position, self.task = state.position, task
        self.schedule = Schedule(network.options, state.position.seed)
        self.sizes = Sizes(network, state.position.seed)
        self._networks = {network.size: network}
        self.engine = Training(
            network.graph,
            state.arrays,
            network.rates,
            settings.optimiser,
            threads,
            state.position.frozen,
        )
        if state.moments:
            self.engine.restore_moments(state.moments)
        self._plan(self._network_at(self.position.iteration))
        # As in Darknet: every four epochs, but no more often than every 100 iterations.
        self.validation_period = max(100, task.period // settings.batch)

    def _plan(self, network: Network) -> None:
        self.planned = network
        shape = self.settings.mini_batch, network.time_steps
        self.engine.resize(network.graph, *shape, self.position.iteration + 1)

    def finish(self, report: Callable[[Progress], None]) -> Result:
        began = time.monotonic() - self.position.elapsed
        saved_at = self.position
        with _deferred_interrupts() as interrupted:
            while True:
                rate = self._iterate(time.monotonic() - began)
                iteration = self.position.iteration
                self.position = self.position._replace(elapsed=time.monotonic() - began)
                spent = self.position.budget.spent(iteration, self.position.elapsed)
                due = spent >= 1 or (
                    iteration % self.validation_period == 0 and not interrupted.is_set()
                )
                score = self._validate() if due else None
                if spent >= 1:
                    self._save_weights(self.files.final, self._finite_arrays())
                late = self.position.elapsed - saved_at.elapsed > SAVE_SECONDS
                if due or late or interrupted.is_set() or iteration % SAVE_ITERATIONS == 0:
                    self._save()
                    saved_at = self.position
                _, _, _, elapsed, loss, best, _ = self.position
                report(
                    Progress(
                        iteration,
                        spent,
                        elapsed,
                        loss or 0,
                        rate,
                        iteration * self.settings.batch,
                        score,
                    )
                )
                if spent >= 1:
                    return Result(
                        self.files.last, self.files.best, self.files.final, iteration, best or 0
                    )
                if interrupted.is_set() and saved_at is self.position:
                    log.warning(
                        "Stopped at iteration %d and saved %s; --resume goes on",
                        iteration,
                        self.files.last,
                    )
                    raise KeyboardInterrupt

    def _iterate(self, elapsed: float) -> float:
        """One update. Returns its learning rate."""
        seed, budget, done, _, average, *_ = self.position
        subdivisions, cost = self.settings.subdivisions, 0.0
        network = self._network_at(done)
        if network is not self.planned or self.engine.trained != self.engine.trained_at(done + 1):
            self._plan(network)
        spent = budget.spent(done + 1, elapsed)
        for number in range(done * subdivisions, (done + 1) * subdivisions):
            try:
                batch = self.task.loader.get(
                    number, network, self._network_at((number + 1) // subdivisions)
                )
            except (ImageError, LimitError) as problem:
                if not done:
                    raise
                self._save()
                raise TrainingError(
                    f"{problem}. Mend or unlist it, then go on with --resume"
                ) from None
            self.engine.crop_draws[:] = batch.crop_draws
            seen = (number + 1) * self.settings.mini_batch
            masks = int(stream(seed, "dropout", number).integers(2**63))
            cost += learn(
                self.engine,
                network,
                batch.images,
                batch.truths,
                seen,
                masks,
                rolling_rate(number),
                True,
                spent,
            )
        loss = cost / self.settings.batch
        if not math.isfinite(loss):
            raise self._diverged(f"the loss became {loss}")
        rate = self.schedule.rate(done + 1, spent, budget)
        self.engine.update(rate, done + 1)
        average = loss if average is None else 0.9 * average + 0.1 * loss
        self.position = self.position._replace(iteration=done + 1, loss=average)
        return rate

    def _network_at(self, done: int) -> Network:
        budget = self.position.budget
        spent = budget.spent(done, self.position.elapsed)
        closing = spent > max(0.9, 1 - 100 / (budget.iterations or 2000))
        size = self.sizes.at(done, spent, closing)
        if size not in self._networks:
            try:
                self._networks[size] = self.network.resized(size)
            except (CfgError, WeightsError) as problem:
                raise TrainingError(
                    f"random= or first_scale= asks for {size[0]}x{size[1]}, but {problem}"
                ) from None
        return self._networks[size]

    def _validate(self) -> tuple[str, float]:
        model = Model(self.network, self._finite_arrays(), None, self.threads)
        try:
            with np.errstate(all="ignore"):
                value = self.task.score(model)
        except (ImageError, LimitError) as problem:
            self._save()
            raise TrainingError(f"{problem}. Training is saved in {self.files.last}") from None
        if self.task.beats(value, self.position.best):
            self._save_weights(self.files.best, self._finite_arrays())
            self.position = self.position._replace(best=value)
        return self.task.metric, value

    def _save(self) -> None:
        arrays = self._finite_arrays(averaged=False)
        self.files.save_state(State(self.position, arrays, self.engine.moments()))
        self._save_weights(self.files.last, self._finite_arrays())

    def _save_weights(self, path: Path, arrays: Arrays) -> None:
        save_arrays(self.network, path, arrays, self.position.iteration * self.settings.batch)

    def _finite_arrays(self, averaged: bool = True) -> Arrays:
        arrays = self.engine.arrays(averaged)
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._diverged("the weights became NaN or infinite")
        return arrays

    def _diverged(self, symptom: str) -> TrainingError:
        kept = (
            f"{self.files.last} is the last good checkpoint"
            if self.files.last.exists()
            else "no checkpoint was written"
        )
        return TrainingError(
            f"training diverged: {symptom} after iteration {self.position.iteration}; {kept}. "
            f"Lower learning_rate or raise burn_in in {self.network.path}"
        )


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event; a second acts at once."""
    event = threading.Event()
    main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if main
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def defer(*_: object) -> None:
        event.set()
        restore()

    for number in before:
        signal.signal(number, defer)
    try:
        yield event
    finally:
        restore()
