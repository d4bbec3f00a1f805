"""A graph as an ordinary `nn.Module`, made of PyTorch's own convolutions and batch norms."""

from dataclasses import replace
from typing import Any

import numpy as np

from darkpy.errors import DarkpyError, extra, needing
from darkpy.graph import ops, passes
from darkpy.graph.graph import Graph, Node, Value, applies
from darkpy.graph.ops import Arrays, Parameter

with needing("to_torch", extra("torch")):
    import torch

from torch import Tensor, nn

from darkpy.backends.torch import dropout
from darkpy.backends.torch.evaluator import Evaluator, States
from darkpy.backends.torch.operations import (
    FUNCTIONS,
    Context,
    Function,
    binarised,
    cut_to,
    evenly_padded,
)


class Darknet(nn.Module):
    """Maps images [batch, channels, height, width] to a list with one tensor for each head.

    The cfg's layer 12 has submodules named `conv12` and `norm12`. A layer that has several of one
    kind numbers the later ones, as in `conv12_1`.
    """

    def __init__(self, graph: Graph, arrays: Arrays, time_steps: int) -> None:
        super().__init__()
        graph = passes.without_ones(passes.prune(graph))
        self._graph = graph._replace(nodes=[_with_true_gradient(node) for node in graph.nodes])
        self._time_steps = time_steps
        self._states: dict[int, States] = {}  # by the number of sequences
        self._names: dict[Value, str] = {}  # of each node's submodule or parameter
        made = _Maker(arrays)
        for node in self._graph.nodes:
            if applies(node, ops.Convolution):
                self._add("conv", node, made.convolution(node))
            elif applies(node, ops.BatchNorm):
                self._add("norm", node, made.batch_norm(node.op))
            elif applies(node, ops.Learned):
                self._add("learned", node, made.parameter(node.op.values))
            elif applies(node, ops.Dropout):
                part = DropBlock(node) if node.op.block else nn.Dropout(node.op.probability)
                self._add("dropout", node, part)

    def _add(self, kind: str, node: Node[Any], part: nn.Module | nn.Parameter) -> None:
        name, count = f"{kind}{node.layer}", 0
        while hasattr(self, name):
            count += 1
            name = f"{kind}{node.layer}_{count}"
        setattr(self, name, part)
        self._names[node.output] = name

    def forward(self, images: Tensor, time_steps: int | None = None) -> list[Tensor]:
        """As `Model.forward`. Recurrent layers keep their state, but not its gradient."""
        shape = self._graph.input.shape
        if tuple(images.shape[1:]) != shape:
            raise DarkpyError(
                f"this module takes [images, {', '.join(map(str, shape))}], not "
                f"{list(images.shape)}; give to_torch a size= for another width or height"
            )
        steps, states = 1, States()
        if self._graph.recurrent:
            steps = self._time_steps if time_steps is None else time_steps
            if steps < 1 or len(images) % steps:
                cause = f"a batch of {len(images)} is not whole sequences of {steps} time steps"
                raise DarkpyError(f"{cause}; give a time_steps= that divides it")
            states = self._states.setdefault(len(images) // steps, {})
            states.update({key: state.to(images.device) for key, state in states.items()})
        own: dict[type, Function] = {
            ops.BatchNorm: self._call_part,
            ops.Convolution: self._convolve,
            ops.Dropout: self._call_part,
            ops.Learned: self._learned,
        }
        evaluator = Evaluator(self._graph, _no_parameters, images.device)
        outputs = evaluator.run(images, steps, states, FUNCTIONS | own)
        states.update({key: state.detach() for key, state in states.items()})
        return outputs

    def reset(self) -> None:
        """Make recurrent layers forget what they have seen."""
        self._states.clear()

    def _part(self, node: Node[Any]) -> Any:
        return getattr(self, self._names[node.output])

    def _call_part(self, context: Context, node: Node[Any], x: Tensor) -> Any:
        return self._part(node)(x)

    def _learned(self, context: Context, node: Node[ops.Learned]) -> Any:
        return self._part(node).expand(context.batch, -1, -1, -1)

    def _convolve(self, context: Context, node: Node[ops.Convolution], x: Tensor) -> Tensor:
        layer = self._part(node)
        if isinstance(layer.weight, Tensor):  # after `half()`, some operations still give float32
            x = x.to(layer.weight.dtype)
        return cut_to(layer(x if node.op.transposed else evenly_padded(node, x)), node.output.shape)


class BinaryConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, binarised(self.weight), self.bias)


class DropBlock(nn.Module):
    def __init__(self, node: Node[ops.Dropout]) -> None:
        super().__init__()
        self._node = node

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        seed = torch.randint(1 << 62, (), device=x.device)
        return dropout.drop(self._node, x, seed, growth=torch.ones((), device=x.device))


class _Maker:
    """Makes submodules. Layers that share weights in the cfg share them here too."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._parameters: dict[Parameter, nn.Parameter] = {}
        self._norms: dict[ops.BatchNorm, nn.BatchNorm2d] = {}

    def parameter(self, parameter: Parameter) -> nn.Parameter:
        if parameter not in self._parameters:
            trained = parameter.role not in ("constant", "ones")
            values = torch.tensor(self._arrays[parameter])
            self._parameters[parameter] = nn.Parameter(values, requires_grad=trained)
        return self._parameters[parameter]

    def convolution(self, node: Node[ops.Convolution]) -> nn.Module:
        op = node.op
        kind = nn.ConvTranspose2d if op.transposed else BinaryConv2d if op.binary else nn.Conv2d
        layer = kind(
            in_channels=node.inputs[0].shape.channels,
            out_channels=node.output.shape.channels,
            kernel_size=(op.weights.shape[2], op.weights.shape[3]),
            stride=op.stride,
            padding=op.padding,
            dilation=op.dilation,
            groups=op.groups,
            bias=False,
            device="meta",  # so that no weights are drawn only to be replaced
        )
        layer.weight = self.parameter(op.weights)
        if op.bias:
            layer.bias = self.parameter(op.bias)
        return layer

    def batch_norm(self, op: ops.BatchNorm) -> nn.BatchNorm2d:
        if op not in self._norms:
            scales, variance = self._arrays[op.scales], np.maximum(self._arrays[op.variance], 0)
            if op.old_denominator:  # PyTorch has only the newer one, so the scales make up for it
                ratio = np.sqrt(variance + 1e-5) / (np.sqrt(variance) + 1e-6)
                scales = (scales * ratio).astype(np.float32)
            norm = self._norms[op] = nn.BatchNorm2d(len(scales), eps=1e-5)
            norm.weight, norm.bias = nn.Parameter(torch.tensor(scales)), self.parameter(op.biases)
            norm.running_mean = torch.tensor(self._arrays[op.mean])
            norm.running_var = torch.tensor(variance)
        return self._norms[op]


def _with_true_gradient(node: Node) -> Node:
    """Only Darknet's own losses state their gradient from before the last softmax or sigmoid."""
    if applies(node, ops.Softmax):
        return node._replace(op=replace(node.op, feeds_loss=False))
    if node.op == ops.Activation("probability"):
        return Node(ops.Activation("logistic"), node.inputs, node.output, node.layer)
    return node


def _no_parameters(parameter: Parameter, dtype: torch.dtype) -> Tensor:
    raise AssertionError(f"{parameter} should belong to a submodule")
