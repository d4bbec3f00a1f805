"""Pair an image's detections with its labels, and say what kind of mistake each of the rest is."""

import enum
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.graph.ops import Array
from darkpy.training import metrics
from darkpy.vision.boxes import pairwise_iou, to_corners
from darkpy.vision.detections import Detections

TIGHT, LOOSE = 0.5, 0.1  # the IoU above which a box has found an object, and has nearly found it
CONFIDENT = 0.5  # a score
CLEAR_OF_LABELS = 0.3  # the most IoU with any label, for a detection that may be a gap in them


class Verdict(enum.StrEnum):
    RIGHT = "right"
    MISSED = "missed"  # a label that no detection is paired with
    FALSE = "false"  # a detection that no label is paired with
    WRONG_CLASS = "wrong-class"
    LOOSE = "loose"
    IGNORED = "ignored"  # it found a difficult object


MISTAKES = Verdict.MISSED, Verdict.FALSE, Verdict.WRONG_CLASS, Verdict.LOOSE


class Review(NamedTuple):
    """Of one image."""

    found: Detections
    truth: Array
    verdicts: list[Verdict]  # for each detection
    partners: dict[int, int]  # the detection for each row of the truth that has one
    gaps: list[int]  # false detections that are sure, and clear of every label

    def truth_verdict(self, row: int) -> Verdict:
        return self.verdicts[self.partners[row]] if row in self.partners else Verdict.MISSED

    def mistakes(self) -> Counter[Verdict]:
        counts = Counter(verdict for verdict in self.verdicts if verdict in MISTAKES)
        return counts + Counter({Verdict.MISSED: len(self.truth) - len(self.partners)})

    def confusions(self, nothing: int) -> Counter[tuple[int, int]]:
        """(truth, prediction) pairs. A loose box has not found its object."""
        labels, guesses = self.truth[:, 4].astype(int).tolist(), self.found.class_id.tolist()
        counts = Counter[tuple[int, int]]()
        for row, label in enumerate(labels):
            hit = self.truth_verdict(row) in (Verdict.RIGHT, Verdict.WRONG_CLASS)
            counts[label, guesses[self.partners[row]] if hit else nothing] += 1
        for guess, verdict in zip(guesses, self.verdicts, strict=True):
            if verdict in (Verdict.FALSE, Verdict.LOOSE):
                counts[nothing, guess] += 1
        return counts


def review(found: Detections, truth: Array, difficult: Array) -> Review:
    """Right pairs are made first, then those of the wrong class, then loose ones."""
    indices, rows, overlaps = _overlapping(found.relative, truth)
    same, tight = found.class_id[indices] == truth[rows, 4], overlaps > TIGHT
    ignorable = metrics.best_overlaps(found, difficult)[1] > TIGHT
    verdicts = [Verdict.IGNORED if ignored else Verdict.FALSE for ignored in ignorable]
    partners: dict[int, int] = {}
    for verdict, eligible in (
        (Verdict.RIGHT, same & tight),
        (Verdict.WRONG_CLASS, ~same & tight & ~ignorable[indices]),
        (Verdict.LOOSE, same & ~tight & ~ignorable[indices]),
    ):
        order = np.lexsort((-overlaps[eligible], -found.confidence[indices[eligible]]))
        pairs = zip(indices[eligible][order].tolist(), rows[eligible][order].tolist(), strict=True)
        for index, row in pairs:
            if row not in partners and verdicts[index] in (Verdict.FALSE, Verdict.IGNORED):
                verdicts[index], partners[row] = verdict, index
    suspects = found.confidence >= CONFIDENT
    suspects[indices[overlaps > CLEAR_OF_LABELS]] = False
    gaps = [i for i in np.flatnonzero(suspects).tolist() if verdicts[i] == Verdict.FALSE]
    return Review(found, truth, verdicts, partners, gaps)


def _overlapping(boxes: Array, truth: Array) -> tuple[NDArray[np.int64], NDArray[np.int64], Array]:
    """(index of a box, row of the truth, IoU) for each pair that is at least loose."""
    run, parts = max(1, metrics.PAIRS_AT_ONCE // max(len(truth), 1)), []
    for first in range(0, max(len(boxes), 1), run):
        overlaps = pairwise_iou(to_corners(boxes[first : first + run]), to_corners(truth))
        indices, rows = np.nonzero(overlaps > LOOSE)
        parts.append((first + indices, rows, overlaps[indices, rows]))
    indices, rows, overlaps = map(np.concatenate, zip(*parts, strict=True))
    return indices, rows, overlaps
