"""`darkpy summary` and `darkpy bench`."""

import json
import sys
from collections import Counter
from typing import Any

import click

from darkpy import backends
from darkpy.arguments import parse_size, read_model
from darkpy.cli import common
from darkpy.graph import ops
from darkpy.layers.network import Network
from darkpy.layers.storage import initial_arrays, load_arrays
from darkpy.training.settings import read_settings


def describe(network: Network, index: int) -> str:
    layer = network.layers[index]
    words = []
    for op in (node.op for node in network.graph.nodes if node.layer == index):
        if isinstance(op, ops.Convolution) and layer.kind == "convolutional":
            words += [
                "{}x{}".format(*op.weights.shape[:1:-1]) + f"/{op.stride[1]}" * (op.stride[1] > 1)
            ]
            words += [f"groups={op.groups}"] * (op.groups > 1)
        elif isinstance(op, ops.MaxPool):
            words += [f"{op.size[1]}x{op.size[0]}/{op.stride[1]}"]
        elif isinstance(op, ops.BatchNorm):
            words += ["bn"]
    options = layer.section.options
    return " ".join(
        words + [options[key].value for key in ("layers", "from", "activation") if key in options]
    )


def print_plan(network: Network) -> None:
    """An operation has no step if it is a view of another map, or joins the step before."""
    backend = backends.open()
    engine = backend.inference(network.graph_with_extras, initial_arrays(network))
    rows = [
        [str(row.layer), " + ".join(row.operations), ", ".join(row.steps) or "-", row.output]
        for row in backend.planned_steps(engine)
    ]
    common.print_table(["#", "operations", "steps", "output"], rows, left=3)


@click.command(short_help="List a network's layers.")
@click.argument("arguments", nargs=-1, metavar="CFG [WEIGHTS]")
@click.option("--plan", is_flag=True, help="List the fused steps that inference runs instead.")
@common.model_option
@common.size_option
@common.lineage_option
def summary(
    arguments: tuple[str, ...], plan: bool, named: str | None, size: str | None, lineage: str | None
) -> None:
    """Print each layer's shape, parameters and FLOPs. With WEIGHTS, check that they fit."""
    files = common.sort_files(common.with_model(arguments, named), "cfg", "weights")
    network = Network.read(files["cfg"], parse_size(size) if size else None, lineage)
    if files["weights"]:
        load_arrays(network, files["weights"], allow_backbone=True)
    if plan:
        print_plan(network)
        return
    parameters: Counter[int] = Counter()
    flops: Counter[int] = Counter()
    for node in network.graph.nodes:
        flops[node.layer] += node.flops
    for parameter in network.parameters:
        parameters[parameter.layer] += parameter.size
    rows = [
        [str(i), layer.kind, describe(network, i), str(layer.output.shape)]
        + [f"{parameters[i]:,}", f"{flops[i] / 1e6:,.1f}"] * bool(parameters[i] + flops[i])
        for i, layer in enumerate(network.layers)
    ]
    common.print_table(["#", "layer", "", "output", "parameters", "MFLOP"], rows, left=3)
    totals = f"{parameters.total():,} parameters, {flops.total() / 1e9:.3f} GFLOP"
    print(f"Input {network.graph.input.shape}, {len(network.layers)} layers, {totals}")


@click.command(short_help="Time each layer.")
@click.argument("arguments", nargs=-1, metavar="CFG [WEIGHTS]")
@click.option(
    "--train", is_flag=True, help="Time forward and backward passes, without loading or the loss."
)
@click.option(
    "--batch",
    type=click.IntRange(1),
    help="Images at once [default: 1; with --train, the mini-batch].",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="Time to measure for.",
)
@common.model_option
@common.size_option
@common.json_option
@common.engine_options
def bench(
    arguments: tuple[str, ...],
    train: bool,
    batch: int | None,
    seconds: float,
    named: str | None,
    size: str | None,
    as_json: bool,
    **engine: Any,
) -> None:
    """Print each layer's time beside its floor: its FLOPs at this machine's measured peak, or its
    bytes at the measured bandwidth, whichever is longer. Winograd layers can beat their floor.

    Fused layers are listed under the first of them.
    """
    files = common.sort_files(common.with_model(arguments, named), "cfg", "weights")
    lineage = engine.pop("lineage")
    backend = backends.open(**engine)
    if train:
        network = Network.read(files["cfg"], parse_size(size) if size else None, lineage)
        settings, graph = read_settings(network), network.graph
        arrays = load_arrays(network, files["weights"], allow_backbone=True)
        training = backend.training(
            graph, arrays, network.rates, settings.optimiser, settings.frozen
        )
        batch = batch * network.time_steps if batch else settings.mini_batch
        training.resize(graph, batch, network.time_steps, iteration=sys.maxsize)
        timing = backend.time_training(training, graph, batch, seconds)
    else:
        network, arrays, _ = read_model(files["cfg"], files["weights"], size=size, lineage=lineage)
        graph, batch = network.graph_with_extras, batch or 1
        timing = backend.time_inference(backend.inference(graph, arrays), graph, batch, seconds)
    if as_json:
        print(
            json.dumps(timing._asdict() | {"layers": [layer._asdict() for layer in timing.layers]})
        )
        return
    rows = [
        [
            str(i),
            network.layers[i].kind,
            describe(network, i),
            steps,
            str(network.layers[i].output.shape),
            f"{ms:.3f}",
            f"{floor:.3f}",
        ]
        for i, steps, ms, floor in timing.layers
    ]
    if rows:
        common.print_table(["#", "layer", "", "steps", "output", "ms", "floor"], rows, left=4)
        print(
            f"Machine, on {backend.threads} threads: {timing.peak_gflops:.0f} GFLOP/s, "
            f"{timing.bandwidth_gbs:.0f} GB/s"
        )
    print(
        f"Total {timing.total_ms:.2f} ms for {batch}, "
        f"or {1e3 * batch / timing.total_ms:.1f} images/s"
    )
