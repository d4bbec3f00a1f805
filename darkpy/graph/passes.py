"""Rewrites that keep a graph's results and make it cheaper to run."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node, Value
from darkpy.graph.ops import LINEAR, Arrays

LARGEST_FUSED_POOL = 4  # its side


def prune(graph: Graph) -> Graph:
    """Drop the nodes that no output depends on."""
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.output in live or isinstance(node.op, ops.Delay | ops.Carry):
            live.update(node.inputs)
            kept.append(node)
    return graph._replace(nodes=kept[::-1])


def for_inference(graph: Graph) -> Graph:
    """Drop dropout, fold batch norm, and fuse what follows a convolution into its store.

    The result runs on the arrays that `fold_batch_norm` leaves.
    """
    return _cascade_pools(for_training(graph, frozen=sys.maxsize))


def _cascade_pools(graph: Graph) -> Graph:
    """Spatial pyramids: a large centred window's maximum follows from a smaller one's maxima."""
    pooled: dict[Value, dict[int, Value]] = {}  # for each source, its maxima by the window's radius
    nodes = []
    for node in graph.nodes:
        radius = node.op.padding[0] if isinstance(node.op, ops.MaxPool) else 0
        centred = radius and node.op == _centred_pool(radius)
        if not centred or node.inputs[0].shape != node.output.shape:
            nodes.append(node)
            continue
        source = node.inputs[0]
        known = pooled.setdefault(source, {0: source})
        reached = max(r for r in known if r < radius)
        while reached < radius:
            step = min(radius - reached, 2)
            output = node.output if reached + step == radius else Value(source.shape)
            nodes.append(Node(_centred_pool(step), (known[reached],), output, node.layer))
            reached += step
            known[reached] = output
    return graph._replace(nodes=nodes)


def _centred_pool(radius: int) -> ops.MaxPool:
    return ops.MaxPool((2 * radius + 1,) * 2, (1, 1), (radius, radius))


def for_training(graph: Graph, frozen: int = 0) -> Graph:
    """Fuse activations into batch norm. The first `frozen` layers become as `for_inference`."""

    def merge(first: Node, second: Node) -> Node | None:
        into = _into_convolution if second.layer < frozen else _into_batch_norm
        return into(first, second) or _into_product(first, second)

    def idle(node: Node) -> bool:
        if node.layer < frozen:
            return isinstance(node.op, ops.Dropout | ops.Detach)
        # Ones are there only for batch norm to be folded into.
        return [parameter.role for parameter in node.parameters] == ["ones"]

    source: dict[Value, Value] = {}
    nodes = []
    for node in prune(graph).nodes:
        inputs = tuple(source.get(value, value) for value in node.inputs)
        if idle(node):
            source[node.output] = inputs[0]
        else:
            nodes.append(node._replace(inputs=inputs))
    outputs = [source.get(value, value) for value in graph.outputs]
    return _fuse(Graph(graph.input, nodes, outputs), merge)


def fold_batch_norm(nodes: list[Node], arrays: Arrays) -> None:
    """Move each batch norm's effect into the weights before it and its own biases, in place."""
    producers = {node.output: node.op for node in nodes}
    for norm, node in {node.op: node for node in nodes if type(node.op) is ops.BatchNorm}.items():
        variance = np.maximum(arrays[norm.variance], 0)  # real files hold -7e-44
        deviation = np.sqrt(variance) + 1e-6 if norm.old_denominator else np.sqrt(variance + 1e-5)
        gain = arrays[norm.scales] / deviation
        arrays[producers[node.inputs[0]].weights] *= gain[:, None, None, None]
        arrays[norm.biases] -= arrays[norm.mean] * gain


def _fuse(graph: Graph, merge: Callable[[Node, Node], Node | None]) -> Graph:
    """Merge each node with a producer whose output it alone reads, wherever `merge` can."""
    readers = graph.readers()
    nodes: dict[Value, Node] = {}
    for node in graph.nodes:
        for value in node.inputs:
            if readers[value] == 1 and value in nodes and (merged := merge(nodes[value], node)):
                del nodes[value]
                nodes[node.output] = merged._replace(output=node.output)
                break
        else:
            nodes[node.output] = node
    return graph._replace(nodes=list(nodes.values()))


def _into_convolution(first: Node, second: Node) -> Node | None:
    conv, op = first.op, second.op
    if not isinstance(conv, ops.Convolution) or conv.transposed or conv.pool or first.inputs[1:]:
        return None
    if isinstance(op, ops.BatchNorm):
        return first._replace(op=conv._replace(bias=op.biases))
    if _is_plain_activation(op) and conv.activation == LINEAR:
        return first._replace(op=conv._replace(activation=op))
    multiplies = isinstance(op, ops.Multiply) and len(second.inputs) == 2
    if (multiplies or _is_plain_sum(op)) and len({x.shape for x in second.inputs}) == 1:
        merged = conv._replace(multiplies=multiplies)
        return first._replace(op=merged, inputs=(*first.inputs, _other_input(first, second)))
    if isinstance(op, ops.MaxPool | ops.SumPool) and 1 < op.size[0] <= LARGEST_FUSED_POOL:
        side, before, after = op.size[0], first.output.shape, second.output.shape
        regular = isinstance(op, ops.SumPool) or op == (op.size, op.size, (0, 0))
        if regular and op.size[1] == side and before[1:] == (side * after[1], side * after[2]):
            return first._replace(op=conv._replace(pool=op))
    return None


def _into_batch_norm(first: Node, second: Node) -> Node | None:
    norm = first.op
    if (
        type(norm) is ops.BatchNorm
        and norm.activation == LINEAR
        and _is_plain_activation(second.op)
    ):
        return first._replace(op=norm._replace(activation=second.op))
    return None


def _into_product(first: Node, second: Node) -> Node | None:
    if type(first.op) is ops.Multiply and len(first.inputs) == 2 and _is_plain_sum(second.op):
        inputs = *first.inputs, _other_input(first, second)
        return first._replace(inputs=inputs, layer=second.layer)
    return None


def _is_plain_activation(op: ops.Operation) -> bool:
    return isinstance(op, ops.Activation) and (op.gain, op.shift) == (1, 0)


def _is_plain_sum(op: ops.Operation) -> bool:
    return isinstance(op, ops.Add) and op == (1, 1)


def _other_input(first: Node, second: Node) -> Value:
    return next(value for value in second.inputs if value is not first.output)


class Place(NamedTuple):
    """Where a value is kept: as some of the channels of `home`."""

    home: Value
    first_channel: int


def place(graph: Graph) -> dict[Value, Place]:
    """Make slices views of their source, and have a concatenation's inputs written into it."""
    inside: dict[Value, Place] = {}
    planar = {graph.input, *(node.output for node in graph.nodes if type(node.op) is ops.Crop)}
    for node in graph.nodes:
        if isinstance(node.op, ops.Take):
            if node.op.step == 1 and node.inputs[0].shape[1:] == node.output.shape[1:]:
                inside[node.output] = Place(node.inputs[0], node.op.first_channel)
        elif isinstance(node.op, ops.Concat):
            channel = 0
            for value in node.inputs:
                if value not in planar:
                    inside.setdefault(value, Place(node.output, channel))
                channel += value.shape.channels

    def resolve(value: Value) -> Place:
        channel = 0
        while value in inside:
            value, offset = inside[value]
            channel += offset
        return Place(value, channel)

    return {value: resolve(value) for value in (graph.input, *(n.output for n in graph.nodes))}
