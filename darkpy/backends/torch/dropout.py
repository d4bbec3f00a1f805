"""Dropout's masks. They are hashed from the seed exactly as the CPU engine's kernels hash theirs,
so that a run is the same on every backend.
"""

import torch
from torch import Tensor

from darkpy.graph import ops
from darkpy.graph.graph import Node

LOW_32_BITS = 0xFFFFFFFF
LAYER_SPACING = 0x9E3779B9  # so that the layers' draws start far apart


def _uniform(count: int, layer: int, seed: Tensor) -> Tensor:
    """A layer's first `count` draws, each from 0 to 1."""
    bits = torch.arange(count, device=seed.device) + layer * LAYER_SPACING
    bits = (bits + (seed & LOW_32_BITS)) & LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & LOW_32_BITS
    bits = ((bits ^ (bits >> 15) ^ (seed >> 32)) * 0x846CA68B) & LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & LOW_32_BITS
    return (bits >> 8).float() * 2.0**-24


def drop(node: Node[ops.Dropout], x: Tensor, seed: Tensor, growth: Tensor) -> Tensor:
    """`growth` rises from 0 to 1 during a run, and scales dropped blocks' chance and side."""
    if node.op.block:
        return x * _block_mask(node, x.shape[0], seed, growth).to(x.dtype)
    images, channels, height, width = x.shape
    draws = _uniform(x.numel(), node.layer, seed).view(images, height, width, channels)
    kept = draws.permute(0, 3, 1, 2) >= node.op.probability
    return x * kept / (1 - node.op.probability)


def _block_mask(node: Node[ops.Dropout], images: int, seed: Tensor, growth: Tensor) -> Tensor:
    """A channel that is hit loses one square. The rest of its image is scaled up to match."""
    channels, height, width = node.output.shape
    side = (node.op.block * growth).floor().clamp(1, min(height, width))
    for_each_cell = node.op.probability * growth / side**2
    chance = -torch.expm1(height * width * torch.log1p(-for_each_cell))
    draws = _uniform(3 * images * channels, node.layer, seed).view(images, channels, 1, 1, 3)

    def covered(positions: Tensor, draw: Tensor) -> Tensor:
        first = (draw * (positions.numel() - side + 1)).floor()
        return (positions >= first) & (positions < first + side)

    rows, columns = (torch.arange(count, device=seed.device) for count in (height, width))
    hit = draws[..., 0] < chance
    lost = hit & covered(rows[:, None], draws[..., 1]) & covered(columns, draws[..., 2])
    left = node.output.shape.size - hit.sum(1, keepdim=True) * side**2
    return ~lost * (node.output.shape.size / left.clamp(min=1))
