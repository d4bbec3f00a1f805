"""An `Inference` in plain NumPy, which the fixed-point backend and its calibration build on."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from darkpy import limits
from darkpy.backends.interface import Inference, Sieve
from darkpy.errors import DarkpyError
from darkpy.graph import passes, reference
from darkpy.graph.graph import Graph, Node
from darkpy.graph.ops import Array, Arrays
from darkpy.graph.reference import Doubles
from darkpy.locks import ForkSafeLock


class PlainInference(Inference):
    """Folds batch norm, as a converter for a device does, and then runs one node at a time."""

    def __init__(self, graph: Graph, arrays: Arrays) -> None:
        """Uses up `arrays`."""
        passes.fold_batch_norm(graph.nodes, arrays)
        for parameter, array in arrays.items():
            require_finite(array, f"layer {parameter.layer}'s {parameter.role}")
        self.arrays = {parameter: array.astype(np.float64) for parameter, array in arrays.items()}
        self._adopt(graph)

    def _adopt(self, graph: Graph) -> None:
        self.graph, self.recurrent = passes.without_batch_norm(graph), graph.recurrent
        self._states: dict[int, reference.States] = {}  # by the number of sequences
        self._state_lock = ForkSafeLock()

    def take_in(self, images: Array) -> Doubles:
        return images.astype(np.float64)

    def compute(self, node: Node, inputs: list[Doubles]) -> Doubles:
        return reference.apply(node, inputs, self.arrays)

    def forward(self, images: Array, time_steps: int = 1) -> list[Array]:
        require_finite(images, "the images")
        map_values = sum(node.output.shape.size for node in self.graph.nodes)
        at_once = len(images) if self.recurrent else 1
        limits.require_memory(8 * map_values * at_once, "use a smaller size")
        x, graph = self.take_in(images), self.graph
        results = [np.empty((len(x), *value.shape), value.dtype) for value in graph.outputs]
        with np.errstate(all="ignore"):  # `compute` sees any infinity or NaN
            if self.recurrent:
                with self._state_lock:
                    states = self._states.setdefault(len(x) // time_steps, {})
                    outputs = reference.evaluate(graph, x, self.compute, time_steps, states)
                return [output.astype(np.float32) for output in outputs]
            for index in range(len(x)):
                outputs = reference.evaluate(graph, x[index : index + 1], self.compute)
                for result, output in zip(results, outputs, strict=True):
                    result[index] = output[0]
        return results

    @contextlib.contextmanager
    def run(
        self, images: Array, threads: int = 0, sieves: Sequence[Sieve | None] = ()
    ) -> Iterator[list[Array]]:
        outputs = self.forward(images)
        yield [np.ascontiguousarray(np.moveaxis(output, 1, -1), np.float32) for output in outputs]

    def resized(self, graph: Graph) -> Self:
        other = copy.copy(self)
        other._adopt(graph)
        return other

    def reset(self) -> None:
        with self._state_lock:
            self._states.clear()


def require_finite(values: Array | Doubles, what: str) -> None:
    if not np.isfinite(values).all():
        raise DarkpyError(f"{what} hold NaN or infinity, which fixed point cannot")
