"""Run a graph forward."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from darkpy.backends.cpu import forward
from darkpy.backends.cpu.convolution import lower as convolution
from darkpy.backends.cpu.parameters import TRANSPOSE, Layout
from darkpy.backends.cpu.plan import Plan
from darkpy.backends.cpu.program import Program
from darkpy.backends.cpu.views import View
from darkpy.graph import ops, passes
from darkpy.graph.graph import Graph
from darkpy.graph.ops import Array, Arrays
from darkpy.jit.machine import cache_floats
from darkpy.vision import crop

LARGEST_GROUP = 32  # images


class Runnable(NamedTuple):
    program: Program
    outputs: list[Array]


class Inference:
    """Any number of threads may call it at once; each gets a program with its own memory."""

    def __init__(self, graph: Graph, arrays: Arrays, threads: int) -> None:
        """Uses up `arrays`."""
        passes.fold_batch_norm(graph.nodes, arrays)
        self.graph, self.threads = passes.for_inference(graph), threads
        self._layout = Layout(self.graph.nodes)
        self._values = View.of(self._layout.pack(arrays))
        self._idle: defaultdict[tuple[int, int], list[Runnable]] = defaultdict(list)
        # Images in a group share each read of the weights, but push each other's maps out of cache.
        largest = max(
            value.shape.size for value in (graph.input, *(n.output for n in self.graph.nodes))
        )
        fitting = max(self._layout.size, threads * cache_floats()) // (2 * largest)
        self.group = min(LARGEST_GROUP, max(1, fitting))

    def forward(self, images: Array) -> list[Array]:
        """Contiguous [images, channels, height, width] in; new arrays like it out."""
        results = [
            np.empty((len(images), *value.shape), np.float32) for value in self.graph.outputs
        ]
        first = 0
        while first < len(images):
            count = 1 << min(len(images) - first, self.group).bit_length() - 1  # few sizes to plan
            with self.run(images[first : first + count]) as outputs:
                for result, output in zip(results, outputs, strict=True):
                    channels = output.shape[3]
                    planes = result[first : first + count].reshape(1, count, channels, -1)
                    TRANSPOSE(planes, output.reshape(1, count, -1, channels))
            first += count
        return results

    @contextlib.contextmanager
    def run(self, images: Array, threads: int = 0) -> Iterator[list[Array]]:
        """Lends the outputs, as [images, height, width, channels], until the block ends."""
        assert images.shape[1:] == self.graph.input.shape and images.dtype == np.float32
        assert images.flags.c_contiguous
        key = len(images), threads or self.threads
        try:
            runnable = self._idle[key].pop()
        except IndexError:
            runnable = self.plan(*key)
        runnable.program.lend(images)
        runnable.program.run()
        yield runnable.outputs
        self._idle[key].append(runnable)

    def plan(self, batch: int, threads: int) -> Runnable:
        plan = Plan(self.graph, batch, threads, self._layout, self._values)
        for nodes in convolution.chains(plan):
            node = nodes[0]
            plan.layer = node.layer
            if isinstance(node.op, ops.Convolution):
                convolution.forward(plan, nodes)
            elif isinstance(node.op, ops.Crop):
                centre = crop.central(node.inputs[0].shape[1:], node.output.shape[1:])
                forward.crop_input(plan, node, View.of(np.tile(centre, (batch, 1))))
            else:
                forward.lower(plan, node)
        outputs = [plan.view(value) for value in self.graph.outputs]
        program = Program(plan.steps, threads, [(view.buffer, len(plan.steps)) for view in outputs])
        return Runnable(program, [program.array(view) for view in outputs])
