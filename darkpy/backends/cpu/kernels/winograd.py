"""Carry patches to Winograd's points and back.

A convolution carries its input and weights to points and its output back. The gradient of the
weights carries the input and the output's gradient to points and the weights back, each reversed
direction by the transposed matrix.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from darkpy.backends.cpu.kernels.tilings import Matrix, Tiling, matrices
from darkpy.jit import emit
from darkpy.jit.language import Floats1, Floats4, Floats5, intrinsic, kernel
from darkpy.jit.simd import (
    LANES,
    load,
    load_line,
    load_padded_line,
    maximum,
    prefetch_line,
    splat,
    stack_vectors,
    store,
    store_line,
    vector,
)


def to_points(kind: str, size: int, role: str) -> Callable[..., None]:
    tiling = Tiling(kind, size)
    matrix = matrices(tiling)[role].T if role == "output" else matrices(tiling)[role]
    points, side = matrix.shape
    step = tiling.input_step if role == "input" else side
    ahead = role != "weights"  # those are in cache already
    transform, blank = linear_map(matrix), linear_map(np.zeros((points, 1)))

    @kernel
    def transform_patches(
        out: Floats5,  # [chunks of channels, points, points, tiles, channels in a chunk]
        x: Floats4,  # [images, height, width, channels]; zero outside
        top: int,
        left: int,
        tile_rows: int,
        tile_columns: int,
    ) -> None:
        images, height, _, channels = x.shape
        half = stack_vectors(side, points)
        tile = 0
        for image in range(images):
            for y in range(top, top + tile_rows * step, step):
                for column in range(left, left + tile_columns * step, step):
                    chunk = lane = 0
                    for channel in range(0, channels, LANES):
                        for i in range(side):
                            if 0 <= y + i < height:
                                line = load_padded_line(
                                    x, (image, y + i, column, channel), 2, side, 1
                                )
                                store_line(half, (i, 0, 0), 1, transform(line))
                                if ahead:
                                    prefetch_line(
                                        x, (image, y + i, column + side, channel), 2, step
                                    )
                            else:
                                store_line(half, (i, 0, 0), 1, blank((splat(0),)))
                        for j in range(points):
                            result = transform(load_line(half, (0, j, 0), 0, side))
                            store_line(out, (chunk, 0, j, tile, lane), 1, result)
                        lane += LANES
                        if lane == out.shape[4]:
                            chunk, lane = chunk + 1, 0
                    tile += 1

    return transform_patches


def from_points(kind: str, size: int, role: str) -> Callable[..., None]:
    tiling = Tiling(kind, size)
    matrix = matrices(tiling)[role] if role == "output" else matrices(tiling)[role].T
    side, points = matrix.shape
    transform = linear_map(matrix)

    @kernel
    def restore_patches(
        out: Floats4,  # [images, height, width, channels]; tiles are cut off at its edges
        products: Floats4,  # [points, points, tiles, channels]
        bias: Floats1,
        residual: Floats4,  # like out
        add_residual: int,
        slope: float,
    ) -> None:
        """out = leaky(patches + bias) + residual."""
        images, height, width, channels = out.shape
        half = stack_vectors(side, points)
        tile = 0
        for image in range(images):
            for y in range(0, height, side):
                for x in range(0, width, side):
                    for channel in range(0, channels, LANES):
                        for j in range(points):
                            line = load_line(products, (0, j, tile, channel), 0, points)
                            store_line(half, (0, j, 0), 0, transform(line))
                            prefetch_line(products, (0, j, tile, channel + LANES), 0, points)
                        shift = load(bias, (channel,))
                        for i in range(min(side, height - y)):
                            row = transform(load_line(half, (i, 0, 0), 1, points))
                            prefetch_line(out, (image, y + i, x + side, channel), 2, side)
                            for j in range(side):
                                if x + j < width:
                                    at = image, y + i, x + j, channel
                                    value = row[j] + shift
                                    value = maximum(value * slope, value)
                                    if add_residual:
                                        value += load(residual, at)
                                    store(out, at, value)
                    tile += 1

    return restore_patches


def linear_map(matrix: Matrix) -> Callable[..., Any]:
    """An intrinsic that multiplies a tuple of vectors by a constant matrix."""

    @intrinsic
    def multiply(typing: Any, line: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
            results = emit_product(builder, matrix, cgutils.unpack_tuple(builder, values[0]))
            return context.make_tuple(builder, signature.return_type, results)

        return types.UniTuple(vector, len(matrix))(line), generate

    return multiply


def emit_product(builder: Any, matrix: Matrix, values: list[emit.Value]) -> list[emit.Value]:
    """matrix @ values. Columns or rows that differ only in signs share a sum and a difference."""
    matrix, values = matrix.copy(), list(values)

    def butterfly(a: emit.Value, b: emit.Value) -> tuple[emit.Value, emit.Value]:
        return builder.fadd(a, b, flags=emit.FUSABLE), builder.fsub(a, b, flags=emit.FUSABLE)

    def combine(row: Matrix) -> emit.Value:
        terms = sorted(np.flatnonzero(row), key=lambda column: row[column] != 1)
        total = emit.constant(0)
        for count, column in enumerate(terms):
            term = builder.fmul(emit.constant(row[column]), values[column], flags=emit.FUSABLE)
            total = builder.fadd(total, term, flags=emit.FUSABLE) if count else term
        return total

    column_pairs, row_pairs = mirrored(matrix.T), mirrored(matrix)
    if len(column_pairs) > len(row_pairs):
        for i, j in column_pairs:
            values[i], values[j] = butterfly(values[i], values[j])
            matrix[:, [i, j]] = matrix[:, [i, j]] @ [[0.5, 0.5], [0.5, -0.5]]
        return [combine(row) for row in matrix.round(12)]
    results = [combine(row) for row in matrix]
    for i, j in row_pairs:
        shared, opposed = (matrix[i] + matrix[j]) / 2, (matrix[i] - matrix[j]) / 2
        results[i], results[j] = butterfly(combine(shared.round(12)), combine(opposed.round(12)))
    return results


def mirrored(matrix: Matrix) -> list[tuple[int, int]]:
    """Neighbouring rows that are equal but for signs, and long enough to gain from it."""
    return [
        (i, i + 1)
        for i, (row, following) in enumerate(itertools.pairwise(matrix))
        if np.allclose(abs(row), abs(following)) and np.count_nonzero(row) > 2
    ]
