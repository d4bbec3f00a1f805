"""Time an engine through its protocol."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from darkpy.backends.interface import Conditions, Inference, Timing, Training
from darkpy.graph.graph import Graph
from darkpy.graph.ops import Array


def median_seconds(parts: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Runs the parts in order, again and again, so that each meets the cache as it really would."""
    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        marks = [time.perf_counter()]
        for part in parts:
            part()
            marks.append(time.perf_counter())
        rounds.append(np.diff(marks))
    medians: list[float] = np.median(rounds[1:], axis=0).tolist()
    return medians


def random_images(graph: Graph, batch: int) -> Array:
    return np.random.default_rng(0).random((batch, *graph.input.shape), np.float32)


def of_inference(engine: Inference, graph: Graph, batch: int, seconds: float) -> Timing:
    images = random_images(graph, batch)
    engine.forward(images)  # the first call prepares for this batch size
    return Timing(1e3 * median_seconds([lambda: engine.forward(images)], seconds)[0])


def of_training(engine: Training, graph: Graph, batch: int, seconds: float) -> Timing:
    images = random_images(graph, batch)

    def forward_and_backward() -> None:
        engine.forward(images, Conditions())
        for delta in engine.deltas:
            delta.fill(1e-3)
        engine.backward()

    forward_and_backward()
    return Timing(1e3 * median_seconds([forward_and_backward], seconds)[0])
