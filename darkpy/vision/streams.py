"""Read a camera or a stream in a thread of its own.

The caller then never waits inside FFmpeg, so Ctrl-C works at once, and a slow caller costs frames
rather than delay.
"""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from darkpy.errors import ImageError
from darkpy.vision.feeds import Feed
from darkpy.vision.video import Frame, Tally, Video

RECONNECTION_PAUSES = 0.5, 1.5, 4.0  # seconds before each attempt
STEADY = 10  # seconds of connection, after which the attempts are counted afresh
MOST_LAG = 0.25  # seconds for which a live frame waits before a newer one takes its place
READ_AHEAD = 8  # frames, of a source that comes faster than it plays

log = logging.getLogger("darkpy")


class Waiting(NamedTuple):
    frame: Frame
    due: float  # when it should be taken, by `time.monotonic`


class Stream:
    """Frames as `Video` gives them. `video` is the first connection, once there is a frame."""

    def __init__(self, source: Feed, with_sound: bool = False) -> None:
        self.source, self.with_sound, self.tally = source, with_sound, Tally()
        self.video: Video | None = None
        self._waiting: deque[Waiting] = deque()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._ended = False
        self._failure: Exception | None = None
        self._reader = threading.Thread(target=self._read, name="darkpy-stream", daemon=True)

    def frames(self) -> Iterator[Frame]:
        self._reader.start()
        while True:
            with self._changed:
                while not (self._waiting or self._ended):
                    self._changed.wait(0.2)  # Windows delivers Ctrl-C only between waits
                if not self._waiting:
                    break
                self._drop_late()
                frame = self._waiting.popleft().frame
                self._changed.notify_all()
            yield frame
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """A reader that is stalled lets go of its source when it times out."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        if self._reader.is_alive():
            self._reader.join(0.5)

    def _read(self) -> None:
        try:
            self._read_and_reconnect()
        except Exception as problem:
            self._failure = problem
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _read_and_reconnect(self) -> None:
        """A stream that ends in good order and does not come back is no fault."""
        pauses, failure = iter(RECONNECTION_PAUSES), None
        while True:
            began, before = time.monotonic(), self.tally.frames
            try:
                self._read_connection()
                failure = None
            except ImageError as problem:
                if not self.tally.frames or self.tally.frames > before:
                    failure = problem
            if self.tally.frames > before and time.monotonic() - began > STEADY:
                pauses = iter(RECONNECTION_PAUSES)
            lasting = self.video and self.video.endless and self.tally.frames
            if not lasting or self._closed.is_set() or (pause := next(pauses, None)) is None:
                break
            assert self.video
            log.warning("%s has stopped; connecting again in %g s", self.video.name, pause)
            if self._closed.wait(pause):
                break
        if failure:
            raise failure

    def _read_connection(self) -> None:
        start = time.monotonic() - float(self.tally.seconds or 0)  # of the source's clock, on ours
        with contextlib.closing(Video(self.source, self.with_sound, self.tally)) as video:
            self.video = self.video or video
            for frame in video.frames():
                now = time.monotonic()
                if video.waited > 0.5 / video.rate:  # so this frame is as new as can be had
                    start = min(start, now - float(frame.seconds))
                # Frames that come in a burst, as HLS's do, are due one after the other.
                due = max(now, start + float(frame.seconds)) if video.endless else math.inf
                self._offer(Waiting(frame, due))
                if self._closed.is_set():
                    return

    def _offer(self, waiting: Waiting) -> None:
        with self._changed:
            self._waiting.append(waiting)
            self._drop_late()
            self._changed.notify_all()
            while (
                len(self._waiting) >= READ_AHEAD
                and waiting.due > time.monotonic()
                and not self._closed.is_set()
            ):
                self._changed.wait(0.02)

    def _drop_late(self) -> None:
        """The newest frame always stays, and takes over the sound of those that go."""
        while len(self._waiting) > 1 and self._waiting[0].due < time.monotonic() - MOST_LAG:
            late = self._waiting.popleft().frame
            self._waiting[0].frame.sounds[:0] = late.sounds
            self.tally.dropped += 1
