"""Layers that only move values: [reorg], [reorg3d], [depth_to_space] and [empty]."""

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers.builder import Builder


def reorg(section: Section, net: Builder) -> Value:
    """Its order is not a true space-to-depth, but YOLOv2's weights depend on it."""
    x, reverse = net.previous(section), section.flag("reverse")
    channels, height, width = x.shape
    stride, extra = section.integer("stride", 1, 1), section.integer("extra", 0)
    if section.flag("flatten"):
        view = (height * width, channels) if reverse else (channels, height * width)
        return net.permute(x, view, (1, 0), *x.shape)
    if extra:
        return net.emit(ops.Spread(), net.flatten(x), shape=Shape(x.shape.size + extra))
    if reverse:
        return _to_space(section, net, x, stride, "dcr")
    _require_channels(section, x, stride)
    return _to_depth(section, net, x, (channels // stride**2, height, stride, width, stride))


def reorg3d(section: Section, net: Builder) -> Value:
    if section.flag("reverse"):
        raise section.error("reverse", "Darknet misindexes this; use [depth_to_space]")
    x, stride = net.previous(section), section.integer("stride", 1, 1)
    channels, height, width = x.shape
    return _to_depth(section, net, x, (channels, height // stride, stride, width // stride, stride))


def depth_to_space(section: Section, net: Builder) -> Value:
    order = section.choice("order", "dcr", ("dcr", "crd"))
    return _to_space(section, net, net.previous(section), section.integer("stride", 2, 1), order)


def empty(section: Section, net: Builder) -> Value:
    return net.previous(section)


def _to_depth(section: Section, net: Builder, x: Value, view: tuple[int, ...]) -> Value:
    (channels, height, width), stride = x.shape, view[2]
    if height % stride or width % stride:
        raise section.error("stride", f"must divide the sides of its {x.shape} input")
    shape = channels * stride**2, height // stride, width // stride
    return net.permute(x, view, (2, 4, 0, 1, 3), *shape)


def _to_space(section: Section, net: Builder, x: Value, stride: int, order: str) -> Value:
    _require_channels(section, x, stride)
    channels, (_, height, width) = x.shape.channels // stride**2, x.shape
    shape = channels, height * stride, width * stride
    if order == "dcr":
        return net.permute(x, (stride, stride, channels, height, width), (2, 3, 0, 4, 1), *shape)
    return net.permute(x, (channels, stride, stride, height, width), (0, 3, 1, 4, 2), *shape)


def _require_channels(section: Section, x: Value, stride: int) -> None:
    if x.shape.channels % stride**2:
        raise section.error("stride", f"its square must divide the {x.shape.channels} channels")
