"""`darkpy export`."""

import os
from pathlib import Path
from typing import Any

import click

from darkpy.cli import common
from darkpy.cli.folders import with_project


@click.command(short_help="Write a model as ONNX.")
@click.argument("arguments", nargs=-1, metavar="PROJECT | CFG WEIGHTS [NAMES|DATA]")
@click.option("--out", type=Path, metavar="FILE.onnx", help="[default: NAME.onnx in a project]")
@click.option(
    "--heads",
    type=click.Choice(["raw", "boxes", "nms"]),
    default="raw",
    show_default=True,
    help="The heads' maps, every box with its scores, or the boxes that NMS keeps.",
)
@click.option("--thresh", default=0.25, show_default=True, help="With nms: the least score.")
@click.option("--nms", default=0.45, show_default=True, help="With nms: the most overlap.")
@common.model_option
@common.size_option
@common.lineage_option
def export(arguments: tuple[str, ...], named: str | None, out: Path | None, **options: Any) -> None:
    """Write CFG and WEIGHTS as one ONNX file that takes a batch of any size."""
    from darkpy.export.model import export_onnx

    given = with_project(common.with_model(arguments, named), "cfg weights")
    files = common.sort_files(given, "cfg weights", "names data")
    if not out and not any(map(os.path.isdir, arguments)):
        raise click.UsageError("give --out FILE.onnx")
    out = out or files["cfg"].with_suffix(".onnx")
    names = files["names"] or files["data"]
    outputs = export_onnx(files["cfg"], files["weights"], out, names=names, **options)
    shapes = (f"{name} [{', '.join(map(str, shape))}]" for name, shape in outputs.items())
    print(common.printable(f"{out}: {', '.join(shapes)}"))
