"""The forward and backward passes of training, for one input size and mini-batch."""

import torch
from torch import Tensor

from darkpy.backends.interface import Conditions
from darkpy.backends.torch import dropout
from darkpy.backends.torch.activations import activate
from darkpy.backends.torch.evaluator import Evaluator
from darkpy.backends.torch.operations import FUNCTIONS, Context
from darkpy.backends.torch.outlets import Outlet
from darkpy.backends.torch.parameters import Parameters
from darkpy.backends.torch.queues import Mirror, Queue
from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node


class Passes:
    """`forward` and `backward` are works for a `Queue`. They touch only the mirrors' tensors."""

    def __init__(
        self,
        graph: Graph,
        parameters: Parameters,
        queue: Queue,
        dtype: torch.dtype,
        batch: int,
        time_steps: int,
    ) -> None:
        self._parameters, self._time_steps = parameters, time_steps
        self._evaluator = Evaluator(
            graph, lambda p, dtype: parameters.tensors[p].to(dtype), queue.device, dtype
        )
        self.input = Mirror(queue, (batch, *graph.input.shape))
        self.outlets = [
            Outlet(queue, batch, value.shape, channels_last=True) for value in graph.outputs
        ]
        self.deltas = [Mirror(queue, outlet.array.shape) for outlet in self.outlets]
        self._seed = Mirror(queue, (), torch.int64)
        self._settings = Mirror(queue, (3,))  # all zeros while the passes are being recorded
        self._rolling_rate, self._replace_unset, self._growth = self._settings.tensor
        self._results: list[Tensor] = []

    def upload(self, conditions: Conditions) -> None:
        self._seed.array[...] = conditions.seed
        self._settings.array[:] = (
            conditions.rolling_rate,
            conditions.replace_unset,
            conditions.dropblock_growth,
        )
        for mirror in self.input, self._seed, self._settings:
            mirror.upload()

    @torch.enable_grad()
    def forward(self) -> None:
        functions = dict(FUNCTIONS)
        functions[ops.BatchNorm], functions[ops.Dropout] = self._batch_norm, self._dropout
        self._results = self._evaluator.run(self.input.tensor, self._time_steps, {}, functions)
        for outlet, result in zip(self.outlets, self._results, strict=True):
            outlet.fill(result.detach())

    def backward(self) -> None:
        """Deltas are negative gradients. Autograd is linear in them, so it need not know."""
        pairs = [
            (result, delta.tensor.permute(0, 3, 1, 2).to(result.dtype))
            for result, delta in zip(self._results, self.deltas, strict=True)
            if result.requires_grad
        ]
        self._results = []
        if not pairs:
            return
        results, deltas = zip(*pairs, strict=True)
        parameters = self._parameters
        trained = {p: tensor for p, tensor in parameters.tensors.items() if tensor.requires_grad}
        gradients = torch.autograd.grad(results, [*trained.values()], deltas, allow_unused=True)
        for parameter, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                parameters.view(parameters.deltas, parameter).add_(gradient)

    def _dropout(self, context: Context, node: Node[ops.Dropout], x: Tensor) -> Tensor:
        return dropout.drop(node, x, self._seed.tensor, self._growth)

    def _batch_norm(self, context: Context, node: Node[ops.BatchNorm], x: Tensor) -> Tensor:
        op, tensors = node.op, self._parameters.tensors
        scales, biases = tensors[op.scales], tensors[op.biases]
        mean, variance = torch.zeros_like(scales), torch.zeros_like(scales)
        if x.numel() > len(scales):
            # A momentum of 1 leaves the batch's own mean and unbiased variance in those two.
            y = torch.nn.functional.batch_norm(
                x, mean, variance, scales, biases, training=True, momentum=1.0, eps=1e-5
            )
        else:  # PyTorch refuses a lone value, which normalises to zero
            y, mean = biases.view_as(x), x.detach().flatten().float()
        rolling_mean, rolling_variance = tensors[op.mean], tensors[op.variance]
        unset = (rolling_mean == 0) & (rolling_variance == 0)
        share = torch.maximum(unset * self._replace_unset, self._rolling_rate)
        rolling_mean.lerp_(mean, share)
        rolling_variance.lerp_(variance, share)
        return activate(op.activation, y)
