"""The micro-kernel behind every dense convolution and both of its gradients."""

from typing import Any

from numba import types
from numba.core import cgutils

from darkpy.jit import emit
from darkpy.jit.emit import INT64, LANES
from darkpy.jit.language import TARGET, Floats1, Floats2, Floats3, Floats4, Ints1, intrinsic, kernel

# A tile holds height * vectors sums, one row of b and one broadcast in registers. Each of its rows
# also needs a pointer, and x86 has integer registers for eight.
TALLEST = tuple(
    min(8, (TARGET.registers - vectors - 1) // vectors)
    for vectors in range(1, TARGET.panel_vectors + 1)
)


@kernel
def matmul(
    out: Floats3,  # [groups, M, N]
    a: Floats2,  # [groups, any], read through the two tables
    rows: Ints1,  # [M]
    depth: Ints1,  # [K]
    b: Floats4,  # [groups, panels, K, width]: its N columns, cut into panels
    upcoming: Floats1,  # memory to pull into cache meanwhile
    bias: Floats2,  # [groups, N]
    residual: Floats3,  # like out
    add_residual: int,
    slope: float,
) -> None:
    """out[m, n] = leaky(bias[n] + sum(a[rows[m] + depth[k]] * b[k, n])) + residual[m, n].

    The tables stand in for im2col: with pixels as `rows` and filter taps as `depth` this is a
    convolution, and with the two swapped it is the gradient of the weights.
    """
    groups, height, columns = out.shape
    width = b.shape[3]
    panels = (columns + width - 1) // width
    steps = groups * panels * ((height + 5) // 6) * len(depth)
    pace = min(64, 4 * len(upcoming) // max(1, steps) + 1) if len(upcoming) else 0
    ahead = address_of(upcoming)
    for group in range(groups):
        for panel in range(panels):
            vectors = (min(width, columns - panel * width) + LANES - 1) // LANES
            tiles = (height + TALLEST[vectors - 1] - 1) // TALLEST[vectors - 1]
            row = 0
            while row < height:  # in tiles of at most two heights, since short ones are slow
                tall = (height - row + tiles - 1) // tiles
                count = height - row - (tall - 1) * tiles
                ahead = multiply_tiles(
                    (out, a, rows, depth, b, bias, residual),
                    (group, panel, row, count, tall, vectors, add_residual, ahead, pace),
                    slope,
                )
                row += count * tall
                tiles -= count


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
        return builder.ptrtoint(emit.Array(context, builder, array, values[0]).data, INT64)

    return types.int64(array), generate


@intrinsic
def multiply_tiles(typing: Any, arrays: Any, numbers: Any, slope: Any) -> Any:
    """Fill `count` tiles of `tall` rows by `vectors`; return where prefetching has got to."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
        operands = [
            emit.Array(context, builder, kind, value)
            for kind, value in zip(arrays, cgutils.unpack_tuple(builder, values[0]), strict=True)
        ]
        group, panel, first, count, tall, vectors, add_residual, ahead, pace = cgutils.unpack_tuple(
            builder, values[1]
        )
        tile = TileEmitter(builder, operands, group, panel, ahead, pace)
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(vectors, INT64(8)), tall), done)
        for width, tallest in enumerate(TALLEST, 1):
            for height in range(1, tallest + 1):
                builder.position_at_end(builder.append_basic_block())
                switch.add_case(width * 8 + height, builder.block)
                with cgutils.for_range(builder, count) as loop:
                    row = builder.add(first, builder.mul(loop.index, INT64(height)))
                    rows = [builder.add(row, INT64(step)) for step in range(height)]
                    tile.finish(rows, tile.accumulate(rows, width), values[2], add_residual)
                builder.branch(done)
        builder.position_at_end(done)
        return builder.load(tile.ahead)

    return types.int64(arrays, types.UniTuple(types.int64, 9), types.float32), generate


class TileEmitter:
    """Writes the instructions for one tile, whose sums stay in registers throughout."""

    def __init__(
        self,
        builder: Any,
        operands: list[emit.Array],
        group: Any,
        panel: Any,
        ahead: Any,
        pace: Any,
    ) -> None:
        self.builder, self.group, self.panel, self.pace = builder, group, panel, pace
        self.out, self.a, self.rows, self.depth, self.b, self.bias, self.residual = operands
        self.ahead = cgutils.alloca_once_value(builder, ahead)
        first = builder.mul(panel, self.b.shape[3])
        self.columns = [builder.add(first, INT64(j * LANES)) for j in range(len(TALLEST))]

    def accumulate(self, rows: list[Any], vectors: int) -> list[list[Any]]:
        builder, group = self.builder, self.group
        biases = [self.bias.load(group, column) for column in self.columns[:vectors]]
        sums = [[cgutils.alloca_once_value(builder, bias) for bias in biases] for _ in rows]
        starts = [self.rows.item(row) for row in rows]
        pointers = [self.a.address(group, start) for start in starts]
        with cgutils.for_range(builder, self.depth.shape[0]) as loop:
            if vectors > 1:  # a narrow tile has no load slot to spare
                emit.prefetch(builder, builder.load(self.ahead))
                builder.store(builder.add(builder.load(self.ahead), self.pace), self.ahead)
            offset = self.depth.item(loop.index)
            weights = [
                self.b.load(group, self.panel, loop.index, INT64(j * LANES)) for j in range(vectors)
            ]
            for start, pointer, row_sums in zip(starts, pointers, sums, strict=True):
                self.a.address(group, builder.add(start, offset))  # for its bounds check alone
                value = emit.splat(builder, builder.load(builder.gep(pointer, [offset])))
                for weight, total in zip(weights, row_sums, strict=True):
                    builder.store(
                        emit.multiply_add(builder, value, weight, builder.load(total)), total
                    )
        return sums

    def finish(self, rows: list[Any], sums: list[list[Any]], slope: Any, add_residual: Any) -> None:
        builder = self.builder
        cells = [
            (total, (self.group, row, column))
            for row, row_sums in zip(rows, sums, strict=True)
            for total, column in zip(row_sums, self.columns, strict=False)
        ]
        with builder.if_then(builder.fcmp_ordered("!=", slope, emit.FLOAT(1))):
            slopes = emit.splat(builder, slope)
            for total, _ in cells:
                value = builder.load(total)
                builder.store(emit.maximum(builder, builder.fmul(value, slopes), value), total)
        with builder.if_then(builder.icmp_signed("!=", add_residual, INT64(0))):
            for total, at in cells:
                builder.store(builder.fadd(builder.load(total), self.residual.load(*at)), total)
        last = self.columns[len(sums[0]) - 1]  # only this vector of a row can be partial
        for total, at in cells:
            if at[2] is not last:
                emit.store(builder, self.out.address(*at), builder.load(total))
        edge = [
            (builder.load(total), self.out.address(*at)) for total, at in cells if at[2] is last
        ]
        emit.store_all(builder, edge, builder.sub(self.out.shape[2], last))
