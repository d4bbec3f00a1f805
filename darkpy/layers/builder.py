"""What a layer is written against: the graph so far, and the list of stored arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from darkpy import limits
from darkpy.errors import LimitError
from darkpy.formats.cfg import Section
from darkpy.formats.tree import Tree
from darkpy.graph import ops
from darkpy.graph.graph import Node, Value
from darkpy.graph.ops import Arrays, Parameter, Shape
from darkpy.layers.heads.base import DetectionHead, Loss
from darkpy.vision.crop import Crop

FLAT_READERS = "connected conn softmax soft cost dropout detection route rnn gru lstm"


class Stored(NamedTuple):
    """A parameter's place in the weights file, and its first value: `mean` + U(-spread, spread)."""

    parameter: Parameter
    mean: float = 0.0
    spread: float = 0.0
    rows: range | None = None  # the part of the first axis that lies at this place
    loaded: bool = True
    saved: bool = True
    most_loaded: int = 0  # rows, if the file holds only the first
    flipped: bool = False  # stored [inputs][outputs]
    flipped_in_2015: bool = False
    alexeyab_only: bool = False  # pjreddie's files lack it


class Layer(NamedTuple):
    section: Section
    kind: str
    output: Value
    head: DetectionHead | Loss | None


class Builder:
    def __init__(self, shape: Shape, declared: Shape, pjreddie: bool, time_steps: int) -> None:
        self.input = Value(shape)
        self.declared = declared  # the cfg's own input shape
        self.pjreddie, self.time_steps = pjreddie, time_steps
        self.layers: list[Layer] = []
        self.nodes: list[Node] = []
        self.stored: list[Stored] = []
        self.pjreddie_orders: dict[int, list[Stored]] = {}  # of the layers where his differs
        self.constants: Arrays = {}
        self.blocks: dict[int, Any] = {}  # each [convolutional]'s `Block`, for others to share
        self.extras: dict[tuple[str, int], Value] = {}  # outputs that only inference has, by layer
        self.tree: Tree | None = None  # of a [softmax]
        self.crop: Crop | None = None
        self.unequal_routes: dict[int, str] = {}  # those that gave a flat vector, and from what
        self.untrainable: list[Exception] = []  # faults that matter only to training
        self._table_entries = 0

    @property
    def index(self) -> int:
        return len(self.layers)

    def previous(self, section: Section) -> Value:
        return self.source(section, None, -1) if self.layers else self.input

    def source(self, section: Section, key: str | None, reference: int) -> Value:
        """A layer's output. A negative reference counts back from the current layer."""
        index = reference + self.index if reference < 0 else reference
        if not 0 <= index < self.index:
            raise section.error(
                key, f"layer {self.index} can only use layers 0 to {self.index - 1}"
            )
        layer = self.layers[index]
        if isinstance(layer.head, DetectionHead):
            raise section.error(
                key,
                f"layer {index} is a [{layer.kind}] head, which feeds no other layer; "
                "route from an earlier one",
            )
        if index in self.unequal_routes and section.name not in FLAT_READERS.split():
            cause = (
                f"joins maps of different sizes ({self.unequal_routes[index]}); "
                "most networks need a width and height that are multiples of 32"
            )
            raise layer.section.error("layers", cause)
        return layer.output

    def sources(self, section: Section, key: str) -> list[Value]:
        references = section.integers(key, low=-(2**31))
        if not references:
            raise section.error(None, f"add {key}= with the layers to use")
        return [self.source(section, key, reference) for reference in references]

    def emit(
        self,
        op: ops.Operation,
        *inputs: Value,
        shape: Shape | None = None,
        dtype: DTypeLike = np.float32,
    ) -> Value:
        """The output has the first input's shape unless told otherwise."""
        self.nodes.append(Node(op, inputs, Value(shape or inputs[0].shape, dtype), self.index))
        return self.nodes[-1].output

    def count_table(self, entries: int) -> None:
        """Call it before listing anything for each row, column or channel, which takes long."""
        self._table_entries += entries
        if self._table_entries > limits.TABLE_ENTRIES:
            raise LimitError(
                f"the layers so far have {self._table_entries:,} positions in their windows or "
                f"groups, and the limit is {limits.TABLE_ENTRIES:,}; "
                "check width, height and filters"
            )

    def flatten(self, x: Value) -> Value:
        flat = Shape(x.shape.size)
        return x if x.shape == flat else self.emit(ops.Flatten(), x, shape=flat)

    def permute(
        self, x: Value, view: tuple[int, ...], order: tuple[int, ...], *shape: int
    ) -> Value:
        return self.emit(ops.Permute(view, order), x, shape=Shape(*shape))

    def take(self, x: Value, shape: Shape, first_channel: int = 0, step: int = 1) -> Value:
        return x if shape == x.shape else self.emit(ops.Take(first_channel, step), x, shape=shape)

    def split(self, x: Value, count: int) -> list[Value]:
        """Equal runs of channels."""
        shape = x.shape._replace(channels=x.shape.channels // count)
        return [self.take(x, shape, part * shape.channels) for part in range(count)]

    def concat(self, *parts: Value) -> Value:
        shape = parts[0].shape._replace(channels=sum(part.shape.channels for part in parts))
        return self.emit(ops.Concat(), *parts, shape=shape) if parts[1:] else parts[0]

    def resample(self, x: Value, rows: ops.Taps, columns: ops.Taps) -> Value:
        shape = Shape(x.shape.channels, len(rows), len(columns))
        return self.emit(ops.Resample(rows, columns), x, shape=shape)

    def mix_channels(self, x: Value, matrix: ArrayLike) -> Value:
        """By a fixed [outputs, channels] matrix."""
        weights = self.constant("constant", np.asarray(matrix)[:, :, None, None])
        shape = x.shape._replace(channels=weights.shape[0])
        return self.emit(ops.Convolution(weights, bias=None), x, shape=shape)

    def learned(self, role: str, shape: Shape, mean: float = 0, spread: float = 0) -> Value:
        parameter = self.parameter(role, *shape, block="map")
        self.stored.append(Stored(parameter, mean, spread))
        return self.emit(ops.Learned(parameter), shape=shape)

    def parameter(self, role: str, *shape: int, block: str = "") -> Parameter:
        return Parameter(self.index, role, shape, block)

    def constant(self, role: str, values: ArrayLike) -> Parameter:
        array = np.asarray(values, np.float32)
        parameter = self.parameter(role, *array.shape, block=str(len(self.constants)))
        self.constants[parameter] = array
        return parameter

    def refuse_training(self, section: Section, *keys: str) -> None:
        """For keys that darkpy cannot honour, but that leave inference alone."""
        for key in keys:
            if section.is_set(key):
                self.untrainable.append(
                    section.error(key, "darkpy cannot train with this; remove it")
                )
