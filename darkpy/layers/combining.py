"""Layers that bring earlier outputs together: routes, sums and products."""

from dataclasses import replace

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers.activations import activate
from darkpy.layers.builder import Builder

LEAST_WEIGHT = 0.001  # of a shortcut's input, before normalising


def route(section: Section, net: Builder) -> Value:
    groups = section.integer("groups", 1, 1)
    group = section.integer("group_id", 0, 0, groups - 1)
    parts = []
    for x in net.sources(section, "layers"):
        channels, remainder = divmod(x.shape.channels, groups)
        if remainder:
            raise section.error(
                "groups", f"must divide the {x.shape.channels} channels of its source"
            )
        parts.append(net.take(x, x.shape._replace(channels=channels), group * channels))
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1:
        net.unequal_routes[net.index] = " and ".join(str(part.shape) for part in parts)
        parts = [net.flatten(part) for part in parts]
    return net.concat(*parts)


def shortcut(section: Section, net: Builder) -> Value:
    alpha, beta = (section.number(key, 1, -1e30) for key in ("alpha", "beta"))
    y, *sources = _weighted(section, net, [net.previous(section), *net.sources(section, "from")])
    for source in sources:
        y, alpha = _add(section, net, y, source, alpha, beta), 1
    return activate(section, net, y)


def _weighted(section: Section, net: Builder, inputs: list[Value]) -> list[Value]:
    """Each input times its learned factors, if the shortcut has any."""
    kind = section.choice(
        "weights_type", "none", ("none", "per_feature", "per_layer", "per_channel")
    )
    norm = section.choice("weights_normalization", "none", ("none", "relu", "avg_relu", "softmax"))
    if kind == "none":
        return inputs
    count, channels = len(inputs), inputs[0].shape.channels
    weights = net.learned("weights", Shape(count, channels if kind == "per_channel" else 1), 1)
    if norm == "softmax":
        weights = net.emit(ops.ChannelNorm("shifted"), weights)
    elif norm != "none":
        excess = net.emit(ops.Activation("leaky", slope=0, shift=-LEAST_WEIGHT), weights)
        floored = net.emit(replace(ops.LINEAR, shift=LEAST_WEIGHT), excess)
        weights = net.emit(ops.ChannelNorm("rectified"), floored)
    if kind != "per_channel":
        weights = net.emit(
            ops.Upsample((channels, 1), scale=1), weights, shape=Shape(count, channels)
        )
    scaled = []
    for x, factors in zip(inputs, net.split(net.flatten(weights), count), strict=True):
        x = net.take(x, x.shape._replace(channels=min(x.shape.channels, channels)))
        scaled.append(net.emit(ops.Multiply(), x, net.take(factors, Shape(x.shape.channels))))
    return scaled


def _add(
    section: Section, net: Builder, x: Value, source: Value, alpha: float, beta: float
) -> Value:
    """pjreddie's shortcut_cpu: only shared channels, and the larger map only at whole steps."""
    if x.shape == source.shape:
        return net.emit(ops.Add(alpha, beta), x, source)
    steps = []
    for one, other in (x.shape, source.shape), (source.shape, x.shape):
        if one.width // other.width != one.height // other.height:
            raise section.error("from", f"cannot add a {source.shape} map to a {x.shape} one")
        steps.append(max(1, one.width // other.width))
    shared = Shape(*map(min, x.shape, source.shape, strict=False))
    parts = (
        net.take(value, shared, step=step) for value, step in zip((x, source), steps, strict=True)
    )
    change = net.emit(ops.Add(alpha - 1, beta), *parts)
    if shared != x.shape:
        change = net.emit(ops.Spread(steps[0]), change, shape=x.shape)
    return net.emit(ops.Add(), x, change)


def scale_channels(section: Section, net: Builder) -> Value:
    factors, (x, *others) = net.previous(section), net.sources(section, "from")
    if others:
        raise section.error("from", "takes one layer")
    needed = x.shape._replace(channels=1) if section.flag("scale_wh") else Shape(x.shape.channels)
    if factors.shape != needed:
        cause = (
            f"to scale a {x.shape} map, the layer before must give {needed}, not {factors.shape}"
        )
        raise section.error("from", cause)
    return activate(section, net, net.emit(ops.Multiply(), x, factors))


def sam(section: Section, net: Builder) -> Value:
    x, sources = net.previous(section), net.sources(section, "from")
    if [source.shape for source in sources] != [x.shape]:
        raise section.error("from", f"takes one layer, which must give {x.shape} too")
    return activate(section, net, net.emit(ops.Multiply(), x, sources[0]))


def matmul(section: Section, net: Builder) -> Value:
    """a @ b + c, where each channel is a matrix of `height` rows."""
    inputs = net.sources(section, "layers")
    if len(inputs) not in (2, 3):
        raise section.error("layers", "takes two layers, and a third to add")
    flips = [section.flag(f"transpose_{name}") for name in "abc"]
    (count, rows, depth), (others, inner, columns), *added = (
        (x.shape.channels, *x.shape[1:][:: -1 if flip else 1])
        for x, flip in zip(inputs, flips, strict=False)
    )
    shape = Shape(count, rows, columns)
    if (others, inner) != (count, depth) or added not in ([], [shape]):
        shapes = " and ".join(str(x.shape) for x in inputs)
        raise section.error("layers", f"matrices of {shapes} do not fit; see the transpose_ keys")
    y = net.emit(ops.MatrixProduct((flips[0], flips[1])), *inputs[:2], shape=shape)
    for c in inputs[2:]:
        y = net.emit(ops.Add(), y, net.permute(c, c.shape, (0, 2, 1), *shape) if flips[2] else c)
    return activate(section, net, y)
