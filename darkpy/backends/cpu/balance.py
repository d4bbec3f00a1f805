"""Estimate from the weights alone how large each channel is, and even the channels out.

The channels of a block share one scale, so a small one beside a large one would lose its digits.
Before rounding, each input channel is therefore multiplied by a gain, and its weights are divided
by it. The rounding error is least where the gain makes both equally large.

A power is the mean square of a channel's values.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from darkpy.backends.cpu.parameters import Layout
from darkpy.backends.cpu.program import kernel
from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node, Value, applies
from darkpy.graph.ops import Array, Arrays, Parameter
from darkpy.jit import target
from darkpy.jit.cache import common
from darkpy.jit.memory import allocate

WEIGH_CHANNELS = common(kernel("round_weights", "weigh_channels"))
SATURATING = {"logistic", "probability", "loggy", "tanh", "hardtan", "lhtan", "plse", "sign"}
SMALLEST_POWER = 1e-30
USUAL_CANCELLATION = 16  # up to this, estimates of it said nothing about real networks' errors
LARGEST_BOOST = 4
LARGEST_GAIN = 1e15  # leaves room in float32 for the products with it, and with its inverse

Powers = NDArray[np.float64]


class Balance:
    """What is known of a dense convolution's input channels."""

    def __init__(self, powers: Powers, importances: Powers, influence: float) -> None:
        self.powers, self.importances = powers, importances
        # The power of its sums' terms, as a share of its output's. It is under one where a shortcut
        # is added, and over one where large terms cancel. Rounding noise follows the terms.
        self.influence = influence

    @functools.cached_property
    def gains(self) -> Array:
        """[gains and their inverses, channels]. Both are zero for a channel that no filter reads.

        Gains that make all channels' weights equally large bound the error for any input. A boost
        lowers it further if the powers are right, and is limited in case they are not.
        """
        read = self.importances > 0
        importances = self.importances[read]
        contributions = importances * np.maximum(self.powers[read], SMALLEST_POWER)
        boosts = (contributions.mean() / contributions) ** 0.25
        ideal = np.sqrt(importances) * boosts.clip(1 / LARGEST_BOOST, LARGEST_BOOST)
        median = np.sort(ideal)[len(ideal) // 2]  # `np.median` would import `numpy.ma`, in 6 ms
        ideal = (ideal / median).clip(1 / LARGEST_GAIN, LARGEST_GAIN)
        gains = allocate(2 * len(read)).reshape(2, -1)
        gains[:, read] = ideal, 1 / ideal
        return gains


Balances = dict[tuple[int, Parameter], Balance]  # by layer and weights, so for any input size


def normalised_powers(nodes: list[Node], arrays: Arrays) -> dict[Parameter, Powers]:
    """Batch norm states its output's deviation and mean. Call this before it is folded.

    The keys are its biases, which the convolution has after folding.
    """
    return {
        node.op.biases: np.square(arrays[node.op.scales], dtype=np.float64)
        + np.square(arrays[node.op.biases], dtype=np.float64)
        for node in nodes
        if applies(node, ops.BatchNorm)
    }


class Balancer:
    """Follows the powers through a graph whose batch norms are folded."""

    def __init__(self, layout: Layout, block: Array, normalised: dict[Parameter, Powers]) -> None:
        self.layout, self.block, self.normalised = layout, block, normalised
        self.powers: dict[Value, Powers] = {}
        self.balances: Balances = {}

    def balance(self, graph: Graph) -> Balances:
        """For each dense convolution whose weights allow it."""
        self.powers[graph.input] = np.ones(graph.input.shape.channels)
        with np.errstate(all="ignore"):  # weights that are not finite leave their layer out
            for node in graph.nodes:
                powers = self._output_powers(node)
                usable = powers.shape == node.output.shape[:1] and np.isfinite(powers).all()
                self.powers[node.output] = powers if usable else np.ones(node.output.shape.channels)
        return self.balances

    def _output_powers(self, node: Node) -> Powers:
        """Where the operation says nothing simple of them, any other number of powers will do."""
        op, inputs = node.op, [self.powers[value] for value in node.inputs]
        if isinstance(op, ops.Convolution) and not op.transposed:
            powers = _activated(
                self._convolved(node.layer, op, *inputs[: 2 - op.multiplies]), op.activation
            )
            return powers * inputs[1] if op.multiplies else sum(inputs[1:], powers)
        if isinstance(op, ops.Activation):
            return _activated(inputs[0] * op.gain**2 + op.shift**2, op)
        if isinstance(op, ops.Add):
            return inputs[0] * op.alpha**2 + inputs[1] * op.beta**2
        if isinstance(op, ops.Concat):
            return np.concatenate(inputs)
        if isinstance(op, ops.Take):
            return inputs[0][op.first_channel :][: node.output.shape.channels]
        if isinstance(op, ops.Flatten):
            return np.repeat(inputs[0], node.output.shape.channels // len(inputs[0]))
        if isinstance(op, ops.Multiply):
            return sum(inputs[2:], inputs[0] * inputs[1])
        if isinstance(op, ops.Upsample):
            return inputs[0] * op.scale**2
        if isinstance(op, ops.MaxPool | ops.SumPool | ops.Resample | ops.Spread):
            return inputs[0]
        return np.ones(0)

    def _convolved(
        self, layer: int, op: ops.Convolution, inputs: Powers, shortcut: Powers | float = 0.0
    ) -> Powers:
        filters = op.weights.shape[0]
        stated = self.normalised.get(op.bias) if op.bias else None
        if op.groups > 1 and stated is not None:
            return stated
        weights = self.layout.array(self.block, op.weights)
        bias = np.square(self.layout.array(self.block, op.bias), dtype=np.float64) if op.bias else 0
        if weights.ndim == 3:  # depthwise
            return np.asarray(inputs * np.square(weights, dtype=np.float64).sum((0, 1)) + bias)
        per_group = [
            _weigh(group, powers, filters // op.groups)
            for group, powers in zip(weights, inputs.reshape(op.groups, -1), strict=True)
        ]
        sums = np.concatenate([sums for sums, _ in per_group])
        outputs = sums + bias if stated is None else stated
        importances = per_group[0][1]
        if op.groups == 1 and np.isfinite(sums.sum()) and 0 < importances.sum() < np.inf:
            cancellation = np.maximum(1, sums / (outputs + SMALLEST_POWER) / USUAL_CANCELLATION)
            influence = np.mean(cancellation * outputs / (outputs + shortcut + SMALLEST_POWER))
            self.balances[layer, op.weights] = Balance(inputs, importances, float(influence))
        return outputs


def _activated(powers: Powers, activation: ops.Activation) -> Powers:
    return np.ones_like(powers) if activation.name in SATURATING else powers


def _weigh(weights: Array, inputs: Powers, filters: int) -> tuple[Powers, Powers]:
    """The filters' powers and the channels' importances. `weights` is one group's, in panels."""
    panels, channels, *_, width = weights.shape
    lanes = target.current().lanes
    importances, sums = allocate(channels * lanes).reshape(-1, lanes), allocate(panels * width)
    taps = weights.reshape(panels, channels, -1, width)
    unit = max(inputs.max(), SMALLEST_POWER)  # so that float32 can hold them
    relative = np.maximum(inputs / unit, SMALLEST_POWER).astype(np.float32)
    WEIGH_CHANNELS(importances, sums.reshape(panels, width), taps, relative, filters)
    return sums[:filters].astype(np.float64) * unit, importances @ np.ones(lanes)
