"""`darkpy models` and `darkpy pull`."""

import textwrap

import click

from darkpy import zoo
from darkpy.cli import common
from darkpy.formats.data import read_names


@click.command(short_help="List the models that --model knows.")
def models() -> None:
    """List the bundled detector and the published models."""
    rows = [[zoo.BUNDLED_NAME, "20 of PASCAL VOC", "bundled"]]
    for name in zoo.PUBLISHED:
        place = str(zoo.cache_folder(name)) if zoo.is_pulled(name) else "downloaded on first use"
        rows.append([name, "80 of COCO", place])
    common.print_table(["name", "classes", "where"], rows, left=3)
    names = ", ".join(read_names(zoo.BUNDLED_FOLDER / "voc.names"))
    print("", textwrap.fill(f"{zoo.BUNDLED_NAME} knows: {names}", 80), sep="\n")


@click.command(short_help="Download a published model.")
@click.argument("name")
@click.option("--mirror", metavar="URL", help="A folder with the same files [or DARKPY_MIRROR].")
def pull(name: str, mirror: str | None) -> None:
    """Download NAME into the cache, check its checksums, and print its folder."""
    print(common.printable(str(zoo.pull(name, mirror))))
