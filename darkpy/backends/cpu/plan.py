"""What the lowering of each operation writes to: the list of steps, and the views of values."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from darkpy.backends.cpu.parameters import TRANSPOSE, Layout
from darkpy.backends.cpu.program import Call, Step
from darkpy.backends.cpu.views import ALL, PerRow, Span, View, ceil_div, product, split
from darkpy.graph import passes
from darkpy.graph.graph import Graph, Value
from darkpy.graph.ops import Parameter
from darkpy.jit import target
from darkpy.jit.cache import Kernel, common
from darkpy.jit.machine import cache_floats
from darkpy.jit.memory import allocate


def kernel(module: str, name: str) -> Kernel:
    return Kernel(f"darkpy.backends.cpu.kernels.{module}", name)


BLEND = common(kernel("elementwise", "blend"))
SUM_ROWS = kernel("elementwise", "sum_rows")
SMALLEST_TASK = 4096  # floats; handing out a task costs about as much as copying this many


def identity(channels: PerRow) -> View:
    """Four rows, the first of ones and the others of zeros: an affine map that changes nothing."""
    return _identity(1 << int(np.max(channels)).bit_length()).at(ALL, Span(0, channels))


@functools.cache
def _identity(size: int) -> View:
    rows = allocate(4 * size).reshape(4, size)
    rows[0] = 1
    return View.of(rows)


def zeros(*shape: PerRow) -> View:
    row = identity(shape[-1]).at(1)
    return View(row.buffer, row.offset, shape, (*[0] * (len(shape) - 1), 1))


def base(out: View, accumulate: bool) -> View:
    """What a result is added to."""
    return out if accumulate else zeros(*out.shape)


class Region(NamedTuple):
    """Each row's part of a map [images, height, width, channels]."""

    images: Span
    rows: Span
    columns: Span
    channels: Span
    patch: PerRow  # numbers the parts of the first three axes

    def of(self, view: View) -> View:
        return view.at(*self[:4])


class Plan:
    def __init__(
        self, graph: Graph, batch: int, threads: int, layout: Layout, values: View
    ) -> None:
        self.graph, self.batch, self.threads = graph, batch, threads
        self.layout, self.values = layout, values
        self.lanes = target.current().lanes
        self.places = passes.place(graph)
        self.steps: list[Step] = []
        self.setup: list[Step] | None = None  # steps to run once, where the weights never change
        self.layer = 0  # of the node being lowered
        self.tables: dict[Any, View] = {}
        self._homes: dict[Value, View] = {}
        # The input arrives channels first, as may what is cropped from it.
        self.input = View.new("borrowed", batch, *graph.input.shape)
        self.planar = {graph.input: self.input}

    def view(self, value: Value) -> View:
        """[images, height, width, channels]."""
        home, channel = self.places[value]
        if home not in self._homes:
            self._homes[home] = self.new_map(home)
            if home in self.planar:
                self.transpose(self._homes[home].merge(1, 2), self.planar[home].merge(2, 2))
        return self._homes[home].at(ALL, ALL, ALL, Span(channel, value.shape.channels))

    def any_layout(self, value: Value) -> View:
        """As `view`, but a few planar channels are left as they are, for a dense convolution."""
        if value in self.planar and value.shape.channels <= 4:
            return self.planar[value].transpose(0, 2, 3, 1)
        return self.view(value)

    def new_map(self, value: Value) -> View:
        channels, height, width = value.shape
        return View.new("arena", self.batch, height, width, channels)

    def parameter(self, parameter: Parameter) -> View:
        return self.layout.view(self.values, parameter)

    def step(self, label: str, calls: list[Call], opens_task: PerRow) -> None:
        """`opens_task` is the number of one-row tasks, or says for each row if it starts a task."""
        if isinstance(opens_task, np.ndarray):
            starts = np.append(np.flatnonzero(opens_task), len(opens_task))
        else:
            starts = np.arange(opens_task + 1)
        self.steps.append(Step(calls, starts, self.layer, label))

    def parts(self, floats: int) -> int:
        """Into how many tasks to cut a pass over this much memory."""
        wanted = self.threads * max(2, ceil_div(floats, self.threads * cache_floats() // 4))
        return max(1, min(wanted, floats // SMALLEST_TASK))

    def strips(self, shape: Sequence[int], parts: int = 0, row_unit: int = 1) -> Region:
        """About `parts` regions: runs of whole images, or runs of one image's rows."""
        images, height, width, channels = shape
        parts = parts or self.parts(math.prod(shape))
        rows = split(height, ceil_div(parts, images), row_unit)
        (image_spans, row_spans), (index, _) = product(split(images, parts), rows)
        return Region(
            image_spans, row_spans, Span(0, width), Span(0, channels), np.arange(len(index))
        )

    def pixel_runs(self, view: View) -> Span:
        return split(math.prod(view.shape[:3]), self.parts(math.prod(view.shape)))

    def elementwise(self, label: str, function: Kernel, views: list[View], *scalars: float) -> None:
        region = self.strips(views[0].shape)
        call = Call(function, (*map(region.of, views), *scalars))
        self.step(label, [call], len(region.patch))

    def per_pixel(self, label: str, function: Kernel, views: list[View], *others: Any) -> None:
        """For a kernel that takes each map as [pixels, channels]."""
        run = self.pixel_runs(max(views, key=lambda view: view.shape[3]))
        call = Call(function, (*(view.pixels().at(run) for view in views), *others))
        self.step(label, [call], len(run.start))

    def copy(self, out: View, x: View, scale: float = 1.0, accumulate: bool = False) -> None:
        if out.can_merge(2, 2) and x.can_merge(2, 2):  # whole rows fill the vectors better
            out, x = (view.merge(2, 2).at(ALL, ALL, None) for view in (out, x))
        self.elementwise("copy", BLEND, [out, x, base(out, accumulate)], scale, 1.0)

    def clear(self, out: View) -> None:
        blank = zeros(*out.shape)
        self.elementwise("clear", BLEND, [out, blank, blank], 0.0, 0.0)

    def transpose(self, out: View, x: View) -> None:
        """Swap the last two axes of [images, rows, columns]."""
        images, rows, columns = x.shape
        parts = self.parts(images * rows * columns)
        cut = split(max(rows, columns), ceil_div(parts, images), 16)
        (image, run), (index, _) = product(split(images, parts), cut)
        i, j = (run, ALL) if rows > columns else (ALL, run)
        call = Call(TRANSPOSE, (out.at(None, image, j, i), x.at(None, image, i, j)))
        self.step("transpose", [call], len(index))

    def add_up(self, total: View, partials: View) -> None:
        """total += partials.sum(0), always in the same order."""
        total, partials = total.merge(0, len(total.shape)), partials.merge(1, len(total.shape))
        run = split(total.shape[0], self.parts(math.prod(partials.shape)), 16)
        out = total.at(None, run)
        call = Call(SUM_ROWS, (out, partials.at(None, None, ALL, run), out, 1.0))
        self.step("sum", [call], len(run.start))
