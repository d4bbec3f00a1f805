"""Convolution with one filter for each channel. A variant is a width, stride and dilation."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from darkpy.jit import emit
from darkpy.jit.language import Floats1, Floats3, Floats4, intrinsic, kernel
from darkpy.jit.simd import (
    LANES,
    load,
    load_line,
    load_padded_line,
    maximum,
    splat,
    store,
    vector,
)

PIXELS = 5  # neighbouring outputs that share their loads; with a 3x3 filter they fill 16 registers


def convolve(taps: int, stride: int, dilation: int) -> Callable[..., None]:
    reach = (PIXELS - 1) * stride + (taps - 1) * dilation + 1
    add_products, repeat = correlation(stride, dilation), repetition(PIXELS)

    @kernel
    def convolve_channels(
        out: Floats4,  # [images, height, width, channels]
        x: Floats4,  # zero outside
        weights: Floats3,  # [filter rows, taps, channels]
        top: int,  # where the first output's window starts
        left: int,
        row_stride: int,
        row_dilation: int,
        bias: Floats1,
        residual: Floats4,  # like out
        add_residual: int,
        slope: float,
    ) -> None:
        """out = leaky(convolution + bias) + residual."""
        images, height, width, channels = out.shape
        for image in range(images):
            for y in range(height):
                for first in range(0, width, PIXELS):
                    column = left + first * stride
                    for channel in range(0, channels, LANES):
                        sums = repeat(load(bias, (channel,)))
                        for i in range(len(weights)):
                            row = top + y * row_stride + i * row_dilation
                            if 0 <= row < x.shape[1]:
                                line = load_padded_line(x, (image, row, column, channel), 2, reach)
                                filter_row = load_line(weights, (i, 0, channel), 1, taps)
                                sums = add_products(sums, line, filter_row)
                        for j in range(PIXELS):
                            if first + j < width:
                                at = image, y, first + j, channel
                                value = maximum(sums[j] * slope, sums[j])
                                if add_residual:
                                    value += load(residual, at)
                                store(out, at, value)

    return convolve_channels


def weight_gradient(taps: int, stride: int, dilation: int) -> Callable[..., None]:
    reach = (PIXELS - 1) * stride + (taps - 1) * dilation + 1
    add_products, repeat = correlation(dilation, stride), repetition(taps)

    @kernel
    def correlate_channels(
        out: Floats3,  # [filter rows, taps, channels]
        x: Floats4,
        gradient: Floats4,  # of the convolution's output
        top: int,
        left: int,
        row_stride: int,
        row_dilation: int,
    ) -> None:
        images, height, width, channels = gradient.shape
        for channel in range(0, channels, LANES):
            for i in range(len(out)):
                sums = repeat(splat(0))
                for image in range(images):
                    for y in range(height):
                        row = top + y * row_stride + i * row_dilation
                        if not 0 <= row < x.shape[1]:
                            continue
                        for first in range(0, width, PIXELS):
                            start = image, row, left + first * stride, channel
                            line = load_padded_line(x, start, 2, reach)
                            deltas = load_padded_line(
                                gradient, (image, y, first, channel), 2, PIXELS
                            )
                            sums = add_products(sums, line, deltas)
                for j in range(taps):
                    store(out, (i, j, channel), sums[j])

    return correlate_channels


def correlation(stride: int, dilation: int) -> Callable[..., Any]:
    """An intrinsic on tuples: sums[i] + sum(line[i * stride + j * dilation] * factors[j])."""

    @intrinsic
    def add_products(typing: Any, sums: Any, line: Any, factors: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
            totals, samples, weights = (cgutils.unpack_tuple(builder, value) for value in values)
            for j, weight in enumerate(weights):
                for i, total in enumerate(totals):
                    sample = samples[i * stride + j * dilation]
                    totals[i] = emit.multiply_add(builder, sample, weight, total)
            return context.make_tuple(builder, sums, totals)

        return sums(sums, line, factors), generate

    return add_products


def repetition(count: int) -> Callable[..., Any]:
    """An intrinsic that gives a tuple of `count` copies of a vector."""

    @intrinsic
    def repeat(typing: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
            return context.make_tuple(builder, signature.return_type, [values[0]] * count)

        return types.UniTuple(vector, count)(vector), generate

    return repeat
