"""A network's parameters in training, and Darknet's rule for updating them."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from darkpy.backends.interface import Optimiser
from darkpy.graph.ops import Arrays, Parameter, Rate

ALIGNMENT = 64  # floats; cuDNN's fastest kernels need aligned weights


class Treatment(NamedTuple):
    rate: Rate
    decays: bool


class Parameters:
    """Values, deltas and moments are each one flat tensor.

    Parameters that are treated alike lie together, so that an update is a few large kernels.
    """

    def __init__(
        self,
        parameters: Iterable[Parameter],
        rates: dict[Parameter, Rate],
        optimiser: Optimiser,
        device: torch.device,
    ) -> None:
        self._optimiser = optimiser
        groups: dict[Treatment | None, list[Parameter]] = {}
        for parameter in dict.fromkeys(parameters):
            decays = parameter.role == "weights" or optimiser.adam is not None
            treatment = Treatment(rates[parameter], decays) if parameter in rates else None
            groups.setdefault(treatment, []).append(parameter)
        self._starts: dict[Parameter, int] = {}
        self._spans: dict[Treatment, slice] = {}
        size = 0
        for treatment, members in groups.items():
            first = size
            for parameter in members:
                self._starts[parameter] = size
                size += parameter.size + -parameter.size % ALIGNMENT
            if treatment:
                self._spans[treatment] = slice(first, size)
        self.values, self.deltas, *self.moments = (
            torch.zeros(size, device=device) for _ in range(2 + optimiser.moments)
        )
        # `data` hides from autograd that they share memory with statistics that change in a pass.
        self.tensors = {p: self.view(self.values, p).data for p in self._starts}

    def view(self, block: Tensor, parameter: Parameter) -> Tensor:
        """Filters have their channels last in memory."""
        flat = block.narrow(0, self._starts[parameter], parameter.size)
        if len(parameter.shape) < 4:
            return flat.view(parameter.shape)
        filters, channels, height, width = parameter.shape
        return flat.view(filters, height, width, channels).permute(0, 3, 1, 2)

    def write(self, block: Tensor, arrays: Arrays) -> None:
        for parameter in self._starts.keys() & arrays.keys():
            self.view(block, parameter).copy_(torch.tensor(arrays[parameter], device="cpu"))

    def read(self, block: Tensor, parameters: Iterable[Parameter] | None = None) -> Arrays:
        if parameters is None:
            block, parameters = block.cpu(), self._starts  # one large copy is the fastest
        return {p: self.view(block, p).cpu().numpy().copy(order="C") for p in parameters}

    def update(self, trained: Collection[Rate], rate: float, iteration: int) -> None:
        """`interface.Optimiser` has the formulas."""
        optimiser = self._optimiser
        for treatment, span in self._spans.items():
            if treatment.rate in trained:
                self._update_span(span, treatment, rate * treatment.rate.gain, iteration)
        self.deltas.zero_()
        if optimiser.ema_alpha:
            self.moments[-1].lerp_(self.values, 1 - optimiser.average_kept(iteration))

    def _update_span(self, span: slice, treatment: Treatment, rate: float, iteration: int) -> None:
        optimiser, weights, delta = self._optimiser, self.values[span], self.deltas[span]
        if treatment.decays:
            delta.sub_(weights, alpha=optimiser.decay * optimiser.batch)
        if optimiser.adam:
            b1, b2, epsilon = optimiser.adam
            mean = self.moments[0][span].lerp_(delta, 1 - b1)
            square = self.moments[1][span].lerp_(delta.square_(), 1 - b2)
            size = (square / (1 - b2**iteration)).sqrt_().add_(epsilon)
            weights.addcdiv_(mean, size, value=rate / (1 - b1**iteration))
        else:
            velocity = self.moments[0][span].mul_(optimiser.momentum).add_(delta)
            weights.add_(velocity, alpha=rate / optimiser.batch)
        if math.isfinite(treatment.rate.clip):
            weights.clamp_(-treatment.rate.clip, treatment.rate.clip)
