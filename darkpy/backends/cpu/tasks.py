"""Cut the work of a step into tasks, enough for every thread and small enough for the cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darkpy.backends.cpu.views import PerRow, Span, View, ceil_div, product, split
from darkpy.jit.machine import cache_floats

SMALLEST_TASK = 4096  # floats; handing out a task costs about as much as copying this many


class Region(NamedTuple):
    """Each row's part of a map [images, height, width, channels]."""

    images: Span
    rows: Span
    columns: Span
    channels: Span
    patch: PerRow  # numbers the parts of the first three axes

    def of(self, view: View) -> View:
        return view.at(self.images, self.rows, self.columns, self.channels)


class Tasks(NamedTuple):
    threads: int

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
