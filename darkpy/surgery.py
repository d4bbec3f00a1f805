"""Make weights files from others: cut short, averaged, or with batch norm folded."""

from pathlib import Path

import numpy as np

from darkpy.errors import DarkpyError
from darkpy.formats import cfg
from darkpy.graph import ops, passes
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays, save_arrays

UNFOLDED = "batchnorm", "deconvolutional"  # their batch norm has no weights of its own before it


def require_new(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise DarkpyError(f"{path} exists; remove it, or choose another name")


def partial(network: Network, weights: Path, layers: int, out: Path) -> None:
    """The first `layers` layers, as a backbone."""
    if not 1 <= layers <= len(network.layers):
        raise DarkpyError(f"{network.path} has {len(network.layers)} layers; cannot keep {layers}")
    save_arrays(network, out, load_arrays(network, weights), 0, layers)


def average(network: Network, files: list[Path], out: Path) -> None:
    totals = {parameter: np.zeros(parameter.shape) for parameter in network.parameters}
    for path in files:
        arrays = load_arrays(network, path)
        for parameter, total in totals.items():
            total += arrays[parameter]
    means = {p: (total / len(files)).astype(np.float32) for p, total in totals.items()}
    save_arrays(network, out, means, 0)


def fold(network: Network, weights: Path, out: Path, out_cfg: Path) -> None:
    """The same function from a cfg without batch norm."""
    arrays = load_arrays(network, weights)
    nodes = [
        node for node in network.graph.nodes if network.layers[node.layer].kind not in UNFOLDED
    ]
    passes.fold_batch_norm(nodes, arrays)
    gone: dict[str, object] = dict.fromkeys(
        ["batch_normalize", "cbn", "dontloadscales", "dontload", "numload"]
    )
    sections = (network.layers[n.layer].section for n in nodes if isinstance(n.op, ops.BatchNorm))
    folded = cfg.edited(network.sections, dict.fromkeys(sections, gone))
    cfg.write_cfg(out_cfg, folded)
    save_arrays(Network(folded, None, network.lineage), out, arrays, 0)
