"""Detect, track and count in each frame of a video, a camera or a stream."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, SupportsIndex

from PIL import Image

from darkpy import parallel
from darkpy.errors import DarkpyError
from darkpy.formats.files import Names, PathLike
from darkpy.formats.inputs import require_not_input
from darkpy.model import Model
from darkpy.searching import Search
from darkpy.vision import feeds, recording
from darkpy.vision.counting import Census, Counts
from darkpy.vision.detections import Classes, Detections
from darkpy.vision.images import Pixels
from darkpy.vision.places import Coordinates, Counting
from darkpy.vision.results import Results
from darkpy.vision.streams import Stream
from darkpy.vision.video import Frame, Video

log = logging.getLogger("darkpy")


class _Unpacked(NamedTuple):
    number: int  # of the frame, from 1
    seconds: float
    found: Detections


class Sighting(_Unpacked):
    """Unpacks as `number, seconds, found`."""

    counts: Counts | None = None  # when tracking


def watch(
    model: Model,
    source: PathLike | int | IO[bytes],
    out: PathLike | None = None,
    font: PathLike | None = None,
    *,
    thresh: float = 0.25,
    nms: float = 0.45,
    letterbox: bool | None = None,
    hier: float = 0.5,
    classes: Classes | None = None,
    tile: int | None = None,
    across_classes: bool | None = None,
    track: bool = False,
    lines: Iterable[Coordinates] = (),
    zones: Iterable[Coordinates] = (),
    csv: PathLike | None = None,
    crops: PathLike | None = None,
    blur: Classes | None = None,
    line_width: int | None = None,
    labels: bool = True,
    scores: bool = True,
    show: bool = False,
    host: str = "127.0.0.1",
    port: int = 0,
) -> Generator[Sighting]:
    """A `Sighting` for each frame. `out` receives the drawn video, and `crops` is a folder.

    The other options are those of `Model.detect` and of `darkpy detect`.
    """
    feed = str(source) if isinstance(source, str | os.PathLike | SupportsIndex) else source
    search = model.search(thresh, nms, letterbox, hier, classes, tile, across_classes)
    counting = Counting.parse(track, lines, zones)
    style: dict[str, Any] = {"line_width": line_width, "labels": labels, "scores": scores}
    with Results(model.names, blur=blur, crops=crops, font=font, **style) as results:
        if csv:
            results.open_table(csv, feeds.is_fleeting(feed))
        if show:
            log.warning("Showing it at %s", results.open_viewer().listen("page", port, host))
        yield from Watch(model, feed, search, results, counting, out).sightings()


@dataclass
class _Work:
    """A frame on its way through the stages of a `Watch`."""

    frame: Frame
    pixels: Pixels
    found: Detections
    counts: Counts | None = None
    draw: Callable[[], Image.Image] | None = None  # draws once, when first called
    picture: Any = None  # prepared for the recording


class Watch:
    """One pass over one source.

    Detecting and drawing take whole frames in several threads. Tracking comes between them, and
    writing after them, each in the frames' order.
    """

    def __init__(
        self,
        model: Model,
        source: feeds.Feed,
        search: Search,
        results: Results,
        counting: Counting | None = None,
        out: PathLike | None = None,
    ) -> None:
        self.model, self.source, self.search, self.results = model, source, search, results
        self.counting, self.out = counting, Path(out) if out else None
        self.name = feeds.name_of(source)
        self.stem = Names().new(feeds.stem_of(source))  # begins the names of crops
        self._reader: Video | Stream | None = None
        self._census: Census | None = None

    @property
    def video(self) -> Video:
        """Known once there is a frame."""
        video = self._reader.video if isinstance(self._reader, Stream) else self._reader
        assert video
        return video

    def sightings(self) -> Generator[Sighting]:
        if self.out and isinstance(self.source, str):
            require_not_input(self.out, self.source)
        elif self.out:
            require_not_input(self.out)
        self.model.reset()
        with contextlib.ExitStack() as stack:
            kind = Stream if feeds.is_live(self.source) else Video
            reader = self._reader = kind(self.source, with_sound=bool(self.out))
            stack.callback(reader.close)
            stack.callback(self._tell_damage)
            film = None
            for work in stack.enter_context(contextlib.closing(self._stages(reader.frames()))):
                if self.out and not film:
                    film = recording.Recording(self.out, self.video, work.frame, work.picture)
                    stack.callback(film.close)
                    log.warning("Drawing %s in %s", self.name, film.path)
                if film:
                    film.write(work.frame, work.picture)
                yield self._report(work)

    def _stages(self, frames: Iterator[Frame]) -> Generator[_Work]:
        """A live source's frames go one at a time, so that none waits for later ones."""
        live, threads = feeds.is_live(self.source), self.model.threads
        if live:
            detected = (self._detect(frame, threads) for frame in frames)
        else:
            detected = self.model.each(self._detect, frames)
        with contextlib.closing(detected):
            works = self._track(detected, self.counting) if self.counting else detected
            if not live and threads > 1 and (self.out or self.results.crop_folders):
                yield from parallel.in_order(self._draw, works, threads, ahead=1)
            else:
                yield from map(self._draw, works)

    def _detect(self, frame: Frame, threads: int) -> _Work:
        pixels, search = frame.pixels(), self.search
        everything = self.model.detect_one(self.model.read(pixels), search.unchosen(), threads)
        pixels = self.results.hide(pixels, everything)
        everything.source = pixels, False
        # The tracker chooses classes itself, by what each object is called over time.
        found = everything.one_name_each() if self.counting else search.choose(everything)
        return _Work(frame, pixels, found)

    def _track(self, detected: Iterable[_Work], counting: Counting) -> Iterator[_Work]:
        from darkpy.vision.tracking import Tracker

        tracker, size = None, None
        for work in detected:
            if not tracker or not self._census:
                tracker, size = (
                    Tracker(float(self.video.rate), self.search.classes),
                    work.found.image_size,
                )
                self._census = Census(counting, size, self.model.names)
            if work.found.image_size != size and (counting.lines or counting.zones):
                raise DarkpyError(f"{self.name}: its size changed, so the counts would be wrong")
            work.found = tracker.update(work.found)
            work.counts = self._census.update(tracker.tracks.values())
            yield work

    def _draw(self, work: _Work) -> _Work:
        pixels, found, overlay = work.pixels, work.found, None
        if self._census and work.counts:
            overlay = functools.partial(self._census.draw, work.counts)
        work.draw = functools.cache(lambda: self.results.draw(pixels, found, overlay))
        work.picture = recording.prepare(work.draw()) if self.out else None
        self.results.save_crops(pixels, found, f"{self.stem}_{work.frame.number:06}")
        return work

    def _report(self, work: _Work) -> Sighting:
        sighting = Sighting(work.frame.number, float(work.frame.seconds), work.found)
        sighting.counts = work.counts
        if table := self.results.table:
            table.add(self.name, work.found, sighting.number, sighting.seconds)
        if self.results.viewer and work.draw:
            self.results.viewer.show(work.draw)
        return sighting

    def _tell_damage(self) -> None:
        if self._reader and (damaged := self._reader.tally.damaged):
            log.warning("%s: skipped %d damaged packet%s", self.name, damaged, "s" * (damaged > 1))
