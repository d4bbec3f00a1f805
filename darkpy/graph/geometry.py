"""What an operation's shapes imply, for libraries that want it spelled out."""

from typing import NamedTuple

from darkpy.graph import ops
from darkpy.graph.ops import Pair, Shape


class Padding(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int


def padding(op: ops.Convolution | ops.MaxPool, source: Shape, output: Shape) -> Padding:
    """Enough for all of the output's windows. An operation states only the top and the left."""
    if isinstance(op, ops.Convolution):
        height, width = ((side - 1) * op.dilation + 1 for side in op.weights.shape[2:])
        reach: Pair = height, width
    else:
        reach = op.size
    bottom, right = (
        max(0, (output[1 + i] - 1) * op.stride[i] + reach[i] - op.padding[i] - source[1 + i])
        for i in range(2)
    )
    return Padding(*op.padding, bottom, right)


def before_pool(op: ops.Convolution, output: Shape) -> Shape:
    """The shape that the convolution itself gives, before any pool that is fused into it."""
    rows, columns = op.pool.size if op.pool else (1, 1)
    return Shape(output.channels, rows * output.height, columns * output.width)
