"""Estimates, in cycles, by which each convolution's algorithm and blocking are chosen.

They depend only on shapes, the vector width, the level-2 cache and the number of threads.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from darkpy.backends.cpu.kernels.tilings import TILINGS, Tiling
from darkpy.backends.cpu.parameters import panel_layout
from darkpy.backends.cpu.views import ceil_div, round_up
from darkpy.jit import target
from darkpy.jit.machine import cache_floats

FMA = 0.53  # one vector multiply-add in the micro-kernel
TILE_EDGE = 1.5  # starting and storing one vector of sums
TRANSFORM = 3.0  # one vector of one point, for inputs and outputs
WEIGHT_TRANSFORM = 2.2
FETCH = 1 / 6  # one float from beyond the level-2 cache
TASK = 600
STEP = 4000

CHAIN_SHARE = 8  # a chain's largest strip takes about this fraction of the cache
GRADIENT_PIXELS = 160  # in a strip of a direct weight gradient
GRADIENT_TASKS = 2  # for each thread
MOST_TRANSFORMED = 1 << 21  # floats of weights that may be transformed ahead of their use

Patches = tuple[int, int, int]  # into how many parts images, rows and columns are cut


class Blocking(NamedTuple):
    cycles: float
    tiling: Tiling
    patches: Patches
    column_parts: int  # runs of panels
    chunk: int  # input channels multiplied at a time
    weights_first: bool = False  # transformed in a step of their own, not by each task


def finish_time(tasks: int, each: float, mean: float, threads: int) -> float:
    """With few tasks the largest sets the pace; with many, threads even each other out."""
    busiest: float = each + (ceil_div(tasks, threads) - 1) * mean + ceil_div(tasks, threads) * TASK
    return busiest + (0.05 * each if threads > 1 else 0)


def product_cycles(rows: float, depth: int, vectors: float) -> float:
    chains = min(rows * min(vectors, 4), 8)  # fewer sums than this cannot hide an FMA's latency
    return rows * vectors * (depth * FMA * 8 / chains + TILE_EDGE)


def part_counts(most: int, threads: int) -> list[int]:
    counts = {1, *(threads * factor for factor in (1, 2, 4)), *(2**n for n in range(8))}
    return sorted({min(count, most) for count in counts})


def direct(*shapes: int) -> tuple[float, int, int]:
    return _direct(target.current().lanes, *shapes)


@functools.cache
def _direct(
    lanes: int, images: int, rows: int, row_pixels: int, depth: int,
    pixel_inputs: int, filters: int, grouped: bool, threads: int,
) -> tuple[float, int, int]:  # fmt: skip
    """(cycles, strips, runs of panels)."""
    panels, width = panel_layout(filters)
    cache = cache_floats()
    fitting = ceil_div(images * rows * row_pixels * (pixel_inputs + width), cache // 4)
    options = []
    for strips in {*part_counts(images * rows, threads), round_up(fitting, threads), fitting}:
        image_parts, row_parts = min(strips, images), min(ceil_div(strips, images), rows)
        largest = ceil_div(images, image_parts) * ceil_div(rows, row_parts) * row_pixels
        mean = images * rows * row_pixels / (image_parts * row_parts)
        for parts in part_counts(1 if grouped else panels, threads):
            columns = ceil_div(panels, parts) * width
            fits = largest * (pixel_inputs + width) <= cache // 2
            fetched = largest * pixel_inputs * (1 if fits else 1 + columns // width)
            if columns * depth > cache // 2 or image_parts * row_parts <= threads:
                fetched += columns * depth
            each = product_cycles(largest, depth, columns / lanes) + FETCH * fetched
            tasks = image_parts * row_parts * parts
            options.append(
                (finish_time(tasks, each, each * mean / largest, threads), strips, parts)
            )
    return min(options)


def patchings(images: int, rows: int, columns: int, threads: int) -> Iterator[tuple[Patches, int]]:
    """Ways to cut a grid of cells into patches, with the cells in the largest patch."""
    cuts = set()
    for cells in 8, 12, 18, 24, 32, 48, 64, 96, 128, 192:
        if cells >= rows * columns:
            parts = ceil_div(images, cells // (rows * columns))
            cuts |= {(parts, 1, 1), (min(round_up(parts, threads), images), 1, 1)}
        elif cells >= columns:
            parts = ceil_div(rows, cells // columns)
            cuts |= {(images, parts, 1), (images, min(round_up(parts, threads), rows), 1)}
        else:
            cuts.add((images, rows, ceil_div(columns, cells)))
    for cut in sorted(cuts):
        yield cut, math.prod(map(ceil_div, (images, rows, columns), cut))


def tilings_and_patches(
    kind: str, shape: tuple[int, ...], unit: int, threads: int
) -> Iterator[tuple[Tiling, Patches, int, float]]:
    """With the tiles in the largest patch and in the mean one."""
    images, height, width, _ = shape
    for tiling in TILINGS:
        if tiling.kind == kind:
            step = tiling.output_step
            cell = math.lcm(step, unit)
            tiles = images * ceil_div(height, step) * ceil_div(width, step)
            grid = images, ceil_div(height, cell), ceil_div(width, cell)
            for patches, cells in patchings(*grid, threads):
                largest = min(cells * (cell // step) ** 2, tiles)
                yield tiling, patches, largest, tiles / math.prod(patches)


def winograd(kind: str, shape: tuple[int, ...], channels: int, unit: int, threads: int) -> Blocking:
    return min(_winograd(target.current().lanes, kind, shape, channels, unit, threads))


@functools.cache
def _winograd(
    lanes: int, kind: str, shape: tuple[int, ...], channels: int, unit: int, threads: int
) -> list[Blocking]:
    panels, width = panel_layout(shape[3])
    cache, in_vectors, vectors = cache_floats(), ceil_div(channels, lanes), width // lanes
    options = []
    for tiling, patches, largest, mean in tilings_and_patches(kind, shape, unit, threads):
        points = tiling.points**2
        panel_floats = points * channels * width
        transforming = points * channels * vectors * WEIGHT_TRANSFORM
        for first in (False, True)[: 1 + (panels * panel_floats <= MOST_TRANSFORMED)]:
            chunk = (
                channels
                if first
                else min(channels, max(32, cache // 3 // (points * width) // 16 * 16))
            )
            chunks = ceil_div(channels, chunk)
            for parts in part_counts(panels, threads):
                run = ceil_div(panels, parts)
                held = points * largest * (channels + width)
                held += run * panel_floats if first else points * chunk * width
                missed = min(1, max(0, 1.5 * (held / cache - 0.75)))  # the share that falls out
                per_tile = points * (
                    TRANSFORM * (in_vectors + run * vectors)
                    + run * chunks * product_cycles(largest, channels // chunks, vectors) / largest
                    + missed * FETCH * (channels * (1 + run / 2) + run * width * (1 + chunks / 2))
                )
                fixed = run * missed * FETCH * panel_floats
                fixed += 0 if first else run * (transforming + chunks * TASK / 3)
                tasks = math.prod(patches) * parts
                time = finish_time(
                    tasks, fixed + per_tile * largest, fixed + per_tile * mean, threads
                )
                if first:
                    time += STEP + panels * (transforming / threads + 2 * FETCH * panel_floats)
                options.append(Blocking(time, tiling, patches, parts, chunk, first))
    return options


def winograd_gradient(kind: str, shape: tuple[int, ...], channels: int, threads: int) -> Blocking:
    return min(_winograd_gradient(target.current().lanes, kind, shape, channels, threads))


@functools.cache
def _winograd_gradient(
    lanes: int, kind: str, shape: tuple[int, ...], channels: int, threads: int
) -> list[Blocking]:
    panels, width = panel_layout(shape[3])
    cache = cache_floats()
    sides = 32, 64, 128, 256
    chunks = {round_up(ceil_div(channels, ceil_div(channels, side)), 16) for side in sides}
    options = []
    for tiling, patches, largest, mean in tilings_and_patches(kind, shape, 1, threads):
        points, count = tiling.points**2, math.prod(patches)
        for chunk in chunks:
            for parts in {ceil_div(panels, ceil_div(side, width)) for side in sides}:
                rows, columns = min(chunk, channels), ceil_div(panels, parts) * width
                held = points * (largest * (rows + columns) + rows * columns)
                missed = min(1, max(0, 1.5 * (held / cache - 0.75)))
                crowded = min(1, max(0, 1.5 * (points * largest * (rows + columns) / cache - 0.5)))
                per_patch = TASK + points * (
                    mean * (ceil_div(rows, lanes) + columns / lanes) * TRANSFORM
                    + product_cycles(rows, math.ceil(mean), columns / lanes)
                    + FETCH * (missed * rows * columns + 2 * crowded * mean * (rows + columns))
                )
                blocks = ceil_div(channels, chunk) * parts
                shares = min(count, ceil_div(GRADIENT_TASKS * threads, blocks))
                closing = points * rows * columns / lanes * 2 * TRANSFORM
                each = ceil_div(count, shares) * per_patch + closing
                time = finish_time(blocks * shares, each, each, threads)
                options.append(Blocking(time, tiling, patches, parts, chunk))
    return options
