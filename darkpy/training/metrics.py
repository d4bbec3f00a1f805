"""Average precision at an IoU of 0.5, by Darknet's rule and by that of PASCAL VOC 2007."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.graph.ops import Array
from darkpy.vision.boxes import pairwise_iou, to_corners
from darkpy.vision.detections import Detections

METRICS = "darknet", "voc07"
PAIRS_AT_ONCE = 1 << 20


class Matches(NamedTuple):
    """One image's detections, less those that found a difficult object."""

    classes: NDArray[np.int64]
    scores: Array
    correct: NDArray[np.bool_]


def _best(
    found: Detections, truth: Array, metric: str
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each detection, the truth of its class that it overlaps most, and that overlap."""
    rows, overlaps = np.zeros(len(found), np.int64), np.zeros(len(found))
    if len(truth):
        # VOC counts both end pixels in a box's size.
        growth = np.array([0, 0, *(1 / side for side in found.image_size)]) * (metric == "voc07")
        boxes, wanted = to_corners(found.relative) + growth, to_corners(truth) + growth
        run = max(1, PAIRS_AT_ONCE // len(truth))
        for part in (slice(first, first + run) for first in range(0, len(found), run)):
            pairs = pairwise_iou(boxes[part], wanted) * (found.class_id[part, None] == truth[:, 4])
            rows[part], overlaps[part] = pairs.argmax(1), pairs.max(1)
    return rows, overlaps


def match(found: Detections, truth: Array, difficult: Array, metric: str) -> Matches:
    """A truth goes to the best-scoring detection that chose it. There is no second choice."""
    rows, overlaps = _best(found, truth, metric)
    ignorable = _best(found, difficult, metric)[1]
    if metric == "voc07":
        ignored = (ignorable >= 0.5) & (ignorable > overlaps)
        hits = (overlaps >= 0.5) & ~ignored
    else:
        hits = overlaps > 0.5
        ignored = (ignorable > 0.5) & ~hits
    correct = np.zeros(len(found), bool)
    correct[np.flatnonzero(hits)[np.unique(rows[hits], return_index=True)[1]]] = True
    return Matches(found.class_id[~ignored], found.confidence[~ignored], correct[~ignored])


def average_precisions(
    matches: list[Matches], truth_counts: NDArray[np.int64], metric: str
) -> list[float]:
    """A class with no truths scores 0."""
    classes, scores, correct = map(np.concatenate, zip(*matches, strict=True))
    order = np.lexsort((-scores, classes))
    by_class = np.split(
        correct[order], np.searchsorted(classes[order], np.arange(1, len(truth_counts)))
    )
    results = []
    for hits, truths in zip(by_class, truth_counts, strict=True):
        found = np.cumsum(hits)
        precision = found / np.arange(1, len(hits) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]  # the best at this recall or beyond
        if metric == "voc07":
            reached = np.searchsorted(10 * found, np.arange(11) * truths)
            results.append(float(np.append(envelope, 0)[reached].mean()))
        else:
            results.append(float(envelope[hits].sum() / max(truths, 1)))
    return results
