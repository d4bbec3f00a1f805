"""Run a graph forward."""

import contextlib
import copy
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from darkpy.backends.cpu import forward
from darkpy.backends.cpu.convolution import lower as convolution
from darkpy.backends.cpu.parameters import Layout
from darkpy.backends.cpu.plan import Plan, States
from darkpy.backends.cpu.program import Program
from darkpy.backends.cpu.views import View
from darkpy.graph import ops, passes
from darkpy.graph.graph import Graph, Node
from darkpy.graph.ops import Array, Arrays
from darkpy.jit.machine import cache_floats
from darkpy.vision import crop

LARGEST_GROUP = 32  # images


class Runnable(NamedTuple):
    program: Program
    outputs: list[Array]
    end: int  # the steps from here on copy the outputs to the caller, channels first
    lowered: list[tuple[list[Node], list[str]]]  # each chain of nodes, with its steps' labels


class Inference:
    """Any number of threads may call it at once; each gets a program with its own memory.

    A recurrent graph has one state for each number of sequences, so its callers take turns.
    """

    def __init__(self, graph: Graph, arrays: Arrays, threads: int) -> None:
        """Uses up `arrays`."""
        passes.fold_batch_norm(graph.nodes, arrays)
        fused, self.threads = passes.for_inference(graph), threads
        self._layout = Layout(fused.nodes)
        self._values = View.of(self._layout.pack(arrays))
        self._adopt(fused)

    def resized(self, graph: Graph) -> Inference:
        """For the same network at another size. The two share their parameters."""
        other = copy.copy(self)
        other._adopt(passes.for_inference(graph))
        return other

    def _adopt(self, graph: Graph) -> None:
        self.graph, self.recurrent = graph, graph.recurrent
        self._idle: defaultdict[tuple[int, ...], list[Runnable]] = defaultdict(list)
        self._states: States = {}
        self._turn = threading.Lock() if self.recurrent else contextlib.nullcontext()
        # Images in a group share each read of the weights, but push each other's maps out of cache.
        largest = max(
            value.shape.size for value in (graph.input, *(n.output for n in self.graph.nodes))
        )
        fitting = max(self._layout.size, self.threads * cache_floats()) // (2 * largest)
        self.group = min(LARGEST_GROUP, max(1, fitting))

    def forward(self, images: Array, time_steps: int = 1) -> list[Array]:
        """Contiguous [images, channels, height, width] in; new arrays like it out."""
        results = [
            np.empty((len(images), *value.shape), np.float32) for value in self.graph.outputs
        ]
        first = 0
        while first < len(images):
            count = 1 << min(len(images) - first, self.group).bit_length() - 1  # few sizes to plan
            count, steps = (len(images), time_steps) if self.recurrent else (count, 1)
            arrays = [array[first : first + count] for array in (images, *results)]
            with self._borrow(arrays, self.threads, steps) as runnable:
                runnable.program.run()
            first += count
        return results

    @contextlib.contextmanager
    def run(self, images: Array, threads: int = 0) -> Iterator[list[Array]]:
        """Lends the outputs, as [images, height, width, channels], until the block ends."""
        with self._borrow([images], threads or self.threads, 1) as runnable:
            runnable.program.run(0, runnable.end)
            yield runnable.outputs

    def reset(self) -> None:
        with self._turn:
            for state in self._states.values():
                state.fill(0)

    @contextlib.contextmanager
    def _borrow(self, arrays: list[Array], threads: int, time_steps: int) -> Iterator[Runnable]:
        images = arrays[0]
        assert images.shape[1:] == self.graph.input.shape and images.dtype == np.float32
        assert images.flags.c_contiguous
        key = len(images), threads, time_steps
        with self._turn:
            try:
                runnable = self._idle[key].pop()
            except IndexError:
                runnable = self.plan(*key)
            runnable.program.lend(*arrays)
            yield runnable
            self._idle[key].append(runnable)

    def plan(self, batch: int, threads: int, time_steps: int = 1) -> Runnable:
        parameters = self._layout, self._values
        plan = Plan(self.graph, batch, threads, *parameters, time_steps, self._states)
        plan.setup, lowered = [], []

        def lower_chain(nodes: list[Node]) -> None:
            node, first = nodes[0], len(plan.steps)
            if isinstance(node.op, ops.Convolution):
                convolution.forward(plan, nodes)
            elif isinstance(node.op, ops.Crop):
                centre = crop.central(node.inputs[0].shape[1:], node.output.shape[1:])
                forward.crop_input(plan, node, View.of(np.tile(centre, (batch, 1))))
            else:
                forward.lower(plan, node)
            lowered.append((nodes, [step.label for step in plan.steps[first:]]))

        forward.lower_graph(plan, lower_chain)
        outputs = [plan.view(value) for value in self.graph.outputs]
        decoded = len(plan.steps)
        results = [View.new("borrowed", batch, *value.shape) for value in self.graph.outputs]
        for result, output in zip(results, outputs, strict=True):
            plan.transpose(result.merge(2, 2), output.merge(1, 2))
        lent = [view.buffer for view in (plan.input, *results)]
        program = Program(plan.steps, threads, [(view.buffer, decoded) for view in outputs], lent)
        if plan.setup:
            Program(plan.setup, threads).run()
        return Runnable(program, [program.array(view) for view in outputs], decoded, lowered)
