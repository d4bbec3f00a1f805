"""Run a graph forward and backward, and update its parameters."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from darkpy import limits
from darkpy.backends.cpu.backward import TrainingPlan
from darkpy.backends.cpu.parameters import Layout
from darkpy.backends.cpu.plan import BLEND, kernel
from darkpy.backends.cpu.program import Call, Program, Step
from darkpy.backends.cpu.views import Span, View, blocks
from darkpy.graph import ops, passes
from darkpy.graph.graph import Graph
from darkpy.graph.ops import Array, Arrays, Parameter, Rate
from darkpy.jit.memory import allocate
from darkpy.vision import crop

SGD = kernel("optimiser", "sgd")
ADAM = kernel("optimiser", "adam")
DROPBLOCK_RAMP = 0.85  # of a run, by which dropped blocks have their full size
UPDATE_RUN = 1 << 16  # floats in one task


class Optimiser(NamedTuple):
    """Darknet's update rule; `adam` holds B1, B2 and epsilon."""

    batch: int
    momentum: float
    decay: float
    adam: tuple[float, float, float] | None = None
    ema_alpha: float = 0.0  # the share of the weights' running average that outlasts an update

    @property
    def moments(self) -> int:
        """The arrays kept for each parameter: one for SGD, two for Adam, then the average."""
        return (2 if self.adam else 1) + bool(self.ema_alpha)


class Training:
    """Call `resize`; for each mini-batch `forward`, fill `deltas` and `backward`; then `update`.

    A delta is a negative gradient. `outputs` and `deltas` are [images, height, width, channels].
    """

    def __init__(
        self,
        graph: Graph,
        arrays: Arrays,
        rates: dict[Parameter, Rate],
        optimiser: Optimiser,
        threads: int,
        frozen: int = 0,
    ) -> None:
        """`rates` lists the trainable parameters. Uses up `arrays`.

        The first `frozen` layers run as they do at inference, and never change.
        """
        self.threads, self.optimiser, self._frozen = threads, optimiser, frozen
        self._rates = {p: rate for p, rate in rates.items() if p.layer >= frozen}
        self._layout = Layout(graph.nodes)
        needed = 4 * (2 + optimiser.moments) * self._layout.size
        limits.require_memory(needed, "use a smaller network")
        self._unfolded = {p: array.copy() for p, array in arrays.items() if p.layer < frozen}
        passes.fold_batch_norm([node for node in graph.nodes if node.layer < frozen], arrays)
        self._values = self._layout.pack(arrays)
        self._deltas = allocate(self._layout.size)
        self._moments = [allocate(self._layout.size) for _ in range(optimiser.moments)]
        self._settings = np.zeros(6, np.float32)

    def trained_at(self, iteration: int) -> dict[Parameter, Rate]:
        return {p: rate for p, rate in self._rates.items() if iteration > rate.after}

    def resize(self, graph: Graph, batch: int, time_steps: int = 1, iteration: int = 1) -> None:
        """Plan for an input size and mini-batch, and for what is trained at this iteration."""
        self.trained = self.trained_at(iteration)
        self._update = Program([self._update_step()] if self.trained else [], self.threads)
        self._deltas.fill(0)  # batch norm's also build up while it is left alone
        self.outputs: list[Array] = []
        self.deltas: list[Array] = []
        self.__dict__.pop("program", None)  # free the old memory before taking the new
        graph = passes.for_training(graph, self._frozen)
        memory = self._layout, View.of(self._values), View.of(self._deltas)
        plan = TrainingPlan(graph, batch, self.threads, *memory, self.trained, time_steps)
        self.crop_draws = np.zeros((batch, crop.DRAW_SIZE), np.float32)
        for node in graph.nodes:
            if isinstance(node.op, ops.Crop):
                self.crop_draws[:] = crop.central(node.inputs[0].shape[1:], node.output.shape[1:])
        plan.lower_forward(View.of(self.crop_draws), self._frozen)
        outputs = [plan.view(value) for value in graph.outputs]
        self.turn = plan.pause()  # the first step of the backward pass
        deltas = plan.receive(graph.outputs)
        plan.lower_backward()
        self._plan = plan
        self._find_rolling_statistics(graph, time_steps)
        kept = [(view.buffer, self.turn) for view in outputs + deltas]
        self.program = Program(plan.steps, self.threads, kept, [plan.input.buffer])
        self.outputs, self.deltas = (
            [self.program.array(v) for v in vs] for vs in (outputs, deltas)
        )

    def forward(
        self,
        images: Array,
        seed: int,
        rolling_rate: float,
        replace_unset: bool = True,
        spent: float = 1.0,
    ) -> None:
        """`seed` draws dropout's masks. Rolling statistics move by `rolling_rate`.

        With `replace_unset`, those that are still all zero take the batch's values outright.
        `spent` is the share of the run that is done. Recurrent layers start from zeros.
        """
        assert images.shape == self._plan.input.shape and images.dtype == np.float32
        assert images.flags.c_contiguous
        self._images = images  # backward reads them too
        self._plan.seed[:], self._plan.rolling_rate[:] = seed, (rolling_rate, replace_unset)
        self._plan.ramp[:] = min(1, spent / DROPBLOCK_RAMP)
        for state in self._plan.states.values():
            state.fill(0)
        self.program.lend(images)
        self.program.run(0, self.turn)

    def backward(self) -> None:
        self.program.run(self.turn)

    def pending_deltas(self) -> Array:
        """One run of memory that holds all that `update` will read."""
        first = min((self._layout.slots[p].span.start for p in self.trained), default=0)
        deltas: Array = self._deltas[first:]
        return deltas

    def rolling_statistics(self) -> Array:
        """As one vector. `rolling_moves` says how often each moves in a forward pass."""
        values: Array = self._values[self._rolling]
        return values

    def set_rolling_statistics(self, values: Array | float) -> None:
        self._values[self._rolling] = values

    def _find_rolling_statistics(self, graph: Graph, time_steps: int) -> None:
        moves: Counter[Parameter] = Counter()
        for nodes in graph.segments():
            turns = time_steps if isinstance(nodes[0].op, ops.Delay) else 1
            for norm in (node.op for node in nodes if isinstance(node.op, ops.BatchNorm)):
                moves.update({norm.mean: turns, norm.variance: turns})
        runs = [self._layout.slots[p].span.start + np.arange(p.size) for p in moves]
        self._rolling = np.concatenate([np.arange(0), *runs])
        counts = np.array(list(moves.values()), np.float32)
        self.rolling_moves = counts.repeat(np.array([p.size for p in moves], np.int64))

    def update(self, rate: float, iteration: int) -> None:
        """`iteration` counts from 1."""
        batch, momentum, decay, adam, ema_alpha = self.optimiser
        if adam:
            b1, b2, epsilon = adam
            unbias = 1 / (1 - b2**iteration)
            self._settings[:] = rate / (1 - b1**iteration), decay * batch, b1, b2, unbias, epsilon
        else:
            self._settings[:3] = rate / batch, decay * batch, momentum
        self._update.run()
        if ema_alpha:
            kept = min(ema_alpha, (iteration - 1) / (iteration + 9))  # soon forgets a run's start
            average, values = (a[None, None, None] for a in (self._moments[-1], self._values))
            BLEND(average, average, values, kept, 1 - kept)

    def arrays(self, averaged: bool = False) -> Arrays:
        """With `averaged`, the running average if one is kept."""
        block = self._moments[-1] if averaged and self.optimiser.ema_alpha else self._values
        return self._layout.unpack(block) | {p: a.copy() for p, a in self._unfolded.items()}

    def parameter_deltas(self) -> Arrays:
        """Summed over the mini-batches since the last update."""
        return self._layout.unpack(self._deltas)

    def moments(self) -> list[Arrays]:
        return [self._layout.unpack(block) for block in self._moments]

    def restore_moments(self, moments: list[Arrays]) -> None:
        for block, arrays in zip(self._moments, moments, strict=True):
            block[:] = self._layout.pack(arrays)

    def _update_step(self) -> Step:
        """A call for each gain and clip, made by the rows that have them."""
        kinds = list(dict.fromkeys(rate[:2] for rate in self.trained.values()))
        runs = [
            (span.start + start, size, kinds.index(rate[:2]), parameter.role == "weights")
            for parameter, rate in self.trained.items()
            for span in [self._layout.slots[parameter].span]
            for start, size in zip(*blocks(span.size, UPDATE_RUN), strict=True)
        ]
        starts, sizes, kind, decays = map(np.array, zip(*runs, strict=True))
        arrays = self._values, self._deltas, *self._moments[: 2 if self.optimiser.adam else 1]
        operands = *(View.of(a).at(Span(starts, sizes)) for a in arrays), View.of(self._settings)
        function, extra = (ADAM, ()) if self.optimiser.adam else (SGD, (decays,))
        calls = [Call(function, (*operands, *k, *extra), kind == i) for i, k in enumerate(kinds)]
        return Step(calls, np.arange(len(runs) + 1), 0, "update")
