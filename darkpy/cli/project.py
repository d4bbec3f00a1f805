"""`darkpy init`, `darkpy check` and `darkpy anchors`."""

import shlex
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
from darkpy.training.datasets import read_datasets

seed_option = click.option("--seed", type=click.IntRange(0), default=0, show_default=True)


@click.command(short_help="Make a project from a folder of labelled images.")
@click.argument("dataset", type=Path)
@click.argument("arguments", nargs=-1, metavar="[CFG [WEIGHTS]]")
@click.option("--out", type=Path, required=True, help="A new or empty folder for the project.")
@click.option("--link", is_flag=True, help="Link to the images instead of copying them.")
@click.option("--skip-faulty", is_flag=True, help="Leave out images with faults.")
@click.option("--size", metavar="WxH", help="Input size [default: fitted to the images and boxes].")
@seed_option
@common.model_option
def init(dataset: Path, arguments: tuple[str, ...], named: str | None, **options: Any) -> None:
    """Set up fine-tuning on DATASET, from the bundled detector or from CFG and WEIGHTS.

    DATASET holds Darknet labels, a data.yaml, VOC XML, COCO JSON or a folder for each class.
    It is never changed.
    """
    files = common.sort_files(common.with_model(arguments, named), "", "cfg weights")
    cfg, data, best, source, counts = create.init(dataset, **files, **options)
    sizes = ", ".join(f"{count} {split}" for split, count in counts.items())
    names = ", ".join(source.names[:10]) + ", ..." * (len(source.names) > 10)
    use = "detect" if source.samples[0].class_id < 0 else "classify"
    print(printable(f"Read {source.kind}. Images: {sizes}. Classes: {names}."))
    print(printable("Next:\n  " + shlex.join(["darkpy", "train", str(cfg), str(data)])))
    print(printable("Then:\n  " + shlex.join(["darkpy", use, "IMAGE", str(cfg), str(best)])))


@click.command(short_help="List a data set's faults, and draw what it holds.")
@click.argument("arguments", nargs=-1, metavar="PROJECT | DATA [CFG]")
@click.option("--out", type=Path, default="darkpy-check", show_default=True, help="For pictures.")
def check(arguments: tuple[str, ...], out: Path) -> None:
    """Read every image and label. The exit status is 1 if there are errors."""
    from darkpy.projects.check import check as run

    report = run(**common.sort_files(with_project(arguments, "cfg data"), "data", "cfg"), out=out)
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
