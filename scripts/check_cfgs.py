"""Run every cfg under FOLDER forward, and through one training step if it has a loss.

Sizes shrink to a few cells of the coarsest grid, and sequences to three time steps.
"""

import contextlib
import logging
import sys
from pathlib import Path

import numpy as np

import darkpy
from darkpy import backends
from darkpy.backends import Conditions
from darkpy.backends.cpu.training import Training
from darkpy.layers.network import Network
from darkpy.layers.storage import initial_arrays
from darkpy.training.run import learn
from darkpy.training.settings import read_settings


def shrunk(network):
    for side in (side for side in (64, 128, 256, 384) if side < min(network.size)):
        with contextlib.suppress(darkpy.DarkpyError):
            smaller = network.resized((side, side))
            # Batch norm over a pixel or two gives statistics that blow up a deep network.
            deep = len(network.layers) > 200
            maps = (layer.output.shape for layer in smaller.layers if layer.kind == "convolutional")
            if not deep or min(shape.width for shape in maps) > 2:
                return smaller
    return network


def check(cfg):
    network, rng = shrunk(Network.read(cfg)), np.random.default_rng(0)
    steps = min(network.time_steps, 3)
    x = rng.random((2 * steps, *network.graph.input.shape), np.float32)
    arrays = initial_arrays(network)
    if network.heads or network.loss:
        optimiser = read_settings(network).optimiser
        engine = Training(network.graph, arrays, network.rates, optimiser, 2)
        engine.resize(network.graph, len(x), steps, sys.maxsize)
        truths = [np.float32([[0.5, 0.5, 0.3, 0.4, 0]])] * len(x)
        truths = truths if network.heads else np.eye(len(x), network.classes, dtype=np.float32)
        cost = learn(engine, network, x, truths, seen=0, conditions=Conditions(rolling_rate=0.1))
        assert any(delta.any() for delta in engine.parameter_deltas().values()), "no gradient"
        engine.update(1e-9, 1)
        assert np.isfinite(cost), "the cost is not finite"
        arrays = engine.arrays()  # now with batch norm's statistics
    outputs = darkpy.Model(network, arrays, None, backends.open(threads=2)).forward(x, steps)
    assert all(np.isfinite(output).all() for output in outputs), "the output is not finite"
    return "runs and trains" if network.heads or network.loss else "runs, and has no loss"


if __name__ == "__main__":
    logging.disable()
    failed = False
    for path in sorted(Path(sys.argv[1]).rglob("*.cfg")):
        try:
            print(f"{path}: {check(path)}", flush=True)
        except (darkpy.DarkpyError, AssertionError) as problem:
            print(f"{path}: FAILED: {problem}", flush=True)
            failed = True
    sys.exit(failed)
