"""Every operation in plain float64 NumPy, on NCHW arrays. This is what backends must compute.

It takes a graph from before any fusion. The tests hold the other backends to it, and the OpenVX
backend rounds its results.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node, Value
from darkpy.graph.ops import Pair, Parameter, Shape

Doubles = NDArray[np.float64]
Parameters = Mapping[Parameter, Doubles]
States = dict[tuple[int, str], Doubles]  # what each `Carry` was last given, by layer and name


def sigmoid(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2


CURVES: dict[str, Callable[[Doubles], Any]] = {
    "logistic": sigmoid,
    "probability": sigmoid,
    "sign": lambda x: np.where(x > 0, 1.0, -1.0),
    "loggy": lambda x: 2 * sigmoid(x) - 1,
    "tanh": np.tanh,
    "ramp": lambda x: np.maximum(x, 0) + 0.1 * x,
    "elu": lambda x: np.where(x >= 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507 * np.where(x >= 0, x, 1.6732 * np.expm1(x)),
    "plse": lambda x: np.select([x < -4, x > 4], [0.01 * (x + 4), 0.01 * (x - 4) + 1], x / 8 + 0.5),
    "hardtan": lambda x: np.clip(x, -1, 1),
    "lhtan": lambda x: np.select([x < 0, x > 1], [0.001 * x, 1 + 0.001 * (x - 1)], x),
    "stair": lambda x: np.floor(x / 2) + (x - np.floor(x)) * (np.floor(x) % 2),
    "relu6": lambda x: np.clip(x, 0, 6),
    "swish": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard_mish": lambda x: np.select([x > 0, x > -2], [x, x * x / 2 + x], 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(0.797885 * x + 0.035677 * x**3)),
}


def taps(
    x: Doubles, size: Pair, stride: Pair, dilation: int, before: Pair, shape: Shape, fill: float
) -> Iterator[tuple[int, int, Doubles]]:
    """For each (i, j) of a window, the value under it at every output position."""
    after = [size[axis] * dilation + stride[axis] * shape[1 + axis] for axis in range(2)]
    lacking = [max(0, after[axis] - x.shape[2 + axis]) for axis in range(2)]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, lacking, strict=True)], constant_values=fill)
    for i, j in np.ndindex(*size):
        moved = padded[:, :, i * dilation :: stride[0], j * dilation :: stride[1]]
        yield i, j, moved[:, :, : shape.height, : shape.width]


def binarised(weights: Doubles) -> Doubles:
    return np.asarray(np.where(weights > 0, 1, -1) * abs(weights).mean((1, 2, 3), keepdims=True))


def convolution(op: ops.Convolution, x: Doubles, arrays: Parameters, shape: Shape) -> Doubles:
    weights = binarised(arrays[op.weights]) if op.binary else arrays[op.weights]
    size = weights.shape[2], weights.shape[3]
    if op.transposed:
        (top, left), (rows, columns) = op.padding, op.stride
        y = np.zeros((len(x), shape.channels, shape.height + 2 * top, shape.width + 2 * left))
        for i, j in np.ndindex(*size):
            part = np.einsum("nchw,cf->nfhw", x, weights[..., i, j])
            y[:, :, i::rows, j::columns][:, :, : x.shape[2], : x.shape[3]] += part
        return y[:, :, top : top + shape.height, left : left + shape.width]
    grouped = weights.reshape(op.groups, -1, *weights.shape[1:])
    y = np.zeros((len(x), *shape))
    for i, j, tap in taps(x, size, op.stride, op.dilation, op.padding, shape, 0):
        channels = tap.reshape(len(x), op.groups, weights.shape[1], -1)
        y += (grouped[..., i, j] @ channels).reshape(y.shape)
    return y + arrays[op.bias][:, None, None] if op.bias else y


def batch_norm(op: ops.BatchNorm, x: Doubles, arrays: Parameters, training: bool) -> Any:
    scales, biases, mean, variance = (
        arrays[parameter][:, None, None] for parameter in op.parameters
    )
    if training:
        mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * scales + biases


def matrix_of(taps_of_outputs: ops.Taps, inputs: int) -> Doubles:
    matrix = np.zeros((len(taps_of_outputs), inputs))
    for row, entries in zip(matrix, taps_of_outputs, strict=True):
        for index, weight in entries:
            row[index] += weight
    return matrix


def pool_windows(op: ops.MaxPool, x: Doubles, shape: Shape) -> Doubles:
    """The values in each output's window, along a new first axis."""
    return np.stack([tap for *_, tap in taps(x, op.size, op.stride, 1, op.padding, shape, -np.inf)])


def first_maxima(op: ops.MaxPool, x: Doubles, shape: Shape) -> Doubles:
    indices = np.arange(x[0, 0].size, dtype=np.float64).reshape(1, 1, *x.shape[2:])
    first = pool_windows(op, x, shape).argmax(0, keepdims=True)
    return np.asarray(np.take_along_axis(pool_windows(op, indices, shape), first, 0)[0])


def softmax(x: Doubles) -> Any:
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def apply(node: Node, inputs: list[Doubles], arrays: Parameters, training: bool = False) -> Doubles:
    """A node with no inputs of its own is given an array of zeros, for its number of images."""
    return np.asarray(_result(node.op, node.output.shape, inputs, arrays, training))


def _result(
    op: ops.Operation, shape: Shape, inputs: list[Doubles], arrays: Parameters, training: bool
) -> Any:
    x = inputs[0]
    match op:
        case ops.Convolution():
            return convolution(op, x, arrays, shape)
        case ops.BatchNorm():
            return batch_norm(op, x, arrays, training)
        case ops.Activation("power", exponent, gain, shift):
            return (gain * x + shift) ** exponent
        case ops.Activation(name, slope, gain, shift):
            x = gain * x + shift
            return np.where(x > 0, x, slope * x) if name == "leaky" else CURVES[name](x)
        case ops.Lookup(values, low, high):
            return np.interp(x, np.linspace(low, high, len(values)), values)
        case ops.Resample(rows, columns):
            return matrix_of(rows, x.shape[2]) @ x @ matrix_of(columns, x.shape[3]).T
        case ops.Permute(view, order):
            return np.stack([image.reshape(view).transpose(order).reshape(shape) for image in x])
        case ops.MatrixProduct((turn_a, turn_b)):
            return (x.mT if turn_a else x) @ (inputs[1].mT if turn_b else inputs[1])
        case ops.Learned(parameter):
            return np.stack([arrays[parameter]] * len(x))
        case ops.Detach() | ops.Carry():
            return x
        case ops.Dropout() if not training:
            return x
        case ops.MaxPool():
            return pool_windows(op, x, shape).max(0)
        case ops.MaxIndex(pool):
            return first_maxima(pool, x, shape)
        case ops.SumPool((height, width), scale):
            return scale * x.reshape(len(x), *shape[:2], height, shape.width, width).sum((3, 5))
        case ops.Upsample((height, width), scale):
            return scale * x.repeat(height, 2).repeat(width, 3)
        case ops.Concat():
            return np.concatenate(inputs, axis=1)
        case ops.Take(first, step):
            return x[:, first:, ::step, ::step][:, : shape.channels, : shape.height, : shape.width]
        case ops.Spread(step):
            y = np.zeros((len(x), *shape))
            y[:, :, ::step, ::step][:, : x.shape[1], : x.shape[2], : x.shape[3]] = x
            return y
        case ops.Flatten():
            return x.reshape(len(x), *shape)
        case ops.Add(alpha, beta):
            return alpha * x + beta * inputs[1]
        case ops.Multiply():
            return x * inputs[1]
        case ops.Softmax(edges, temperature):
            groups = np.split(x / temperature, edges[1:-1], axis=1)
            return np.concatenate([softmax(group) for group in groups], axis=1)
        case ops.ChannelMax(members, True):
            return x.reshape(len(x), -1, members, *shape[1:]).max(2)
        case ops.ChannelMax(members, False):
            return x.reshape(len(x), members, *shape).max(1)
        case ops.ChannelNorm("euclidean"):
            return x / np.linalg.norm(x, axis=1, keepdims=True)
        case ops.ChannelNorm(kind):
            shifted = x - x.max(1, keepdims=True) * (kind == "shifted")
            parts = np.maximum(x, 0) if kind == "rectified" else np.exp(shifted)
            return parts / (1e-4 + parts.sum(1, keepdims=True))
        case ops.Crop(adjust):
            top, left = (x.shape[2] - shape.height) // 2, (x.shape[3] - shape.width) // 2
            window = x[:, :, top : top + shape.height, left : left + shape.width]
            return 2 * window - 1 if adjust else window
    raise NotImplementedError(op)


def evaluate(
    graph: Graph,
    x: Doubles,
    compute: Callable[[Node, list[Doubles]], Doubles],
    time_steps: int = 1,
    states: States | None = None,
) -> list[Doubles]:
    """Call `compute`, which is like `apply`, for each node and time step. It updates `states`."""
    states = {} if states is None else states
    values = {graph.input: x}
    for nodes in graph.segments():
        steps = time_steps if isinstance(nodes[0].op, ops.Delay) else 1
        count = len(x) // steps
        history: list[dict[Value, Doubles]] = []
        for step in range(steps):
            now = {value: array[step * count :][:count] for value, array in values.items()}
            for node in nodes:
                inputs = [now[value] for value in node.inputs]
                inputs = inputs or [np.zeros((count, *node.output.shape))]
                if isinstance(node.op, ops.Delay):
                    now[node.output] = states.get((node.layer, node.op.name), inputs[0])
                else:
                    now[node.output] = compute(node, inputs)
            for node in nodes:
                if isinstance(node.op, ops.Carry):
                    states[node.layer, node.op.name] = now[node.output]
            history.append(now)
        for node in nodes:
            parts = [now[node.output] for now in history]
            values[node.output] = np.concatenate(parts) if steps > 1 else parts[0]
    return [values[value] for value in graph.outputs]


def forward(
    graph: Graph,
    arrays: Mapping[Parameter, NDArray[Any]],
    x: NDArray[Any],
    training: bool = False,
    time_steps: int = 1,
) -> list[Doubles]:
    doubles = {parameter: np.asarray(array, np.float64) for parameter, array in arrays.items()}
    compute = functools.partial(apply, arrays=doubles, training=training)
    return evaluate(graph, x.astype(np.float64), compute, time_steps)
