"""A plan for training: the steps that differ in the forward pass, and every backward step."""

import math
from collections.abc import Callable, Container

import numpy as np

from darkpy.backends.cpu import forward
from darkpy.backends.cpu.convolution import lower as convolution
from darkpy.backends.cpu.convolution.parts import Filter
from darkpy.backends.cpu.parameters import Layout
from darkpy.backends.cpu.plan import Plan, base, identity, kernel
from darkpy.backends.cpu.program import Call
from darkpy.backends.cpu.views import ALL, Span, View, ceil_div, product, split
from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node, Value
from darkpy.graph.ops import Parameter

BATCH_STATISTICS = kernel("statistics", "batch_statistics")
BATCH_GRADIENT = kernel("statistics", "batch_gradient")
GRADIENT_SUMS = kernel("activation", "gradient_sums")
INPUT_GRADIENT = kernel("activation", "input_gradient")
MAX_POOL_GRADIENT = kernel("pooling", "max_pool_gradient")
NORMALISE_GRADIENT = kernel("normalise", "normalise_gradient")
DOT_PIXELS = kernel("elementwise", "dot_pixels")
DROPOUT = kernel("elementwise", "dropout")


class TrainingPlan(Plan):
    """Gradients are laid out like their values, so that a view's gradient is a view too."""

    def __init__(
        self, graph: Graph, batch: int, threads: int, layout: Layout, values: View,
        deltas: View, trainable: Container[Parameter],
    ) -> None:  # fmt: skip
        super().__init__(graph, batch, threads, layout, values)
        self.deltas, self.trainable = deltas, trainable
        self.needed = graph.needing_gradient(trainable)
        self.seed = View.of(np.zeros(1, np.int64))  # for dropout
        self.rolling_rate = View.of(np.zeros(2, np.float32))  # see `batch_statistics`
        self.moments: dict[Value, View] = {}
        self.statistics: dict[Value, View] = {}
        self._gradients: dict[Value, tuple[View, np.ndarray]] = {}  # with the channels written

    def delta(self, parameter: Parameter) -> View:
        return self.layout.view(self.deltas, parameter)

    def write_gradient(self, value: Value, fill: bool = False) -> tuple[View, bool]:
        """The gradient's view, and whether to add to it. With `fill`, one always may."""
        home, first = self.places[value]
        if home not in self._gradients:
            self._gradients[home] = self.new_map(home), np.zeros(home.shape.channels, bool)
        whole, written = self._gradients[home]
        view = whole.at(ALL, ALL, ALL, Span(first, value.shape.channels))
        written = written[first : first + value.shape.channels]
        accumulate = fill or bool(written.any())
        if accumulate:
            edges = np.flatnonzero(np.diff(written, prepend=True, append=True)).tolist()
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                self.clear(view.at(ALL, ALL, ALL, slice(start, end)))
        written[:] = True
        return view, accumulate

    def send(self, value: Value, gradient: View, scale: float = 1.0) -> None:
        if value in self.needed:
            out, accumulate = self.write_gradient(value)
            self.copy(out, gradient, scale, accumulate)

    def lower_forward(self, draws: View, frozen: int) -> None:
        normalised = {node.inputs[0] for node in self.graph.nodes if type(node.op) is ops.BatchNorm}
        for nodes in convolution.chains(self, frozen):
            node = nodes[0]
            self.layer = node.layer
            if isinstance(node.op, ops.Convolution):
                if moments := convolution.forward(self, nodes, node.output in normalised).moments:
                    self.moments[node.output] = moments
            elif isinstance(node.op, ops.BatchNorm):
                batch_norm(self, node)
            elif isinstance(node.op, ops.Dropout):
                dropout(self, node, self.view(node.output), self.view(node.inputs[0]), False)
            elif isinstance(node.op, ops.Crop):
                forward.crop_input(self, node, draws)
            else:
                forward.lower(self, node)

    def lower_backward(self) -> None:
        for node in reversed(self.graph.nodes):
            if node.output in self.needed:
                self.layer = node.layer
                BACKWARD[type(node.op)](self, node, self.write_gradient(node.output, fill=True)[0])


def channel_runs(plan: Plan, partials: View) -> Span:
    return split(partials.shape[2], plan.parts(4 * math.prod(partials.shape)), 16)


def batch_norm(plan: TrainingPlan, node: Node) -> None:
    x, moments = plan.view(node.inputs[0]), plan.moments[node.inputs[0]]
    statistics = plan.statistics[node.output] = View.new("arena", 4, x.shape[3])
    run = channel_runs(plan, moments)
    stored = (plan.parameter(parameter).at(run) for parameter in node.op[:4])
    arguments = statistics.at(ALL, run), moments.at(ALL, ALL, run), *stored, plan.rolling_rate
    plan.step("batch statistics", [Call(BATCH_STATISTICS, arguments)], len(run.start))
    forward.activate(plan, plan.view(node.output), x, node.op.activation, statistics)


def gradient_sums(plan: Plan, gradient: View, x: View, op: ops.Activation, affine: View) -> View:
    run = plan.pixel_runs(x)
    sums = View.new("arena", len(run.start), 2, x.shape[3])
    maps = (view.pixels().at(run) for view in (gradient, x))
    arguments = sums.at(np.arange(len(run.start))), *maps, affine, op.slope
    plan.step("gradient sums", [Call(GRADIENT_SUMS.of(op.name), arguments)], len(run.start))
    return sums


def pass_gradient(
    plan: TrainingPlan, node: Node, gradient: View, op: ops.Activation, affine: View
) -> None:
    out, accumulate = plan.write_gradient(node.inputs[0])
    maps = [out, gradient, plan.view(node.inputs[0])]
    plan.per_pixel(
        "activation gradient", INPUT_GRADIENT.of(op.name), maps, affine, accumulate, op.slope
    )


def batch_norm_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    op, x, statistics = node.op, plan.view(node.inputs[0]), plan.statistics[node.output]
    sums = gradient_sums(plan, gradient, x, op.activation, statistics)
    affine, run = View.new("arena", 4, x.shape[3]), channel_runs(plan, sums)
    deltas = (plan.delta(parameter).at(run) for parameter in (op.scales, op.biases))
    tables = affine.at(ALL, run), statistics.at(ALL, run), sums.at(ALL, ALL, run)
    call = Call(BATCH_GRADIENT, (*tables, *deltas, math.prod(x.shape[:3])))
    plan.step("batch norm gradient", [call], len(run.start))
    if node.inputs[0] in plan.needed:
        pass_gradient(plan, node, gradient, op.activation, affine)


def convolution_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    op, source = node.op, node.inputs[0]
    if op.bias in plan.trainable:
        sums = gradient_sums(plan, gradient, gradient, ops.LINEAR, identity(gradient.shape[3]))
        plan.add_up(plan.delta(op.bias), sums.at(ALL, 0))
    if op.weights in plan.trainable:
        x = plan.view(source) if op.depthwise else plan.any_layout(source)
        convolution.weight_gradient(plan, x, gradient, Filter.of(op, plan.delta(op.weights)))
    if source in plan.needed:
        filt = Filter.of(op, plan.parameter(op.weights))
        convolution.input_gradient(plan, *plan.write_gradient(source), gradient, filt)


def max_pool_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    size, stride, padding = node.op
    x, pooled = plan.view(node.inputs[0]), plan.view(node.output)
    images, height, width, channels = pooled.shape
    covers = height * size >= x.shape[1] + padding and width * size >= x.shape[2] + padding
    tiles = stride == (size, size) and covers
    out, accumulate = plan.write_gradient(node.inputs[0], fill=not tiles)
    # Windows that overlap write to the same rows, so their tasks divide the channels instead.
    parts = plan.parts(math.prod(x.shape))
    each = ceil_div(parts, images)
    cuts = split(height, each if tiles else 1), split(channels, 1 if tiles else each, 16)
    (image, rows, run), (index, *_) = product(split(images, parts), *cuts)
    whole = (view.at(image, ALL, ALL, run) for view in (out, x))
    strips = (view.at(image, rows, ALL, run) for view in (pooled, gradient))
    geometry = rows.start * stride[0] - padding, -padding, size, *stride
    call = Call(MAX_POOL_GRADIENT, (*whole, *strips, *geometry, accumulate))
    plan.step("max pool gradient", [call], len(index))


def dropout(plan: TrainingPlan, node: Node, out: View, x: View, accumulate: bool) -> None:
    run = plan.pixel_runs(out)
    first = node.layer * 0x9E3779B9 + run.start * x.shape[3]  # layers start far apart
    maps = (view.pixels().at(run) for view in (out, x, base(out, accumulate)))
    plan.step(
        "dropout", [Call(DROPOUT, (*maps, plan.seed, first, node.op.probability))], len(first)
    )


def dropout_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    out, accumulate = plan.write_gradient(node.inputs[0])
    dropout(plan, node, out, gradient, accumulate)


def add_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    for value, factor in zip(node.inputs, node.op, strict=True):
        plan.send(value, gradient, factor)


def concat_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    for index, channels in forward.concat_copies(plan, node):
        plan.send(node.inputs[index], gradient.at(ALL, ALL, ALL, channels))


def take_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    if not forward.is_view(plan, node):
        out, _ = plan.write_gradient(node.inputs[0], fill=True)
        part = forward.lattice(out, gradient.shape, node.op.step, node.op.first_channel)
        plan.copy(part, gradient, accumulate=True)


def spread_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    shape = plan.view(node.inputs[0]).shape
    plan.send(node.inputs[0], forward.lattice(gradient, shape, node.op.step))


def flatten_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    unflattened = plan.new_map(node.inputs[0])
    plan.transpose(unflattened.merge(1, 2), forward.planes(gradient, unflattened))
    plan.send(node.inputs[0], unflattened)


def multiply_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    x, factors = map(plan.view, node.inputs)
    if node.inputs[0] in plan.needed:
        out, accumulate = plan.write_gradient(node.inputs[0])
        forward.scale(plan, out, gradient, factors, accumulate)
    if node.inputs[1] in plan.needed:
        out, accumulate = plan.write_gradient(node.inputs[1])
        if factors.shape[3] == x.shape[3]:
            products = plan.new_map(node.output)
            forward.scale(plan, products, gradient, x)
            block = x.shape[1] // factors.shape[1], x.shape[2] // factors.shape[2]
            forward.sum_blocks(plan, out, products, ops.SumPool(block, 1.0), accumulate)
        else:
            plan.per_pixel("dot", DOT_PIXELS, [out, gradient, x, base(out, accumulate)])


def channel_norm_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    out, accumulate = plan.write_gradient(node.inputs[0])
    maps = [out, gradient, plan.view(node.inputs[0]), plan.view(node.output), base(out, accumulate)]
    settings = forward.NORMALISED[node.op.kind], forward.CHANNEL_NORM_EPSILON
    plan.per_pixel("normalise gradient", NORMALISE_GRADIENT, maps, *settings)


def sum_pool_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    out, accumulate = plan.write_gradient(node.inputs[0])
    forward.repeat_blocks(plan, out, gradient, ops.Upsample(*node.op), accumulate)


def upsample_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    out, accumulate = plan.write_gradient(node.inputs[0])
    forward.sum_blocks(plan, out, gradient, ops.SumPool(*node.op), accumulate)


def activation_backward(plan: TrainingPlan, node: Node, gradient: View) -> None:
    pass_gradient(plan, node, gradient, node.op, identity(gradient.shape[3]))


BACKWARD: dict[type, Callable[[TrainingPlan, Node, View], None]] = {
    ops.Activation: activation_backward,
    ops.Add: add_backward,
    ops.BatchNorm: batch_norm_backward,
    ops.ChannelNorm: channel_norm_backward,
    ops.Concat: concat_backward,
    ops.Convolution: convolution_backward,
    ops.Dropout: dropout_backward,
    ops.Flatten: flatten_backward,
    ops.MaxPool: max_pool_backward,
    ops.Multiply: multiply_backward,
    ops.Softmax: lambda plan, node, gradient: plan.send(node.inputs[0], gradient),
    ops.Spread: spread_backward,
    ops.SumPool: sum_pool_backward,
    ops.Take: take_backward,
    ops.Upsample: upsample_backward,
}
