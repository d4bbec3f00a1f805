"""Rewrites that keep a graph's results and make it cheaper to run."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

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
    """As `for_export`, and spatial pyramids share their work."""
    return _cascade_pools(for_export(graph))


def for_export(graph: Graph) -> Graph:
    """Drop dropout, fold batch norm, and fuse what follows a convolution into it.

    The result runs on the arrays that `fold_batch_norm` leaves.
    """
    return _simplified(graph, is_fixed=lambda node: True)


def for_training(graph: Graph, frozen: int = 0) -> Graph:
    """Fuse activations into batch norm. The first `frozen` layers become as `for_export`."""
    return _simplified(graph, is_fixed=lambda node: node.layer < frozen)


def without_batch_norm(graph: Graph) -> Graph:
    """Fold batch norm, and fuse nothing else. It runs on what `fold_batch_norm` leaves."""

    def merge(first: Node, second: Node) -> Node | None:
        return _into_convolution(first, second) if isinstance(second.op, ops.BatchNorm) else None

    return _fuse(prune(graph), merge)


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
    return ops.MaxPool(size=(2 * radius + 1,) * 2, stride=(1, 1), padding=(radius, radius))


def _simplified(graph: Graph, is_fixed: Callable[[Node], bool]) -> Graph:
    """A node `is_fixed` if it runs as at inference, and no gradient passes through it."""

    def merge(first: Node, second: Node) -> Node | None:
        into = _into_convolution if is_fixed(second) else _into_batch_norm
        return into(first, second) or _into_product(first, second)

    def idle(node: Node) -> bool:
        if is_fixed(node):
            return isinstance(node.op, ops.Dropout | ops.Detach)
        return _only_ones(node)

    return _fuse(_bypassed(prune(graph), idle), merge)


def without_ones(graph: Graph) -> Graph:
    """For a graph whose batch norm will not be folded."""
    return _bypassed(graph, _only_ones)


def _only_ones(node: Node) -> bool:
    """Such a convolution is there only for batch norm to be folded into."""
    return [parameter.role for parameter in node.parameters] == ["ones"]


def _bypassed(graph: Graph, idle: Callable[[Node], bool]) -> Graph:
    """Whatever read an `idle` node's output reads its input instead."""
    source: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(source.get(value, value) for value in node.inputs)
        if idle(node):
            source[node.output] = inputs[0]
        else:
            nodes.append(node._replace(inputs=inputs))
    return Graph(graph.input, nodes, [source.get(value, value) for value in graph.outputs])


def fold_batch_norm(nodes: list[Node], arrays: Arrays) -> None:
    """Move each batch norm's effect into the weights before it and its own biases, in place."""
    weights = {n.output: n.op.weights for n in nodes if isinstance(n.op, ops.Convolution)}
    # Layers that share their weights have equal operations, which must be folded only once.
    norms = {n.op: n.inputs[0] for n in nodes if isinstance(n.op, ops.BatchNorm)}
    for norm, source in norms.items():
        variance = np.maximum(arrays[norm.variance], 0)  # real files hold -7e-44
        deviation = np.sqrt(variance) + 1e-6 if norm.old_denominator else np.sqrt(variance + 1e-5)
        gain = arrays[norm.scales] / deviation
        arrays[weights[source]] *= gain[:, None, None, None]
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
        return first._replace(op=replace(conv, bias=op.biases))
    if _is_plain_activation(op) and conv.activation == LINEAR:
        return first._replace(op=replace(conv, activation=op))
    multiplies = isinstance(op, ops.Multiply) and len(second.inputs) == 2
    if (multiplies or _is_plain_sum(op)) and len({x.shape for x in second.inputs}) == 1:
        merged = replace(conv, multiplies=multiplies)
        return first._replace(op=merged, inputs=(*first.inputs, _other_input(first, second)))
    if isinstance(op, ops.MaxPool | ops.SumPool) and 1 < op.size[0] <= LARGEST_FUSED_POOL:
        side, before, after = op.size[0], first.output.shape, second.output.shape
        regular = isinstance(op, ops.SumPool) or (op.stride, op.padding) == (op.size, (0, 0))
        if regular and op.size[1] == side and before[1:] == (side * after[1], side * after[2]):
            return first._replace(op=replace(conv, pool=op))
    return None


def _into_batch_norm(first: Node, second: Node) -> Node | None:
    norm = first.op
    if (
        isinstance(norm, ops.BatchNorm)
        and norm.activation == LINEAR
        and _is_plain_activation(second.op)
    ):
        return first._replace(op=replace(norm, activation=second.op))
    return None


def _into_product(first: Node, second: Node) -> Node | None:
    if isinstance(first.op, ops.Multiply) and len(first.inputs) == 2 and _is_plain_sum(second.op):
        inputs = *first.inputs, _other_input(first, second)
        return first._replace(inputs=inputs, layer=second.layer)
    return None


def _is_plain_activation(op: ops.Operation) -> TypeGuard[ops.Activation]:
    return isinstance(op, ops.Activation) and (op.gain, op.shift) == (1, 0)


def _is_plain_sum(op: ops.Operation) -> bool:
    return op == ops.Add(alpha=1, beta=1)


def _other_input(first: Node, second: Node) -> Value:
    return next(value for value in second.inputs if value is not first.output)
