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
from darkpy.graph.ops import Array, Arrays
from darkpy.layers.network import Network
from darkpy.layers.storage import save_arrays
from darkpy.model import Model
from darkpy.training import tasks
from darkpy.training.checkpoints import RunFiles, State
from darkpy.training.history import History
from darkpy.training.schedule import Schedule, Sizes, rolling_rate, stream
from darkpy.training.settings import Settings

SAVE_ITERATIONS, SAVE_SECONDS = 100, 120  # a checkpoint is written after whichever comes first
CHART_SECONDS = 30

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
        files, start = self.files, self.position
        self.history = History(files.table, files.chart, self.task.metric, start.iteration)
        if not start.iteration:  # also shows at once whether the disk has room
            files.save_state(State(start, self.engine.arrays(), self.engine.moments()))
        began, saved_at, drawn_at = time.monotonic() - start.elapsed, start, start
        with _deferred_interrupts() as interrupted:
            while True:
                progress = self._advance(began, validating=not interrupted.is_set())
                now = self.position
                closing = now.ended or interrupted.is_set()
                if now.ended:
                    self._save_weights(files.final, self._finite_arrays())
                late = now.elapsed - saved_at.elapsed > SAVE_SECONDS
                if closing or late or progress.score or now.iteration % SAVE_ITERATIONS == 0:
                    self._save()
                    saved_at = now
                    if closing or now.elapsed - drawn_at.elapsed > CHART_SECONDS:
                        self.history.draw()
                        drawn_at = now
                report(progress)
                if now.ended:
                    if progress.spent < 1:
                        log.warning("Stopped early: no better score in %d validations", now.stale)
                    return Result(files.last, files.best, files.final, now.iteration, now.best or 0)
                if closing:
                    message = "Stopped at iteration %d and saved %s; --resume goes on"
                    log.warning(message, now.iteration, files.last)
                    raise KeyboardInterrupt

    def _advance(self, began: float, validating: bool) -> Progress:
        """One iteration, and a validation if it is due."""
        rate = self._iterate(time.monotonic() - began)
        now = self.position = self.position._replace(elapsed=time.monotonic() - began)
        spent, loss = now.budget.spent(now.iteration, now.elapsed), now.loss or 0
        due = spent >= 1 or (validating and now.iteration % self.validation_period == 0)
        score = self._validate() if due else None
        self.history.add(now.iteration, now.elapsed, loss, rate, score[1] if score else None)
        images = now.iteration * self.settings.batch
        return Progress(now.iteration, spent, now.elapsed, loss, rate, images, score)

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
        before = self.position
        better = self.task.beats(value, before.best) and value != before.best
        self.position = before._replace(stale=0 if better or not value else before.stale + 1)
        if self.task.beats(value, before.best):
            self._save_weights(self.files.best, self._finite_arrays())
            self.position = self.position._replace(best=value)
        return self.task.metric, value

    def _save(self) -> None:
        arrays = self._finite_arrays(averaged=False)
        self.history.flush()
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
