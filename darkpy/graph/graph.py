"""Operations wired together, in the order they run."""

from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

from darkpy.graph.ops import Convolution, Parameter, Shape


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
        """For one image. As in Darknet's count, only convolutions contribute."""
        if not isinstance(self.op, Convolution):
            return 0
        pixels = self.output.shape.height * self.output.shape.width * (4 if self.op.pooled else 1)
        return 2 * self.op.weights.size * pixels


class Graph(NamedTuple):
    input: Value
    nodes: list[Node]
    outputs: list[Value]

    def readers(self) -> Counter[Value]:
        """How often each value is read; being an output counts as once."""
        return Counter([value for node in self.nodes for value in node.inputs] + self.outputs)

    def needing_gradient(self, trainable: Container[Parameter]) -> set[Value]:
        """The values that depend on a trainable parameter. Backward visits only their nodes."""
        needed: set[Value] = set()
        for node in self.nodes:
            if needed.intersection(node.inputs) or any(p in trainable for p in node.parameters):
                needed.add(node.output)
        return needed
