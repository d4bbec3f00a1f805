"""Hold the engine to `reference`: forward values, and gradients by finite differences."""

import numpy as np
import reference
from helpers import copied, network_from, random_arrays, relative_error

from darkpy import backends
from darkpy.backends import Conditions, Optimiser


def conv(filters, size=3, more="", activation="leaky"):
    return f" [convolutional] filters={filters} size={size} {more} pad=1 activation={activation} "


def net(width, height, channels=3):
    return f"[net] width={width} height={height} channels={channels} "


def exact_backend(device="cpu", threads=2):
    return backends.open(device, precision="float32", threads=threads)


def trainer(network, arrays, batch, threads=2, device="cpu"):
    backend, optimiser = exact_backend(device, threads), Optimiser(batch, momentum=0, decay=0)
    engine = backend.training(network.graph, copied(arrays), network.rates, optimiser)
    engine.resize(network.graph, batch, network.time_steps)
    return engine


def check(text, batch=2, threads=2, device="cpu"):
    """For the CPU engine, returns the labels of the steps that ran."""
    rng, network = np.random.default_rng(0), network_from(text)
    graph, arrays = network.graph, random_arrays(network, rng)
    x = rng.uniform(-1, 1, (batch, *graph.input.shape)).astype(np.float32)
    inference = exact_backend(device, threads).inference(graph, copied(arrays))
    steps = network.time_steps
    assert (
        relative_error(
            inference.forward(x, steps)[0], reference.forward(graph, arrays, x, False, steps)[0]
        )
        < 1e-4
    )

    engine = trainer(network, arrays, batch, threads, device)
    (expected,) = reference.forward(graph, arrays, x, True, steps)
    upstream = rng.standard_normal(expected.shape)
    for _ in range(2):  # gradients add up, and nothing stale survives a pass
        engine.forward(x, Conditions(rolling_rate=0.1))
        assert relative_error(engine.outputs[0].transpose(0, 3, 1, 2), expected) < 1e-4
        engine.deltas[0][:] = upstream.transpose(0, 2, 3, 1) / 2
        engine.backward()
    gradients = engine.parameter_deltas()
    largest = max(np.linalg.norm(gradients[parameter]) for parameter in network.rates)
    for parameter in network.rates:
        direction = rng.standard_normal(parameter.shape)
        ahead, behind = (
            reference.forward(
                graph, arrays | {parameter: arrays[parameter] + step * direction}, x, True, steps
            )[0]
            for step in (1e-8, -1e-8)
        )
        slope = ((ahead - behind) * upstream).sum() / 2e-8
        tolerance = 1e-3 * np.linalg.norm(gradients[parameter]) + 1e-5 * largest + 1e-6
        assert abs((gradients[parameter] * direction).sum() - slope) < tolerance, parameter
    if device != "cpu":
        return set()
    return {
        step.label
        for step in engine.program.steps + inference.plan(batch, threads, steps).program.steps
    }
