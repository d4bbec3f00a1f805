"""Which filters of which layers make the outputs that a head reads."""

from typing import NamedTuple

from darkpy.layers.network import Network

SIZE_KEYS = {"convolutional": "filters", "connected": "output"}
MOST_ROUTES = 8  # one after another; real heads have one or two


class Filter(NamedTuple):
    layer: int
    row: int  # of that layer's weights and biases


def filters_behind(network: Network, index: int, routes: int = MOST_ROUTES) -> list[Filter]:
    """For each output channel of layer `index`, the filter that makes it.

    The trail leads through routes, which may join a box branch and a class branch, and through
    layers that keep their channels. The list is empty if it ends anywhere else.
    """
    while index >= 0:
        layer = network.layers[index]
        channels = layer.output.shape.channels
        if layer.kind in SIZE_KEYS:
            return [Filter(index, row) for row in range(channels)]
        if layer.kind == "route":
            if not routes:
                break
            groups, group = layer.section.integer("groups", 1), layer.section.integer("group_id", 0)
            joined: list[Filter] = []
            for source in layer.section.integers("layers", low=-index):
                part = filters_behind(network, source + index if source < 0 else source, routes - 1)
                share = len(part) // groups
                joined += part[group * share : (group + 1) * share]
            return joined if len(joined) == channels else []
        index -= 1
        if index >= 0 and network.layers[index].output.shape.channels != channels:
            break
    return []
