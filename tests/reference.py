"""Every operation in plain float64 NumPy, on NCHW arrays. This is what backends must compute."""

import numpy as np

from darkpy.graph import ops


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


CURVES = {
    "logistic": sigmoid,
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


def taps(x, size, stride, dilation, before, shape, fill):
    """For each (i, j) of a window, the value under it at every output position."""
    after = [size[a] * dilation + stride[a] * shape[1 + a] for a in range(2)]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    for i, j in np.ndindex(*size):
        moved = padded[:, :, i * dilation :: stride[0], j * dilation :: stride[1]]
        yield i, j, moved[:, :, : shape.height, : shape.width]


def convolution(op, x, arrays, shape):
    weights = arrays[op.weights]
    grouped = weights.reshape(op.groups, -1, *weights.shape[1:])
    y = sum(
        grouped[..., i, j] @ tap.reshape(len(x), op.groups, weights.shape[1], -1)
        for i, j, tap in taps(x, weights.shape[2:], op.stride, op.dilation, op.padding, shape, 0)
    )
    return y.reshape(len(x), *shape) + (arrays[op.bias][:, None, None] if op.bias else 0)


def batch_norm(op, x, arrays, training):
    scales, biases, mean, variance = (arrays[parameter][:, None, None] for parameter in op[:4])
    if training:
        mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * scales + biases


def apply(node, inputs, arrays, training):
    op, shape, x = node.op, node.output.shape, inputs[0]
    match op:
        case ops.Convolution():
            return convolution(op, x, arrays, shape)
        case ops.BatchNorm():
            return batch_norm(op, x, arrays, training)
        case ops.Activation(name, slope):
            return np.where(x > 0, x, slope * x) if name == "leaky" else CURVES[name](x)
        case ops.MaxPool(size, stride, padding):
            windows = taps(x, (size, size), stride, 1, (padding, padding), shape, -np.inf)
            return np.max([tap for _, _, tap in windows], axis=0)
        case ops.SumPool((rows, columns), scale):
            return scale * x.reshape(len(x), *shape[:2], rows, shape.width, columns).sum((3, 5))
        case ops.Upsample((rows, columns), scale):
            return scale * x.repeat(rows, 2).repeat(columns, 3)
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
        case ops.Softmax(groups, temperature):
            powers = np.exp(x.reshape(len(x), groups, -1) / temperature)
            return (powers / powers.sum(2, keepdims=True)).reshape(x.shape)
        case ops.ChannelNorm(kind):
            shifted = x - x.max(1, keepdims=True) * (kind == "shifted")
            top = np.maximum(x, 0) if kind == "rectified" else np.exp(shifted)
            return top / (1e-4 + top.sum(1, keepdims=True))
        case ops.Dropout():
            assert not training
            return x
        case ops.Crop(adjust):
            top, left = (x.shape[2] - shape.height) // 2, (x.shape[3] - shape.width) // 2
            window = x[:, :, top : top + shape.height, left : left + shape.width]
            return 2 * window - 1 if adjust else window
    raise NotImplementedError(op)


def forward(graph, arrays, x, training=False):
    arrays = {parameter: np.asarray(array, np.float64) for parameter, array in arrays.items()}
    values = {graph.input: x.astype(np.float64)}
    for node in graph.nodes:
        values[node.output] = apply(node, [values[v] for v in node.inputs], arrays, training)
    return [values[value] for value in graph.outputs]
