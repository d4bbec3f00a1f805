"""What [region] and [yolo] share: a grid of cells, each predicting a box for each anchor."""

import math

import numpy as np
from numpy.typing import NDArray

from darkpy.formats.cfg import Section
from darkpy.formats.tree import read_map
from darkpy.graph.ops import Array
from darkpy.jit.cache import Kernel
from darkpy.layers.builder import Builder
from darkpy.layers.heads.base import DetectionHead, Slots, cell_corners, cells_of, sigmoid

ANCHORS_TAKING = Kernel("darkpy.layers.heads.kernels.yolo", "anchors_taking")
# Nearly every cell is empty. Starting there spares short runs their first hundreds of iterations.
OBJECTNESS_BIAS = -4.0
LARGEST_EXPONENT = 20  # keeps a wild prediction's size finite


class AnchoredHead(DetectionHead):
    activated = False  # the layer before has applied the sigmoid
    corner = 0  # -1 or 1 if a slot locates its box's top left or bottom right corner
    similarity = 1.0, 0.0  # iou_thresh and its kind: when an anchor besides the best takes a box

    def __init__(self, section: Section, net: Builder) -> None:
        super().__init__(section, classes=20)
        self.class_map = read_map(section, self.classes)
        count = section.integer("num", 1, 1, 1 << 12)
        anchors = section.numbers("anchors", low=1e-30) or [0.5] * (2 * count)
        if len(anchors) < 2 * count:
            raise section.error(
                "anchors",
                f"num={count} needs {2 * count} numbers, not {len(anchors)}; is a comma missing?",
            )
        self.anchors = np.array(anchors[: 2 * count], np.float32).reshape(count, 2)
        self.mask = np.arange(count)  # the anchors that this head uses
        self.grid = np.array(net.previous(section).shape[:0:-1], np.float32)  # (columns, rows)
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

    def every(self, raw: Array) -> Slots:
        count = math.prod(raw.shape[1:]) // self.slot_size
        return Slots(raw.reshape(-1, count, self.slot_size), np.arange(count))

    def likely(self, raw: Array, threshold: float) -> Slots:
        values = raw.reshape(-1, self.slot_size)
        places = np.flatnonzero(values[:, self.box_values] > self.objectness_floor(threshold))
        return Slots(values[places], places)

    def objectness_floor(self, threshold: float) -> float:
        """A slot whose raw objectness is not above this cannot score above `threshold`."""
        return threshold if self.activated else logit_below(threshold)

    def places_for(self, truth: Array) -> NDArray[np.int64]:
        taken = np.zeros((len(truth), len(self.mask)), np.int64)
        ANCHORS_TAKING(taken, truth, self.anchors, self.mask, *self.similarity)
        points = truth[:, :2] + truth[:, 2:4] * (self.corner / 2)
        cells = cells_of(points, *map(int, self.grid))
        return np.where(taken, cells[:, None] * len(self.mask) + np.arange(len(self.mask)), -1)

    def squash(self, values: Array) -> Array:
        return values if self.activated else sigmoid(values)

    def objectness(self, values: Array) -> Array:
        return self.squash(values[..., self.box_values : self.box_values + 1])

    def place(self, offsets: Array, growth: Array, places: NDArray[np.int64]) -> Array:
        """Boxes from offsets within their cells, and sizes as multiples of their anchors."""
        cells, anchor = np.divmod(places, len(self.mask))
        centres = (offsets + cell_corners(cells, int(self.grid[0]))) / self.grid
        sizes = growth * self.anchors[self.mask[anchor]]
        centres = centres - sizes * (self.corner / 2) if self.corner else centres
        return np.concatenate([centres, sizes], axis=-1)


def exponential(logarithms: Array) -> Array:
    sizes: Array = np.exp(np.minimum(logarithms, LARGEST_EXPONENT))
    return sizes


def logit_below(probability: float) -> float:
    """A little under the input at which the sigmoid gives `probability`."""
    clipped = min(probability, 1 - 1e-6)
    return math.log(clipped / (1 - clipped)) - 1e-3 if clipped > 0 else -math.inf
