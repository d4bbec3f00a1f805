"""What [region] and [yolo] share: a grid of cells, each predicting a box for each anchor."""

import math

import numpy as np
from numpy.typing import NDArray

from darkpy.formats.cfg import Section
from darkpy.formats.tree import read_map
from darkpy.graph.ops import Array
from darkpy.layers.builder import Builder
from darkpy.layers.heads.base import DetectionHead

# Nearly every cell is empty. Starting there spares short runs their first hundreds of iterations.
OBJECTNESS_BIAS = -4.0
LARGEST_EXPONENT = 20  # keeps a wild prediction's size finite


class AnchoredHead(DetectionHead):
    def __init__(self, section: Section, net: Builder, pjreddie_most: int) -> None:
        super().__init__(section, classes=20)
        self.class_map = read_map(section, self.classes)
        count = section.integer("num", 1, 1, 1 << 12)
        anchors = section.numbers("anchors", low=1e-30) or [0.5] * (2 * count)
        if len(anchors) < 2 * count:
            raise section.error(
                "anchors", f"num={count} needs {2 * count} numbers, not {len(anchors)}; is a comma missing?"
            )
        self.anchors = np.array(anchors[: 2 * count], np.float32).reshape(count, 2)
        self.most_boxes = section.integer("max", pjreddie_most if net.pjreddie else 200, 1)
        self.multi_scale = section.number("random", 0, 0, 8)

    def require_channels(self, net: Builder, anchors: int) -> None:
        fixed = self.box_values + 1
        needed, found = anchors * (fixed + self.classes), net.previous(self.section).shape.channels
        if found != needed:
            rule = f"{anchors} anchors x ({fixed} + {self.classes} classes)"
            if net.layers and net.layers[-1].kind == "convolutional":
                head = f"the [{self.section.name}] at line {self.section.line}"
                raise net.layers[-1].section.error(
                    "filters", f"{head} needs filters={needed}: {rule}"
                )
            raise self.section.error("classes", f"needs {needed} channels, not {found}: {rule}")

    def initialise(self, biases: Array) -> None:
        biases[self.box_values :: self.slot_size] = OBJECTNESS_BIAS

    def slots(self, maps: Array) -> Array:
        """A view with the channels as [anchors, (the box..., objectness, classes...)]."""
        return maps.reshape(*maps.shape[:-1], -1, self.slot_size)

    def likely(
        self, raw: Array, floor: float
    ) -> tuple[Array, Array, NDArray[np.int64], NDArray[np.int64]]:
        """The slots whose raw objectness is above `floor`; their cells' (x, y), anchors, places."""
        slots = self.slots(raw)
        places = np.flatnonzero(slots[..., self.box_values] > floor)
        y, x, anchor = np.unravel_index(places, slots.shape[:3])
        return slots[y, x, anchor], np.array([x, y], np.float32).T, anchor, places


def logit_below(probability: float) -> float:
    """A little under the input at which the sigmoid gives `probability`."""
    clipped = min(probability, 1 - 1e-6)
    return math.log(clipped / (1 - clipped)) - 1e-3 if clipped > 0 else -math.inf
