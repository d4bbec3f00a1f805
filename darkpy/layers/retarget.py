"""The same network for another number of classes, and weights that were trained for one."""

import logging
from pathlib import Path

from darkpy.errors import DarkpyError, WeightsError
from darkpy.formats.cfg import Changes, edited
from darkpy.formats.weights import read_header
from darkpy.graph.ops import Arrays
from darkpy.layers.heads.base import DetectionHead
from darkpy.layers.heads.detection import Detection
from darkpy.layers.network import Network
from darkpy.layers.storage import initial_arrays, load_arrays

SIZE_KEYS = {"convolutional": "filters", "connected": "output"}

log = logging.getLogger("darkpy")


def with_classes(network: Network, classes: int) -> Network:
    """Sets `classes` in each head, and the size of the layer that feeds it."""
    changes: Changes = {}
    ends = [layer for layer in network.layers if isinstance(layer.head, DetectionHead)]
    feeder = None
    for layer in network.layers:
        feeder = layer if layer.kind in SIZE_KEYS else feeder
        changes[layer.section] = dict.fromkeys(["tree", "map", "counters_per_class"])
        if layer not in (ends or network.layers[-1:]):
            continue
        if not feeder:
            raise layer.section.error(None, "no layer before this one sets the number of classes")
        size, head = classes, layer.head
        if isinstance(head, Detection):
            size = head.side**2 * (classes + 5 * head.num)
        elif isinstance(head, DetectionHead):
            size = layer.output.shape.channels // head.slot_size * (head.box_values + 1 + classes)
        changes[feeder.section][SIZE_KEYS[feeder.kind]] = size
        if ends:
            changes[layer.section]["classes"] = classes
    return Network(edited(network.sections, changes), None, network.lineage)


def starting_arrays(network: Network, path: Path | None, seed: int) -> Arrays:
    """From a whole model, a backbone, or a model whose size shows another number of classes."""
    try:
        return load_arrays(network, path, True, seed)
    except WeightsError:
        if path is None or not (trained := _trained_as(network, path)):
            raise
    found = load_arrays(trained, path)
    arrays = initial_arrays(network, seed)
    fresh = sorted({parameter.layer for parameter in arrays if parameter not in found})
    log.warning(
        "%s was trained for %d classes, not %d, so these layers start afresh: %s",
        path, trained.classes, network.classes, ", ".join(map(str, fresh)),
    )  # fmt: skip
    return arrays | {p: found[p] for p in arrays if p.layer not in fresh}


def _trained_as(network: Network, path: Path) -> Network | None:
    header = read_header(path)
    try:
        one, two = (sum(p.size for p in with_classes(network, n).parameters) for n in (1, 2))
        for length in header.lengths:
            more, rest = divmod(header.size - length - 4 * one, 4 * max(two - one, 1))
            if more >= 0 and not rest and two > one and more + 1 != network.classes:
                return with_classes(network, more + 1)
    except DarkpyError:  # no class count explains the size
        pass
    return None
