"""What the lowering of each operation writes to: the list of steps, and the views of values."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from darkpy.backends.cpu.loops import repeated
from darkpy.backends.cpu.parameters import TRANSPOSE, Layout
from darkpy.backends.cpu.program import Call, Step
from darkpy.backends.cpu.views import ALL, Buffer, PerRow, Span, View, ceil_div, product, split
from darkpy.graph import passes
from darkpy.graph.graph import Graph, Value
from darkpy.graph.ops import Array, Delay, Parameter
from darkpy.jit import target
from darkpy.jit.cache import Kernel, common
from darkpy.jit.machine import cache_floats
from darkpy.jit.memory import allocate


def kernel(module: str, name: str) -> Kernel:
    return Kernel(f"darkpy.backends.cpu.kernels.{module}", name)


BLEND = common(kernel("elementwise", "blend"))
MULTIPLY_ADD = kernel("elementwise", "multiply_add")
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


def constant(values: ArrayLike) -> View:
    array = np.asarray(values)
    if array.dtype.kind != "f":
        return View.of(np.ascontiguousarray(array, np.int64))
    padded = allocate(array.size).reshape(array.shape)
    padded[...] = array
    return View.of(padded)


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


States = dict[tuple[int, str, int], Array]  # by layer, `Delay`'s name and number of sequences


class Plan:
    def __init__(
        self, graph: Graph, batch: int, threads: int, layout: Layout, values: View,
        time_steps: int = 1, states: States | None = None,
    ) -> None:  # fmt: skip
        self.graph, self.threads = graph, threads
        self.batch = batch  # within a loop over time, of one time step
        self.time_steps, self.sequences = time_steps, batch // time_steps
        self.states = {} if states is None else states
        self.layout, self.values = layout, values
        self.lanes = target.current().lanes
        self.places = passes.place(graph)
        self.delays = {(n.layer, n.op.name): n.output for n in graph.nodes if type(n.op) is Delay}
        self.steps: list[Step] = []
        self.setup: list[Step] | None = None  # steps to run once, where the weights never change
        self.layer = 0  # of the node being lowered
        self.tables: dict[Any, View] = {}
        self._homes: dict[Value, View] = {}
        self._time_strides: dict[Buffer, int] = {}
        self._before_loop: list[Step] | None = None
        self._open: tuple[Step, tuple[int, ...], Region] | None = None  # see `local`
        # The input arrives channels first, as may what is cropped from it.
        self.input = View.new("borrowed", batch, *graph.input.shape)
        self.planar = {graph.input: self.input}

    def view(self, value: Value, later: int = 0) -> View:
        """[images, height, width, channels], as from `later` time steps on."""
        home, _ = self.places[value]
        if home not in self._homes:
            self._homes[home] = self.new_home(home)
            if home in self.planar:
                self.transpose(self._homes[home].merge(1, 2), self.planar[home].merge(2, 2))
        return self.within(self._homes[home], value, later)

    def new_home(self, home: Value) -> View:
        """A map for every time step, and one more if it holds a `Delay`."""
        channels, height, width = home.shape
        times = self.time_steps + any(self.places[v].home is home for v in self.delays.values())
        return self.over_time(times, self.sequences, height, width, channels).merge(0, 2)

    def over_time(self, *shape: int) -> View:
        """A new buffer. In a loop, its views move along the first axis with each time step."""
        view = View.new("arena", *shape)
        self._time_strides[view.buffer] = view.strides[0]
        return view

    def within(self, home: View, value: Value, later: int = 0) -> View:
        channels = Span(self.places[value].first_channel, value.shape.channels)
        return home.at(Span(later * self.sequences, self.batch), ALL, ALL, channels)

    @property
    def looping(self) -> bool:
        return self._before_loop is not None

    @contextlib.contextmanager
    def each_time_step(self, backwards: bool = False) -> Iterator[None]:
        """What is lowered here, for the first time step, runs for each."""
        outside, batch = self.steps, self.batch
        self._before_loop, self.steps, self.batch = outside, [], self.sequences
        yield
        times = range(self.time_steps)[:: -1 if backwards else 1]
        outside += repeated(self.steps, times, self._time_strides)
        self._before_loop, self.steps, self.batch = None, outside, batch

    @contextlib.contextmanager
    def deriving(self, out: View, keep: bool = True) -> Iterator[View]:
        """For steps that fill a new buffer from weights alone, and so need not run in a loop.

        With `keep`, inference runs them only once.
        """
        steps = self.steps
        if keep and self.setup is not None:
            self.steps = self.setup
            out = out._replace(buffer=View.of(allocate(out.buffer.size)).buffer)
        elif self._before_loop is not None:
            self.steps = self._before_loop
        yield out
        self.steps = steps

    def any_layout(self, value: Value) -> View:
        """As `view`, but a few planar channels are left as they are, for a dense convolution."""
        if value in self.planar and value.shape.channels <= 4 and not self.looping:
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

    def pause(self) -> int:
        """The number of steps so far, which nothing more will be added to."""
        self._open = None
        return len(self.steps)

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

    def local(self, label: str, shape: Sequence[int], make_call: Callable[[Region], Call]) -> None:
        """For a call that touches only its own strip of each map.

        A layer's run of such calls shares one step, and so finds each strip in cache.
        """
        key = self.layer, *shape[:2]
        if self._open and self.steps and self.steps[-1] is self._open[0] and key == self._open[1]:
            last, _, region = self._open
            labels = dict.fromkeys([*last.label.split(", "), label])
            self.steps[-1] = last._replace(
                calls=[*last.calls, make_call(region)], label=", ".join(labels)
            )
        else:
            region = self.strips(shape)
            self.step(label, [make_call(region)], len(region.patch))
        self._open = self.steps[-1], key, region

    def elementwise(self, label: str, function: Kernel, views: list[View], *scalars: float) -> None:
        self.local(
            label,
            views[0].shape,
            lambda part: Call(function, (*(view.at(*part[:2]) for view in views), *scalars)),
        )

    def per_pixel(self, label: str, function: Kernel, views: list[View], *others: Any) -> None:
        """For a kernel that takes each map as [pixels, channels]."""
        self.local(
            label,
            max(view.shape for view in views),
            lambda part: Call(
                function, (*(view.at(*part[:2]).pixels() for view in views), *others)
            ),
        )

    def copy(self, out: View, x: View, scale: float = 1.0, accumulate: bool = False) -> None:
        if out.can_merge(2, 2) and x.can_merge(2, 2):  # whole rows fill the vectors better
            out, x = (view.merge(2, 2).at(ALL, ALL, None) for view in (out, x))
        self.elementwise("copy", BLEND, [out, x, base(out, accumulate)], scale, 1.0)

    def clear(self, out: View) -> None:
        blank = zeros(*out.shape)
        self.elementwise("clear", BLEND, [out, blank, blank], 0.0, 0.0)

    def transpose(self, out: View, x: View) -> None:
        """Swap the last two axes of [images, rows, columns] or [images, any, rows, columns]."""
        if len(x.shape) == 3:
            out, x = out.at(ALL, None), x.at(ALL, None)
        images, count, rows, columns = x.shape
        parts = self.parts(math.prod(x.shape))
        each = ceil_div(parts, images)
        cuts = split(count, each), split(max(rows, columns), ceil_div(each, count), 16)
        (image, some, run), (index, *_) = product(split(images, parts), *cuts)
        i, j = (run, ALL) if rows > columns else (ALL, run)
        call = Call(TRANSPOSE, (out.at(image, some, j, i), x.at(image, some, i, j)))
        self.step("transpose", [call], len(index))

    def add_up(self, total: View, partials: View) -> None:
        """total += partials.sum(0), always in the same order."""
        total, partials = total.merge(0, len(total.shape)), partials.merge(1, len(total.shape))
        run = split(total.shape[0], self.parts(math.prod(partials.shape)), 16)
        out = total.at(None, run)
        call = Call(SUM_ROWS, (out, partials.at(None, None, ALL, run), out, 1.0))
        self.step("sum", [call], len(run.start))
