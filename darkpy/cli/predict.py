"""`darkpy classify`, and what it shares with `darkpy detect`."""

import json
from collections.abc import Callable
from typing import Any

import click

from darkpy.cli import common, sources
from darkpy.cli.common import printable
from darkpy.errors import DarkpyError
from darkpy.model import Model, load

Report = tuple[dict[str, Any], list[str]]  # an image's JSON fields, and its lines of text


def open_model(
    arguments: tuple[str, ...], named: str | None, options: dict[str, Any]
) -> tuple[Model, list[str]]:
    """The model, and the arguments that are not its files."""
    everything = common.with_model(arguments, named)
    files = common.sort_files(everything, "sources", "cfg weights names data")
    if files["cfg"] or files["weights"]:
        common.sort_files(everything, "cfg weights sources")
    model = load(files["cfg"], files["weights"], files["names"] or files["data"], **options)
    return model, files["sources"]


class Printer:
    """Prints reports as text, as one JSON array, or as a line of JSON each.

    A source that fails is named, the others are still done, and the exit status says so.
    """

    def __init__(self, as_json: bool, as_lines: bool = False) -> None:
        self.as_json, self.as_lines = as_json, as_lines
        self.separator, self.failed = "[", False

    def show(self, number: int, name: str, report: Report | DarkpyError) -> None:
        if isinstance(report, DarkpyError):
            click.echo(f"Error: {printable(str(report))}", err=True)
            self.failed = True
        elif not self.as_json:
            print(printable("\n".join(report[1])), flush=self.as_lines)
        else:
            entry = json.dumps({"frame_id": number, "filename": name, **report[0]})
            print(
                f"{entry}\n" if self.as_lines else f"{self.separator}\n{entry}",
                end="",
                flush=self.as_lines,
            )
            self.separator = ","

    def show_each(
        self, model: Model, images: list[tuple[int, str]], work: Callable[[int, int], Report]
    ) -> None:
        """`work` takes an image's index, and threads."""

        def attempt(image: tuple[int, str], threads: int) -> Report | DarkpyError:
            try:
                return work(image[0], threads)
            except DarkpyError as problem:
                return problem

        for (index, name), report in zip(images, model.each(attempt, images), strict=True):
            self.show(index + 1, name, report)

    def finish(self) -> None:
        if self.as_json and not self.as_lines:
            print("[]" if self.separator == "[" else "\n]")
        if self.failed:
            raise click.exceptions.Exit(1)


@click.command(short_help="Name what images show.")
@click.argument("arguments", nargs=-1, metavar="IMAGE... CFG WEIGHTS [NAMES|DATA]")
@common.model_option
@click.option("--top", default=5, show_default=True, help="How many classes to report.")
@common.image_options
@common.engine_options
def classify(
    arguments: tuple[str, ...],
    named: str | None,
    top: int,
    letterbox: bool | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Print the likeliest classes of each IMAGE. By default its centre is cropped out."""
    model, given = open_model(arguments, named, options)
    images = sources.for_classifying(given)
    model.require_classifier(top)

    def work(index: int, threads: int) -> Report:
        best = model.classify_one(model.read(images[index]), top, letterbox, threads)
        fields = {"predictions": [prediction._asdict() for prediction in best]}
        return fields, [f"{images[index]}:", *(f"  {p.confidence:6.1%}  {p.name}" for p in best)]

    printer = Printer(as_json)
    printer.show_each(model, list(enumerate(images)), work)
    printer.finish()
