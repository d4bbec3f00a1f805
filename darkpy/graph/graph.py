"""Operations wired together, in the order they run."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any, Generic, NamedTuple, TypeIs, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from darkpy.graph import ops
from darkpy.graph.ops import Operation, Parameter, Shape


class Value:
    """A tensor in the graph, known by identity.

    `dtype` is the type in which callers get it. Inside, a backend may hold it in another.
    """

    def __init__(self, shape: Shape, dtype: DTypeLike = np.float32) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)


# Declared in full because mypy does not infer that a named tuple is covariant.
Op_co = TypeVar("Op_co", bound=Operation, default=Operation, covariant=True)


class Node(NamedTuple, Generic[Op_co]):
    """One use of an operation. `layer` is the index of the cfg's layer that it comes from."""

    op: Op_co
    inputs: tuple[Value, ...]
    output: Value
    layer: int

    @property
    def parameters(self) -> list[Parameter]:
        return self.op.parameters

    @property
    def flops(self) -> int:
        """For one image. As in Darknet's count, only matrix products and convolutions count."""
        if isinstance(self.op, ops.MatrixProduct):
            return 2 * self.inputs[0].shape.size * self.output.shape.width
        if not isinstance(self.op, ops.Convolution):
            return 0
        _, height, width = (self.inputs[0] if self.op.transposed else self.output).shape
        pooled = math.prod(self.op.pool.size) if self.op.pool else 1
        return 2 * self.op.weights.size * height * width * pooled


def applies[Op: Operation](node: Node[Any], kind: type[Op]) -> TypeIs[Node[Op]]:
    """Whether the node's operation is of this kind, in a form that type checkers follow."""
    return isinstance(node.op, kind)


class Graph(NamedTuple):
    input: Value
    nodes: list[Node]
    outputs: list[Value]

    def nodes_of[Op: Operation](self, kind: type[Op]) -> list[Node[Op]]:
        return [node for node in self.nodes if applies(node, kind)]

    def readers(self) -> Counter[Value]:
        """How often each value is read; being an output counts as once."""
        return Counter([value for node in self.nodes for value in node.inputs] + self.outputs)

    @property
    def recurrent(self) -> bool:
        return any(isinstance(node.op, ops.Delay) for node in self.nodes)

    def needing_gradient(self, trainable: Collection[Parameter]) -> set[Value]:
        """The values that depend on a trainable parameter. Backward visits only their nodes."""
        needed: set[Value] = set()
        first_trained = min((parameter.layer for parameter in trainable), default=math.inf)
        for node in self.nodes:
            if isinstance(node.op, ops.Delay):
                wanted = node.layer >= first_trained
            else:
                wanted = any(parameter in trainable for parameter in node.parameters)
                wanted |= not needed.isdisjoint(node.inputs)
            if wanted and not isinstance(node.op, ops.Detach):
                needed.add(node.output)
        return needed

    def segments(self) -> list[list[Node]]:
        """The nodes, cut before and after each loop over time. A loop starts with a `Delay`."""
        segments: list[list[Node]] = [[]]
        open_delays = 0
        for node in self.nodes:
            if isinstance(node.op, ops.Delay) and not open_delays:
                segments.append([])
            segments[-1].append(node)
            open_delays += isinstance(node.op, ops.Delay) - isinstance(node.op, ops.Carry)
            if isinstance(node.op, ops.Carry) and not open_delays:
                segments.append([])
        return [segment for segment in segments if segment]

    def statistic_updates(self, time_steps: int) -> Counter[Parameter]:
        """How often one training pass moves each rolling mean and variance of batch norm."""
        updates: Counter[Parameter] = Counter()
        for nodes in self.segments():
            runs = time_steps if isinstance(nodes[0].op, ops.Delay) else 1
            for node in nodes:
                if isinstance(node.op, ops.BatchNorm):
                    updates.update({node.op.mean: runs, node.op.variance: runs})
        return updates
