"""`darkpy detect` and `darkpy classify`."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from darkpy.cli import common
from darkpy.cli.common import printable
from darkpy.errors import DarkpyError
from darkpy.formats.files import reason
from darkpy.model import Model, load
from darkpy.vision.images import SUFFIXES, read_image
from darkpy.zoo import BUNDLED_FOLDER

Report = tuple[dict[str, Any], list[str]]  # an image's JSON fields, and its lines of text


def open_model(
    arguments: tuple[str, ...], named: str | None, options: dict[str, Any]
) -> tuple[Model, list[str]]:
    everything = common.with_model(arguments, named)
    files = common.sort_files(everything, "sources", "cfg weights names data")
    if files["cfg"] or files["weights"]:
        common.sort_files(everything, "cfg weights sources")
    images = common.expand_sources(files["sources"], SUFFIXES)
    return load(files["cfg"], files["weights"], files["names"] or files["data"], **options), images


def report_each(
    model: Model, images: list[str], work: Callable[[int, int], Report], as_json: bool
) -> None:
    """An image that fails is named, the others are still done, and the exit status says so."""

    def attempt(index: int, threads: int) -> Report | DarkpyError:
        try:
            return work(index, threads)
        except DarkpyError as problem:
            return problem

    separator, failed = "[", False
    for index, result in enumerate(model.each(attempt, range(len(images)))):
        if isinstance(result, DarkpyError):
            click.echo(f"Error: {printable(str(result))}", err=True)
            failed = True
        elif as_json:
            print(
                separator,
                json.dumps({"frame_id": index + 1, "filename": images[index], **result[0]}),
                sep="\n",
                end="",
            )
            separator = ","
        else:
            print(printable("\n".join(result[1])))
    if as_json:
        print("[]" if separator == "[" else "\n]")
    if failed:
        raise click.exceptions.Exit(1)


def picture_paths(images: list[str], folder: Path) -> list[Path]:
    """A name for each drawn picture that is neither another's nor one of the images."""
    taken = {os.path.basename(image).casefold() for image in images}
    counters: dict[str, itertools.count[int]] = {}
    paths = []
    for image in images:
        stem = os.path.splitext(os.path.basename(image))[0]
        for number in counters.setdefault(stem.casefold(), itertools.count(1)):
            name = f"{stem}_boxes{number if number > 1 else ''}.jpg"
            if name.casefold() not in taken:
                break
        taken.add(name.casefold())
        paths.append(folder / name)
    return paths


@click.command(short_help="Find objects in images.")
@click.argument("arguments", nargs=-1, metavar="SOURCE... [CFG WEIGHTS [NAMES|DATA]]")
@common.model_option
@click.option("--thresh", default=0.25, show_default=True, help="Report scores above this.")
@click.option(
    "--nms", default=0.45, show_default=True, help="Overlap above which the weaker box is dropped."
)
@click.option("--hier", default=0.5, show_default=True, help="How sure to be of a class in a tree.")
@click.option(
    "--out", type=Path, help="Folder for drawn pictures [default: predictions; with --json, none]."
)
@common.image_options
@common.engine_options
def detect(
    arguments: tuple[str, ...], named: str | None, thresh: float, nms: float, out: Path | None,
    hier: float, letterbox: bool | None, as_json: bool, **options: Any,
) -> None:  # fmt: skip
    """Find objects in each SOURCE: an image, a folder or a quoted pattern such as "*.jpg"."""
    model, images = open_model(arguments, named, options)
    model.require_detector(thresh, nms)
    if not named and model.network.path.parent == BUNDLED_FOLDER:
        notice = f"Using the bundled detector, which knows {len(model.names)} classes"
        click.echo(f"{notice}; `darkpy models` lists them, and other models.", err=True)
    pictures = picture_paths(images, out or Path("predictions")) if out or not as_json else []

    def work(index: int, threads: int) -> Report:
        pixels = model.read(images[index])
        found = model.detect_one(pixels, thresh, nms, letterbox, threads, hier)
        title = f"{images[index]}: {len(found)} object{'s' * (len(found) != 1)}"
        if pictures:
            from darkpy.vision.drawing import draw

            picture = draw(pixels if pixels.shape[2] == 3 else read_image(images[index]), found)
            try:
                with contextlib.suppress(FileExistsError):
                    pictures[index].parent.mkdir(parents=True)
                picture.save(pictures[index], quality=90)
            except OSError as problem:
                raise DarkpyError(
                    f"{pictures[index]}: cannot be written: {reason(problem)}; use --out"
                ) from None
            title += f", drawn in {pictures[index]}"
        if as_json:
            return {"objects": found.to_objects()}, []
        width = max(map(len, found.names), default=0)
        rows = zip(
            found.names, found.confidence, found.xyxy.round().astype(int).tolist(), strict=True
        )
        return {}, [title, *(f"  {name:{width}} {score:4.0%}  {box}" for name, score, box in rows)]

    report_each(model, images, work, as_json)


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
    model, images = open_model(arguments, named, options)
    model.require_classifier(top)

    def work(index: int, threads: int) -> Report:
        best = model.classify_one(model.read(images[index]), top, letterbox, threads)
        fields = {"predictions": [prediction._asdict() for prediction in best]}
        return fields, [f"{images[index]}:", *(f"  {p.confidence:6.1%}  {p.name}" for p in best)]

    report_each(model, images, work, as_json)
