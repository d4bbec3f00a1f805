"""Follow objects from frame to frame, with Norfair's Kalman filter and matching."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from darkpy import limits
from darkpy.errors import LimitError, extra, needing
from darkpy.vision.boxes import to_corners
from darkpy.vision.detections import Detections

with needing("tracking", extra("track")):
    import norfair_rs as norfair

# Boxes are matched at this many times their size, so that one may move by its own width.
ENLARGEMENT = 2
LEAST_OVERLAP = 0.2
SIGHTINGS_TO_CONFIRM = 3
MEMORY = 1.0  # seconds for which a hidden object keeps its number
LEAST_MEMORY = 10  # frames
WANTED_SHARE = 0.25  # of an object's scores, at which it is taken to be of a wanted class


@dataclass(eq=False)
class Track:
    """One object. A detector may call it many things on its way, so its scores are added up."""

    votes: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    box: tuple[float, ...] = ()  # where it was last seen: centre and size, in pixels
    number: int | None = None  # from 1, once it is confirmed and of a wanted class
    class_id: int = 0  # the wanted class with most votes


class Tracker:
    """Follows objects of every class, so as not to lose one while it goes by a wrong name."""

    def __init__(self, frames_a_second: float, classes: Collection[int] | None = None) -> None:
        self.classes = classes
        self.tracks: dict[int, Track] = {}  # those that are remembered, by Norfair's number
        self._numbers, self._frame = itertools.count(1), 0
        self._matcher = norfair.Tracker(
            "iou",
            1 - LEAST_OVERLAP,
            hit_counter_max=max(LEAST_MEMORY, round(MEMORY * min(frames_a_second, 240))),
            initialization_delay=SIGHTINGS_TO_CONFIRM - 1,
            # Norfair's own filter starts sure that objects stand still, and loses fast ones.
            filter_factory=norfair.OptimizedKalmanFilterFactory(Q=0.4, vel_variance=30),
            past_detections_length=0,
        )

    def update(self, found: Detections) -> Detections:
        """Takes one box for each object. Returns those that have a number, with their names."""
        if len(found) > limits.TRACKED_BOXES:
            raise LimitError(
                f"a frame has {len(found):,} boxes, and at most {limits.TRACKED_BOXES:,} can be "
                "tracked; raise the threshold"
            )
        self._frame += 1
        boxes = np.nan_to_num(found.relative).astype(float) * (found.image_size * 2)
        sizes = boxes[:, 2:].clip(1, None) * ENLARGEMENT
        corners = to_corners(np.hstack([boxes[:, :2], sizes])).reshape(-1, 2, 2)
        self._matcher.update(
            [norfair.Detection(box, data=(self._frame, row)) for row, box in enumerate(corners)]
        )
        known, self.tracks, reported = self.tracks, {}, {}
        classes, scores, places = found.class_id.tolist(), found.confidence.tolist(), boxes.tolist()
        for matched in self._matcher.tracked_objects:
            track = self.tracks[matched.global_id] = known.get(matched.global_id) or Track()
            assert matched.last_detection
            frame, row = matched.last_detection.data  # type: ignore[attr-defined]
            if frame == self._frame:
                track.box = tuple(places[row])
                track.votes[classes[row]] += scores[row]
                self._name(track, confirmed=not matched.is_initializing)
                if track.number:
                    reported[row] = track
        rows = sorted(reported)
        followed = found[np.array(rows, np.int64)]
        followed.class_id = np.array([reported[row].class_id for row in rows], np.int64)
        followed.track_id = np.array([reported[row].number for row in rows], np.int64)
        return followed

    def _name(self, track: Track, confirmed: bool) -> None:
        wanted = {
            class_id: votes
            for class_id, votes in track.votes.items()
            if self.classes is None or class_id in self.classes
        }
        if not wanted:
            return
        track.class_id = max(wanted, key=wanted.__getitem__)
        share = sum(wanted.values()) / sum(track.votes.values())
        if confirmed and not track.number and share >= WANTED_SHARE:
            track.number = next(self._numbers)
