"""The layers that usually end a classifier: [dropout], [softmax] and [cost]."""

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.layers.builder import Builder
from darkpy.layers.heads.targets import CrossEntropy, SquaredError


def dropout(section: Section, net: Builder) -> Value:
    net.refuse_training(section, "dropblock")
    section.asked |= {"dropblock_size_abs", "dropblock_size_rel"}
    probability = section.number("probability", 0.5 if net.pjreddie else 0.2, 0, 0.9999)
    y = net.emit(ops.Dropout(probability), net.previous(section))
    if net.layers:  # Darknet drops in place, so routes to the layer before see it too
        net.layers[-1] = net.layers[-1]._replace(output=y)
    return y


def softmax(section: Section, net: Builder) -> tuple[Value, CrossEntropy | None]:
    section.refuse("tree", "spatial")
    x = net.flatten(net.previous(section))
    groups = section.integer("groups", 1, 1)
    if x.shape.channels % groups:
        raise section.error("groups", f"must divide the {x.shape.channels} inputs")
    y = net.emit(ops.Softmax(groups, section.positive("temperature", 1)), x)
    return y, None if section.flag("noloss") else CrossEntropy()


def cost(section: Section, net: Builder) -> tuple[Value, SquaredError | CrossEntropy]:
    kind = section.choice("type", "sse", ("sse", "masked", "smooth", "l1", "seg", "wgan"))
    if kind not in ("sse", "masked"):
        net.untrainable.append(section.error("type", "darkpy trains with sse and masked only"))
    net.refuse_training(section, "smooth", "thresh")
    scale = section.number("scale", 1)
    # After [softmax], both layers would send the same delta. It is counted once.
    after_softmax = bool(net.layers) and isinstance(net.layers[-1].head, CrossEntropy)
    loss = CrossEntropy if after_softmax else SquaredError
    return net.previous(section), loss(scale, kind == "masked")
