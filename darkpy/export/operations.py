"""Each operation of a fused inference graph in ONNX's operators. Tensors are NCHW."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from darkpy.export.tensor import Tensor
from darkpy.graph import geometry, ops
from darkpy.graph.graph import Node
from darkpy.graph.ops import Array, Arrays, Shape
from darkpy.layers.heads.base import sigmoid
from darkpy.vision import crop


def _stair(x: Any) -> Any:
    whole, halves = np.floor(x), np.floor(x / 2)
    return halves + (x - whole) * (whole - 2 * halves)


CURVES: dict[str, Callable[[Any], Any]] = {
    "logistic": sigmoid,
    "probability": sigmoid,
    "sign": lambda x: np.where(x > 0, 1.0, -1.0),
    "loggy": lambda x: 2 * sigmoid(x) - 1,
    "tanh": lambda x: x.call("Tanh"),
    "ramp": lambda x: x.call("Relu") + 0.1 * x,
    "elu": lambda x: x.call("Elu"),
    "selu": lambda x: x.call("Selu", alpha=1.6732, gamma=1.0507),
    "plse": lambda x: 0.01 * x + 0.115 * x.clip(-4, 4) + 0.5,
    "hardtan": lambda x: x.clip(-1, 1),
    "lhtan": lambda x: 0.001 * x + 0.999 * x.clip(0, 1),
    "stair": _stair,
    "relu6": lambda x: x.clip(0, 6),
    "swish": lambda x: x * sigmoid(x),
    "mish": lambda x: x.call("Mish"),
    "hard_mish": lambda x: x * x.call("HardSigmoid", alpha=0.5, beta=1.0),
    "gelu": lambda x: x * sigmoid(x * (2 * 0.797885 + 2 * 0.035677 * x * x)),
}


def translate(node: Node, inputs: list[Any], arrays: Arrays, images: Tensor) -> Any:
    op, shape = node.op, node.output.shape
    if isinstance(op, ops.Learned):
        batch = images.call("Shape", end=1)
        repeats = np.concatenate([batch, [1, 1, 1]], axis=0)
        return images.tape.calls("Tile", 1, arrays[op.values][None], repeats)[0]
    x, source = inputs[0], node.inputs[0].shape
    match op:
        case ops.Convolution():
            return convolution(op, inputs, arrays, source, shape)
        case ops.Activation():
            return activate(x, op)
        case ops.MaxPool() | ops.SumPool():
            return pool(x, op, source, shape)
        case ops.Upsample(size, scale):
            scales = np.array([1, 1, *size], np.float32)
            modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            # OpenCV 5 needs even the default mode spelled out.
            return times(x.call("Resize", None, scales, mode="nearest", **modes), scale)
        case ops.Resample(rows, columns):
            turned = (x @ matrix(columns, source.width)).transpose(0, 1, 3, 2)
            return (turned @ matrix(rows, source.height)).transpose(0, 1, 3, 2)
        case ops.Concat():
            return np.concatenate(inputs, axis=1)
        case ops.Take(first, step):
            cuts = (slice(0, side * step, step) for side in shape[1:])
            return x[..., first : first + shape.channels, *cuts]
        case ops.Spread(step):
            return spread(x, step, source, shape)
        case ops.Flatten():
            return x.reshape(-1, *shape)
        case ops.Permute(view, order):
            return x.reshape(-1, *view).transpose(0, *(a + 1 for a in order)).reshape(-1, *shape)
        case ops.Add(alpha, beta):
            return times(x, alpha) + times(inputs[1], beta)
        case ops.Multiply():
            return x * inputs[1] + inputs[2] if inputs[2:] else x * inputs[1]
        case ops.MatrixProduct(transposed):
            pairs = zip(inputs, transposed, strict=True)
            a, b = (m.transpose(0, 1, 3, 2) if turned else m for m, turned in pairs)
            return a @ b
        case ops.ChannelMax(members, True):
            return x.reshape(-1, shape.channels, members, *shape[1:]).max(2)
        case ops.ChannelMax(members, False):
            return x.reshape(-1, members, *shape).max(1)
        case ops.Softmax(edges, temperature):
            return grouped_softmax(times(x, 1 / temperature), edges, shape)
        case ops.ChannelNorm("euclidean"):
            return x / np.maximum(np.sqrt(np.square(x).sum(1, keepdims=True)), 1e-30)
        case ops.ChannelNorm(kind):
            x = x - x.max(1, keepdims=True) if kind == "shifted" else x
            top = x.call("Relu" if kind == "rectified" else "Exp")
            return top / (top.sum(1, keepdims=True) + 1e-4)
        case ops.Lookup(values, low, high):
            at = (x.clip(low, high) - low) * ((len(values) - 1) / (high - low))
            knot = np.floor(at).call("Cast", to=TensorProto.INT64)
            tables = np.array(values), np.diff(values, append=values[-1])
            start, rise = (x.tape.calls("Gather", 1, table, knot)[0] for table in tables)
            return start + rise * (at - np.floor(at))
        case ops.Crop(adjust):
            left, top = map(int, crop.central(source[1:], shape[1:])[[2, 5]])
            window = x[..., top : top + shape.height, left : left + shape.width]
            return 2 * window - 1 if adjust else window
    raise NotImplementedError(type(op).__name__)


def times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def activate(x: Any, op: ops.Activation) -> Any:
    x = times(x, op.gain) + op.shift if op.shift else times(x, op.gain)
    if op.name == "power":
        return x**op.slope
    if op.name != "leaky":
        return CURVES[op.name](x)
    if op.slope in (0, 1):
        return x if op.slope else x.call("Relu")
    return x.call("LeakyRelu", alpha=op.slope)


def convolution(
    op: ops.Convolution, inputs: list[Tensor], arrays: Arrays, source: Shape, shape: Shape
) -> Any:
    weights, size = arrays[op.weights], op.weights.shape[2:]
    if op.binary:
        magnitude = np.abs(weights).mean((1, 2, 3), keepdims=True)
        weights = np.where(weights > 0, magnitude, -magnitude)
    window: dict[str, Any] = {"kernel_shape": size, "strides": op.stride}
    if op.transposed:
        return inputs[0].call("ConvTranspose", weights, pads=op.padding * 2, **window)
    unpooled = geometry.before_pool(op, shape)
    pads = geometry.padding(op, source, unpooled)
    window |= {"pads": pads, "dilations": [op.dilation] * 2, "group": op.groups}
    bias = [arrays[op.bias]] if op.bias else []
    y = activate(inputs[0].call("Conv", weights, *bias, **window), op.activation)
    if inputs[1:]:
        y = y * inputs[1] if op.multiplies else y + inputs[1]
    return pool(y, op.pool, unpooled, shape) if op.pool else y


def pool(x: Tensor, op: ops.MaxPool | ops.SumPool, source: Shape, shape: Shape) -> Any:
    if isinstance(op, ops.SumPool):
        window = {} if shape[1:] == (1, 1) else {"kernel_shape": op.size, "strides": op.size}
        means = x.call("AveragePool" if window else "GlobalAveragePool", **window)
        return times(means, round(op.scale * op.size[0] * op.size[1], 12))
    pads = list(geometry.padding(op, source, shape))
    if any(pad >= side for pad, side in zip(pads, op.size * 2, strict=True)):  # runtimes refuse
        x = x.call("Pad", [0, 0, *pads[:2], 0, 0, *pads[2:]], np.finfo(np.float32).min)
        pads = [0] * 4
    return x.call("MaxPool", kernel_shape=op.size, strides=op.stride, pads=pads)


def matrix(taps: ops.Taps, inputs: int) -> Array:
    """[inputs, outputs]."""
    weights = np.zeros((inputs, len(taps)), np.float32)
    for output, pairs in enumerate(taps):
        for index, weight in pairs:
            weights[index, output] += weight
    return weights


def spread(x: Tensor, step: int, source: Shape, shape: Shape) -> Tensor:
    if step > 1:
        ones = np.ones((source.channels, 1, 1, 1))
        x = x.call("ConvTranspose", ones, group=source.channels, strides=[step] * 2)
    filled = source.channels, *((side - 1) * step + 1 for side in source[1:])
    return x.call(
        "Pad", [0] * 5 + [whole - part for whole, part in zip(shape, filled, strict=True)]
    )


def grouped_softmax(x: Tensor, edges: tuple[int, ...], shape: Shape) -> Any:
    sizes = np.diff(edges)
    if (sizes == sizes[0]).all():
        groups = x.reshape(-1, len(sizes), int(sizes[0]), shape.height * shape.width)
        return groups.call("Softmax", axis=2).reshape(-1, *shape)
    group, firsts = np.repeat(np.arange(len(sizes)), sizes), np.array(edges[:-1])
    x = x.transpose(1, 0, 2, 3)
    peaks = x.take(firsts).call("ScatterND", group[:, None], x, reduction="max")
    powers = np.exp(x - peaks.take(group))
    sums = (peaks * 0).call("ScatterND", group[:, None], powers, reduction="add")
    return (powers / sums.take(group)).transpose(1, 0, 2, 3)
