"""Where `darkpy detect` puts each source's drawing."""

from pathlib import Path
from typing import NamedTuple

import click

from darkpy.cli.sources import Source
from darkpy.formats.files import Names
from darkpy.vision import feeds
from darkpy.vision.images import SUFFIXES

DEFAULT_FOLDER = Path("predictions")


class Destination(NamedTuple):
    drawing: Path | None
    stem: str  # of its crops' names


def names_a_file(out: Path | None) -> bool:
    return bool(out and out.suffix.lower() in SUFFIXES | feeds.VIDEO_SUFFIXES and not out.is_dir())


def folder_of(out: Path | None) -> Path:
    return DEFAULT_FOLDER if out is None else out.parent if names_a_file(out) else out


def choose(sources: list[Source], out: Path | None, as_json: bool) -> list[Destination]:
    """No name is another's, or that of a source. JSON and cameras get drawings only with `out`."""
    if out and names_a_file(out):
        _require_fit(sources, out)
        return [Destination(out, Names().new(sources[0].stem))]
    drawings, stems, chosen = Names(source.stem for source in sources), Names(), []
    for source in sources:
        name = drawings.new(f"{source.stem}_boxes") + (".mp4" if source.is_video else ".jpg")
        live = isinstance(source.content, str) and feeds.is_live(source.content)
        path = folder_of(out) / name if out or not (as_json or live) else None
        chosen.append(Destination(path, stems.new(source.stem)))
    return chosen


def _require_fit(sources: list[Source], out: Path) -> None:
    if len(sources) > 1:
        raise click.UsageError(f"{out} is one file, for {len(sources)} sources; give a folder")
    if sources[0].is_video and out.suffix.lower() != ".mp4":
        raise click.UsageError(f"{out}: a video is drawn into an .mp4 file, or a folder")
    if not sources[0].is_video and out.suffix.lower() not in SUFFIXES:
        raise click.UsageError(f"{out}: an image is drawn into an image file, or a folder")
