"""Darknet's activations in PyTorch's functions. Autograd supplies the derivatives."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from darkpy.graph import ops


def straight_through(result: Tensor, source: Tensor) -> Tensor:
    """Has the value of `result`, but hands its gradient to `source` unchanged."""
    return result.detach() + (source - source.detach()) if source.requires_grad else result


def signs(x: Tensor) -> Tensor:
    """Zero counts as negative."""
    return 2 * (x > 0).to(x.dtype) - 1


def _stair(x: Tensor) -> Tensor:
    whole, halves = x.floor(), (x / 2).floor()
    return halves + (x - whole) * (whole - 2 * halves)


CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "logistic": torch.sigmoid,
    "probability": lambda x: straight_through(x.sigmoid(), x),  # see `ops.Softmax.feeds_loss`
    "sign": lambda x: straight_through(signs(x), functional.hardtanh(x)),
    "loggy": lambda x: (x / 2).tanh(),
    "tanh": torch.tanh,
    "ramp": lambda x: x.relu() + 0.1 * x,
    "elu": functional.elu,
    "selu": lambda x: 1.0507 * functional.elu(x, alpha=1.6732),
    "plse": lambda x: 0.01 * x + 0.115 * functional.hardtanh(x, -4, 4) + 0.5,
    "hardtan": functional.hardtanh,
    "lhtan": lambda x: 0.001 * x + 0.999 * functional.hardtanh(x, 0, 1),
    "stair": _stair,
    "relu6": functional.relu6,
    "swish": functional.silu,
    "mish": functional.mish,
    "hard_mish": lambda x: x * functional.hardtanh(x / 2 + 1, 0, 1),
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
}


def activate(op: ops.Activation, x: Tensor) -> Tensor:
    if (op.gain, op.shift) != (1, 0):
        x = op.gain * x.float() + op.shift
    if op.name == "power":
        return x.pow(op.slope)
    if op.name != "leaky":
        return CURVES[op.name](x)
    if op.slope == 0:
        return x.relu()
    return x if op.slope == 1 else functional.leaky_relu(x, op.slope)
