"""A convolution with its bias or batch norm: what every layer with weights is made of."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Parameter, Shape
from darkpy.layers.builder import Builder, Stored
from darkpy.layers.windows import Window, read_size, read_window
from darkpy.limits import WINDOW_SIDE


class Block(NamedTuple):
    op: ops.Convolution
    biases: Parameter
    norm: ops.BatchNorm | None

    def apply(self, net: Builder, x: Value, shape: Shape) -> Value:
        bias = None if self.norm else self.biases
        if self.op.transposed:
            y = by_ones(net, net.emit(self.op, x, shape=shape), bias)
        else:
            y = net.emit(replace(self.op, bias=bias), x, shape=shape)
        return net.emit(self.norm, y) if self.norm else y

    def stored(self, section: Section, connected: bool, rows: range | None = None) -> list[Stored]:
        """In the order of the weights file."""
        filters, *window = self.op.weights.shape
        inputs = filters * math.prod(window[1:]) if self.op.transposed else math.prod(window)
        flipped = not connected and section.flag("flipped")
        weights = Stored(self.op.weights, spread=math.sqrt(2 / inputs), flipped=flipped)
        norm = norm_entries(section, self.norm) if self.norm else []
        ordered = [weights._replace(flipped_in_2015=True), *norm] if connected else [*norm, weights]
        most = section.integer("numload", 0, 0, self.biases.shape[0])
        return [e._replace(rows=rows, most_loaded=most) for e in (Stored(self.biases), *ordered)]


def by_ones(net: Builder, x: Value, bias: Parameter | None) -> Value:
    """A convolution that changes nothing, to hold a bias or have batch norm folded into it."""
    net.count_table(x.shape.channels)
    ones = net.constant("ones", np.ones((x.shape.channels, 1, 1, 1)))
    return net.emit(ops.Convolution(ones, bias, groups=x.shape.channels), x)


def norm_entries(section: Section, norm: ops.BatchNorm) -> list[Stored]:
    loaded = not section.flag("dontloadscales")
    arrays = norm.scales, norm.mean, norm.variance
    return [Stored(array, float(array is norm.scales), loaded=loaded) for array in arrays]


def new_norm(net: Builder, channels: int, name: str = "") -> ops.BatchNorm:
    roles = "scales", "biases", "mean", "variance"
    scales, biases, mean, variance = (net.parameter(role, channels, block=name) for role in roles)
    return ops.BatchNorm(scales, biases, mean, variance, net.pjreddie)


def new_block(section: Section, net: Builder, op: ops.Convolution) -> Block:
    norm = new_norm(net, op.weights.shape[op.transposed], op.weights.block)
    normalised = section.flag("batch_normalize") or section.flag("cbn")
    return Block(op, norm.biases, norm if normalised else None)


def kernel_windows(section: Section, x: Shape, size: int = 1, pad: bool = False) -> list[Window]:
    """Along y and x, from a convolution's keys. `size` and `pad` are the defaults."""
    sizes = [read_size(section, axis, size) for axis in "yx"]
    dilation = section.integer("dilation", 1, 1, WINDOW_SIDE) if max(sizes) > 1 else 1
    given = section.integer("padding", 0, 0, WINDOW_SIDE)
    windows = []
    for axis, inputs, side in zip("yx", x[1:], sizes, strict=True):
        padding = side // 2 if section.flag("pad", pad) else given
        by_side = any(key.startswith("padding_") for key in section.options)
        if dilation > 1 and 2 * padding != side - 1 and not by_side:
            raise section.error(
                "dilation", "needs an odd size and pad=1, or a padding for each side"
            )
        windows.append(
            read_window(section, axis, inputs, side, (padding * dilation,) * 2, dilation)
        )
    return windows


def convolution_over(
    section: Section, net: Builder, windows: list[Window], channels: int, filters: int,
    groups: int = 1, name: str = "",
) -> ops.Convolution:  # fmt: skip
    if channels % groups or filters % groups:
        cause = f"must divide both the {channels} input channels and the {filters} filters"
        raise section.error("groups", cause)
    y, x = windows
    weights = net.parameter("weights", filters, channels // groups, y.size, x.size, block=name)
    return ops.Convolution(
        weights,
        bias=None,
        stride=(y.stride, x.stride),
        padding=(y.before, x.before),
        dilation=y.dilation,
        groups=groups,
    )


def binarised(section: Section, net: Builder, block: Block, x: Value) -> tuple[Block, Value]:
    """`binary` takes the signs of the weights, and `xnor` those of the input too."""
    xnor = section.flag("xnor")
    op = replace(block.op, binary=section.flag("binary") or xnor)
    return block._replace(op=op), net.emit(ops.Activation("sign"), x) if xnor else x
