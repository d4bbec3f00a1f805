"""[convolutional] and [connected]."""

import math

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers.activations import activate
from darkpy.layers.builder import Builder, Stored
from darkpy.limits import WINDOW_SIDE


def strides(section: Section) -> ops.Pair:
    stride = section.integer("stride", 1, 1, WINDOW_SIDE)
    y, x = (section.integer(key, stride, 1, WINDOW_SIDE) for key in ("stride_y", "stride_x"))
    return y, x


def window_shape(section: Section, x: Shape, size: int, stride: ops.Pair, padding: int) -> Shape:
    """`padding` is the total of both sides."""
    if min(x.height, x.width) + padding < size:
        raise section.error("size", f"the window is larger than its {x} input; use a larger image")
    height, width = (
        (side + padding - size) // step + 1 for side, step in zip(x[1:], stride, strict=True)
    )
    return Shape(x.channels, height, width)


def convolutional(section: Section, net: Builder) -> Value:
    section.refuse("binary", "xnor", "antialiasing", "coordconv", "numload", "dontsave")
    if section.text("share_index"):
        raise section.error("share_index", "darkpy does not support shared weights")
    net.refuse_training(
        section, "cbn", "sway", "rotate", "stretch", "stretch_sway", "assisted_excitation",
        "grad_centr", "reverse",
    )  # fmt: skip
    x = net.previous(section)
    filters, groups = section.integer("filters", 1, 1), max(1, section.integer("groups", 1))
    if x.shape.channels % groups or filters % groups:
        cause = f"must divide both the {x.shape.channels} input channels and the {filters} filters"
        raise section.error("groups", cause)
    size, stride = section.integer("size", 1, 1, WINDOW_SIDE), strides(section)
    padding = section.integer("padding", 0, 0, WINDOW_SIDE)
    padding = size // 2 if section.flag("pad") else padding
    dilation = section.integer("dilation", 1, 1, WINDOW_SIDE)
    dilation = dilation if size > 1 else 1
    if dilation > 1 and 2 * padding != size - 1:
        raise section.error("dilation", "needs an odd size and pad=1")
    shape = window_shape(section, x.shape, size, stride, 2 * padding)._replace(channels=filters)
    weights = net.parameter("weights", filters, x.shape.channels // groups, size, size)
    op = ops.Convolution(weights, None, stride, (padding * dilation,) * 2, dilation, groups)
    return _weighted(section, net, x, op, shape, connected=False)


def connected(section: Section, net: Builder) -> Value:
    section.refuse("numload", "dontsave")
    x = net.flatten(net.previous(section))
    outputs = section.integer("output", 1, 1)
    op = ops.Convolution(net.parameter("weights", outputs, x.shape.channels, 1, 1), None)
    return _weighted(section, net, x, op, Shape(outputs), connected=True)


def _weighted(
    section: Section, net: Builder, x: Value, op: ops.Convolution, shape: Shape, connected: bool
) -> Value:
    """The product, then bias or batch norm, then the activation."""
    biases, scales, mean, variance = (
        net.parameter(role, shape.channels) for role in ("biases", "scales", "mean", "variance")
    )
    spread = math.sqrt(2 / math.prod(op.weights.shape[1:]))
    flipped = not connected and section.flag("flipped")
    weights = [Stored(op.weights, 0, spread, flipped=flipped, flipped_in_2015=connected)]
    norm = []
    load_norm = not section.flag("dontloadscales")
    if section.flag("batch_normalize") or section.flag("cbn"):
        norm = [Stored(p, float(p is scales), loaded=load_norm) for p in (scales, mean, variance)]
        y = net.emit(op, x, shape=shape)
        y = net.emit(ops.BatchNorm(scales, biases, mean, variance, net.pjreddie), y)
    else:
        y = net.emit(op._replace(bias=biases), x, shape=shape)
    stored = [Stored(biases), *(weights + norm if connected else norm + weights)]
    skip = section.flag("dontload")
    net.stored += [entry._replace(loaded=False) if skip else entry for entry in stored]
    return activate(section, net, y, "logistic")
