"""Operations wired together, in the order they run."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from darkpy.graph import ops
from darkpy.graph.ops import Parameter, Shape


class Value:
    """A tensor in the graph, known by identity."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape


class Node(NamedTuple):
    op: Any  # an `ops.Operation`
    inputs: tuple[Value, ...]
    output: Value
    layer: int

    @property
    def parameters(self) -> list[Parameter]:
        return [field for field in self.op if isinstance(field, Parameter)]

    @property
    def flops(self) -> int:
        """For one image. As in Darknet's count, only products with weights contribute."""
        if isinstance(self.op, ops.MatrixProduct):
            return 2 * self.inputs[0].shape.size * self.output.shape.width
        if not isinstance(self.op, ops.Convolution):
            return 0
        _, height, width = (self.inputs[0] if self.op.transposed else self.output).shape
        pooled = math.prod(self.op.pool.size) if self.op.pool else 1
        return 2 * self.op.weights.size * height * width * pooled


class Graph(NamedTuple):
    input: Value
    nodes: list[Node]
    outputs: list[Value]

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
        waiting = 0
        for node in self.nodes:
            if isinstance(node.op, ops.Delay) and not waiting:
                segments.append([])
            segments[-1].append(node)
            waiting += isinstance(node.op, ops.Delay) - isinstance(node.op, ops.Carry)
            if isinstance(node.op, ops.Carry) and not waiting:
                segments.append([])
        return [segment for segment in segments if segment]
