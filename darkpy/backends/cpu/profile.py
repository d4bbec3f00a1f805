"""Time a program layer by layer, beside what this machine could do at best."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from darkpy.backends.cpu.convolution.parts import Store, multiply
from darkpy.backends.cpu.parameters import Layout, panel_layout
from darkpy.backends.cpu.plan import SUM_ROWS, Plan
from darkpy.backends.cpu.program import Call, Program
from darkpy.backends.cpu.views import ALL, View, blocks
from darkpy.graph.graph import Graph
from darkpy.jit.memory import allocate


class LayerTime(NamedTuple):
    layer: int
    steps: str
    ms: float
    floor_ms: float


class Timing(NamedTuple):
    total_ms: float
    peak_gflops: float
    bandwidth_gbs: float
    layers: list[LayerTime]


def median_seconds(parts: list[Callable[[], None]], seconds: float) -> list[float]:
    """Runs the parts in order, again and again, so that each meets the cache as it really would."""
    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        marks = [time.perf_counter()]
        for part in parts:
            part()
            marks.append(time.perf_counter())
        rounds.append(np.diff(marks))
    medians: list[float] = np.median(rounds[1:], axis=0).tolist()
    return medians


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
    program = Program(plan.steps, threads)
    peak, read = median_seconds([lambda: program.run(0, 1), lambda: program.run(1, 2)], 0.2)
    return 2 * threads * repeats * rows * depth * width / peak, memory.nbytes / read


def measure(program: Program, graph: Graph, batch: int, training: bool, seconds: float) -> Timing:
    results = [allocate(batch * value.shape.size) for value in graph.outputs]
    peak, bandwidth = machine_rates(graph, program.threads)
    images = np.random.default_rng(0).random((batch, *graph.input.shape), np.float32)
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
