"""Where a run begins: afresh, or where its checkpoint left off, with what was edited since."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from darkpy.errors import TrainingError
from darkpy.formats.weights import read_header
from darkpy.graph.ops import Arrays
from darkpy.layers.network import Network
from darkpy.layers.retarget import starting_arrays
from darkpy.training.checkpoints import Basis, Position, RunFiles, State
from darkpy.training.schedule import Budget
from darkpy.training.settings import Settings
from darkpy.training.tasks import Material

MARKS_KEPT = 256  # of the training examples, by which a checkpoint knows its data again

log = logging.getLogger("darkpy")


class Request(NamedTuple):
    """What the user asked for, apart from the cfg. See `train`."""

    weights: Path | None
    resume: bool
    max_batches: int | None
    minutes: float | None
    epochs: float | None
    seed: int | None
    freeze: int | None
    patience: int | None

    def check(self) -> None:
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise TrainingError(f"the seed must be from 0 to 2**63 - 1, not {self.seed}")
        if self.patience is not None and self.patience < 0:
            raise TrainingError(f"patience counts validations, and cannot be {self.patience}")
        for limit in self.max_batches, self.minutes, self.epochs:
            if limit is not None and not 0 < limit < math.inf:
                raise TrainingError("max_batches, minutes and epochs must be above 0")
        if self.max_batches and self.epochs:
            raise TrainingError("--epochs and --max-batches both set the length; give one of them")


class Starter:
    def __init__(
        self, network: Network, settings: Settings, material: Material, files: RunFiles,
        request: Request,
    ) -> None:  # fmt: skip
        self.network, self.settings, self.files, self.request = network, settings, files, request
        self.marks = material.marks()
        self.basis = Basis(
            max_batches=network.options.integer("max_batches", 0),
            freeze=network.options.integer("freeze", 0),
            names=material.names,
            marks=sorted(self.marks)[:MARKS_KEPT],
        )
        iterations = request.max_batches or math.ceil(
            (request.epochs or 0) * material.samples / settings.batch
        )
        self.asked_budget = Budget(iterations, 60 * (request.minutes or 0))

    def first_state(
        self, continues: bool, default_weights: Callable[[], Path | None]
    ) -> tuple[State, bool]:
        """With whether the run is a fresh one. See `DarknetConventions.continues`."""
        request, files, weights = self.request, self.files, self.request.weights
        done = read_header(weights).seen // self.settings.batch if weights and continues else 0
        own = continues and weights and weights.resolve() == files.last.resolve()
        if (request.resume or own) and files.state.is_file():
            state = files.load_state(self.network, self.settings.optimiser.moments)
            difference = self._other_data(state.position.basis)
            if request.resume and difference:
                raise TrainingError(
                    f"{files.state} is a run on {difference}, so it cannot be resumed on this. "
                    f"Leave out --resume; to build on that run, name {files.last} as the weights"
                )
            if request.resume or (state.position.iteration == done and not difference):
                if weights and not own:
                    log.warning("Resuming from %s, so %s is not read", files.state, weights)
                return self._resumed(state), False
        elif request.resume:
            log.warning("%s holds no run to resume, so this one starts afresh", files.folder)
        return self._fresh(weights or default_weights(), done), True

    def _fresh(self, weights: Path | None, done: int) -> State:
        seed, budget = self.request.seed or 0, self._budget(None)
        position = Position(
            seed, budget, done, patience=self.request.patience or 0, basis=self.basis
        )
        if position.ended:
            raise TrainingError(
                f"{weights} has had {done} iterations, and max_batches is {budget.iterations}; "
                "raise that, or start counting again with -clear"
            )
        arrays = starting_arrays(self.network, weights, seed)
        frozen = _freezable(arrays, self.settings.frozen, weights is not None)
        return State(position._replace(frozen=frozen), arrays, [])

    def _resumed(self, state: State) -> State:
        request, position = self.request, state.position
        for option, given, own in (
            ("seed", request.seed, position.seed),
            ("freeze", request.freeze, position.frozen),
        ):
            if given not in (None, own):
                raise TrainingError(f"the run being resumed has --{option} {own}; leave that out")
        if position.basis and position.basis.freeze != self.basis.freeze:
            position = position._replace(
                frozen=_freezable(state.arrays, self.settings.frozen, pretrained=True)
            )
        if request.patience is not None:
            position = position._replace(patience=request.patience)
        budget = self._budget(position if request.resume else None)
        position = position._replace(budget=budget, basis=self.basis)
        if position.ended:
            raise TrainingError(
                f"{self.files.state}: this run ended at iteration {position.iteration}; "
                "to go on, give a larger --epochs, --max-batches, --minutes or --patience"
            )
        return state._replace(position=position)

    def _other_data(self, earlier: Basis | None) -> str | None:
        """How the checkpoint's data differ. Images may have been added, and some removed."""
        if earlier and earlier.names and self.basis.names and earlier.names != self.basis.names:
            pairs = zip(earlier.names, self.basis.names, strict=True)
            return "other classes ({!r} where there now is {!r})".format(
                *next(pair for pair in pairs if pair[0] != pair[1])
            )
        if earlier and self.marks.isdisjoint(earlier.marks):
            return "another data set"
        return None

    def _budget(self, resumed: Position | None) -> Budget:
        """What was asked for, else the cfg's if that is new, else the one that the run had."""
        if any(self.asked_budget):
            return self.asked_budget
        net, from_cfg = self.network.options, Budget(self.basis.max_batches, 0)
        if resumed is None:
            if not from_cfg.iterations:
                raise net.error(
                    "max_batches",
                    "set max_batches above 0, or give --epochs, --max-batches or --minutes",
                )
            return from_cfg
        if from_cfg == resumed.budget or not from_cfg.iterations:
            return resumed.budget
        # A checkpoint of version 1 does not say what the cfg had, but one that has ended can only
        # be meant to go on.
        edited = (
            resumed.basis.max_batches != from_cfg.iterations if resumed.basis else resumed.ended
        )
        where = net.where("max_batches")
        if edited:
            log.warning("%s: the run now ends at max_batches=%d", where, from_cfg.iterations)
        elif not resumed.basis:
            message = "%s: the run keeps the length that it began with; --max-batches %d changes it"
            log.warning(message, where, from_cfg.iterations)
        return from_cfg if edited else resumed.budget


def _freezable(arrays: Arrays, wanted: int, pretrained: bool) -> int:
    """Layers that have never been trained are not worth keeping as they are."""
    untrained = (p.layer for p, array in arrays.items() if p.role == "variance" and not array.any())
    frozen = max(0, min(wanted, *untrained, wanted if pretrained else 0))
    if frozen < wanted:
        log.warning("Layer %d has no trained weights, so it and later ones are not frozen", frozen)
    return frozen
