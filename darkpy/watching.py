"""Detect in each frame of a video, a camera or a stream."""

import contextlib
import logging
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

from darkpy.formats.files import PathLike
from darkpy.formats.inputs import require_not_input
from darkpy.model import Model, Search
from darkpy.vision import drawing, feeds, recording
from darkpy.vision.detections import Detections
from darkpy.vision.streams import Stream
from darkpy.vision.video import Frame, Video

log = logging.getLogger("darkpy")


class Sighting(NamedTuple):
    number: int  # of the frame, from 1
    seconds: float
    found: Detections


def watch(
    model: Model, source: PathLike | int, out: PathLike | None = None,
    font: PathLike | None = None, search: Search | None = None,
) -> Generator[Sighting]:  # fmt: skip
    """`out` receives the drawn video. `search` is from `Model.search`."""
    wanted, text = search or model.search(), str(source)

    def work(frame: Frame, threads: int) -> tuple[Frame, Detections, Any]:
        pixels = frame.pixels()
        found = model.detect_one(model.read(pixels), wanted, threads)
        found.source = pixels, False
        return frame, found, out and recording.prepare(drawing.draw(pixels, found, font))

    if out:
        require_not_input(out, text)
    model.reset()
    with contextlib.ExitStack() as stack:
        reader = (Stream if feeds.is_live(text) else Video)(text, with_sound=bool(out))
        stack.callback(reader.close)
        results = model.each(work, reader.frames())
        if isinstance(reader, Stream):  # one at a time, so that no frame waits for later ones
            results = (work(frame, model.threads) for frame in reader.frames())
        film = None
        try:
            for frame, found, picture in results:
                if out and not film:
                    video = reader.video if isinstance(reader, Stream) else reader
                    assert video
                    film = recording.Recording(Path(out), video, frame, picture)
                    stack.callback(film.close)
                    log.warning("Drawing %s in %s", video.name, film.path)
                if film:
                    film.write(frame, picture)
                yield Sighting(frame.number, float(frame.seconds), found)
        finally:
            if damaged := reader.tally.damaged:
                log.warning("%s: skipped %d damaged packets", feeds.name_of(text), damaged)
