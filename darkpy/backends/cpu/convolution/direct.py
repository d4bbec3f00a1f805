"""Convolution as written: dense through the micro-kernel, or depthwise. Works in row strips."""

import math

import numpy as np

from darkpy.backends.cpu.convolution import costs
from darkpy.backends.cpu.convolution.parts import Filter, Output, Store, multiply, scratch_map
from darkpy.backends.cpu.plan import BLEND, Plan, Region, kernel, zeros
from darkpy.backends.cpu.program import Call
from darkpy.backends.cpu.views import (
    ALL,
    PerRow,
    Span,
    View,
    blocks,
    ceil_div,
    most,
    product,
    round_up,
    split,
)
from darkpy.jit.cache import common
from darkpy.jit.machine import cache_floats

PAD = common(kernel("layout", "pad"))
DEPTHWISE = kernel("depthwise", "convolve")
DEPTHWISE_GRADIENT = kernel("depthwise", "weight_gradient")


def convolve(plan: Plan, x: View, filt: Filter, output: Output) -> None:
    if filt.depthwise:
        convolve_chain(plan, x, [(filt, output)])
        return
    images, height, width, filters = output.shape
    groups, panels, *window, panel_width = filt.weights.shape
    depth = math.prod(window)
    strips, column_parts = costs.direct(
        images, ceil_div(height, output.unit), output.unit * width, groups * depth,
        x.shape[3] * filt.stride[0] * filt.stride[1], filters // groups, groups > 1, plan.threads,
    )[1:]  # fmt: skip
    # A task goes through its panels one at a time, fetching the next one's weights meanwhile.
    paged = groups == 1 and (column_parts > 1 or panels * depth * panel_width > cache_floats() // 8)
    columns = blocks(filters, panel_width) if paged else split(filters, 1)
    rows = split(height, ceil_div(strips, images), output.unit)
    (image_span, row_span, channels), (i, j, panel) = product(split(images, strips), rows, columns)
    region = Region(image_span, row_span, Span(0, width), channels, i * len(rows.start) + j)
    opens_task = np.isin(panel, split(len(columns.start), column_parts).start)
    weights = filt.weights.merge(2, 3)
    upcoming = None
    if paged:
        following = weights.at(0, np.minimum(panel + 1, panels - 1)).merge(0, 2)
        upcoming = following.at(Span(0, np.where(panel + 1 < panels, depth * panel_width, 0)))
        weights = weights.at(ALL, Span(panel, 1))
    store, after = output.store(region, as_matrix=True)
    a, before = windows(x.at(image_span), filt, filt.top(row_span), store.out.shape, opens_task)
    calls = [*before, dense_call(plan, store, a, weights, upcoming), *after]
    plan.step("direct", calls, opens_task)


def convolve_chain(plan: Plan, x: View, stages: list[tuple[Filter, Output]]) -> None:
    """Run convolutions one after another on each strip, so that the maps between stay in cache."""
    last = stages[-1][1]
    floats = max(math.prod(output.shape) for _, output in stages)
    parts = plan.threads * ceil_div(floats, plan.threads * cache_floats() // costs.CHAIN_SHARE)
    regions = [plan.strips(last.shape, min(parts, ceil_div(floats, 1024)), last.unit)]
    for (filt, _), (_, earlier) in zip(stages[:0:-1], stages[-2::-1], strict=True):
        _, height, width, channels = earlier.shape
        top = filt.top(regions[0].rows)
        first = np.clip(top, 0, height)
        rows = Span(first, np.clip(top + filt.reach(0, regions[0].rows.size), 0, height) - first)
        regions.insert(0, Region(regions[0].images, rows, Span(0, width), Span(0, channels), 0))
    calls: list[Call] = []
    source, first_row = x.at(regions[0].images), 0
    for (filt, output), region in zip(stages, regions, strict=True):
        top = filt.top(region.rows) - first_row
        if output is not last:  # this strip alone is kept, in scratch
            output.view, first_row = (
                scratch_map(*(span.size for span in region[:4])),
                region.rows.start,
            )
            region = Region(*(Span(0, span.size) for span in region[:4]), 0)  # type: ignore[call-arg]
        store, after = output.store(region, as_matrix=not filt.depthwise)
        if filt.depthwise:
            out, *epilogue = store
            geometry = top, filt.origin[1], filt.stride[0], filt.dilation[0]
            variant = DEPTHWISE.of(filt.size[1], filt.stride[1], filt.dilation[1])
            calls.append(Call(variant, (out, source, filt.weights, *geometry, *epilogue)))
        else:
            a, before = windows(source, filt, top, store.out.shape)
            calls += [*before, dense_call(plan, store, a, filt.weights.merge(2, 3))]
        calls += after
        source = output.view
    plan.step("chain" if len(stages) > 1 else "depthwise", calls, len(regions[-1].patch))


def windows(
    x: View, filt: Filter, top: PerRow, out_shape: tuple[PerRow, ...], when: PerRow = True
) -> tuple[View, list[Call]]:
    """[groups, images, rows, columns, channels, filter rows, filter columns] over a strip of x.

    If a window reaches outside x, the calls returned first copy the strip into a frame of zeros.
    """
    images, rows, columns, _ = out_shape
    height, width, left = filt.reach(0, rows), filt.reach(1, columns), filt.origin[1]
    channels = x.shape[3]
    calls = []
    if np.all((top >= 0) & (top + height <= x.shape[1])) and 0 <= left <= x.shape[2] - width:
        x = x.at(ALL, Span(top, height), Span(left, width))
    elif x.strides[3] != 1 or x.buffer.kind == "borrowed":  # planar
        frame = View.new("scratch", images, channels, height, width)
        calls = [Call(PAD, (frame, x.transpose(0, 3, 1, 2), 0, top, left), when)]
        x = frame.transpose(0, 2, 3, 1)
    else:
        frame = View.new("scratch", images, height, width, channels)
        arguments = frame, x, top, left, 0
        if x.can_merge(2, 2) and frame.can_merge(2, 2):
            arguments = *(v.merge(2, 2).at(None) for v in (frame, x)), 0, top, left * channels  # type: ignore[assignment]
        calls, x = [Call(PAD, arguments, when)], frame
    groups = filt.weights.shape[0]
    x = x.expand(3, (groups, channels // groups), (filt.weights.shape[2], 1))
    for axis, count in (1, columns), (0, rows):
        x = x.expand(axis + 1, (count, filt.size[axis]), (filt.stride[axis], filt.dilation[axis]))
    return x.transpose(5, 0, 1, 3, 6, 2, 4), calls


def dense_call(
    plan: Plan, store: Store, a: View, weights: View, upcoming: View | None = None
) -> Call:
    groups = weights.shape[0]
    out, residual = (by_group(view, groups) for view in (store.out, store.residual))
    bias = store.bias.expand(0, (groups, out.shape[2]), (most(out.shape[2]), 1))
    return multiply(
        plan, store._replace(out=out, bias=bias, residual=residual), a, 3, weights, upcoming
    )


def by_group(view: View, groups: int) -> View:
    """[images, height, width, channels] as [groups, pixels, channels in a group]."""
    each = view.shape[3] // groups
    return view.pixels().expand(1, (groups, each), (most(each), 1)).transpose(1, 0, 2)


def depthwise_weight_gradient(plan: Plan, x: View, gradient: View, filt: Filter) -> None:
    """Adds to `filt.weights`, as do the other weight gradients."""
    region = plan.strips(gradient.shape, plan.parts(math.prod(x.shape)))
    partials = View.new("arena", len(region.patch), *filt.weights.shape)
    geometry = filt.top(region.rows), filt.origin[1], filt.stride[0], filt.dilation[0]
    arguments = partials.at(region.patch), x.at(region.images), region.of(gradient), *geometry
    variant = DEPTHWISE_GRADIENT.of(filt.size[1], filt.stride[1], filt.dilation[1])
    plan.step("depthwise weight gradient", [Call(variant, arguments)], len(region.patch))
    plan.add_up(filt.weights, partials)


def weight_gradient(plan: Plan, x: View, gradient: View, filt: Filter) -> None:
    """A task sums one block of input channels over one share of the strips."""
    images, height, width, filters = gradient.shape
    groups, panels, channels, *_, panel_width = filt.weights.shape
    strips = plan.strips(gradient.shape, ceil_div(images * height * width, costs.GRADIENT_PIXELS))
    count = len(strips.patch)
    block_count = ceil_div(math.prod(filt.weights.shape), cache_floats() // 4)
    channel_blocks = split(channels, max(block_count, ceil_div(plan.threads, count)), 16)
    shares = Shares(plan, filt.weights, count, len(channel_blocks.start))
    (block, _, columns), (_, strip, panel) = product(
        channel_blocks, blocks(count, 1), blocks(filters // groups, panel_width)
    )
    image_span, rows = (Span(*(np.broadcast_to(v, count)[strip] for v in s)) for s in strips[:2])
    source = x.at(image_span)
    if groups == 1:  # pad only the block's channels
        source = source.at(ALL, ALL, ALL, block)
    shape = image_span.size, rows.size, width, 0
    a, calls = windows(source, filt, filt.top(rows), shape, panel == 0)
    a = a.at(ALL, ALL, ALL, ALL, ALL if groups == 1 else block).transpose(0, 4, 5, 6, 1, 2, 3)
    b = by_group(gradient.at(image_span, rows), groups).at(ALL, None, ALL, columns)
    if panels > 1:  # rows far apart would crowd into a few cache sets
        packed = View.new("scratch", *b.shape[:3], panel_width).at(
            ALL, ALL, ALL, Span(0, columns.size)
        )
        calls.append(Call(BLEND, (packed, b, zeros(*b.shape), 1.0, 0.0)))
        b = packed
    b = b.at(ALL, ALL, ALL, Span(0, round_up(columns.size, plan.lanes)))
    out = shares.target(strip).at(ALL, panel, block).merge(1, 3).at(ALL, ALL, Span(0, columns.size))
    first = shares.opens(strip)
    calls.append(multiply(plan, Store.plain(out, shares.direct | ~first), a, 3, b))
    plan.step("direct weight gradient", calls, first & (panel == 0))
    shares.add_up()


class Shares:
    """Divides the patches that a weight gradient sums over among tasks, each with its own total."""

    def __init__(self, plan: Plan, weights: View, patches: int, blocks: int) -> None:
        self.plan, self.weights = plan, weights
        wanted = ceil_div(costs.GRADIENT_TASKS * plan.threads, blocks) if plan.threads > 1 else 1
        self.spans = split(patches, wanted)
        self.direct = len(self.spans.start) == 1  # add straight to the weights' gradient
        self.partials = View.new("arena", len(self.spans.start), *weights.shape)

    def opens(self, patch: PerRow) -> PerRow:
        return np.isin(patch, self.spans.start)

    def closes(self, patch: PerRow) -> PerRow:
        return np.isin(patch + 1, self.spans.stop)

    def target(self, patch: PerRow) -> View:
        share = np.searchsorted(self.spans.stop, patch, side="right")
        return self.weights if self.direct else self.partials.at(share)

    def add_up(self) -> None:
        if not self.direct:
            self.plan.add_up(self.weights, self.partials)
