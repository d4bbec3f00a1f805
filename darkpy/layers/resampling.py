"""Layers that change a map's size: [maxpool], [avgpool], [upsample] and [crop]."""

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers.builder import Builder
from darkpy.layers.weighted import strides, window_shape
from darkpy.limits import WINDOW_SIDE
from darkpy.vision.crop import Crop


def maxpool(section: Section, net: Builder) -> Value:
    section.refuse("maxpool_depth", "antialiasing", "maxpool_zero_nonmax")
    x, stride = net.previous(section), strides(section)
    size = section.integer("size", section.integer("stride", 1), 1, WINDOW_SIDE)
    padding = section.integer("padding", size - 1, 0, WINDOW_SIDE)  # both sides together
    shape = window_shape(section, x.shape, size, stride, padding)
    return net.emit(ops.MaxPool(size, stride, padding // 2), x, shape=shape)


def avgpool(section: Section, net: Builder) -> Value:
    x = net.previous(section)
    channels, height, width = x.shape
    return net.emit(ops.SumPool((height, width), 1 / (height * width)), x, shape=Shape(channels))


def upsample(section: Section, net: Builder) -> Value:
    x = net.previous(section)
    channels, height, width = x.shape
    stride = section.integer("stride", 2, -WINDOW_SIDE, WINDOW_SIDE)
    scale = section.number("scale", 1, -1e30)
    if stride > 0:
        shape = Shape(channels, height * stride, width * stride)
        return net.emit(ops.Upsample((stride, stride), scale), x, shape=shape)
    if stride == 0 or height % stride or width % stride:
        raise section.error(
            "stride", f"must be positive, or divide the sides of its {x.shape} input"
        )
    shape = Shape(channels, height // -stride, width // -stride)
    return net.emit(ops.SumPool((-stride, -stride), scale), x, shape=shape)


def crop(section: Section, net: Builder) -> Value:
    if net.layers:
        raise section.error(None, "must be the first layer")
    x = net.input
    window = []
    for axis, key in (1, "crop_height"), (2, "crop_width"):  # a resized network keeps the ratio
        side = section.integer(key, 1, 1, net.declared[axis])
        window.append(max(1, side * x.shape[axis] // net.declared[axis]))
    net.crop = Crop(
        x.shape[1:],
        tuple(window),
        section.flag("flip"),
        section.number("angle", 0, 0, 360),
        section.positive("saturation", 1),
        section.positive("exposure", 1),
        section.number("shift", 0),
    )
    shape = Shape(x.shape.channels, *window)
    return net.emit(ops.Crop(adjust=not section.flag("noadjust")), x, shape=shape)
