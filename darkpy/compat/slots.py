"""Boxes as Darknet keeps them: one for each slot, with a score for every class."""

from typing import NamedTuple

import numpy as np

from darkpy.decoding import Maps
from darkpy.errors import DarkpyError
from darkpy.graph.ops import Array
from darkpy.vision.boxes import suppress


class BOX(NamedTuple):
    x: float
    y: float
    w: float
    h: float


class DETECTION(NamedTuple):
    bbox: BOX
    classes: int
    best_class_idx: int
    prob: Array
    objectness: float


class Boxes:
    def __init__(self, places: Array, objectness: Array, scores: Array) -> None:
        self.places, self.objectness, self.scores = places, objectness, scores

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, row: int) -> DETECTION:
        scores, box = self.scores[row], BOX(*self.places[row].tolist())
        best = int(scores.argmax()) if scores.any() else -1
        return DETECTION(box, len(scores), best, scores, float(self.objectness[row]))

    def suppress_by_class(self, overlap: float) -> None:
        rows, classes = np.nonzero(self.scores)
        dropped = self._dropped(rows, self.scores[rows, classes], classes, overlap)
        self.scores[rows[dropped], classes[dropped]] = 0

    def suppress_by_objectness(self, overlap: float) -> None:
        rows = np.flatnonzero(self.objectness)
        dropped = rows[self._dropped(rows, self.objectness[rows], 0 * rows, overlap)]
        self.scores[dropped] = self.objectness[dropped] = 0

    def _dropped(
        self, rows: np.ndarray, scores: Array, classes: np.ndarray, overlap: float
    ) -> np.ndarray:
        places, dropped = self.places[rows], np.ones(len(rows), bool)
        fractions = places / places[:, :2].max(initial=1)  # they may be in pixels
        dropped[suppress(fractions, scores, classes, overlap)] = False
        return dropped


def boxes_of(maps: Maps, thresh: float, hier: float | None = 0.5) -> Boxes:
    """Those with an objectness or a score above `thresh`. Lower scores become zero."""
    if not maps.network.heads:
        raise DarkpyError(f"{maps.network.path} has no detection head")
    parts = [head.scored(thresh, hier) for head in maps.heads]
    boxes, objectness, scores, _ = map(np.concatenate, zip(*parts, strict=True))
    kept = (objectness > thresh) | scores.any(1)
    return Boxes(boxes[kept], objectness[kept], scores[kept])
