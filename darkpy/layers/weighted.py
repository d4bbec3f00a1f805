"""[convolutional], [connected], [deconvolutional], [local] and [implicit]."""

import math
from dataclasses import replace

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers import blocks
from darkpy.layers.activations import activate
from darkpy.layers.builder import Builder, Stored
from darkpy.layers.windows import Window, blur, picks, unstrided
from darkpy.limits import WINDOW_SIDE


def convolutional(section: Section, net: Builder) -> Value:
    section.refuse("coordconv")
    section.asked |= {"bin_output", "dot", "stream", "wait_stream"}
    net.refuse_training(
        section, "cbn", "sway", "rotate", "stretch", "stretch_sway", "assisted_excitation",
        "grad_centr", "reverse",
    )  # fmt: skip
    x = net.previous(section)
    channels, multiplier = x.shape.channels, section.integer("depth_multiplier", 0, 1)
    filters = section.integer("filters", channels * multiplier or 1, 1)
    groups = max(1, section.integer("groups", channels if multiplier else 1))
    if multiplier and (filters, groups) != (channels * multiplier, channels):
        raise section.error("depth_multiplier", "sets filters and groups; leave those out")
    strided = blocks.kernel_windows(section, x.shape)
    x, windows = _padded(section, net, x, unstrided(section, strided))
    op = blocks.convolution_over(section, net, windows, channels, filters, groups)
    block, x = blocks.binarised(section, net, blocks.new_block(section, net, op), x)
    if section.text("share_index"):
        block = _shared(section, net, block)
    else:
        net.stored += block.stored(section, connected=False)
    net.blocks[net.index] = block
    y = block.apply(net, x, Shape(filters, *(window.outputs for window in windows)))
    return blur(section, net, activate(section, net, y, "logistic"), strided)


def _padded(
    section: Section, net: Builder, x: Value, windows: list[Window]
) -> tuple[Value, list[Window]]:
    """Pads `x` beforehand, if that is with anything but zeros."""
    mode = section.choice("pad_mode", "constant", ("constant", "replicate", "reflect"))
    fill = section.number("pad_value", 0, -1e30) if mode == "constant" else 0
    if mode == "constant" and not fill:
        return x, windows
    axes = []
    for w in windows:
        end = max((w.outputs - 1) * w.stride + (w.size - 1) * w.dilation + 1 - w.before, w.inputs)
        net.count_table(w.before + end)
        positions, last = list(range(-w.before, end)), w.inputs - 1
        if mode == "reflect":
            positions = [last - abs(last - i % max(2 * last, 1)) for i in positions]
        elif mode == "replicate":
            positions = [min(max(i, 0), last) for i in positions]
        axes.append(picks(positions, w.inputs))
    x = net.resample(net.emit(replace(ops.LINEAR, shift=-fill), x) if fill else x, *axes)
    unpadded = [
        w._replace(inputs=len(taps), before=0, after=0, ceil=False)
        for w, taps in zip(windows, axes, strict=True)
    ]
    return net.emit(replace(ops.LINEAR, shift=fill), x) if fill else x, unpadded


def _shared(section: Section, net: Builder, own: blocks.Block) -> blocks.Block:
    index = section.integer("share_index", 0, -(2**31))
    other: blocks.Block | None = net.blocks.get(index + net.index * (index < 0))
    if not other:
        raise section.error("share_index", "must name an earlier [convolutional] layer")
    kinds = {(b.op.weights.shape, b.op.groups, not b.norm) for b in (own, other)}
    if len(kinds) > 1:
        cause = "the two layers must agree in input channels, filters, size, groups and batch norm"
        raise section.error("share_index", cause)
    return other._replace(op=replace(own.op, weights=other.op.weights))


def connected(section: Section, net: Builder) -> Value:
    x = net.flatten(net.previous(section))
    outputs = section.integer("output", 1, 1)
    op = ops.Convolution(net.parameter("weights", outputs, x.shape.channels, 1, 1), bias=None)
    block = blocks.new_block(section, net, op)
    net.stored += block.stored(section, connected=True)
    return activate(section, net, block.apply(net, x, Shape(outputs)), "logistic")


def deconvolutional(section: Section, net: Builder) -> Value:
    section.refuse("numload", "flipped")
    x, filters = net.previous(section), section.integer("filters", 1, 1)
    size, stride = (section.integer(key, 1, 1, WINDOW_SIDE) for key in ("size", "stride"))
    padding = section.integer("padding", 0, 0, WINDOW_SIDE)
    padding = size // 2 if section.flag("pad") else padding
    shape = Shape(filters, *((side - 1) * stride + size - 2 * padding for side in x.shape[1:]))
    if min(shape) < 1:
        raise section.error("padding", f"leaves nothing of the {x.shape} input")
    weights = net.parameter("weights", x.shape.channels, filters, size, size)
    op = ops.Convolution(
        weights, bias=None, stride=(stride, stride), padding=(padding, padding), transposed=True
    )
    block = blocks.new_block(section, net, op)
    net.stored += block.stored(section, connected=False)
    return activate(section, net, block.apply(net, x, shape), "logistic")


def local(section: Section, net: Builder) -> Value:
    """Each position's patch is one group of a convolution over a flat vector."""
    x, filters = net.previous(section), section.integer("filters", 1, 1)
    size, stride = (section.integer(key, 1, 1, WINDOW_SIDE) for key in ("size", "stride"))
    padding = (size // 2, (size - 1) // 2) if section.flag("pad") else (0, 0)
    windows = [Window(inputs, size, stride, *padding) for inputs in x.shape[1:]]
    shape = Shape(filters, *(window.outputs for window in windows))
    if min(shape) < 1:
        raise section.error("size", f"the window is larger than its {x.shape} input")
    positions, depth = shape.height * shape.width, x.shape.channels * size * size
    biases = net.learned("biases", shape)
    weights = net.parameter("weights", positions * filters, depth, 1, 1)
    net.stored.append(Stored(weights, spread=math.sqrt(2 / depth)))
    net.count_table(sum(window.entries for window in windows))
    axes = (picks([i for cells in w.cells() for i in cells], w.inputs) for w in windows)
    view = x.shape.channels, shape.height, size, shape.width, size
    patches = net.permute(net.resample(x, *axes), view, (1, 3, 0, 2, 4), positions * depth)
    y = net.emit(
        ops.Convolution(weights, bias=None, groups=positions), patches, shape=Shape(shape.size)
    )
    y = net.emit(ops.Add(), net.permute(y, (positions, filters), (1, 0), *shape), biases)
    return activate(section, net, y, "logistic")


def implicit(section: Section, net: Builder) -> Value:
    shape = Shape(section.integer("filters", 128, 1), section.integer("atoms", 1, 1))
    return net.learned(
        "weights", shape, section.number("mean", 0, -1e30), section.number("std", 0.2)
    )
