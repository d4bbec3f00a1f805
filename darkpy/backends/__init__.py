"""Backends run graphs of operations. `open` gives the one for a device, and imports no other."""

import importlib
import logging
from numbers import Integral
from typing import TYPE_CHECKING

from darkpy import limits
from darkpy.backends.interface import (
    Adam,
    Backend,
    Conditions,
    EngineOptions,
    Inference,
    Optimiser,
    Sieve,
    Training,
)
from darkpy.errors import DarkpyError
from darkpy.graph.graph import Graph
from darkpy.graph.ops import Arrays
from darkpy.jit.machine import usable_cores

if TYPE_CHECKING:
    from torch import nn

__all__ = [
    "Adam",
    "Backend",
    "Conditions",
    "EngineOptions",
    "Inference",
    "Optimiser",
    "Sieve",
    "Training",
    "card_or_cpu",
    "open",
    "torch_module",
]

# A device's name, up to any colon, gives the module and the class of its backend.
BACKENDS = {
    "auto": ("cpu.backend", "CpuBackend"),
    "cpu": ("cpu.backend", "CpuBackend"),
    "cuda": ("torch.backend", "TorchBackend"),
    "mps": ("torch.backend", "TorchBackend"),
    "torch": ("torch.backend", "TorchBackend"),
    "openvx": ("openvx.backend", "OpenVxBackend"),
}
PRECISIONS = "auto", "float32", "int16", "int8"

log = logging.getLogger("darkpy")


def open(
    device: str = "auto",
    *,
    precision: str = "auto",
    threads: int | None = None,
    local_rank: int | None = None,
) -> Backend:
    """`threads` defaults to the cores that this process may use."""
    device = str(device)  # so that a torch.device works too
    family = device.partition(":")[0]
    if family not in BACKENDS:
        raise DarkpyError(
            f"device {device!r} is not available; "
            "use auto, cpu, cuda, cuda:N, mps, torch:DEVICE or openvx"
        )
    if precision not in PRECISIONS:
        raise DarkpyError(f"precision is one of {', '.join(PRECISIONS)}, not {precision!r}")
    if threads is None:
        threads = min(usable_cores(), limits.THREADS)
    elif not (isinstance(threads, Integral) and 1 <= int(threads) <= limits.THREADS):
        raise DarkpyError(f"threads must be from 1 to {limits.THREADS}, not {threads}")
    module, name = BACKENDS[family]
    make: type[Backend] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return make(EngineOptions(device, precision, int(threads), local_rank))


def card_or_cpu(device: str, asked_by: str) -> str:
    """For programs written for Darknet or OpenCV, which go on when their build has no CUDA."""
    try:
        open(device, local_rank=0)
    except DarkpyError as problem:
        log.warning("%s: running on the CPU, because %s", asked_by, problem)
        return "cpu"
    return device


def torch_module(graph: Graph, arrays: Arrays, time_steps: int) -> nn.Module:
    from darkpy.backends.torch.module import Darknet

    return Darknet(graph, arrays, time_steps)
