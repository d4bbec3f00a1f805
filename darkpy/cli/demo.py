"""`darkpy shapes` and `darkpy demo`: a first run that needs no download."""

import shutil
from pathlib import Path
from typing import Any

import click

from darkpy.cli import common, detect, learn
from darkpy.training.shapes import write_shapes

PACKAGE = Path(__file__).parents[1]
CFG_FOLDER = (
    PACKAGE / "cfg" if (PACKAGE / "cfg").is_dir() else PACKAGE.parent / "cfg"
)  # wheel, checkout


@click.command(short_help="Generate a data set of shapes.")
@click.argument("folder", type=Path)
@click.option(
    "--train", type=click.IntRange(1), default=2000, show_default=True, help="Training images."
)
@click.option(
    "--valid", type=click.IntRange(1), default=200, show_default=True, help="Validation images."
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def shapes(folder: Path, **options: int) -> None:
    """Fill FOLDER with labelled discs, squares and triangles, and print its .data file's path."""
    print(write_shapes(folder, **options))


@click.command(short_help="Train a detector on generated shapes, then run it.")
@click.argument("folder", type=Path, default="darkpy-demo")
@click.option("--minutes", default=1.0, show_default=True, help="Time to train for.")
@common.engine_options
@click.pass_context
def demo(context: click.Context, /, folder: Path, minutes: float, **engine: Any) -> None:
    """Generate shapes in FOLDER, train a small detector on them, and detect in an unseen image."""
    data, cfg = folder / "shapes.data", folder / "small-yolo.cfg"
    if not data.exists():
        click.echo(f"Drawing a data set in {folder}", err=True)
        write_shapes(folder)
    if not cfg.exists():
        shutil.copyfile(CFG_FOLDER / cfg.name, cfg)
    click.echo(f"$ darkpy train {cfg} {data} --out {folder} --minutes {minutes:g}", err=True)
    result = learn.train_with_display(cfg=cfg, data=data, out=folder, minutes=minutes, **engine)
    arguments = tuple(map(str, (folder / "valid" / "00000.jpg", cfg, result.best)))
    click.echo(f"$ darkpy detect {' '.join(arguments)} --out {folder}", err=True)
    context.invoke(detect.detect, arguments=arguments, out=folder, **engine)
