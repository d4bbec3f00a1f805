"""Layers that bring earlier outputs together: [route], [shortcut] and [scale_channels]."""

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers.activations import activate
from darkpy.layers.builder import Builder


def take(net: Builder, x: Value, shape: Shape, first_channel: int = 0, step: int = 1) -> Value:
    return x if shape == x.shape else net.emit(ops.Take(first_channel, step), x, shape=shape)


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
        parts.append(take(net, x, x.shape._replace(channels=channels), group * channels))
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1:
        net.unequal_routes[net.index] = " and ".join(str(part.shape) for part in parts)
        parts = [net.flatten(part) for part in parts]
    shape = parts[0].shape._replace(channels=sum(part.shape.channels for part in parts))
    return net.emit(ops.Concat(), *parts, shape=shape)


def shortcut(section: Section, net: Builder) -> Value:
    section.refuse("weights_type")
    alpha, beta = (section.number(key, 1, -1e30) for key in ("alpha", "beta"))
    y = net.previous(section)
    for source in net.sources(section, "from"):
        y, alpha = _add(section, net, y, source, alpha, beta), 1
    return activate(section, net, y)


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
    shared = Shape(*map(min, x.shape, source.shape))
    parts = (
        take(net, value, shared, 0, step) for value, step in zip((x, source), steps, strict=True)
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
