"""Backends run graphs of operations. `open` gives the one for a device, and imports no other."""

import importlib
from numbers import Integral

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
from darkpy.jit.machine import usable_cores

__all__ = [
    "Adam",
    "Backend",
    "Conditions",
    "EngineOptions",
    "Inference",
    "Optimiser",
    "Sieve",
    "Training",
    "open",
]

# A device's name, up to any colon, gives the module and the class of its backend.
BACKENDS = {
    "auto": ("cpu.backend", "CpuBackend"),
    "cpu": ("cpu.backend", "CpuBackend"),
}
PRECISIONS = "auto", "float32", "int16", "int8"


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
        raise DarkpyError(f"device {device!r} is not available; choose from {', '.join(BACKENDS)}")
    if precision not in PRECISIONS:
        raise DarkpyError(f"precision is one of {', '.join(PRECISIONS)}, not {precision!r}")
    if threads is None:
        threads = min(usable_cores(), limits.THREADS)
    elif not (isinstance(threads, Integral) and 1 <= int(threads) <= limits.THREADS):
        raise DarkpyError(f"threads must be from 1 to {limits.THREADS}, not {threads}")
    module, name = BACKENDS[family]
    make: type[Backend] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return make(EngineOptions(device, precision, int(threads), local_rank))
