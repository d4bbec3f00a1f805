"""What changes as a run goes on: the learning rate and the input size."""

import math
from typing import NamedTuple

import numpy as np

from darkpy.formats.cfg import Section
from darkpy.layers.network import Network
from darkpy.vision.crop import random_scale

POLICIES = "constant", "step", "steps", "exp", "poly", "sigmoid", "random", "sgdr"
SHORTEST_BURN_IN = 0.1  # of a fitted run, unless the cfg's own burn-in ends sooner
GROWTH_SHARE = 0.8  # of a run, by which small images have grown to the full size
CLASSIFIER_STEPS = 4, 14  # the range of a classifier's random sizes, in 32 pixels


def stream(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """Random numbers that depend only on where in a run they are drawn, so a resumed run agrees."""
    return np.random.default_rng([seed, int.from_bytes(purpose.encode()[:4]), *counters])


class Budget(NamedTuple):
    """A run ends at whichever limit it meets first. Zero is no limit."""

    iterations: int
    seconds: float

    def spent(self, iteration: int, elapsed: float) -> float:
        shares = (
            used / limit for used, limit in zip((iteration, elapsed), self, strict=True) if limit
        )
        return min(1.0, max(shares))


class Schedule:
    def __init__(self, net: Section, seed: int = 0) -> None:
        self.seed = seed
        self.base = net.number("learning_rate", 0.001)
        self.max_batches = net.integer("max_batches", 0)
        self.burn_in, self.power = net.integer("burn_in", 0), net.number("power", 4)
        self.policy = net.choice("policy", "constant", POLICIES)
        self.step, self.scale = net.integer("step", 1, 1), net.number("scale", 1)
        self.gamma = net.number("gamma", 1)
        self.lowest = net.number("learning_rate_min", 1e-5)
        self.cycle, self.growth = net.integer("sgdr_cycle", 0), net.integer("sgdr_mult", 2, 1)
        self.steps: list[tuple[int, float]] = []
        if self.policy == "steps":
            steps, scales = net.integers("steps", low=-1), net.numbers("scales")
            if not steps or len(scales) < len(steps):
                raise net.error(
                    "scales" if steps else "policy", "needs steps=, and a scale for each step"
                )
            self.steps = list(zip(steps, scales, strict=False))

    def rate(self, iteration: int, spent: float, budget: Budget) -> float:
        """Iterations count from 1. The cfg's schedule is stretched or squeezed to fit `budget`."""
        length = self.max_batches or budget.iterations or 10_000
        fitted = budget != (length, 0)
        t = spent * length + 1e-6 if fitted else iteration
        if self.burn_in:
            warmth = iteration / self.burn_in
            if fitted:
                warmth = max(warmth, spent / max(self.burn_in / length, SHORTEST_BURN_IN))
            if warmth < 1:
                return float(self.base * warmth**self.power)
        try:
            return self.base * self._factor(min(t, length), length, iteration)
        except OverflowError:  # the run then stops as diverged
            return math.inf

    def _factor(self, t: float, length: int, iteration: int) -> float:
        match self.policy:
            case "step":
                return float(self.scale ** (t // self.step))
            case "steps":
                factor = 1.0
                for step, scale in self.steps:
                    if step > t:
                        break
                    factor *= scale
                return factor
            case "exp":
                return float(self.gamma**t)
            case "poly":
                return float((1 - t / length) ** self.power)
            case "sigmoid":
                return 1 / (1 + math.exp(min(self.gamma * (t - self.step), 700)))
            case "random":
                return float(stream(self.seed, "rate", iteration).random() ** self.power)
            case "sgdr":
                cycle = self.cycle or length
                while t > cycle:
                    t, cycle = t - cycle, cycle * self.growth
                floor = self.lowest / self.base if self.base else 0
                return floor + (1 - floor) * (1 + math.cos(math.pi * t / cycle)) / 2
        return 1.0


def rolling_rate(mini_batches: int) -> float:
    """How far batch norm's rolling statistics move: quickly at first, then at Darknet's rate."""
    return min(0.1, max(0.01, 10 / (mini_batches + 1)))


class Sizes:
    """The input size: growing from `first_scale=`, or drawn at random if `random=` says so."""

    def __init__(self, network: Network, seed: int) -> None:
        self.network, self.seed = network, seed
        self.step = network.options.integer("resize_step", 32, 1)
        self.first_scale = network.options.number("first_scale", 1, 0.1, 1)
        heads = network.heads
        self.spread = heads[-1].multi_scale if heads else network.options.flag("random")

    @property
    def largest(self) -> tuple[int, int]:
        if self.spread and not self.network.heads:
            return (32 * CLASSIFIER_STEPS[-1],) * 2
        return self.at(0, spent=1, closing=True)

    def at(self, iteration: int, spent: float, closing: bool) -> tuple[int, int]:
        """Darknet uses the largest size first, to fail early, and again while `closing`."""
        if self.first_scale < 1 and spent < GROWTH_SHARE:
            shortfall = (1 - self.first_scale) * (1 - spent / GROWTH_SHARE)
            width, height = (
                side - self.step * min(round(shortfall * side / self.step), (side - 1) // self.step)
                for side in self.network.size
            )
            return width, height
        if not self.spread:
            return self.network.size
        if not self.network.heads:
            rng = stream(self.seed, "size", iteration // 40)
            side = 32 * int(rng.integers(*CLASSIFIER_STEPS, endpoint=True))
            return side, side
        rng, largest = stream(self.seed, "size", iteration // 10), closing or iteration < 10
        if self.network.lineage == "pjreddie":
            side = 608 if largest else 32 * int(rng.integers(10, 20))
            return side, side
        limit = 1.4 if self.spread == 1 else max(self.spread, 1 / self.spread)
        scale = limit if largest else random_scale(rng, limit)
        width, height = (
            round(scale * side / self.step + 1) * self.step for side in self.network.size
        )
        grew = width > self.network.size[0] or height > self.network.size[1]
        return self.network.size if scale < 1 and grew else (width, height)
