"""`darkpy init`, `darkpy add`, `darkpy check` and `darkpy anchors`."""

import os
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import click
import numpy as np

from darkpy.arguments import parse_size
from darkpy.cli import common
from darkpy.cli.common import printable
from darkpy.cli.folders import with_project
from darkpy.formats.data import DataFile
from darkpy.projects import create
from darkpy.projects.anchors import anchor_needs, fit_anchors
from darkpy.projects.formats import FORMATS
from darkpy.projects.readers.csv_boxes import BOX_FORMS
from darkpy.projects.samples import Source
from darkpy.projects.sources import FILE_SUFFIXES
from darkpy.training.audit import some_of
from darkpy.training.datasets import read_datasets

MOST_CLASSES_SHOWN = 20


def _renamings(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if not all(pair.partition("="))]:
        raise click.BadParameter(f"expected OLD=NEW, not {wrong[0]!r}")
    return dict(pair.split("=", 1) for pair in pairs)


seed_option = click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
reading_options = common.stacked(
    click.option("--link", is_flag=True, help="Link to the images instead of copying them."),
    click.option("--skip-faulty", is_flag=True, help="Leave out images with faults."),
    click.option(
        "--format", type=click.Choice(FORMATS), help="Which labels, if there are several."
    ),
    click.option("--names", type=Path, metavar="FILE", help="Names for numbered classes."),
    click.option("--images", type=Path, metavar="FOLDER", help="Where the images are."),
    click.option("--boxes", type=click.Choice(BOX_FORMS), help="What a CSV's four numbers are."),
    click.option(
        "--trust-size",
        type=click.Choice(["labels", "images"]),
        help="Whose size the boxes refer to, where the two differ.",
    ),
    click.option(
        "--rename",
        multiple=True,
        metavar="OLD=NEW",
        callback=_renamings,
        help="Rename a class, or join it to another. May be repeated.",
    ),
    click.option(
        "--classes",
        metavar="NAME,...",
        callback=lambda _, __, text: text and [name.strip() for name in text.split(",")],
        help="Take only these classes.",
    ),
    seed_option,
)


@click.command(short_help="Make a project from labelled images.")
@click.argument("arguments", nargs=-1, required=True, metavar="DATASET... [CFG [WEIGHTS]]")
@click.option("--out", type=Path, required=True, help="A new or empty folder for the project.")
@click.option("--size", metavar="WxH", help="Input size [default: fitted to the images and boxes].")
@reading_options
@common.model_option
def init(arguments: tuple[str, ...], named: str | None, out: Path, **options: Any) -> None:
    """Set up fine-tuning on each DATASET, from the bundled detector or from CFG and WEIGHTS.

    A DATASET is a labelling tool's export: its folder, its .zip, or one of its label files.
    It is never changed.
    """
    datasets, others = [arguments[0]], list[str]()
    for argument in arguments[1:]:
        is_dataset = os.path.isdir(argument) or argument.lower().endswith(FILE_SUFFIXES)
        (datasets if is_dataset and common.kind_of(argument) != "cfg" else others).append(argument)
    files = common.sort_files(common.with_model(others, named), "", "cfg weights")
    with common.tidy_on_termination():
        project = create.init(datasets, out, **files, **options)
    _print_account(project.source, project.counts)
    use = "detect" if project.source.detects else "classify"
    print(printable("Next:\n  " + shlex.join(["darkpy", "train", str(out)])))
    print(printable("Then:\n  " + shlex.join(["darkpy", use, "IMAGE", "--model", str(out)])))


@click.command(short_help="Bring more images, and new classes, into a project.")
@click.argument("project", type=Path)
@click.argument("datasets", nargs=-1, required=True, metavar="DATASET...")
@click.option("--relabel", is_flag=True, help="Images that the project has take DATASET's labels.")
@reading_options
def add(project: Path, datasets: tuple[str, ...], **options: Any) -> None:
    """Add each DATASET, in any format that init reads, to PROJECT.

    Its images keep their splits and its classes their numbers. The next `darkpy train` goes on
    from the best weights. If this is interrupted, PROJECT is left as it was.
    """
    from darkpy.projects.grow import add as run

    with common.tidy_on_termination():
        addition = run(project, datasets, **options)
    _print_account(addition.source, addition.counts)
    if addition.classes:
        print(printable(f"New classes: {some_of(addition.classes)}"))
    print(printable("Next:\n  " + shlex.join(["darkpy", "train", str(project)])))


def _print_account(source: Source, counts: dict[str, int]) -> None:
    """What was found and taken. The reasons for the difference have gone to stderr."""
    taken, boxes = len(source.samples), sum(sample.box_count for sample in source.samples)
    counts = counts | {"already in the project": taken - sum(counts.values())}
    sizes = ", ".join(f"{count:,} {split}" for split, count in counts.items() if count)
    print(f"Read {source.kind}.")
    found = taken + len(source.account.images)
    print(f"Images: {found:,} found, {taken:,} taken" + (f" ({sizes})." if sizes else "."))
    if source.detects:
        print(f"Boxes: {boxes + source.account.boxes.total():,} found, {boxes:,} taken.")
    examples = Counter(number for sample in source.samples for number in sample.classes)
    classes = [f"{name} {examples[number]:,}" for number, name in enumerate(source.names)]
    shown = ", ".join(classes[:MOST_CLASSES_SHOWN]) + ", ..." * bool(classes[MOST_CLASSES_SHOWN:])
    print(printable(f"Classes: {len(classes):,} ({shown})."))


@click.command(short_help="List a data set's faults, and draw what it holds.")
@click.argument("arguments", nargs=-1, metavar="PROJECT | DATA [CFG]")
@click.option("--out", type=Path, default="darkpy-check", show_default=True, help="For pictures.")
def check(arguments: tuple[str, ...], out: Path) -> None:
    """Read every image and label. The exit status is 1 if there are errors."""
    from darkpy.projects.check import check as run

    files = common.sort_files(with_project(arguments, "cfg data"), "data", "cfg")
    folder = len(arguments) == 1 and os.path.isdir(arguments[0])
    report = run(arguments[0] if folder else files["data"], files["cfg"], out)
    for kind, lines in ("error", report.errors), ("warning", report.warnings):
        for line in lines:
            print(printable(f"{kind}: {line}"))
    sizes = ", ".join(f"{count} {split}" for split, count in report.counts.items())
    print(f"Images: {sizes}. Errors: {len(report.errors)}. Warnings: {len(report.warnings)}.")
    print(printable(f"Drew {', '.join(map(str, report.pictures))}"))
    if report.errors:
        raise click.exceptions.Exit(1)


@click.command(short_help="Fit anchors to a data set's boxes.")
@click.argument("arguments", nargs=-1, metavar="PROJECT | DATA [CFG]")
@click.option("--count", type=int, help="How many [default: as many as the cfg has, or 9].")
@common.size_option
@seed_option
def anchors(arguments: tuple[str, ...], count: int | None, size: str | None, seed: int) -> None:
    """Print an anchors= line for the training boxes: in pixels, or for [region] in cells."""
    from darkpy.projects.check import network_for

    files = common.sort_files(with_project(arguments, "cfg data"), "data", "cfg")
    data = DataFile(files["data"])
    network = network_for(data, files["cfg"])
    network = network.resized(parse_size(size)) if size else network
    if not (needs := list(anchor_needs(network).values())):
        raise click.UsageError(f"{network.path} has no head with anchors")
    (dataset,) = read_datasets(data, network, ["train"])
    sizes = np.concatenate(dataset.truths)[:, 2:4]
    usual, unit = needs[0]
    fitted = fit_anchors(sizes * unit, usual if count is None else count, seed)
    print(f"anchors={fitted.text()}")
    width, height = network.size
    click.echo(
        f"At {width}x{height}, their mean IoU with the boxes is {fitted.overlap:.1%}", err=True
    )
