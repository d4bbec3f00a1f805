"""Find each layer's position, from the largest value that it computes on sample images."""

from darkpy.backends.interface import Backend, EngineOptions
from darkpy.backends.openvx.arithmetic import fitting_position
from darkpy.backends.openvx.engine import PlainInference, require_finite
from darkpy.backends.openvx.settings import Positions, value_bits
from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node
from darkpy.graph.ops import Array, Arrays
from darkpy.graph.reference import Doubles


class Calibration(Backend):
    """Runs a model in floating point. Run images through it, then ask for `positions`."""

    def __init__(self, precision: str) -> None:
        super().__init__(EngineOptions("openvx", precision, threads=1))
        self.bits = value_bits(precision)

    def inference(self, graph: Graph, arrays: Arrays) -> PeakRecorder:
        self._recorder = PeakRecorder(graph, arrays)
        return self._recorder

    def positions(self) -> Positions:
        peaks = self._recorder.layer_peaks
        layers = {layer: fitting_position(peak, self.bits) for layer, peak in peaks.items()}
        return Positions(self.bits, fitting_position(self._recorder.input_peak, self.bits), layers)


class PeakRecorder(PlainInference):
    def __init__(self, graph: Graph, arrays: Arrays) -> None:
        super().__init__(graph, arrays)
        self.input_peak = 0.0
        self.layer_peaks = {node.layer: 0.0 for node in self.graph.nodes}

    def take_in(self, images: Array) -> Doubles:
        self.input_peak = max(self.input_peak, float(abs(images).max()))
        return super().take_in(images)

    def compute(self, node: Node, inputs: list[Doubles]) -> Doubles:
        result = super().compute(node, inputs)
        require_finite(result, f"layer {node.layer}'s results")
        if not isinstance(node.op, ops.MaxIndex):
            peak = float(abs(result).max())
            self.layer_peaks[node.layer] = max(self.layer_peaks[node.layer], peak)
        return result
