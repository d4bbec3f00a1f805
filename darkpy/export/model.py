"""Put a network, its heads and its metadata into an ONNX file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from darkpy import __version__, limits
from darkpy.arguments import Names, Size, check_thresholds, read_model
from darkpy.errors import DarkpyError, LimitError, extra, needing
from darkpy.formats.files import PathLike, make_folder, replacing
from darkpy.graph import ops, passes
from darkpy.graph.ops import Arrays
from darkpy.layers.network import Network
from darkpy.vision.boxes import to_corners

with needing("export", extra("onnx")):
    import onnx

from darkpy.export import operations, suppression
from darkpy.export.tensor import Tape, Tensor

HEADS = "raw", "boxes", "nms"
OPSET, IR_VERSION = 18, 8
Shapes = dict[str, list[int | str]]


def export_onnx(
    cfg: PathLike | None, weights: PathLike | None, out: PathLike, heads: str = "raw",
    names: Names | None = None, size: Size | None = None, thresh: float = 0.25, nms: float = 0.45,
    lineage: str | None = None,
) -> Shapes:  # fmt: skip
    """Write `out`, and return its outputs' shapes by name. `thresh` and `nms` are for "nms"."""
    if heads not in HEADS:
        raise DarkpyError(f"heads is one of {', '.join(HEADS)}, not {heads!r}")
    if Path(out).suffix.lower() != ".onnx":  # which also keeps it from replacing a source
        raise DarkpyError(f"{out}: the name must end in .onnx")
    check_thresholds(thresh, nms)
    network, arrays, class_names = read_model(cfg, weights, names, size, lineage)
    if heads != "raw" and not network.heads:
        raise DarkpyError(f"{network.path} has no detection head, so it exports only as raw")
    if 4 * sum(array.size for array in arrays.values()) > limits.ONNX_BYTES:
        most = limits.describe_bytes(limits.ONNX_BYTES)
        raise LimitError(f"{network.path}: its weights are larger than an ONNX file's {most}")
    writer = Writer(network)
    maps = writer.layers(arrays)
    if heads == "raw":
        for number, tensor in enumerate(maps):
            name = f"head{number}" if network.heads else "output"
            writer.output(name, tensor, "batch", *tensor.shape[1:])
    else:
        writer.detections(maps, (thresh, nms) if heads == "nms" else None)
    settings = {"thresh": thresh, "nms": nms} if heads == "nms" else {}
    metadata = {"names": class_names, "heads": heads, "preprocessing": preprocessing(network)}
    make_folder(Path(out).parent)
    with replacing(Path(out)) as file:
        file.write(writer.finish(metadata | settings).SerializeToString())
    return writer.outputs


def preprocessing(network: Network) -> dict[str, Any]:
    width, height = network.size
    whole = "stretch" if network.heads else "centre_crop"
    return {
        "width": width,
        "height": height,
        "channels": {1: "grey", 3: "RGB"}.get(network.graph.input.shape.channels),
        "scale": 1 / 255,
        "fit": "letterbox" if network.letterbox else whole,
        "padding": 0.5,
    }


class Writer:
    def __init__(self, network: Network) -> None:
        self.network, self.tape = network, Tape()
        self.inputs: Shapes = {}
        self.outputs: Shapes = {}
        self._states: list[tuple[str, Tensor]] = []

    def input(self, name: str, shape: ops.Shape) -> Tensor:
        self.inputs[name] = ["batch", *shape]
        return Tensor(self.tape, name, (-1, *shape))

    def output(self, name: str, tensor: Any, *shape: int | str) -> None:
        self.tape.name(tensor, name)
        self.outputs[name] = list(shape)

    def layers(self, arrays: Arrays) -> list[Tensor]:
        """A recurrent network takes one time step, and its states go in and out."""
        passes.fold_batch_norm(self.network.graph.nodes, arrays)
        graph = passes.for_export(self.network.graph)
        images = self.input("images", graph.input.shape)
        tensors = {graph.input: images}
        for node in graph.nodes:
            inputs, layer = (
                [tensors[value] for value in node.inputs],
                self.network.layers[node.layer],
            )
            self.tape.scope = f"{layer.kind}{node.layer}"
            if isinstance(node.op, ops.Delay):
                result = self.input(f"state{node.layer}_{node.op.name}", node.output.shape)
            elif isinstance(node.op, ops.Carry):
                result = inputs[0]
                self._states.append((f"next_state{node.layer}_{node.op.name}", result))
            else:
                result = operations.translate(node, inputs, arrays, images)
            tensors[node.output] = Tensor(self.tape, result.name, (-1, *node.output.shape))
        return [tensors[value] for value in graph.outputs]

    def detections(self, maps: list[Any], thresholds: tuple[float, float] | None) -> None:
        network, parts, count = self.network, [], 0
        for head, raw in zip(network.heads, maps, strict=True):
            if head.tree:
                raise head.section.error("tree", "cannot be decoded in ONNX; use --heads raw")
            self.tape.scope = head.section.name
            slots = head.every(raw.transpose(0, 2, 3, 1))
            parts.append((head.boxes(slots), head.scores(slots.values)))
            count += len(slots.places)
        boxes: Any
        scores: Any
        boxes, scores = (np.concatenate(list(kind), axis=1) for kind in zip(*parts, strict=True))
        if network.crop:
            left, top, *extent = network.window
            boxes = boxes * np.array(extent * 2) + np.array([left, top, 0, 0])
        pixels = np.array(network.size * 2, np.float32)
        if not thresholds:
            self.output("boxes", to_corners(boxes) * pixels, "batch", count, 4)
            self.output("scores", scores, "batch", count, network.classes)
            return
        self.tape.scope, scores = "nms", scores.transpose(0, 2, 1)
        if (exponent := network.heads[-1].nms_exponent) and thresholds[1]:
            rows = suppression.by_diou(
                boxes, scores, (network.classes, count), *thresholds, exponent
            )
        else:
            rows = suppression.by_iou(boxes, scores, *thresholds)
        kept: Any = suppression.boxes_at(boxes, rows)
        numbers = rows.call("Cast", to=onnx.TensorProto.FLOAT)
        confidence = scores.call("GatherND", rows).reshape(-1, 1)
        columns: Any = [numbers[..., :1], to_corners(kept) * pixels, confidence, numbers[..., 1:2]]
        self.output("detections", np.concatenate(columns, axis=1), "count", 7)

    def finish(self, metadata: dict[str, Any]) -> onnx.ModelProto:
        for name, tensor in self._states:
            self.output(name, tensor, "batch", *tensor.shape[1:])
        inputs, outputs = (
            [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in p.items()]
            for p in (self.inputs, self.outputs)
        )
        nodes, constants = self.tape.nodes, self.tape.constants
        model = onnx.helper.make_model(
            onnx.helper.make_graph(nodes, "darknet", inputs, outputs, constants),
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="darkpy",
            producer_version=__version__,
        )
        onnx.helper.set_model_props(model, {k: json.dumps(v) for k, v in metadata.items()})
        return model
