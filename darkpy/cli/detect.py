"""`darkpy detect`."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from darkpy.cli import common, destinations, progress
from darkpy.cli.destinations import Destination
from darkpy.cli.labelling import LabelWriter
from darkpy.cli.predict import Printer, Report, open_model
from darkpy.cli.sources import Source, for_detecting
from darkpy.errors import DarkpyError
from darkpy.formats.inputs import note_input
from darkpy.model import Model
from darkpy.searching import Search
from darkpy.vision import drawing
from darkpy.vision.detections import Detections
from darkpy.vision.images import Pixels, read_image
from darkpy.vision.places import Counting
from darkpy.vision.results import Results
from darkpy.zoo import BUNDLED_FOLDER

if TYPE_CHECKING:
    from darkpy.watching import Sighting

type Item = tuple[int, Source, Destination]  # numbered from 1

search_options = common.stacked(
    click.option("--thresh", default=0.25, show_default=True, help="Report scores above this."),
    click.option(
        "--nms", default=0.45, show_default=True, help="Overlap above which a box is dropped."
    ),
    click.option(
        "--across-classes/--within-classes",
        default=None,
        help="Whether a box also drops those of other classes [default: as the cfg says].",
    ),
    click.option("--hier", default=0.5, show_default=True, help="How sure to be in a class tree."),
    click.option("--classes", multiple=True, metavar="A,B", help="Keep only these classes."),
    click.option("--tile", type=int, metavar="PIXELS", help="Also search tiles this wide."),
)
output_options = common.stacked(
    click.option(
        "--out",
        type=Path,
        help="A folder for drawings, or one's file [default: predictions; with --json, none].",
    ),
    click.option("--csv", type=Path, metavar="FILE", help="Write a row for each object."),
    click.option("--save-crops", is_flag=True, help="Save each object in OUT/crops/CLASS."),
    click.option("--save-labels", is_flag=True, help="Write labels for images that have none."),
    click.option("--overwrite-labels", is_flag=True, help="Also replace the labels that exist."),
    click.option("--blur", multiple=True, metavar="A,B|all", help="Blur these classes."),
    click.option("--font", type=Path, help="A .ttf or .otf file for the labels."),
    click.option("--line-width", type=int, metavar="PIXELS", help="Of boxes; 0 draws none."),
    click.option("--labels/--no-labels", default=True, help="Draw each box's label."),
    click.option("--scores/--no-scores", default=True, help="Put the score in the label."),
    click.option("--show", is_flag=True, help="Serve the drawings to a browser, as they come."),
    click.option("--host", help="The address for --show [default: 127.0.0.1, this machine only]."),
    click.option("--port", type=click.IntRange(0, 65535), help="For --show [default: a free one]."),
)
tracking_options = common.stacked(
    click.option("--track", is_flag=True, help="Give each object in a video a lasting number."),
    click.option(
        "--line", "lines", multiple=True, metavar="X1,Y1,X2,Y2", help="Count crossings of a line."
    ),
    click.option(
        "--zone",
        "zones",
        multiple=True,
        metavar="X1,Y1,X2,Y2,...",
        help="Count visits to a rectangle or a polygon.",
    ),
)


@click.command(short_help="Find, track and count objects in images and videos.")
@click.argument("arguments", nargs=-1, metavar="SOURCE... [CFG WEIGHTS [NAMES|DATA]]")
@common.model_option
@search_options
@output_options
@tracking_options
@common.image_options
@common.engine_options
def detect(arguments: tuple[str, ...], named: str | None, as_json: bool, **options: Any) -> None:
    """Find objects in each SOURCE: an image, a video, a folder, a quoted pattern such as "*.jpg",
    a list file, a camera's number, a stream's address, or - for standard input.

    With a video, --json prints a line for each frame. Lines and zones are in pixels, or in
    fractions of the frame.
    """

    def take(names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names.split()}

    searching = take("thresh nms letterbox hier classes tile across_classes")
    counting = Counting.parse(**take("track lines zones"))
    style, view = take("blur font line_width labels scores"), take("show host port")
    out, csv, save_crops = take("out csv save_crops").values()
    save_labels, overwrite_labels = take("save_labels overwrite_labels").values()
    model, given = open_model(arguments, named, options)  # the engine's options are left

    sources = for_detecting(given, destinations.folder_of(out))
    paths = [source.content for source in sources if isinstance(source.content, str)]
    for path in paths:
        note_input(path)
    any_video = any(source.is_video for source in sources)
    if (save_labels or overwrite_labels) and (any_video or len(paths) < len(sources)):
        raise click.UsageError("labels are saved for image files only")
    if counting and not any_video:
        raise click.UsageError("--track, --line and --zone need a video, a camera or a stream")
    items = list(zip(itertools.count(1), sources, destinations.choose(sources, out, as_json)))
    searching["classes"] = _split(searching["classes"], model.names) or None
    search = model.search(**searching)
    style["blur"] = "all" if style["blur"] == ("all",) else _split(style["blur"], model.names)
    crops = destinations.folder_of(out) / "crops" if save_crops else None
    if not named and model.network.path.parent == BUNDLED_FOLDER:
        notice = f"Using the bundled detector, which knows {len(model.names)} classes"
        click.echo(f"{notice}; `darkpy models` lists them, and other models.", err=True)

    printer = Printer(as_json, as_lines=any_video)
    labels = LabelWriter(model.names, overwrite_labels) if save_labels or overwrite_labels else None
    with common.tidy_on_termination(), Results(model.names, crops=crops, **style) as results:
        if csv:
            results.open_table(csv, any(source.is_fleeting for source in sources))
        if view["show"] or view["host"] or view["port"] is not None:
            _show(results, view["host"], view["port"])
        Job(model, search, results, printer, labels, counting).run(items)
        printer.finish()
        if results.viewer and not any_video and sys.stderr.isatty():
            _wait_for_ctrl_c()


def _split(texts: Sequence[str], names: Sequence[str]) -> list[str]:
    """At commas, unless the whole is a class's name."""
    parts = (part for text in texts for part in ([text] if text in names else text.split(",")))
    return [part.strip() for part in parts]


def _show(results: Results, host: str | None, port: int | None) -> None:
    address = results.open_viewer().listen("page", port or 0, host or "127.0.0.1")
    click.echo(f"Showing it at {address}", err=True)
    # Without a desktop, a browser for terminals would take this one over.
    desktop = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    if desktop and sys.stderr.isatty() and not host:
        click.launch(address)


def _wait_for_ctrl_c() -> None:
    """Images are done before a browser has started."""
    click.echo("Press Ctrl-C to stop showing.", err=True)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)


@dataclass
class Job:
    model: Model
    search: Search
    results: Results
    printer: Printer
    labels: LabelWriter | None
    counting: Counting | None

    def run(self, items: list[Item]) -> None:
        """A source that fails is named, and the others are still done."""
        for is_video, run in itertools.groupby(items, lambda item: item[1].is_video):
            if not is_video:
                self._images(list(run))
                continue
            for _, source, destination in run:
                try:
                    self._video(source, destination)
                except DarkpyError as problem:
                    self.printer.fail(problem)

    def _images(self, items: list[Item]) -> None:
        for (number, source, destination), (pixels, found) in self.printer.each(
            self.model, self._image, items
        ):
            if self.results.table:
                self.results.table.add(source.name, found)
            if pixels is not None:
                self.results.show(pixels, found)
            self.printer.show(number, source.name, self._describe(source, destination, found))

    def _image(self, item: Item, threads: int) -> tuple[Pixels | None, Detections]:
        """The pixels are returned only for a viewer, since results wait in a queue."""
        _, source, destination = item
        pixels, results = self.model.read(source.content), self.results
        everything = self.model.detect_one(pixels, self.search.unchosen(), threads)
        found = self.search.choose(everything)
        if destination.drawing or results.crop_folders or results.viewer:
            pixels = pixels if pixels.shape[2] == 3 else read_image(source.content)
            pixels = results.hide(pixels, everything)
            results.save_crops(pixels, found, destination.stem)
        if destination.drawing:
            drawing.save(results.draw(pixels, found), destination.drawing)
        if self.labels:
            self.labels.save(Path(str(source.content)), found)
        return pixels if results.viewer else None, found

    def _describe(self, source: Source, destination: Destination, found: Detections) -> Report:
        if self.printer.as_json:
            return _fields(found), []
        title = f"{source.name}: {len(found)} object{'s' * (len(found) != 1)}"
        title += f", drawn in {destination.drawing}" * bool(destination.drawing)
        width = max(map(len, found.names), default=0)
        rows = (
            f"  {d.name:{width}} {d.confidence:4.0%}  {list(map(round, d.xyxy))}" for d in found
        )
        return {}, [title, *rows]

    def _video(self, source: Source, destination: Destination) -> None:
        """The totals are printed however it ends, since Ctrl-C is how a camera is stopped."""
        from darkpy.watching import Watch

        assert not isinstance(source.content, bytes)
        as_json, totals = self.printer.as_json, progress.Totals(source.name)
        watch = Watch(self.model, source.content, self.search, self.results, self.counting)
        watch.name, watch.out, watch.stem = source.name, destination.drawing, destination.stem
        try:
            with (
                progress.showing(totals, bar=not (as_json and sys.stdout.isatty())) as advance,
                contextlib.closing(watch.sightings()) as sightings,
            ):
                for sighting in sightings:
                    totals.add(sighting)
                    advance(watch.video.expected_frames)
                    if as_json:
                        self.printer.show(sighting.number, source.name, (_frame(sighting), []))
        finally:
            for line in totals.lines():
                click.echo(common.printable(line), err=as_json)


def _fields(found: Detections) -> dict[str, Any]:
    width, height = found.image_size
    return {"width": width, "height": height, "objects": found.to_objects()}


def _frame(sighting: Sighting) -> dict[str, Any]:
    fields = {"seconds": round(sighting.seconds, 6), **_fields(sighting.found)}
    if sighting.counts:
        fields["counts"] = progress.counts_as_json(sighting.counts)
    return fields
