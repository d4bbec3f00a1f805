"""`darkpy weights`."""

from pathlib import Path

import click

from darkpy import surgery
from darkpy.cli import common
from darkpy.formats.weights import read_header
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays

out_option = click.option("--out", type=Path, required=True, help="The new weights file.")


@click.group(short_help="Cut, average, fold or describe weights files.")
def weights() -> None:
    """Work on weights files. No existing file is overwritten."""


@weights.command()
@click.argument("arguments", nargs=-1, metavar="CFG WEIGHTS")
@click.option("--layers", type=int, required=True, help="How many leading layers to keep.")
@out_option
@common.lineage_option
def partial(arguments: tuple[str, ...], layers: int, out: Path, lineage: str | None) -> None:
    """Keep the first layers, as a backbone to train from."""
    files = common.sort_files(arguments, "cfg weights")
    surgery.require_new(out)
    surgery.partial(Network.read(files["cfg"], None, lineage), files["weights"], layers, out)


@weights.command()
@click.argument("arguments", nargs=-1, metavar="CFG WEIGHTS...")
@out_option
@common.lineage_option
def average(arguments: tuple[str, ...], out: Path, lineage: str | None) -> None:
    """Take the mean of several checkpoints of one network."""
    cfgs = [argument for argument in arguments if common.kind_of(argument) == "cfg"]
    network = Network.read(common.sort_files(cfgs, "cfg")["cfg"], None, lineage)
    if not (files := [Path(argument) for argument in arguments if argument not in cfgs]):
        raise click.UsageError("give the weights files to average")
    surgery.require_new(out)
    surgery.average(network, files, out)


@weights.command()
@click.argument("arguments", nargs=-1, metavar="CFG WEIGHTS")
@out_option
@common.lineage_option
def fold(arguments: tuple[str, ...], out: Path, lineage: str | None) -> None:
    """Fold batch norm into the weights. The cfg that goes with them is written beside --out."""
    files, out_cfg = common.sort_files(arguments, "cfg weights"), out.with_name(f"{out.stem}.cfg")
    if common.kind_of(out.name) == "cfg":
        raise click.UsageError("--out names the weights file; the cfg is written beside it")
    surgery.require_new(out, out_cfg)
    surgery.fold(Network.read(files["cfg"], None, lineage), files["weights"], out, out_cfg)
    print(common.printable(f"{out_cfg}\n{out}"))


@weights.command()
@click.argument("arguments", nargs=-1, metavar="WEIGHTS [CFG]")
@common.lineage_option
def info(arguments: tuple[str, ...], lineage: str | None) -> None:
    """Print a file's header. With CFG, check that it fits, and print each array's range."""
    files = common.sort_files(arguments, "weights", "cfg")
    header = read_header(files["weights"])
    version = "from 2015" if header.from_2015 else ".".join(map(str, header.version))
    length = header.lengths[0]
    seen = header.seen
    print(f"Version {version}, {(header.size - length) // 4:,} values, trained on {seen:,} images")
    if files["cfg"]:
        network = Network.read(files["cfg"], None, lineage)
        arrays = load_arrays(network, files["weights"], allow_backbone=True)
        rows = [
            [str(p.layer), f"{p.block} {p.role}".strip(), "x".join(map(str, p.shape))]
            + [f"{value:.3g}" for value in (arrays[p].min(), arrays[p].max(), arrays[p].std())]
            for p in network.parameters
        ]
        common.print_table(["#", "array", "shape", "least", "most", "deviation"], rows, left=3)
