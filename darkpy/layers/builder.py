"""What a layer is written against: the graph so far, and the list of stored arrays."""

from typing import NamedTuple

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Node, Value
from darkpy.graph.ops import Parameter, Shape
from darkpy.layers.heads.base import DetectionHead, Loss
from darkpy.vision.crop import Crop

FLAT_READERS = "connected", "conn", "softmax", "soft", "cost", "dropout", "detection", "route"


class Stored(NamedTuple):
    """A parameter's place in the weights file, and its first value: `mean` + U(-spread, spread)."""

    parameter: Parameter
    mean: float = 0.0
    spread: float = 0.0
    loaded: bool = True
    flipped: bool = False  # stored [inputs][outputs]
    flipped_in_2015: bool = False


class Layer(NamedTuple):
    section: Section
    kind: str
    output: Value
    head: DetectionHead | Loss | None


class Builder:
    def __init__(self, shape: Shape, declared: Shape, pjreddie: bool) -> None:
        self.input = Value(shape)
        self.declared = declared  # the cfg's own input shape
        self.pjreddie = pjreddie
        self.layers: list[Layer] = []
        self.nodes: list[Node] = []
        self.stored: list[Stored] = []
        self.crop: Crop | None = None
        self.unequal_routes: dict[int, str] = {}  # those that gave a flat vector, and from what
        self.untrainable: list[Exception] = []  # faults that matter only to training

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
        if index in self.unequal_routes and section.name not in FLAT_READERS:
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

    def emit(self, op: ops.Operation, *inputs: Value, shape: Shape | None = None) -> Value:
        """The output has the first input's shape unless told otherwise."""
        self.nodes.append(Node(op, inputs, Value(shape or inputs[0].shape), self.index))
        return self.nodes[-1].output

    def flatten(self, x: Value) -> Value:
        flat = Shape(x.shape.size)
        return x if x.shape == flat else self.emit(ops.Flatten(), x, shape=flat)

    def parameter(self, role: str, *shape: int) -> Parameter:
        return Parameter(self.index, role, shape)

    def refuse_training(self, section: Section, *keys: str) -> None:
        """For keys that darkpy cannot honour, but that leave inference alone."""
        for key in keys:
            if section.is_set(key):
                self.untrainable.append(
                    section.error(key, "darkpy cannot train with this; remove it")
                )
