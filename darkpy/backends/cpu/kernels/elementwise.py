"""Arithmetic on arrays of one shape. A stride of zero broadcasts an input or sums an output."""

import numpy as np

from darkpy.jit.language import Floats2, Floats4, Ints1, kernel
from darkpy.jit.simd import LANES, load, splat, store


@kernel
def blend(out: Floats4, a: Floats4, b: Floats4, alpha: float, beta: float) -> None:
    """out = alpha * a + beta * b."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                for channel in range(0, out.shape[3], LANES):
                    at = i, j, k, channel
                    store(out, at, alpha * load(a, at) + beta * load(b, at))


@kernel
def multiply_add(out: Floats4, a: Floats4, b: Floats4, c: Floats4) -> None:
    """out = a * b + c."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                for channel in range(0, out.shape[3], LANES):
                    at = i, j, k, channel
                    store(out, at, load(a, at) * load(b, at) + load(c, at))


@kernel
def scale_pixels(out: Floats2, x: Floats2, factors: Floats2, base: Floats2) -> None:
    """out[pixel] = x[pixel] * factors[pixel, 0] + base[pixel]."""
    for pixel in range(out.shape[0]):
        for channel in range(0, out.shape[1], LANES):
            at = pixel, channel
            store(out, at, load(x, at) * factors[pixel, 0] + load(base, at))


@kernel
def dot_pixels(out: Floats2, a: Floats2, b: Floats2, base: Floats2) -> None:
    """out[pixel, 0] = a[pixel] @ b[pixel] + base[pixel, 0]."""
    for pixel in range(a.shape[0]):
        total = base[pixel, 0]
        for channel in range(a.shape[1]):
            total += a[pixel, channel] * b[pixel, channel]
        out[pixel, 0] = total


@kernel
def sum_rows(out: Floats2, x: Floats4, base: Floats2, scale: float) -> None:
    """out[i] = scale * x[i].sum((0, 1)) + base[i]."""
    for i in range(out.shape[0]):
        for channel in range(0, out.shape[1], LANES):
            total = splat(0)
            for j in range(x.shape[1]):
                row = splat(0)
                for k in range(x.shape[2]):
                    row += load(x, (i, j, k, channel))
                total += row
            store(out, (i, channel), scale * total + load(base, (i, channel)))


@kernel
def dropout(
    out: Floats2,  # [pixels, channels]
    x: Floats2,
    base: Floats2,
    seed: Ints1,  # [1]
    first: int,  # numbers x[0, 0] among all the values that the network may drop
    probability: float,
) -> None:
    """out = x * mask + base. The mask hashes each value's number, so backward can redraw it."""
    pixels, channels = out.shape
    threshold = np.uint32(probability * 2.0**24)
    gain = np.float32(1 / (1 - probability))
    key, salt = np.uint32(seed[0]), np.uint32(seed[0] >> 32)
    for pixel in range(pixels):
        for channel in range(channels):
            bits = np.uint32(np.uint32(first + pixel * channels + channel) + key)
            bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x7FEB352D))
            bits = np.uint32((bits ^ (bits >> np.uint32(15)) ^ salt) * np.uint32(0x846CA68B))
            bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x7FEB352D))
            kept = gain if np.uint32(bits >> np.uint32(8)) >= threshold else np.float32(0)
            out[pixel, channel] = x[pixel, channel] * kept + base[pixel, channel]
