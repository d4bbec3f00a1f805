"""The forward steps of every operation but convolution and batch norm."""

import math
from collections.abc import Callable

from darkpy.backends.cpu.convolution.parts import ACTIVATE, MAX_POOL
from darkpy.backends.cpu.plan import BLEND, SUM_ROWS, Plan, base, identity, kernel
from darkpy.backends.cpu.program import Call
from darkpy.backends.cpu.views import ALL, Span, View, blocks, ceil_div, product, split
from darkpy.graph import ops, passes
from darkpy.graph.graph import Node
from darkpy.vision import crop

MULTIPLY_ADD = kernel("elementwise", "multiply_add")
SCALE_PIXELS = kernel("elementwise", "scale_pixels")
NORMALISE = kernel("normalise", "normalise")
NORMALISED = {"rectified": 0, "exponential": 1, "shifted": 2}
CHANNEL_NORM_EPSILON = 1e-4


def activate(plan: Plan, out: View, x: View, activation: ops.Activation, affine: View) -> None:
    region = plan.strips(out.shape)
    part = region.of(out)
    arguments = part, region.of(x), affine, part, 0, activation.slope
    plan.step("activate", [Call(ACTIVATE.of(activation.name), arguments)], len(region.patch))


def activation(plan: Plan, node: Node, out: View, x: View) -> None:
    activate(plan, out, x, node.op, identity(x.shape[3]))


def add(plan: Plan, node: Node, out: View, a: View, b: View) -> None:
    plan.elementwise("add", BLEND, [out, a, b], node.op.alpha, node.op.beta)


def max_pool(plan: Plan, node: Node, out: View, x: View) -> None:
    size, stride, padding = node.op
    region = plan.strips(out.shape, plan.parts(math.prod(out.shape) * size * size // 2))
    top = region.rows.start * stride[0] - padding
    call = Call(MAX_POOL, (region.of(out), x.at(region.images), top, -padding, size, *stride))
    plan.step("max pool", [call], len(region.patch))


def sum_blocks(plan: Plan, out: View, x: View, op: ops.SumPool, accumulate: bool = False) -> None:
    images, height, width, channels = out.shape
    runs = split(channels, ceil_div(plan.parts(math.prod(x.shape)), images * height), 16)
    (*_, run), (image, row, _) = product(blocks(images, 1), blocks(height, 1), runs)
    block = x.at(image, Span(row * op.block[0], op.block[0]), ALL, run)
    block = block.expand(1, (width, op.block[1]), (op.block[1], 1)).transpose(1, 0, 2, 3)
    part = out.at(image, row, ALL, run)
    plan.step(
        "sum pool", [Call(SUM_ROWS, (part, block, base(part, accumulate), op.scale))], len(row)
    )


def repeat_blocks(
    plan: Plan, out: View, x: View, op: ops.Upsample, accumulate: bool = False
) -> None:
    images, height, width, _ = x.shape
    _, (image, row) = product(blocks(images, 1), blocks(height, 1))
    part = out.at(image, Span(row * op.block[0], op.block[0]))
    part = part.expand(1, (width, op.block[1]), (op.block[1], 1))
    source = x.at(image, row, None, ALL, None).broadcast(part.shape)
    call = Call(BLEND, (part, source, base(part, accumulate), op.scale, 1.0))
    rows_per_task = ceil_div(len(row), plan.parts(math.prod(out.shape)))
    plan.step("upsample", [call], (image * height + row) % rows_per_task == 0)


def concat_copies(plan: Plan, node: Node) -> list[tuple[int, Span]]:
    """The inputs that are not already kept inside the output, with their channels there."""
    home, first = plan.places[node.output]
    copies, channel = [], 0
    for index, value in enumerate(node.inputs):
        if plan.places[value] != passes.Place(home, first + channel):
            copies.append((index, Span(channel, value.shape.channels)))
        channel += value.shape.channels
    return copies


def concat(plan: Plan, node: Node, out: View, *inputs: View) -> None:
    for index, channels in concat_copies(plan, node):
        plan.copy(out.at(ALL, ALL, ALL, channels), inputs[index])


def lattice(view: View, shape: tuple[int, ...], step: int, first_channel: int = 0) -> View:
    """The part of `view` that `Take` reads and `Spread` writes."""
    rows, columns = (slice(0, size * step, step) for size in shape[1:3])
    return view.at(ALL, rows, columns, Span(first_channel, shape[3]))


def is_view(plan: Plan, node: Node) -> bool:
    home, first = plan.places[node.inputs[0]]
    return plan.places[node.output] == passes.Place(home, first + node.op.first_channel)


def take(plan: Plan, node: Node, out: View, x: View) -> None:
    if not is_view(plan, node):
        plan.copy(out, lattice(x, out.shape, node.op.step, node.op.first_channel))


def spread(plan: Plan, node: Node, out: View, x: View) -> None:
    plan.clear(out)
    plan.copy(lattice(out, x.shape, node.op.step), x)


def planes(flat: View, like: View) -> View:
    """A flattened map as [images, channels, pixels]."""
    return flat.at(ALL, 0, 0).split(1, like.shape[1] * like.shape[2])


def flatten(plan: Plan, node: Node, out: View, x: View) -> None:
    plan.transpose(planes(out, x), x.merge(1, 2))


def scale(plan: Plan, out: View, x: View, factors: View, accumulate: bool = False) -> None:
    """x times one factor for each channel, or for each pixel."""
    if factors.shape[3] == x.shape[3]:
        operands = [out, x, factors.broadcast(x.shape), base(out, accumulate)]
        plan.elementwise("multiply", MULTIPLY_ADD, operands)
    else:
        plan.per_pixel("multiply", SCALE_PIXELS, [out, x, factors, base(out, accumulate)])


def normalise(plan: Plan, out: View, x: View, groups: int, *settings: float) -> None:
    run = plan.pixel_runs(out)
    parts = (view.pixels().at(run).split(1, x.shape[3] // groups) for view in (out, x))
    plan.step("normalise", [Call(NORMALISE, (*parts, *settings))], len(run.start))


def softmax(plan: Plan, node: Node, out: View, x: View) -> None:
    normalise(plan, out, x, node.op.groups, NORMALISED["shifted"], 1 / node.op.temperature, 0.0)


def channel_norm(plan: Plan, node: Node, out: View, x: View) -> None:
    normalise(plan, out, x, 1, NORMALISED[node.op.kind], 1.0, CHANNEL_NORM_EPSILON)


def crop_input(plan: Plan, node: Node, draws: View) -> None:
    """`draws` is [images, `crop.DRAW_SIZE`]."""
    out = plan.planar[node.output] = View.new("arena", plan.batch, *node.output.shape)
    image = blocks(plan.batch, 1).start
    recoloured = View.new("scratch", *node.inputs[0].shape)
    arguments = (
        out.at(image),
        plan.input.at(image),
        recoloured,
        draws.at(image),
        int(node.op.adjust),
    )
    plan.step("crop", [Call(crop.CROP, arguments)], plan.batch)


FORWARD: dict[type, Callable[..., None]] = {
    ops.Activation: activation,
    ops.Add: add,
    ops.ChannelNorm: channel_norm,
    ops.Concat: concat,
    ops.Flatten: flatten,
    ops.MaxPool: max_pool,
    ops.Multiply: lambda plan, node, out, x, factors: scale(plan, out, x, factors),
    ops.Softmax: softmax,
    ops.Spread: spread,
    ops.SumPool: lambda plan, node, out, x: sum_blocks(plan, out, x, node.op),
    ops.Take: take,
    ops.Upsample: lambda plan, node, out, x: repeat_blocks(plan, out, x, node.op),
}


def lower(plan: Plan, node: Node) -> None:
    inputs = [plan.view(value) for value in node.inputs]
    FORWARD[type(node.op)](plan, node, plan.view(node.output), *inputs)
