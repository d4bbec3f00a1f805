import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from darkpy.layers.network import Network
from darkpy.layers.storage import initial_arrays

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
AWKWARD = ROOT / "tests/data/awkward"
DARKPY = [sys.executable, "-m", "darkpy"]


def torch_device():
    """Where the PyTorch backend is tested. Naming a device forbids those tests to skip."""
    if "DARKPY_TEST_DEVICE" not in os.environ:
        pytest.importorskip("torch", reason="needs the torch extra")
    return os.environ.get("DARKPY_TEST_DEVICE", "torch:cpu")


def write_cfg(path, text):
    """`text` has its sections and keys separated by any white space."""
    path.write_text("\n".join(text.split()) + "\n")
    return path


def network_from(text, lineage=None):
    with tempfile.TemporaryDirectory() as folder:
        return Network.read(write_cfg(Path(folder, "net.cfg"), text), lineage=lineage)


def random_arrays(network, rng):
    arrays = initial_arrays(network, int(rng.integers(1000)))
    for parameter, array in arrays.items():
        if parameter.role == "weights":
            array *= 1.7
        elif parameter not in network.constants:
            low = 0.5 if parameter.role in ("scales", "variance") else -0.5
            array[:] = rng.uniform(low, low + 1, array.shape)
    return arrays


def copied(arrays):
    return {parameter: array.copy() for parameter, array in arrays.items()}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-6)


def run_cli(*arguments, **options):
    return subprocess.run(
        [*DARKPY, *map(str, arguments)], capture_output=True, text=True, **options
    )
