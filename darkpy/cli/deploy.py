"""`darkpy compile` and `darkpy positions`, which prepare a model for another place."""

import sys
from pathlib import Path
from typing import Any

import click

from darkpy import backends
from darkpy.arguments import read_model
from darkpy.cli import common, sources
from darkpy.jit import cache, store
from darkpy.layers.storage import initial_arrays
from darkpy.model import Model


@click.command(short_help="Fill the code cache ahead of time.")
@click.argument("arguments", nargs=-1, metavar="[CFG [WEIGHTS]]")
@click.option("--train", is_flag=True, help="Also compile what training the model needs.")
@common.model_option
@common.engine_options
def compile(
    arguments: tuple[str, ...], train: bool, named: str | None, lineage: str | None, **engine: Any
) -> None:
    """Compile all that a model can need on this processor, at any size and on any number of
    threads. The model is the bundled detector unless you name one.

    The cache is the folder in DARKPY_CACHE, or else in the user's cache folder. After this command
    it may be read-only.
    """
    everything = common.with_model(arguments, named)
    files = common.sort_files(everything, "cfg" if everything else "", "cfg weights names data")
    backend = backends.open(**engine)
    parts = read_model(files["cfg"], files["weights"], lineage=lineage)
    cache.fill(cache.plain_kernels("darkpy.vision.kernels"))  # first, as it may be refused
    model = Model(*parts, backend)
    backend.compile_ahead(model.engine, train)
    if train:
        _plan_training(model)
    cache.fill(cache.plain_kernels("darkpy.layers.heads.kernels") if train else [])
    print(common.printable(f"{store.cache_root()} holds this model's code for this processor"))


def _plan_training(model: Model) -> None:
    from darkpy.training.settings import read_settings

    network, settings = model.network, read_settings(model.network)
    training = model.backend.training(
        network.graph, initial_arrays(network), network.rates, settings.optimiser, settings.frozen
    )
    training.resize(network.graph, network.time_steps, network.time_steps, sys.maxsize)


@click.command(short_help="Choose each layer's fixed-point position.")
@click.argument("arguments", nargs=-1, metavar="IMAGE... [CFG WEIGHTS]")
@click.option("--out", type=Path, required=True, metavar="FILE.json")
@click.option(
    "--precision", type=click.Choice(["int16", "int8"]), default="int16", show_default=True
)
@common.model_option
@common.size_option
@common.lineage_option
def positions(
    arguments: tuple[str, ...], out: Path, precision: str, named: str | None, **options: Any
) -> None:
    """Write the highest positions at which no layer overflows on these images.

    Then run the model with --device openvx:positions=FILE.json.
    """
    from darkpy.backends.openvx.calibration import Calibration

    if out.suffix.lower() != ".json":
        raise click.UsageError(f"--out names a .json file, not {out}")
    everything = common.with_model(arguments, named)
    files = common.sort_files(everything, "sources", "cfg weights names data")
    if files["cfg"] or files["weights"]:
        common.sort_files(everything, "cfg weights sources", "names data")
    calibration = Calibration(precision)
    model = Model(*read_model(files["cfg"], files["weights"], **options), calibration)
    images = sources.for_classifying(files["sources"])
    for image in images:
        (model.detect if model.network.heads else model.classify)(image)
    found = calibration.positions()
    found.write(out)
    print(common.printable(f"{out}: {len(found.layers)} layers, from {len(images)} images"))
