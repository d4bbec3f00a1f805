"""`darkpy generate`."""

import codecs
from typing import Any

import click

from darkpy.cli import common
from darkpy.model import Model, load
from darkpy.training import text


@click.command(short_help="Write text with a character model.")
@click.argument("arguments", nargs=-1, metavar="CFG WEIGHTS")
@click.option("--prompt", default="", help="The text to go on from.")
@click.option("--length", default=1000, show_default=True, help="Bytes to write.")
@click.option("--temperature", default=0.7, show_default=True, help="Lower is more predictable.")
@click.option("--seed", default=0, show_default=True)
@common.engine_options
def generate(
    arguments: tuple[str, ...], prompt: str, length: int, temperature: float, seed: int,
    **engine: Any,
) -> None:  # fmt: skip
    """Print the prompt, and what a model trained by `darkpy train CFG TEXT.txt` makes of it."""
    model = load(**common.sort_files(arguments, "cfg weights"), **engine)
    print_generated(model, prompt, length, temperature, seed)


def print_generated(model: Model, prompt: str, length: int, temperature: float, seed: int) -> None:
    written = text.generate(model, prompt, length, temperature, seed)
    for piece in codecs.iterdecode(written, "utf-8", "replace"):
        print(common.printable(prompt + piece, keep="\t"), end="", flush=True)
        prompt = ""
    print()
