"""Estimate from the weights alone how large each channel is, and even the channels out.

The channels of a block share one scale, so a small one beside a large one would lose its digits.
Before rounding, each input channel is therefore multiplied by a gain, and its weights are divided
by it. The rounding error is least where the gain makes both equally large.

A power is the mean square of a channel's values.
"""

import functools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.backends.cpu.parameters import Layout
from darkpy.backends.cpu.program import kernel
from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node, Value, applies
from darkpy.graph.ops import Array, Arrays, Parameter
from darkpy.jit import target
from darkpy.jit.cache import usually_needed
from darkpy.jit.memory import allocate

WEIGH_CHANNELS = usually_needed(kernel("round_weights", "weigh_channels"))
SATURATING = {"logistic", "probability", "loggy", "tanh", "hardtan", "lhtan", "plse", "sign"}
SMALLEST_POWER = 1e-30
USUAL_CANCELLATION = 16  # up to this, estimates of it said nothing about real networks' errors
LEAST_PART = 0.1  # of a join, since a reader may weigh a small part heavily
LARGEST_BOOST = 4
LARGEST_GAIN = 1e15  # leaves room in float32 for the products with it, and with its inverse

Powers = NDArray[np.float64]


class Weighed(NamedTuple):
    sums: Powers  # each filter's, were its inputs uncorrelated
    importances: Powers  # each channel's squared weights, each over its filter's power, summed


class Balance:
    """What is known of a dense convolution's channels. Its weights are read when first needed."""

    def __init__(
        self, weights: Array, inputs: Powers, biases: Powers, stated: Powers | None
    ) -> None:
        """`stated` are the outputs' powers by batch norm."""
        self.weights, self.inputs, self.biases, self.stated = weights, inputs, biases, stated
        self.share = 1.0  # of the network's outputs that comes through it

    @functools.cached_property
    def weighed(self) -> Weighed:
        return _weigh(self.weights, self.inputs, len(self.biases))

    @property
    def outputs(self) -> Powers:
        return self.weighed.sums + self.biases if self.stated is None else self.stated

    @functools.cached_property
    def influence(self) -> float:
        """How much the variance of its rounding counts. Infinite if the weights cannot be weighed.

        Rounding follows the size of a sum's terms, so it counts for more where they cancel.
        """
        sums, importances = self.weighed
        with np.errstate(all="ignore"):
            cancellation = sums / (self.outputs + SMALLEST_POWER) / USUAL_CANCELLATION
            factor = float(np.maximum(1, cancellation).mean())
            usable = math.isfinite(factor) and 0 < importances.sum() < math.inf
        return self.share * factor if usable else math.inf

    @functools.cached_property
    def gains(self) -> Array:
        """[gains and their inverses, channels]. Both are zero for a channel that no filter reads.

        Gains that make all channels' weights equally large bound the error for any input. A boost
        lowers it further if the powers are right, and is limited in case they are not.
        """
        read = self.weighed.importances > 0
        importances = self.weighed.importances[read]
        contributions = importances * np.maximum(self.inputs[read], SMALLEST_POWER)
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
        """For each dense convolution."""
        self.powers[graph.input] = np.ones(graph.input.shape.channels)
        with np.errstate(all="ignore"):  # weights need not be finite
            for node in graph.nodes:
                powers = self._output_powers(node)
                usable = powers.shape == node.output.shape[:1] and np.isfinite(powers).all()
                self.powers[node.output] = powers if usable else np.ones(node.output.shape.channels)
            self._find_shares(graph)
        return self.balances

    def _find_shares(self, graph: Graph) -> None:
        """Each output is a whole. Where maps are joined or added, they divide it by their power."""
        shares = defaultdict(float, dict.fromkeys(graph.outputs, 1.0))
        for node in reversed(graph.nodes):
            op, share = node.op, min(1.0, shares[node.output])
            parts = [1.0] * len(node.inputs)
            adds = isinstance(op, ops.Convolution) and len(parts) > 1 and not op.multiplies
            if adds or isinstance(op, ops.Concat | ops.Add):
                whole = self.powers[node.output].sum() + SMALLEST_POWER
                parts = [self.powers[value].sum() / whole for value in node.inputs]
                parts = [max(LEAST_PART, p) for p in ([1 - parts[1], parts[1]] if adds else parts)]
            for value, part in zip(node.inputs, parts, strict=True):
                shares[value] += share * part
            if isinstance(op, ops.Convolution) and (node.layer, op.weights) in self.balances:
                self.balances[node.layer, op.weights].share = share * parts[0]

    def _output_powers(self, node: Node) -> Powers:
        """Where the operation says nothing simple of them, any other number of powers will do."""
        op, inputs = node.op, [self.powers[value] for value in node.inputs]
        if isinstance(op, ops.Convolution) and not op.transposed:
            powers = self._convolved(node.layer, op, inputs)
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

    def _convolved(self, layer: int, op: ops.Convolution, inputs: list[Powers]) -> Powers:
        """After its activation. It notes a dense convolution's balance."""
        filters, weights = op.weights.shape[0], self.layout.array(self.block, op.weights)
        stated = self.normalised.get(op.bias) if op.bias else None
        known = np.ones(filters) if op.activation.name in SATURATING else stated
        if op.groups > 1 and known is not None:
            return known
        zeros = np.zeros(filters)
        biases = (zeros + self.layout.array(self.block, op.bias)) ** 2 if op.bias else zeros
        if op.groups > 1:
            return _grouped_sums(weights, inputs[0], filters) + biases
        balance = Balance(weights[0], inputs[0], biases, stated)
        self.balances[layer, op.weights] = balance
        return balance.outputs if known is None else known


def _grouped_sums(weights: Array, inputs: Powers, filters: int) -> Powers:
    if weights.ndim == 3:  # depthwise
        return np.asarray(inputs * np.square(weights, dtype=np.float64).sum((0, 1)))
    groups = zip(weights, inputs.reshape(len(weights), -1), strict=True)
    return np.concatenate([_weigh(*group, filters // len(weights)).sums for group in groups])


def _activated(powers: Powers, activation: ops.Activation) -> Powers:
    return np.ones_like(powers) if activation.name in SATURATING else powers


def _weigh(weights: Array, inputs: Powers, filters: int) -> Weighed:
    """`weights` is one group's, in panels."""
    panels, channels, *_, width = weights.shape
    lanes = target.current().lanes
    importances, sums = allocate(channels * lanes).reshape(-1, lanes), allocate(panels * width)
    taps = weights.reshape(panels, channels, -1, width)
    unit = max(inputs.max(), SMALLEST_POWER)  # so that float32 can hold them
    relative = np.maximum(inputs / unit, SMALLEST_POWER).astype(np.float32)
    WEIGH_CHANNELS(importances, sums.reshape(panels, width), taps, relative, filters)
    with np.errstate(all="ignore"):
        return Weighed(sums[:filters].astype(np.float64) * unit, importances @ np.ones(lanes))
