"""`darkpy detect`."""

import contextlib
import itertools
import logging
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import click

from darkpy.cli import common
from darkpy.cli.labelling import LabelWriter
from darkpy.cli.predict import Printer, Report, open_model
from darkpy.cli.sources import for_detecting
from darkpy.errors import DarkpyError
from darkpy.formats.files import Names
from darkpy.formats.inputs import note_input
from darkpy.model import Model, Search
from darkpy.vision import drawing, feeds
from darkpy.vision.images import read_image
from darkpy.zoo import BUNDLED_FOLDER

log = logging.getLogger("darkpy")


def output_paths(sources: list[str], folder: Path) -> list[Path]:
    """A name for each drawn picture or video that is neither another's nor that of a source."""
    stems = [
        feeds.name_of(source).rpartition("/")[2] if feeds.is_live(source) else Path(source).stem
        for source in sources
    ]
    names = Names(stems)
    return [
        folder / (names.new(f"{stem}_boxes") + (".mp4" if feeds.is_video(source) else ".jpg"))
        for stem, source in zip(stems, sources, strict=True)
    ]


class Job(NamedTuple):
    model: Model
    search: Search
    printer: Printer
    font: Path | None
    labels: LabelWriter | None

    def image(self, source: str, out: Path | None, threads: int) -> Report:
        pixels = self.model.read(source)
        found = self.model.detect_one(pixels, self.search, threads)
        title = f"{source}: {len(found)} object{'s' * (len(found) != 1)}"
        if out:
            coloured = pixels if pixels.shape[2] == 3 else read_image(source)
            drawing.save(drawing.draw(coloured, found, self.font), out)
            title += f", drawn in {out}"
        if self.labels:
            self.labels.save(Path(source), found)
        if self.printer.as_json:
            return {"objects": found.to_objects()}, []
        width = max(map(len, found.names), default=0)
        rows = (
            f"  {d.name:{width}} {d.confidence:4.0%}  {list(map(round, d.xyxy))}" for d in found
        )
        return {}, [title, *rows]

    def video(self, source: str, out: Path | None) -> None:
        from darkpy.watching import watch

        name = feeds.name_of(source)
        sightings = watch(self.model, source, out, self.font, self.search)
        with common.tidy_on_termination(), contextlib.closing(sightings):
            for number, seconds, found in sightings:
                fields = {"seconds": round(seconds, 6), "objects": found.to_objects()}
                seen = ", ".join(f"{count} {name}" for name, count in Counter(found.names).items())
                line = f"{name} frame {number}: {seen or 'nothing'}"
                self.printer.show(number, name, (fields, [line]))


@click.command(short_help="Find objects in images, videos and streams.")
@click.argument("arguments", nargs=-1, metavar="SOURCE... [CFG WEIGHTS [NAMES|DATA]]")
@common.model_option
@click.option("--thresh", default=0.25, show_default=True, help="Report scores above this.")
@click.option(
    "--nms", default=0.45, show_default=True, help="Overlap above which the weaker box is dropped."
)
@click.option("--hier", default=0.5, show_default=True, help="How sure to be of a class in a tree.")
@click.option("--classes", multiple=True, metavar="A,B", help="Keep only these names or numbers.")
@click.option("--tile", type=int, metavar="PIXELS", help="Also search overlapping tiles this wide.")
@click.option(
    "--out", type=Path, help="Folder for drawings [default: predictions; with --json, none]."
)
@click.option("--font", type=Path, help="A .ttf or .otf file for the labels.")
@click.option(
    "--save-labels", is_flag=True, help="Write a label file beside each image that has none."
)
@click.option("--overwrite-labels", is_flag=True, help="Also replace the label files that exist.")
@common.image_options
@common.engine_options
def detect(
    arguments: tuple[str, ...], named: str | None, thresh: float, nms: float, hier: float,
    classes: tuple[str, ...], tile: int | None, out: Path | None, font: Path | None,
    save_labels: bool, overwrite_labels: bool, letterbox: bool | None, as_json: bool,
    **options: Any,
) -> None:  # fmt: skip
    """Find objects in each SOURCE: an image, a video, a folder, a quoted pattern such as "*.jpg",
    a camera's number or a stream's address. With a video, --json prints a line for each frame.
    """
    model, given = open_model(arguments, named, options)
    sources = for_detecting(given, out or Path("predictions"))
    for source in sources:
        note_input(source)
    wanted = [
        part.strip()
        for text in classes
        for part in ([text] if text in model.names else text.split(","))
    ]
    search = model.search(thresh, nms, letterbox, hier, wanted or None, tile)
    if not named and model.network.path.parent == BUNDLED_FOLDER:
        notice = f"Using the bundled detector, which knows {len(model.names)} classes"
        click.echo(f"{notice}; `darkpy models` lists them, and other models.", err=True)
    moving = list(map(feeds.is_video, sources))
    if any(moving) and (save_labels or overwrite_labels):
        raise click.UsageError("labels are saved for images only")
    printer = Printer(as_json, as_lines=any(moving))
    labels = LabelWriter(model.names, overwrite_labels) if save_labels or overwrite_labels else None
    job = Job(model, search, printer, font, labels)
    outs: list[Any] = [None] * len(sources)
    if out or not as_json:
        # A camera is recorded only when that is asked for.
        paths = output_paths(sources, out or Path("predictions"))
        outs = [
            p if out or not feeds.is_live(s) else None for p, s in zip(paths, sources, strict=True)
        ]
    for is_video, run in itertools.groupby(enumerate(sources), lambda pair: moving[pair[0]]):
        if not is_video:
            printer.show_each(model, list(run), lambda i, n: job.image(sources[i], outs[i], n))
            continue
        for index, source in run:
            try:
                job.video(source, outs[index])
            except DarkpyError as problem:
                printer.show(index, source, problem)
    printer.finish()
