"""The steps of `Resample` and `Permute`. Each is its own backward, given the transposed tables."""

import math

import numpy as np

from darkpy.backends.cpu import moves
from darkpy.backends.cpu.constants import constant
from darkpy.backends.cpu.plan import Plan
from darkpy.backends.cpu.program import Call, kernel
from darkpy.backends.cpu.rewrites import SHUFFLED_STRIDE
from darkpy.backends.cpu.views import (
    ALL,
    Span,
    View,
    blocks,
    ceil_div,
    most,
    opens_part,
    product,
    round_up,
    split,
)
from darkpy.graph import ops

RESAMPLE = kernel("resampling", "resample")
GATHER = kernel("resampling", "gather")
TAPS_AT_ONCE = 4


def transposed(taps: ops.Taps, inputs: int) -> ops.Taps:
    readers: list[list[tuple[int, float]]] = [[] for _ in range(inputs)]
    for output, pairs in enumerate(taps):
        for index, weight in pairs:
            readers[index].append((output, weight))
    return tuple(map(tuple, readers))


def tables(taps: ops.Taps, part: Span) -> tuple[int, View, View]:
    """The taps for one pass; indices and weights, filled up to whole passes with zeros."""
    longest = max(1, *map(len, taps))
    each = min(longest, TAPS_AT_ONCE)
    length = round_up(longest, each)
    filled = np.array(
        [[*pairs, *[(pairs[0][0] if pairs else 0, 0.0)] * (length - len(pairs))] for pairs in taps]
    )
    indices, weights = constant(filled[..., 0].astype(np.int64)), constant(filled[..., 1])
    return each, indices.at(part), weights.at(part)


def resample_call(out: View, x: View, op: ops.Resample, rows: Span, accumulate: bool) -> Call:
    """`out` is these `rows` of the result."""
    line = View.new("scratch", x.shape[2], x.shape[3])
    down, across = tables(op.rows, rows), tables(op.columns, Span(0, out.shape[2]))
    return Call(RESAMPLE.of(down[0], across[0]), (out, x, line, *down[1:], *across[1:], accumulate))


def block_sums(out: View, x: View, op: ops.SumPool) -> Call:
    rows, columns = (
        tuple(tuple((i * size + j, weight) for j in range(size)) for i in range(most(count)))
        for count, size, weight in zip(out.shape[1:3], op.size, (op.scale, 1.0), strict=True)
    )
    return resample_call(out, x, ops.Resample(rows, columns), Span(0, out.shape[1]), False)


def resample(plan: Plan, out: View, x: View, op: ops.Resample, accumulate: bool = False) -> None:
    region = plan.tasks.strips(
        out.shape, plan.tasks.parts(math.prod(out.shape) + math.prod(x.shape))
    )
    call = resample_call(region.of(out), x.at(region.images), op, region.rows, accumulate)
    plan.step("resample", [call], len(region.patch))


def permute(plan: Plan, out: View, x: View, op: ops.Permute, accumulate: bool = False) -> None:
    images, height, width, channels = out.shape
    size = height * width * channels
    positions = np.add.outer(np.arange(x.shape[3]), np.arange(size // x.shape[3]) * x.strides[2])
    table = positions.reshape(op.view).transpose(op.order).reshape(channels, -1).T
    if x.can_merge(1, 3) and out.can_merge(1, 3) and size > 1:
        flat_out, flat_x, step = out.merge(1, 3), x.merge(1, 3), int(table.flat[1])
        if np.array_equal(table.ravel(), np.arange(size)):
            moves.copy(
                plan.steps,
                flat_out.at(ALL, None, None),
                flat_x.at(ALL, None, None),
                1.0,
                accumulate,
            )
            return
        whole = not accumulate and step and size % step == 0
        if whole and np.array_equal(table.ravel(), np.arange(size).reshape(-1, step).T.ravel()):
            moves.transpose(plan.steps, flat_out.split(1, size // step), flat_x.split(1, step))
            return
    # Channels move in runs, and often by the same offsets in every pixel.
    steps = np.diff(table)
    stride = int(steps[0, 0]) if channels > 1 and 1 <= steps[0, 0] <= SHUFFLED_STRIDE else 1
    length = math.gcd(channels, *(np.flatnonzero((steps != stride).any(0)) + 1).tolist())
    length = length if length >= 4 else 1
    relative = table[:, ::length] - table[:, :1]
    offsets = constant(relative[:1] if (relative == relative[0]).all() else relative)
    parts = ceil_div(plan.tasks.parts(2 * images * size), images)
    cuts = split(len(table), parts), split(channels // length, ceil_div(parts, len(table)))
    (_, pixels, runs), (image, *_) = product(blocks(images, 1), *cuts)
    source = x.at(image)
    arguments = (
        out.at(image).merge(0, 2).split(1, length).at(pixels, runs),
        source._replace(shape=(source.extent(),), strides=(1,)),
        constant(table[:, 0]).at(pixels),
        offsets.broadcast(relative.shape).at(pixels, runs),
    )
    tasks = plan.tasks.parts(2 * images * size)
    opens_task = opens_part(np.arange(len(image)), len(image), tasks)
    plan.step(
        "permute",
        [Call(GATHER.of(stride if length > 1 else 1), (*arguments, accumulate))],
        opens_task,
    )
