"""[maxpool], [local_avgpool], [avgpool], [maxout] and [spp]."""

import numpy as np

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers.builder import Builder
from darkpy.layers.windows import Window, blur, picks, read_size, read_window, unstrided
from darkpy.limits import WINDOW_SIDE

LARGEST_INDEX = 1 << 24  # that a float holds exactly


def _window(section: Section, axis: str, inputs: int) -> Window:
    size = read_size(section, axis, section.integer("stride", 1))
    padding = section.integer("padding", size - 1, 0, WINDOW_SIDE)  # both sides together
    return read_window(section, axis, inputs, size, (padding // 2, padding - padding // 2))


def _whole(inputs: int) -> Window:
    """One that leaves its axis as it is."""
    return Window(inputs, size=1, stride=1, before=0, after=0)


def _tiles(w: Window) -> bool:
    return w.size == w.stride and w.size * w.outputs == w.inputs and not w.before


def _max_pool(y: Window, across: Window) -> ops.MaxPool:
    return ops.MaxPool(
        size=(y.size, across.size),
        stride=(y.stride, across.stride),
        padding=(y.before, across.before),
    )


def _maxima(net: Builder, x: Value, y: Window, across: Window) -> Value:
    shape = Shape(x.shape.channels, y.outputs, across.outputs)
    return net.emit(_max_pool(y, across), x, shape=shape)


def _means(net: Builder, x: Value, y: Window, across: Window, count_padding: bool) -> Value:
    if _tiles(y) and _tiles(across):
        op = ops.SumPool((y.size, across.size), 1 / (y.size * across.size))
        return net.emit(op, x, shape=Shape(x.shape.channels, y.outputs, across.outputs))
    net.count_table(y.entries + across.entries)
    return net.resample(x, y.means(count_padding), across.means(count_padding))


def _along_depth(net: Builder, x: Value, window: Window, count_padding: bool | None) -> Value:
    """Reads the channels as (channels, depth). `count_padding` is None for maxima."""
    channels, height, width = x.shape
    pixels, rows = height * width, channels // window.inputs
    if count_padding is None and _tiles(window):
        shape = Shape(channels // window.size, height, width)
        return net.emit(ops.ChannelMax(window.size, adjacent=True), x, shape=shape)
    turned = net.permute(x, (channels, pixels), (1, 0), pixels, rows, window.inputs)
    if count_padding is None:
        y = _maxima(net, turned, _whole(rows), window)
    else:
        y = _means(net, turned, _whole(rows), window, count_padding)
    channels = rows * window.outputs
    return net.permute(y, (pixels, channels), (1, 0), channels, height, width)


def _with_depth(section: Section, net: Builder, x: Value, count_padding: bool | None) -> Value:
    if not (depth := section.integer("depth", 0, 1)):
        return x
    if x.shape.channels % depth:
        raise section.error("depth", f"must divide the {x.shape.channels} channels")
    return _along_depth(net, x, _window(section, "z", depth), count_padding)


def maxpool(section: Section, net: Builder) -> Value:
    section.refuse("maxpool_zero_nonmax")
    x = net.previous(section)
    if section.flag("maxpool_depth"):
        return _channel_maxima(section, net, x)
    strided = [_window(section, *axis) for axis in zip("yx", x.shape[1:], strict=True)]
    windows = unstrided(section, strided)
    y = _maxima(net, x, *windows)
    if section.flag("indices"):
        too_large = x.shape.height * x.shape.width > LARGEST_INDEX
        if section.is_set("depth") or section.is_set("antialiasing") or too_large:
            raise section.error("indices", "needs a plain pool over at most 2**24 pixels")
        index = net.emit(ops.MaxIndex(_max_pool(*windows)), x, y, shape=y.shape, dtype=np.int64)
        net.extras["indices", net.index] = index
    return _with_depth(section, net, blur(section, net, y, strided), count_padding=None)


def _channel_maxima(section: Section, net: Builder, x: Value) -> Value:
    """Output g is the maximum of the channels that are g modulo `out_channels`."""
    section.refuse("antialiasing", "indices", "depth")
    section.asked |= {"size", "stride"}
    channels, height, width = x.shape
    outputs = section.integer("out_channels", 1, 1, channels)
    if outputs == channels:
        return x
    if spare := -channels % outputs:  # fill the last round from the first
        x = net.concat(x, net.take(x, Shape(spare, height, width), first_channel=outputs - spare))
    op = ops.ChannelMax(members=x.shape.channels // outputs, adjacent=False)
    return net.emit(op, x, shape=Shape(outputs, height, width))


def local_avgpool(section: Section, net: Builder) -> Value:
    x, count_padding = net.previous(section), section.flag("count_padding")
    y, across = (_window(section, *axis) for axis in zip("yx", x.shape[1:], strict=True))
    return _with_depth(section, net, _means(net, x, y, across, count_padding), count_padding)


def avgpool(section: Section, net: Builder) -> Value:
    x = net.previous(section)
    channels, height, width = x.shape
    return net.emit(ops.SumPool((height, width), 1 / (height * width)), x, shape=Shape(channels))


def maxout(section: Section, net: Builder) -> Value:
    x, members = net.previous(section), section.integer("groups", 2, 1)
    if x.shape.channels % members:
        raise section.error("groups", f"must divide the {x.shape.channels} channels")
    window = Window(members, size=members, stride=members, before=0, after=0)
    return _along_depth(net, x, window, count_padding=None)


def spp(section: Section, net: Builder) -> Value:
    """Level l has 2**l bins a side. A bin takes every row and column that its share touches."""
    x, maxima = net.previous(section), section.choice("pool", "max", ("max", "avg")) == "max"
    levels = []
    for level in range(section.integer("levels", 3, 1, 8)):
        count = 2**level
        net.count_table(x.shape.height + x.shape.width + 4 * count)
        bins = [
            [range(i * n // count, -(-(i + 1) * n // count)) for i in range(count)]
            for n in x.shape[1:]
        ]
        if maxima:
            levels.append(_bin_maxima(net, x, bins))
        else:
            axes = (tuple(tuple((i, 1 / len(b)) for i in b) for b in axis) for axis in bins)
            levels.append(net.resample(x, *axes))
    return net.concat(*map(net.flatten, levels))


def _bin_maxima(net: Builder, x: Value, bins: list[list[range]]) -> Value:
    windows, axes = [], []
    for inputs, axis in zip(x.shape[1:], bins, strict=True):
        size, stride = max(map(len, axis)), axis[1].start if axis[1:] else inputs
        window = Window(inputs, size, max(stride, 1), before=0, after=0)
        positions = list(range(inputs))
        if window.cells() != axis:  # repeat each bin's last cell until all are as long
            positions = [b[min(i, len(b) - 1)] for b in axis for i in range(size)]
            window = Window(len(positions), size, stride=size, before=0, after=0)
        windows.append(window)
        axes.append(positions)
    if axes != [list(range(inputs)) for inputs in x.shape[1:]]:
        x = net.resample(x, *map(picks, axes, x.shape[1:], strict=False))
    return _maxima(net, x, *windows)
