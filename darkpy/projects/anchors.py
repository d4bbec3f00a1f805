"""Anchors: k-means over the boxes' sizes, with 1 - IoU as the distance."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.errors import DataError
from darkpy.formats.cfg import Changes, Section
from darkpy.layers.heads.anchored import AnchoredHead
from darkpy.layers.network import Network

Sizes = NDArray[np.floating]  # [n, (width, height)]
RESTARTS, ROUNDS, MOST_BOXES, MOST_ANCHORS = 5, 100, 10_000, 64


class Anchors(NamedTuple):
    sizes: Sizes  # by rising area
    overlap: float  # the mean IoU of each box with its best anchor

    def text(self) -> str:
        digits = 0 if self.sizes.min() >= 8 else 2
        return ", ".join(f"{w:.{digits}f},{h:.{digits}f}" for w, h in np.maximum(self.sizes, 0.01))


def anchor_needs(network: Network) -> dict[Section, tuple[int, tuple[int, ...]]]:
    """For each head with anchors: how many, and the image's (width, height) in their unit."""
    return {
        layer.section: (
            len(layer.head.anchors),
            layer.output.shape[:0:-1] if layer.kind == "region" else network.size,
        )
        for layer in network.layers
        if isinstance(layer.head, AnchoredHead)
    }


def fitted_keys(network: Network, boxes: Sizes, seed: int) -> Changes:
    """Anchors for `boxes`, whose sizes are in fractions, and masks that use every one of them.

    Heads keep their order from small objects to large. Those that shared anchors still do.
    """
    changes: Changes = {}
    sharers: defaultdict[tuple[tuple[float, ...], ...], list[Section]] = defaultdict(list)
    for section, (count, unit) in anchor_needs(network).items():
        if section.name == "region":  # which has no mask
            changes[section] = {"anchors": fit_anchors(boxes * unit, count, seed).text()}
    for layer in network.layers:
        if isinstance(layer.head, AnchoredHead) and layer.section not in changes:
            sizes = layer.head.anchors[layer.head.mask].tolist()
            sharers[tuple(map(tuple, sizes))].append(layer.section)
    if sharers:
        total, start = sum(map(len, sharers)), 0
        anchors = fit_anchors(boxes * network.size, total, seed).text()
        for own in sorted(sharers, key=lambda sizes: np.prod(sizes, axis=1).mean()):
            mask = ",".join(map(str, range(start, start + len(own))))
            start += len(own)
            changes |= {s: {"anchors": anchors, "num": total, "mask": mask} for s in sharers[own]}
    return changes


def overlaps(sizes: Sizes, anchors: Sizes) -> Sizes:
    common = np.minimum(sizes[:, :1], anchors[:, 0]) * np.minimum(sizes[:, 1:], anchors[:, 1])
    result: Sizes = common / (sizes.prod(1)[:, None] + anchors.prod(1) - common)
    return result


def fit_anchors(sizes: Sizes, count: int, seed: int = 0) -> Anchors:
    if not len(sizes) or not 1 <= count <= MOST_ANCHORS:
        raise DataError(
            f"anchors need at least one labelled box, and a count from 1 to {MOST_ANCHORS}"
        )
    rng = np.random.default_rng(seed)
    sample = rng.permutation(sizes.astype(float))[:MOST_BOXES]
    tries = (_refine(sample, _spread_out(sample, count, rng)) for _ in range(RESTARTS))
    best = max(tries, key=lambda anchors: float(overlaps(sample, anchors).max(1).mean()))
    return Anchors(best[np.argsort(best.prod(1))], float(overlaps(sizes, best).max(1).mean()))


def _spread_out(sizes: Sizes, count: int, rng: np.random.Generator) -> Sizes:
    """k-means++. Once every box has its anchor, the others are smaller and larger by turns."""
    anchors = sizes[:1]
    while len(anchors) < count:
        distances = (1 - overlaps(sizes, anchors).max(1)) ** 2
        if distances.max() > 1e-6:
            new = sizes[rng.choice(len(sizes), p=distances / distances.sum())]
        else:
            new = anchors.max(0) * 1.25 if len(anchors) % 2 else anchors.min(0) / 1.25
        anchors = np.vstack([anchors, new])
    return anchors


def _refine(sizes: Sizes, anchors: Sizes) -> Sizes:
    for _ in range(ROUNDS):
        nearest = overlaps(sizes, anchors).argmax(1)
        members = np.bincount(nearest, minlength=len(anchors))[:, None]
        sums = np.column_stack([np.bincount(nearest, side, len(anchors)) for side in sizes.T])
        moved = np.where(members > 0, sums / np.maximum(members, 1), anchors)
        if np.allclose(moved, anchors, rtol=1e-3):
            break
        anchors = moved
    return anchors
