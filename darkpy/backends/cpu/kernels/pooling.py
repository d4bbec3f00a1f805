"""Max pooling. Cells outside the input never win."""

import math

from darkpy.jit.language import Floats4, kernel
from darkpy.jit.simd import LANES, load, load_line, maximum, splat, store, where

LOWEST = -3.4028235e38  # Darknet's value for a window that lies wholly outside


@kernel
def max_pool(
    out: Floats4,  # [images, height, width, channels]
    x: Floats4,
    top: int,  # where the first output's window starts
    left: int,
    size: int,
    row_stride: int,
    column_stride: int,
) -> None:
    images, height, width, channels = out.shape
    for image in range(images):
        for y in range(height):
            upper = top + y * row_stride
            first_row, end_row = max(upper, 0), min(upper + size, x.shape[1])
            done = 0
            if size == end_row - first_row == 2 and left == 0:  # the usual window, unrolled
                done = min(width, (x.shape[2] - 2) // column_stride + 1)
                for channel in range(0, channels, LANES):
                    for column in range(done):
                        a, b = load_line(x, (image, upper, column * column_stride, channel), 2, 2)
                        c, d = load_line(
                            x, (image, upper + 1, column * column_stride, channel), 2, 2
                        )
                        store(
                            out, (image, y, column, channel), maximum(maximum(a, b), maximum(c, d))
                        )
            for column in range(done, width):
                start = left + column * column_stride
                first, end = max(start, 0), min(start + size, x.shape[2])
                for channel in range(0, channels, LANES):
                    best = splat(LOWEST)
                    for i in range(first_row, end_row):
                        for j in range(first, end):
                            best = maximum(best, load(x, (image, i, j, channel)))
                    store(out, (image, y, column, channel), best)


@kernel
def max_pool_gradient(
    out: Floats4,  # the gradient of x
    x: Floats4,
    pooled: Floats4,
    gradient: Floats4,  # of pooled
    top: int,
    left: int,
    size: int,
    row_stride: int,
    column_stride: int,
    accumulate: int,  # may be 0 only if the windows tile x
) -> None:
    """Give each window's gradient to its first maximum, in row-major order."""
    images, height, width, channels = pooled.shape
    for image in range(images):
        for y in range(height):
            upper = top + y * row_stride
            for column in range(width):
                start = left + column * column_stride
                for channel in range(0, channels, LANES):
                    wanted = load(pooled, (image, y, column, channel))
                    delta = load(gradient, (image, y, column, channel))
                    for i in range(max(upper, 0), min(upper + size, x.shape[1])):
                        for j in range(max(start, 0), min(start + size, x.shape[2])):
                            at = image, i, j, channel
                            won = load(x, at) >= wanted
                            share = where(won, delta, 0.0)
                            wanted = where(won, math.inf, wanted)
                            store(out, at, share + load(out, at) if accumulate else share)
