"""What the commands share: options, sorting files by kind, and printing users' text."""

import contextlib
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from darkpy.formats.addresses import is_address
from darkpy.formats.files import refuse_foreign_model

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
KINDS = {
    "cfg": r"\.cfg(\.txt)?$",
    "weights": r"\.(weights|backup|conv(\.\d+)?)$",
    "data": r"\.data$",
    "names": r"\.(names|list|labels|txt)$",
}


def stacked(*options: Decorator) -> Decorator:
    def apply(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


lineage_option = click.option(
    "--lineage",
    type=click.Choice(["alexeyab", "pjreddie"]),
    help="Whose conventions to follow [default: alexeyab].",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "int16", "int8"]),
    default="auto",
    help="The arithmetic of convolutions; int8 is coarser [default: auto, int16 where faster].",
)
engine_options = stacked(
    click.option("--threads", type=int, help="Threads to use [default: the available cores]."),
    click.option(
        "--device", default="auto", help="auto, cpu, cuda[:N], mps, torch:DEVICE or openvx."
    ),
    precision_option,
    lineage_option,
)
model_option = click.option(
    "--model",
    "named",
    metavar="NAME|FOLDER",
    help="In place of CFG and WEIGHTS: a name from `darkpy models`, or a folder that holds them.",
)
size_option = click.option("--size", metavar="WxH", help="Input size, instead of the cfg's.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
image_options = stacked(
    click.option(
        "--letterbox/--stretch",
        default=None,
        help="How images are fitted [default: as the cfg says].",
    ),
    size_option,
    json_option,
)


def printable(text: str, keep: str = "") -> str:
    """With control characters spelled out, so that a name cannot drive the terminal."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f]",
        lambda match: match[0] if match[0] in keep else repr(match[0])[1:-1],
        text,
    )


def kind_of(argument: str) -> str | None:
    if os.path.isdir(argument) or is_address(argument):
        return None
    return next(
        (kind for kind, pattern in KINDS.items() if re.search(pattern, argument.lower())), None
    )


def sort_files(arguments: Iterable[str], required: str, optional: str = "") -> dict[str, Any]:
    """Maps each kind to its path or None. "sources", if it is wanted, lists all the others."""
    wanted = f"{required} {optional}".split()
    files: dict[str, Any] = dict.fromkeys(wanted)
    others = []
    for argument in arguments:
        refuse_foreign_model(argument)
        kind = kind_of(argument)
        if kind == "names" and "names" not in wanted and argument.lower().endswith(".txt"):
            kind = "data"  # a text to learn from
        if kind not in wanted:
            others.append(argument)
        elif files[kind]:
            raise click.UsageError(f"two {kind} files were given: {files[kind]} and {argument}")
        else:
            files[kind] = Path(argument)
    if "sources" in wanted:
        files["sources"] = others
    elif (
        len(others) == 1 and "weights" in wanted and not files["weights"] and not kind_of(others[0])
    ):
        files["weights"] = Path(others[0])  # backbones and checkpoints go by many names
    elif others:
        raise click.UsageError(f"{others[0]}: expected a file that ends in .{' or .'.join(wanted)}")
    for kind in required.split():
        if not files[kind]:
            raise click.UsageError(
                "give an image, a folder or a pattern"
                if kind == "sources"
                else f"give a .{kind} file"
            )
    return files


def with_model(arguments: Iterable[str], model: str | None) -> list[str]:
    """The arguments, and the files that --model stands for."""
    from darkpy.zoo import model_files

    refuse_foreign_model(model or "")
    return [*arguments, *map(str, model_files(model) if model else ())]


@contextlib.contextmanager
def tidy_on_termination() -> Iterator[None]:
    """SIGTERM unwinds the program as Ctrl-C does, so that its files are closed whole."""
    if threading.current_thread() is not threading.main_thread():  # the only one with signals
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def print_table(header: list[str], rows: list[list[str]], left: int) -> None:
    """The first `left` columns are aligned left, the others right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(name, justify="left" if i < left else "right") for i, name in enumerate(header)
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=200).print(table)
