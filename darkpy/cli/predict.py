"""`darkpy classify`, and what it shares with `darkpy detect`."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import click

from darkpy.cli import common, sources
from darkpy.cli.common import printable
from darkpy.errors import DarkpyError
from darkpy.model import Model, Prediction, load

Report = tuple[dict[str, Any], list[str]]  # an image's JSON fields, and its lines of text


def open_model(
    arguments: tuple[str, ...], named: str | None, options: dict[str, Any]
) -> tuple[Model, list[str]]:
    """The model, and the arguments that are not its files."""
    lists = list(filter(sources.is_list, arguments))
    others = common.with_model((text for text in arguments if text not in lists), named)
    files = common.sort_files(others, "" if lists else "sources", "sources cfg weights names data")
    if files["cfg"] or files["weights"]:
        common.sort_files(others, "cfg weights", "sources")
    given = {*lists, *files["sources"]}
    model = load(files["cfg"], files["weights"], files["names"] or files["data"], **options)
    return model, [text for text in arguments if text in given]


class Printer:
    """Prints reports as text, as one JSON array, or as a line of JSON each.

    A source that fails is named, the others are still done, and the exit status says so.
    """

    def __init__(self, as_json: bool, as_lines: bool = False) -> None:
        self.as_json, self.as_lines = as_json, as_lines
        self.separator, self.failed = "[", False

    def show(self, number: int, name: str, report: Report) -> None:
        if not self.as_json:
            print(printable("\n".join(report[1])), flush=self.as_lines)
            return
        entry = json.dumps({"frame_id": number, "filename": name, **report[0]})
        text = f"{entry}\n" if self.as_lines else f"{self.separator}\n{entry}"
        print(text, end="", flush=self.as_lines)
        self.separator = ","

    def fail(self, problem: DarkpyError) -> None:
        click.echo(f"Error: {printable(str(problem))}", err=True)
        self.failed = True

    def each[Item, Result](
        self, model: Model, work: Callable[[Item, int], Result], items: list[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """As `Model.each`, leaving out the items that fail."""

        def attempt(item: Item, threads: int) -> Result | DarkpyError:
            try:
                return work(item, threads)
            except DarkpyError as problem:
                return problem

        for item, result in zip(items, model.each(attempt, items), strict=True):
            if isinstance(result, DarkpyError):
                self.fail(result)
            else:
                yield item, result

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

    def work(item: tuple[int, sources.Source], threads: int) -> list[Prediction]:
        return model.classify_one(model.read(item[1].content), top, letterbox, threads)

    printer = Printer(as_json)
    for (number, image), best in printer.each(model, work, list(enumerate(images, 1))):
        fields = {"predictions": [prediction._asdict() for prediction in best]}
        lines = [f"{image.name}:", *(f"  {p.confidence:6.1%}  {p.name}" for p in best)]
        printer.show(number, image.name, (fields, lines))
    printer.finish()
