"""The simple passes over maps that many operations are made of. Each adds its steps to `steps`."""

import math
from typing import Any

from darkpy.backends.cpu.constants import base, zeros
from darkpy.backends.cpu.parameters import TRANSPOSE
from darkpy.backends.cpu.program import Call, kernel
from darkpy.backends.cpu.steps import Steps
from darkpy.backends.cpu.tasks import Region
from darkpy.backends.cpu.views import ALL, LINE, View, ceil_div, product, split
from darkpy.jit.cache import Kernel, usually_needed

BLEND = usually_needed(kernel("elementwise", "blend"))
MULTIPLY_ADD = kernel("elementwise", "multiply_add")
SUM_ROWS = kernel("elementwise", "sum_rows")


def elementwise(
    steps: Steps, label: str, function: Kernel, views: list[View], *scalars: float
) -> None:
    """For a kernel that takes each map as [images, height, width, channels]."""

    def call(part: Region) -> Call:
        return Call(function, (*(view.at(part.images, part.rows) for view in views), *scalars))

    steps.local(label, views[0].shape, call)


def per_pixel(steps: Steps, label: str, function: Kernel, views: list[View], *others: Any) -> None:
    """For a kernel that takes each map as [pixels, channels]."""

    def call(part: Region) -> Call:
        pixels = (view.at(part.images, part.rows).pixels() for view in views)
        return Call(function, (*pixels, *others))

    steps.local(label, max(view.shape for view in views), call)


def copy(steps: Steps, out: View, x: View, scale: float = 1.0, accumulate: bool = False) -> None:
    if out.can_merge(2, 2) and x.can_merge(2, 2):  # whole rows fill the vectors better
        out, x = (view.merge(2, 2).at(ALL, ALL, None) for view in (out, x))
    elementwise(steps, "copy", BLEND, [out, x, base(out, accumulate)], scale, 1.0)


def clear(steps: Steps, out: View) -> None:
    blank = zeros(*out.shape)
    elementwise(steps, "clear", BLEND, [out, blank, blank], 0.0, 0.0)


def transpose(steps: Steps, out: View, x: View) -> None:
    """Swap the last two axes of [images, rows, columns] or [images, any, rows, columns]."""
    if len(x.shape) == 3:
        out, x = out.at(ALL, None), x.at(ALL, None)
    images, count, rows, columns = x.shape
    parts = steps.tasks.parts(math.prod(x.shape))
    each = ceil_div(parts, images)
    cuts = split(count, each), split(max(rows, columns), ceil_div(each, count), LINE)
    (image, some, run), (index, *_) = product(split(images, parts), *cuts)
    i, j = (run, ALL) if rows > columns else (ALL, run)
    call = Call(TRANSPOSE, (out.at(image, some, j, i), x.at(image, some, i, j)))
    steps.add("transpose", [call], len(index))


def add_up(steps: Steps, total: View, partials: View) -> None:
    """total += partials.sum(0), always in the same order."""
    total, partials = total.merge(0, len(total.shape)), partials.merge(1, len(total.shape))
    run = split(total.shape[0], steps.tasks.parts(math.prod(partials.shape)), LINE)
    out = total.at(None, run)
    call = Call(SUM_ROWS, (out, partials.at(None, None, ALL, run), out, 1.0))
    steps.add("sum", [call], len(run.start))
