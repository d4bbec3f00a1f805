"""Detect in each frame of a video, a camera or a stream."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from darkpy.formats.files import PathLike
from darkpy.model import Model, Search
from darkpy.vision import drawing, feeds
from darkpy.vision.detections import Detections
from darkpy.vision.video import Frame, Video


class Sighting(NamedTuple):
    number: int  # of the frame, from 1
    seconds: float
    found: Detections


def watch(
    model: Model, source: PathLike | int, out: PathLike | None = None,
    font: PathLike | None = None, search: Search | None = None,
) -> Iterator[Sighting]:  # fmt: skip
    """`out` receives the drawn video. `search` is from `Model.search`."""
    wanted = search or model.search()

    def work(frame: Frame, threads: int) -> tuple[Frame, Detections, Any]:
        pixels = frame.pixels()
        found = model.detect_one(model.read(pixels), wanted, threads)
        found.source = pixels, False
        return frame, found, out and Video.prepare(drawing.draw(pixels, found, font))

    model.reset()
    with contextlib.closing(Video(str(source), Path(out) if out else None)) as video:
        results = model.each(work, video.frames())
        if feeds.is_live(str(source)):  # one at a time, so that no frame waits for later ones
            results = (work(frame, model.threads) for frame in video.frames())
        for frame, found, picture in results:
            if picture:
                video.write(frame, picture)
            yield Sighting(frame.number, frame.seconds, found)
