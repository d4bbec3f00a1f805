"""Each operation gives its exact result, which is then rounded to its layer's format.

docs/openvx.md states the arithmetic in full.
"""

import logging
import math
from dataclasses import replace

import numpy as np

from darkpy.backends.interface import Backend, EngineOptions
from darkpy.backends.openvx.arithmetic import LONGEST_SUM, Format, fitting_position
from darkpy.backends.openvx.engine import PlainInference
from darkpy.backends.openvx.settings import Settings, read_settings
from darkpy.errors import DarkpyError, LimitError
from darkpy.graph import ops, reference
from darkpy.graph.graph import Graph, Node, Value, applies
from darkpy.graph.ops import Array, Arrays, Parameter
from darkpy.graph.reference import Doubles

# Other results are first rounded this far below their last place. Otherwise float64's own error
# would decide whether nine ninths are 1 or just less.
GUARD_BITS = 30

log = logging.getLogger("darkpy")


class OpenVxBackend(Backend):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self.settings = read_settings(options.device, options.precision)

    def inference(self, graph: Graph, arrays: Arrays) -> FixedPointInference:
        return FixedPointInference(graph, arrays, self.settings)


class FixedPointInference(PlainInference):
    """Its arrays hold what the integers stand for, so every value is one that its format has."""

    def __init__(self, graph: Graph, arrays: Arrays, settings: Settings) -> None:
        self.settings = settings
        super().__init__(graph, arrays)
        self.overflowed: set[int] = set()  # the layers that have, in any run
        self._warned = False
        self._weights_positions: dict[Parameter, int] = {}
        for op in {node.op for node in self.graph.nodes_of(ops.Convolution)}:
            if op.weights not in self._weights_positions:  # layers may share them
                self._load_weights(op)

    def _adopt(self, graph: Graph) -> None:
        super()._adopt(graph)
        settings, nodes = self.settings, self.graph.nodes
        first, by_layer = settings.position, {node.layer: settings.position for node in nodes}
        if settings.positions:
            if odd := by_layer.keys() ^ settings.positions.layers.keys():
                raise DarkpyError(
                    f"the positions are for another network: the two differ at layer {min(odd)}"
                )
            first, by_layer = settings.positions.input, settings.positions.layers
        self._formats: dict[Value, Format] = {
            self.graph.input: Format(settings.bits, first),
            **{node.output: Format(settings.bits, by_layer[node.layer]) for node in nodes},
        }
        self._unrounded = _inner_curves(self.graph)
        self._unrounded |= {node.output for node in self.graph.nodes_of(ops.MaxIndex)}

    def _load_weights(self, op: ops.Convolution) -> None:
        weights, bits = self.arrays[op.weights], self.settings.bits
        if math.prod(weights.shape[1:]) > LONGEST_SUM:
            raise LimitError(f"layer {op.weights.layer} sums more than {LONGEST_SUM:,} products")
        weights = reference.binarised(weights) if op.binary else weights
        position = self.settings.weights
        if position is None:
            position = fitting_position(float(abs(weights).max()), bits)
        self._weights_positions[op.weights] = position
        self.arrays[op.weights] = self._loaded(weights, Format(bits, position), op.weights.layer)

    def take_in(self, images: Array) -> Doubles:
        return self._formats[self.graph.input].loaded(images)

    def forward(self, images: Array, time_steps: int = 1) -> list[Array]:
        outputs = super().forward(images, time_steps)
        if self.overflowed and not self._warned:
            self._warned = True
            layers = ", ".join(map(str, sorted(self.overflowed)))
            log.warning("Fixed point overflows in these layers: %s", layers)
        return outputs

    def compute(self, node: Node, inputs: list[Doubles]) -> Doubles:
        if node.output in self._unrounded:
            return super().compute(node, inputs)
        result_format = self._formats[node.output]
        if applies(node, ops.Convolution):
            exact = self._convolve(node, inputs[0])
        elif isinstance(node.op, ops.MatrixProduct):
            position = sum(self._formats[value].position for value in node.inputs)
            accumulator = Format(self.settings.accumulator, position)
            exact = self._confined(super().compute(node, inputs), accumulator, node.layer)
        else:
            exact = super().compute(node, inputs)
            exact = np.where(np.isnan(exact), 0, exact)  # such as a vector of zeros over its length
            guarded = result_format._replace(position=result_format.position + GUARD_BITS)
            exact = guarded.rounded(exact, "nearest")
        rounded = result_format.rounded(exact, self.settings.rounding)
        return self._confined(rounded, result_format, node.layer)

    def _convolve(self, node: Node[ops.Convolution], x: Doubles) -> Doubles:
        """What the accumulator holds at the end."""
        op, settings = node.op, self.settings
        position = self._formats[node.inputs[0]].position + self._weights_positions[op.weights]
        accumulator = Format(settings.accumulator, position)
        arrays = {op.weights: self.arrays[op.weights]}
        if op.bias:
            bias = self.arrays[op.bias]
            if settings.biases is not None:
                bias = self._loaded(bias, Format(settings.bits, settings.biases), node.layer)
            arrays[op.bias] = self._loaded(bias, accumulator, node.layer)
        sums = reference.convolution(replace(op, binary=False), x, arrays, node.output.shape)
        return self._confined(sums, accumulator, node.layer)

    def _loaded(self, values: Doubles, into: Format, layer: int) -> Doubles:
        if not into.holds(into.rounded(values, "nearest")):
            self.overflowed.add(layer)
        return into.loaded(values)

    def _confined(self, values: Doubles, into: Format, layer: int) -> Doubles:
        if into.holds(values):
            return values
        self.overflowed.add(layer)
        return into.confined(values, self.settings.overflow)


def _inner_curves(graph: Graph) -> set[Value]:
    """The values between two activations of one layer, which a device joins into one table.

    [conv_lstm] limits its cell so: it divides, clips to 1 and multiplies again.
    """
    activations, readers = graph.nodes_of(ops.Activation), graph.readers()
    results = {(node.layer, node.output) for node in activations if readers[node.output] == 1}
    return {node.inputs[0] for node in activations if (node.layer, node.inputs[0]) in results}
