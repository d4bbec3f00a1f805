"""Take a Darknet model into PyTorch."""

from typing import TYPE_CHECKING

from darkpy import backends
from darkpy.arguments import Size, read_model
from darkpy.formats.files import PathLike

if TYPE_CHECKING:
    import torch


def to_torch(
    cfg: PathLike | None = None,
    weights: PathLike | None = None,
    size: Size | None = None,
    lineage: str | None = None,
) -> torch.nn.Module:
    """A module in evaluation mode that gives what `Model.forward` gives, as a list of tensors.

    The arguments are those of `load`.
    """
    network, arrays, _ = read_model(cfg, weights, size=size, lineage=lineage)
    return backends.torch_module(network.graph, arrays, network.time_steps).eval()
