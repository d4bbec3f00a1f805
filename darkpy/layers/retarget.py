"""The same network for another number of classes, and weights that were trained for one."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from darkpy.errors import DarkpyError, WeightsError
from darkpy.formats.cfg import Changes, edited
from darkpy.formats.weights import read_header
from darkpy.graph.ops import Arrays
from darkpy.layers.builder import Layer
from darkpy.layers.feeders import SIZE_KEYS, filters_behind
from darkpy.layers.heads.base import DetectionHead
from darkpy.layers.heads.detection import Detection
from darkpy.layers.network import Network
from darkpy.layers.storage import initial_arrays, load_arrays

NEW_CLASS_BIAS = -2.0
NEW_CLASS_WEIGHTS = 0.1  # of their usual first values

log = logging.getLogger("darkpy")


def with_classes(network: Network, classes: int) -> Network:
    """Sets `classes` in each head, and the sizes of the layers that feed it."""
    changes: Changes = {
        layer.section: dict.fromkeys(["tree", "map", "counters_per_class"])
        for layer in network.layers
    }
    for index in _ends(network):
        if network.heads:
            changes[network.layers[index].section]["classes"] = classes
        for number, size in _feeder_sizes(network, index, classes).items():
            feeder = network.layers[number]
            changes[feeder.section][SIZE_KEYS[feeder.kind]] = size
    return Network(edited(network.sections, changes), None, network.lineage)


def _ends(network: Network) -> list[int]:
    """The layers whose outputs hold classes: the heads, or a classifier's last."""
    heads = [i for i, layer in enumerate(network.layers) if isinstance(layer.head, DetectionHead)]
    return heads or [len(network.layers) - 1]


def _output_classes(end: Layer, classes: int) -> NDArray[np.int64]:
    """Each output's class if the layer had `classes`; -1 for those of boxes and objectness."""
    head, numbers = end.head, np.arange(classes)
    if isinstance(head, Detection):
        cells = head.side**2
        return np.concatenate([np.tile(numbers, cells), np.full(cells * 5 * head.num, -1)])
    if isinstance(head, DetectionHead):
        slot = np.concatenate([np.full(head.box_values + 1, -1), numbers])
        return np.tile(slot, end.output.shape.channels // head.slot_size)
    return numbers


def _feeder_sizes(network: Network, index: int, classes: int) -> dict[int, int]:
    """How many filters each layer behind the end at `index` needs for `classes`."""
    end = network.layers[index]
    needed = len(_output_classes(end, classes))
    filters = filters_behind(network, index)
    feeders = list(dict.fromkeys(one.layer for one in filters))
    if not feeders:
        feeders = [i for i in range(index + 1) if network.layers[i].kind in SIZE_KEYS][-1:]
    if not feeders:
        raise end.section.error(None, "no layer before this one sets the number of classes")
    if len(feeders) == 1:
        return {feeders[0]: needed}
    # Each branch grows by the runs of class outputs that it makes.
    sizes = {number: network.layers[number].output.shape.channels for number in feeders}
    roles = _output_classes(end, network.classes)
    scoring = {one for one, role in zip(filters, roles, strict=True) if role >= 0}
    counts = Counter(one.layer for one in scoring)
    if any(count % network.classes for count in counts.values()):
        # The branches do not part where boxes and classes do, so the last takes the difference.
        return {feeders[-1]: sizes[feeders[-1]] + needed - len(filters)}
    return {
        number: sizes[number] + count // network.classes * (classes - network.classes)
        for number, count in counts.items()
    }


def with_more_classes(trained: Network, arrays: Arrays, grown: Network) -> Arrays:
    """Arrays for `grown`, which is `trained` with classes added after its own.

    It gives the same boxes and the same outputs for the old classes. The new ones start unlikely.
    """
    result = initial_arrays(grown) | {p: arrays[p] for p in grown.parameters if p in arrays}
    before = {(p.layer, p.role, p.block): arrays[p] for p in trained.parameters}
    resized = [parameter for parameter in grown.parameters if parameter not in arrays]
    for index in _ends(grown):
        old, new = filters_behind(trained, index), filters_behind(grown, index)
        if not old:
            raise grown.layers[index].section.error(
                None, "darkpy cannot tell which filters make its classes, so it cannot add one"
            )
        sources = iter(old)
        roles = _output_classes(grown.layers[index], grown.classes)
        for target, role in zip(new, roles, strict=True):
            source = next(sources) if role < trained.classes else None
            for parameter in (p for p in resized if p.layer == target.layer):
                if source:
                    kept = before[source.layer, parameter.role, parameter.block]
                    result[parameter][target.row] = kept[source.row]
                elif parameter.role == "biases" and not isinstance(
                    grown.layers[index].head, Detection
                ):
                    result[parameter][target.row] = NEW_CLASS_BIAS
                elif parameter.role == "weights":
                    result[parameter][target.row] *= NEW_CLASS_WEIGHTS
    return result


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
