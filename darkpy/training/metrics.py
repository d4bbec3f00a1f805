"""Precision, recall and their average, by Darknet's rule and by that of PASCAL VOC 2007."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.graph.ops import Array
from darkpy.vision.boxes import pairwise_iou, to_corners
from darkpy.vision.detections import Detections

METRICS = "darknet", "voc07", "coco"
PAIRS_AT_ONCE = 1 << 20


class Matches(NamedTuple):
    """One image's detections, less those that found a difficult object."""

    classes: NDArray[np.int64]
    scores: Array
    correct: NDArray[np.bool_]
    overlaps: NDArray[np.float64]


def best_overlaps(
    found: Detections, truth: Array, metric: str = "darknet"
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each detection, the truth of its class that it overlaps most, and that overlap."""
    rows, overlaps = np.zeros(len(found), np.int64), np.zeros(len(found))
    if not len(truth):
        return rows, overlaps
    # VOC counts both end pixels in a box's size.
    growth = np.array([0, 0, *(1 / side for side in found.image_size)]) * (metric == "voc07")
    wanted, by_class = to_corners(truth) + growth, np.argsort(found.class_id, kind="stable")
    classes = np.unique(truth[:, 4]).astype(np.int64)
    starts, ends = np.searchsorted(found.class_id[by_class], [classes, classes + 1]).tolist()
    for number, start, end in zip(classes, starts, ends, strict=True):
        own = np.flatnonzero(truth[:, 4] == number)
        run = max(1, PAIRS_AT_ONCE // len(own))
        for first in range(start, end, run):
            part = by_class[first : min(first + run, end)]
            pairs = pairwise_iou(to_corners(found.relative[part]) + growth, wanted[own])
            rows[part], overlaps[part] = own[pairs.argmax(1)], pairs.max(1)
    return rows, overlaps


def match(
    found: Detections, truth: Array, difficult: Array, metric: str, iou: float = 0.5
) -> Matches:
    """A truth goes to the best-scoring detection that chose it. There is no second choice."""
    rows, overlaps = best_overlaps(found, truth, metric)
    ignorable = best_overlaps(found, difficult, metric)[1]
    if metric == "voc07":
        ignored = (ignorable >= iou) & (ignorable > overlaps)
        hits = (overlaps >= iou) & ~ignored
    else:
        hits = overlaps > iou
        ignored = (ignorable > iou) & ~hits
    correct = np.zeros(len(found), bool)
    correct[np.flatnonzero(hits)[np.unique(rows[hits], return_index=True)[1]]] = True
    counted = ~ignored
    return Matches(
        found.class_id[counted], found.confidence[counted], correct[counted], overlaps[counted]
    )


def joined(matches: list[Matches]) -> Matches:
    """Best first."""
    whole = Matches(*map(np.concatenate, zip(*matches, strict=True)))
    order = np.argsort(-whole.scores, kind="stable")
    return Matches._make(column[order] for column in whole)


def curve(scores: Array, correct: NDArray[np.bool_], truths: int) -> NDArray[np.float64]:
    """(score, precision, recall, F1) after each detection."""
    found, taken = np.cumsum(correct), np.arange(1, len(correct) + 1)
    return np.column_stack(
        [scores, found / taken, found / max(truths, 1), 2 * found / (taken + truths)]
    )


def class_curves(matches: Matches, truth_counts: NDArray[np.int64]) -> list[NDArray[np.float64]]:
    order = np.argsort(matches.classes, kind="stable")
    rows = np.split(order, np.searchsorted(matches.classes[order], np.arange(1, len(truth_counts))))
    return [
        curve(matches.scores[r], matches.correct[r], n)
        for r, n in zip(rows, truth_counts, strict=True)
    ]


def average_precision(points: NDArray[np.float64], recalls: int = 0) -> float:
    """The area under a curve, or its mean at so many evenly spaced `recalls`. No truths score 0."""
    _, precision, recall, _ = points.T
    envelope = np.maximum.accumulate(precision[::-1])[::-1]  # the best at this recall or beyond
    if recalls:
        reached = np.searchsorted(recall, np.linspace(0, 1, recalls) - 1e-12)
        return float(np.append(envelope, 0)[reached].mean())
    return float(envelope @ np.diff(recall, prepend=0))


def best_threshold(points: NDArray[np.float64]) -> dict[str, float]:
    """The one with the highest F1, midway between two scores."""
    if not len(points):
        return dict.fromkeys(("threshold", "precision", "recall", "f1"), 0.0)
    following = np.append(points[1:, 0], 0)
    best = int(np.where(following < points[:, 0], points[:, 3], -1).argmax())
    score, precision, recall, f1 = points[best].tolist()
    return {
        "threshold": float(score + following[best]) / 2,
        "precision": precision,
        "recall": recall,
        "f1": f1,
    }


def counts_above(matches: Matches, threshold: float, classes: int) -> NDArray[np.int64]:
    """[(right, wrong), classes]: the detections that score above `threshold`."""
    sure = matches.scores > threshold
    kinds = (matches.classes[sure & kind] for kind in (matches.correct, ~matches.correct))
    return np.array([np.bincount(kind, minlength=classes) for kind in kinds])
