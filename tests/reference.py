"""Every operation in plain float64 NumPy, on NCHW arrays. This is what backends must compute."""

import numpy as np

from darkpy.graph import ops


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


CURVES = {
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


def taps(x, size, stride, dilation, before, shape, fill):
    """For each (i, j) of a window, the value under it at every output position."""
    after = [size[a] * dilation + stride[a] * shape[1 + a] for a in range(2)]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    for i, j in np.ndindex(*size):
        moved = padded[:, :, i * dilation :: stride[0], j * dilation :: stride[1]]
        yield i, j, moved[:, :, : shape.height, : shape.width]


def convolution(op, x, arrays, shape):
    weights = arrays[op.weights]
    if op.binary:
        weights = np.where(weights > 0, 1, -1) * abs(weights).mean((1, 2, 3), keepdims=True)
    if op.transposed:
        (top, left), (rows, columns), size = op.padding, op.stride, weights.shape[2:]
        y = np.zeros((len(x), shape.channels, shape.height + 2 * top, shape.width + 2 * left))
        for i, j in np.ndindex(*size):
            part = np.einsum("nchw,cf->nfhw", x, weights[..., i, j])
            y[:, :, i::rows, j::columns][:, :, : x.shape[2], : x.shape[3]] += part
        return y[:, :, top : top + shape.height, left : left + shape.width]
    grouped = weights.reshape(op.groups, -1, *weights.shape[1:])
    y = sum(
        grouped[..., i, j] @ tap.reshape(len(x), op.groups, weights.shape[1], -1)
        for i, j, tap in taps(x, weights.shape[2:], op.stride, op.dilation, op.padding, shape, 0)
    )
    return y.reshape(len(x), *shape) + (arrays[op.bias][:, None, None] if op.bias else 0)


def batch_norm(op, x, arrays, training):
    scales, biases, mean, variance = (
        arrays[parameter][:, None, None] for parameter in op.parameters
    )
    if training:
        mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * scales + biases


def matrix_of(pairs, inputs):
    matrix = np.zeros((len(pairs), inputs))
    for row, entries in zip(matrix, pairs, strict=True):
        for index, weight in entries:
            row[index] += weight
    return matrix


def apply(node, inputs, arrays, training):
    op, shape, x = node.op, node.output.shape, inputs[0]
    match op:
        case ops.Convolution():
            return convolution(op, x, arrays, shape)
        case ops.BatchNorm():
            return batch_norm(op, x, arrays, training)
        case ops.Activation("power", exponent, gain, shift):
            return (gain * x + shift) ** exponent
        case ops.Lookup(values, low, high):
            return np.interp(x, np.linspace(low, high, len(values)), values)
        case ops.Resample(rows, columns):
            return matrix_of(rows, x.shape[2]) @ x @ matrix_of(columns, x.shape[3]).T
        case ops.Permute(view, order):
            return np.stack([image.reshape(view).transpose(order).reshape(shape) for image in x])
        case ops.MatrixProduct((turn_a, turn_b)):
            return (x.mT if turn_a else x) @ (inputs[1].mT if turn_b else inputs[1])
        case ops.Detach() | ops.Carry():
            return x
        case ops.Activation(name, slope, gain, shift):
            x = gain * x + shift
            return np.where(x > 0, x, slope * x) if name == "leaky" else CURVES[name](x)
        case ops.MaxPool(size, stride, padding):
            windows = taps(x, size, stride, 1, padding, shape, -np.inf)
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
        case ops.Softmax(edges, temperature):
            groups = np.split(np.exp(x / temperature), edges[1:-1], axis=1)
            return np.concatenate([group / group.sum(1, keepdims=True) for group in groups], 1)
        case ops.ChannelNorm("euclidean"):
            return x / np.linalg.norm(x, axis=1, keepdims=True)
        case ops.ChannelMax(members, True):
            return x.reshape(len(x), -1, members, *shape[1:]).max(2)
        case ops.ChannelMax(members, False):
            return x.reshape(len(x), members, *shape).max(1)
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


def forward(graph, arrays, x, training=False, time_steps=1):
    arrays = {parameter: np.asarray(array, np.float64) for parameter, array in arrays.items()}
    values = {graph.input: x.astype(np.float64)}
    for nodes in graph.segments():
        steps = time_steps if isinstance(nodes[0].op, ops.Delay) else 1
        count, history, carried = len(x) // steps, [], {}
        for step in range(steps):
            now = {v: array[step * count :][:count] for v, array in values.items()}
            for node in nodes:
                if isinstance(node.op, ops.Delay):
                    result = carried.get(node.op.name, np.zeros((count, *node.output.shape)))
                elif isinstance(node.op, ops.Learned):
                    result = np.stack([arrays[node.op.values]] * count)
                else:
                    result = apply(node, [now[v] for v in node.inputs], arrays, training)
                now[node.output] = result
            carried = {n.op.name: now[n.output] for n in nodes if isinstance(n.op, ops.Carry)}
            history.append(now)
        values |= {n.output: np.concatenate([now[n.output] for now in history]) for n in nodes}
    return [values[value] for value in graph.outputs]
