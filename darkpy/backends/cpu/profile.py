"""Time a program layer by layer, beside what this machine could do at best."""

import itertools

from darkpy.backends.cpu.convolution.parts import Store, multiply
from darkpy.backends.cpu.moves import SUM_ROWS
from darkpy.backends.cpu.parameters import Layout, panel_layout
from darkpy.backends.cpu.plan import Plan
from darkpy.backends.cpu.program import Call, Program
from darkpy.backends.cpu.rewrites import runs_depthwise
from darkpy.backends.cpu.views import ALL, View, blocks
from darkpy.backends.interface import LayerTime, PlannedStep, Timing
from darkpy.backends.timing import median_seconds, random_images
from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node
from darkpy.jit.memory import allocate


def operation_names(node: Node) -> list[str]:
    op = node.op
    if not isinstance(op, ops.Convolution):
        name = op.name if isinstance(op, ops.Activation) else type(op).__name__.lower()
        return [name] + ["add"] * (isinstance(op, ops.Multiply) and len(node.inputs) == 3)
    names = ["depthwise" if runs_depthwise(op) else "convolution"]
    names += [op.activation.name] * (op.activation != ops.LINEAR)
    names += ["multiply" if op.multiplies else "add"] * (len(node.inputs) > 1)
    return names + [type(op.pool).__name__.lower()] * bool(op.pool)


def planned_steps(lowered: list[tuple[list[Node], list[str]]]) -> list[PlannedStep]:
    return [
        PlannedStep(
            layer=nodes[0].layer,
            operations=[name for node in nodes for name in operation_names(node)],
            steps=labels,
            output=str(nodes[-1].output.shape),
        )
        for nodes, labels in lowered
    ]


def machine_rates(graph: Graph, threads: int) -> tuple[float, float]:
    """The micro-kernel's FLOPs a second in the level-1 cache, and memory's bytes a second."""
    plan = Plan(graph, 1, threads, Layout([]), View.of(allocate(1)))
    repeats, rows, depth, width = 2000, 24, 96, panel_layout(1024)[1]
    out, a, b = (
        View.new("scratch", 1, *shape).broadcast((repeats, *shape))
        for shape in ((rows, width), (rows, depth), (1, depth, width))
    )
    plan.step("peak", [multiply(plan, Store.plain(out), a, 1, b)], threads)
    memory = allocate(1 << 26)
    memory.fill(1)
    source, total = (
        View.of(memory).split(0, 16).at(None, None, blocks(1 << 22, 1 << 16)),
        View.new("scratch", 1, 16),
    )
    plan.step("bandwidth", [Call(SUM_ROWS, (total, source.at(ALL), total, 0.0))], 64)
    program = Program(plan.steps.added, threads)
    peak, read = median_seconds([lambda: program.run(0, 1), lambda: program.run(1, 2)], 0.2)
    return 2 * threads * repeats * rows * depth * width / peak, memory.nbytes / read


def measure(program: Program, graph: Graph, batch: int, training: bool, seconds: float) -> Timing:
    results = [allocate(batch * value.shape.size) for value in graph.outputs]
    peak, bandwidth = machine_rates(graph, program.threads)
    images = random_images(graph, batch)
    program.lend(images, *results)
    (total,) = median_seconds([program.run], seconds / 2)
    runs = [
        list(run)
        for _, run in itertools.groupby(range(len(program.steps)), lambda i: program.steps[i].layer)
    ]
    parts = [lambda run=run: program.run(run[0], run[-1] + 1) for run in runs]
    overhead, *times = median_seconds([lambda: program.run(0, 0), *parts], seconds / 2)
    layers = sorted({step.layer for step in program.steps})
    rows = []
    for layer, end in itertools.pairwise(
        [*layers, graph.nodes[-1].layer + 1 if graph.nodes else 1]
    ):
        nodes = [node for node in graph.nodes if layer <= node.layer < end]
        floats = sum(parameter.size for node in nodes for parameter in node.parameters)
        ends = [*nodes[0].inputs[:1], nodes[-1].output] if nodes else []
        floats += batch * sum(value.shape.size for value in ends)
        floor = max(batch * sum(node.flops for node in nodes) / peak, 4 * floats / bandwidth)
        spent = sum(
            max(t - overhead, 0)
            for t, run in zip(times, runs, strict=True)
            if program.steps[run[0]].layer == layer
        )
        labels = dict.fromkeys(step.label for step in program.steps if step.layer == layer)
        shown = (
            [label for label in labels if label.startswith(("winograd", "direct", "depthwise"))]
            if training
            else []
        )
        rows.append(
            LayerTime(
                layer, ", ".join(shown or labels), 1e3 * spent, 1e3 * floor * (3 if training else 1)
            )
        )
    return Timing(1e3 * total, peak / 1e9, bandwidth / 1e9, rows)
