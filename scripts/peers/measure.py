"""One measurement in a process of its own. Prints a number, or saves it with the outputs."""

import os
import sys
import time

import engines
import netdesc
import numpy as np


def median_seconds(run, seconds):
    run(), run()
    times, start = [], time.perf_counter()
    while len(times) < 3 or time.perf_counter() - start < seconds:
        before = time.perf_counter()
        run()
        times.append(time.perf_counter() - before)
    return float(np.median(times))


def forward(engine, cfg, weights, threads, result):
    if engine.startswith("darkpy"):
        import darkpy

        _, _, precision = engine.partition(" ")
        options = {"precision": precision} if precision else {}
        run = darkpy.load(cfg, weights, threads=int(threads), device="cpu", **options).forward
    else:
        run = engines.INFERENCE[engine](cfg, weights, int(threads))
    x = np.random.default_rng(0).random((1, *netdesc.describe(cfg)[0]), dtype=np.float32)
    print(1e3 * median_seconds(lambda: run(x), 1))
    np.save(result, np.concatenate([np.ravel(output) for output in run(x)]))


def torch_step(cfg, batch, threads, layout, *extras):
    """Images a second for forward, a stand-in loss, backward and SGD, on one fixed batch.

    The extras are "bfloat16", for autocast, and "compile".
    """
    import torch

    torch.set_num_threads(int(threads))
    memory_format = getattr(torch, layout)
    net = engines.torch_module(cfg).to(memory_format=memory_format)
    optimiser = torch.optim.SGD(net.parameters(), 1e-5, momentum=0.9, weight_decay=5e-4)
    x = torch.rand(int(batch), *netdesc.describe(cfg)[0]).to(memory_format=memory_format)

    run = torch.compile(net) if "compile" in extras else net

    def step():
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in extras):
            outputs = run(x)
        sum(output.float().square().mean() for output in outputs).backward()
        optimiser.step()

    print(int(batch) / median_seconds(step, 4))


if __name__ == "__main__":
    {"forward": forward, "torch_step": torch_step}[sys.argv[1]](*sys.argv[2:])
    sys.stdout.flush()
    os._exit(0)  # some peers crash while the interpreter shuts down
