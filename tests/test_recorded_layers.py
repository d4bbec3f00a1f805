"""Layers that C Darknet lacks, against what scripts/record_layers.py got from PyTorch's modules."""

import numpy as np
import pytest
from checks import trainer
from helpers import ROOT, relative_error, write_cfg

import darkpy
from darkpy.backends import Conditions
from darkpy.graph.ops import Parameter
from darkpy.layers.storage import load_arrays

with np.load(ROOT / "tests/data/recorded_layers.npz") as archive:
    RECORDED = dict(archive)
NAMES = [key.removesuffix("/cfg") for key in RECORDED if key.endswith("/cfg")]


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(tmp_path, checked, device, name):
    case = {key.partition("/")[2]: a for key, a in RECORDED.items() if key.startswith(f"{name}/")}
    cfg, weights = write_cfg(tmp_path / "n.cfg", str(case["cfg"])), tmp_path / "n.weights"
    weights.write_bytes(case["weights"].tobytes())
    model = darkpy.load(cfg, weights, device=device, precision="float32")
    (output,) = model.forward(RECORDED["input"])
    flat = case["output"].ndim == 2
    assert relative_error(output[:, :, 0, 0] if flat else output, case["output"]) < 1e-5

    engine = trainer(model.network, load_arrays(model.network, weights), len(output), device=device)
    engine.forward(RECORDED["input"], Conditions())
    engine.deltas[0][:] = case["upstream"].reshape(output.shape).transpose(0, 2, 3, 1)
    engine.backward()
    gradient = engine.parameter_deltas()[Parameter(0, "weights", case["gradient"].shape)]
    assert relative_error(gradient, case["gradient"]) < 1e-4
