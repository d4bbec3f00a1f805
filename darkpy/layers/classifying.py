"""Layers that usually end a classifier: [dropout], [softmax], [logistic], [cost], [contrastive]."""

from dataclasses import replace

from darkpy.formats.cfg import Section
from darkpy.formats.tree import read_tree
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.layers.builder import Builder
from darkpy.layers.heads import targets
from darkpy.layers.heads.base import Loss


def dropout(section: Section, net: Builder) -> Value:
    x = net.previous(section)
    probability = section.number("probability", 0.5 if net.pjreddie else 0.2, 0, 0.9999)
    share = section.number("dropblock_size_rel", 0, 0, 1)
    side = (
        section.integer("dropblock_size_abs", 0)
        or int(share * x.shape.width)
        or (1 if share else 7)
    )
    y = net.emit(ops.Dropout(probability, side * section.flag("dropblock")), x)
    if net.layers:  # Darknet drops in place, so routes to the layer before see it too
        net.layers[-1] = net.layers[-1]._replace(output=y)
    return y


def softmax(section: Section, net: Builder) -> tuple[Value, targets.CrossEntropy | None]:
    x, temperature = net.previous(section), section.positive("temperature", 1)
    x, temperature = (x, 1) if section.flag("spatial") else (net.flatten(x), temperature)
    count, groups = x.shape.channels, section.integer("groups", 1, 1)
    if count % groups:
        raise section.error("groups", f"must divide the {count} inputs")
    net.tree = read_tree(section, count)
    net.count_table(groups)
    edges = net.tree.edges.tolist() if net.tree else range(0, count + 1, count // groups)
    y = net.emit(ops.Softmax(tuple(edges), temperature), x)
    return y, None if section.flag("noloss") else targets.CrossEntropy(masked=bool(net.tree))


def logistic(section: Section, net: Builder) -> tuple[Value, targets.BinaryCrossEntropy]:
    y = net.emit(ops.Activation("probability"), net.previous(section))
    return y, targets.BinaryCrossEntropy()


def cost(section: Section, net: Builder) -> tuple[Value, targets.SquaredError]:
    kind = section.choice("type", "sse", targets.COSTS)
    loss = targets.COSTS[kind]
    # After [softmax], both layers would send the same delta. It is counted once.
    if (
        net.layers
        and kind in ("sse", "masked")
        and type(net.layers[-1].head) is targets.CrossEntropy
    ):
        loss = targets.CrossEntropy
    settings = {key: section.number(key, 0) for key in ("smooth", "thresh")}
    background = section.number("noobj", 1) if kind == "seg" else 1.0
    masked = kind == "masked" or bool(net.tree)
    return net.previous(section), loss(section.number("scale", 1), masked, background, **settings)


def before_loss(op: ops.Operation, loss: Loss) -> ops.Operation:
    """Truth minus output is cross-entropy's gradient from before a softmax, which is then skipped.

    Any other loss needs the softmax's own derivative.
    """
    if isinstance(op, ops.Softmax) and type(loss) in (targets.SquaredError, targets.CrossEntropy):
        return replace(op, feeds_loss=True)
    return op


def contrastive(section: Section, net: Builder) -> Value:
    """Its input is the embeddings, which it hands on. darkpy does not have its loss."""
    section.asked.update(section.options)
    return net.previous(section)
