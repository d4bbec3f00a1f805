"""Darknet's single-dash flags, and what its commands share."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from darkpy import backends
from darkpy.cli import common
from darkpy.cli.common import printable
from darkpy.errors import DarkpyError


def _key(flag: str) -> str:
    return re.sub(r"[-_]", "", flag.lower())


class Command(click.Command):
    """Takes a flag in any case and punctuation, and refuses an unknown one by its whole name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (p for p in self.get_params(ctx) if isinstance(p, click.Option))
        known = {_key(name): (name, option) for option in options for name in option.opts}
        words, spelled = iter(word.rstrip("\r") for word in args), []
        for word in words:
            if not re.match(r"--?[A-Za-z]", word):
                spelled.append(word)
                continue
            flag, equals, value = word.partition("=")
            if _key(flag) not in known:
                raise click.UsageError(f"darkpy does not support {printable(flag)} here", ctx)
            name, option = known[_key(flag)]
            following = [] if option.is_flag else [value] if equals else [next(words, None)]
            spelled += [name, *(item for item in following if item is not None)]
        return super().parse_args(ctx, spelled)


class Group(click.Group):
    command_class = Command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in self.commands and not args[0].startswith("-"):
            choices = ", ".join(self.commands)
            raise click.UsageError(f"darkpy has no `{self.name} {args[0]}`; it has {choices}", ctx)
        return super().parse_args(ctx, args)


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    context.meta[option.opts[0]] = value


def _choose_device(context: click.Context, option: click.Parameter, given: str | None) -> str:
    """Click calls it after the callbacks of the flags that were typed."""
    flag = "-gpus" if context.meta.get("-gpus") else "-i"
    cards = context.meta.get(flag)
    if given:
        return given
    if context.meta.get("-nogpu") or cards == "-1":
        return "cpu"
    return backends.card_or_cpu(f"cuda:{cards}", f"{flag} {cards}") if cards else "auto"


def _device_flag(flag: str, meaning: str, **kind: Any) -> common.Decorator:
    return click.option(flag, expose_value=False, callback=_remember, help=meaning, **kind)


def _ignored(flag: str, reason: str) -> common.Decorator:
    return click.option(flag, is_flag=True, expose_value=False, help=reason)


shared = common.stacked(
    _ignored("-dont_show", "darkpy never opens a window."),
    _device_flag("-nogpu", "Run on the CPU.", is_flag=True),
    _device_flag("-i", "A GPU's number."),
    _device_flag("-gpus", "GPUs' numbers, for MPI ranks to take in turn."),
    click.option("--device", callback=_choose_device, help="As in darkpy's own commands."),
    click.option("--threads", type=int, help="Threads to use [default: the available cores]."),
    common.precision_option,
    common.lineage_option,
)
show_imgs = click.option("-show_imgs", is_flag=True, help="Save the first samples as aug_*.jpg.")
clear = click.option("-clear", is_flag=True, help="Count iterations from 0.")


def fraction(flag: str, default: float) -> common.Decorator:
    return click.option(flag, type=click.FloatRange(0, 1), default=default, show_default=True)


def files(names: str) -> common.Decorator:
    """Positional arguments. One in brackets is optional."""
    words = names.split()
    return common.stacked(*(click.argument(w.strip("[]"), required="[" not in w) for w in words))


def say(text: str, end: str = "\n", err: bool = False) -> None:
    print(printable(text, keep="\t"), end=end, file=sys.stderr if err else sys.stdout, flush=True)


def for_each_image(image: str | None, work: Callable[[str], None]) -> None:
    """The one given, or each path on stdin. If any fails, exits with status 1 after the last."""
    sound = True
    for path in [image] if image else _prompted():
        try:
            work(path)
        except DarkpyError as problem:
            say(f"Error: {problem}", err=True)
            sound = False
    if not sound:
        raise click.exceptions.Exit(1)


def _prompted() -> Iterator[str]:
    stream = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")
    while True:
        say("Enter Image Path: ", end="")
        if not (line := next((line for line in stream if line.strip()), "")):
            return
        yield line.strip().strip('"')
