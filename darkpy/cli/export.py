"""`darkpy export`."""

from pathlib import Path
from typing import Any

import click

from darkpy.cli import common


@click.command(short_help="Write a model as ONNX.")
@click.argument("arguments", nargs=-1, metavar="CFG WEIGHTS [NAMES|DATA]")
@click.option("--out", type=Path, required=True, metavar="FILE.onnx")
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
def export(arguments: tuple[str, ...], named: str | None, out: Path, **options: Any) -> None:
    """Write CFG and WEIGHTS as one ONNX file that takes a batch of any size."""
    from darkpy.export.model import export_onnx

    files = common.sort_files(common.with_model(arguments, named), "cfg weights", "names data")
    names = files["names"] or files["data"]
    outputs = export_onnx(files["cfg"], files["weights"], out, names=names, **options)
    shapes = (f"{name} [{', '.join(map(str, shape))}]" for name, shape in outputs.items())
    print(common.printable(f"{out}: {', '.join(shapes)}"))
