"""Run the PyTorch backend's tests on a card, and time it beside PyTorch at its best.

MODELS is a folder that holds, at any depth, the published cfg of each network. A cfg with a
.weights file beside it uses that; the others get random weights. Needs the dev and torch extras.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch

import darkpy
from darkpy import backends
from darkpy.arguments import read_model

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "scripts/peers"))
import netdesc  # noqa: E402
from measure import median_seconds  # noqa: E402
from pytorch_peer import Peer  # noqa: E402

NETWORKS = "yolo-fastest-1.1", "yolov4-tiny", "yolov4"
PHOTO = ROOT / "data/astronaut.jpg"


def files_of(name, models, scratch):
    cfg = min(models.rglob(f"{name}.cfg"), default=None)
    if not cfg:
        raise click.UsageError(f"{models} holds no {name}.cfg")
    beside = (path.with_suffix(".weights") for path in sorted(models.rglob(f"{name}.cfg")))
    if weights := next(filter(Path.exists, beside), None):
        return weights.with_suffix(".cfg"), weights
    netdesc.write_random_weights(netdesc.describe(cfg)[1], scratch / f"{name}.weights")
    return cfg, scratch / f"{name}.weights"


def training_step(files, backend, batch):
    """With a stand-in loss, like the peer's. The images and maps cross to and from the host."""
    network, arrays, _ = read_model(*files)
    optimiser = backends.Optimiser(batch, momentum=0.9, decay=5e-4)
    engine = backend.training(network.graph, arrays, network.rates, optimiser)
    engine.resize(network.graph, batch)
    x = np.random.default_rng(0).random((batch, *network.graph.input.shape), np.float32)

    def step():
        engine.forward(x, backends.Conditions())
        for delta, output in zip(engine.deltas, engine.outputs, strict=True):
            np.multiply(output, -2 / output.size, out=delta)
        engine.backward()
        engine.update(rate=1e-5, iteration=1)

    return step


def races(files, device, batch, modes):
    """For each task: its name, the goal, darkpy's function and one for each of the peer's modes."""
    model = darkpy.load(*files, device=device)
    peers = [Peer(*files, model.backend.device, compiled) for compiled in modes]
    x = np.random.default_rng(0).random((batch, *model.network.graph.input.shape), np.float32)
    for ours, theirs in zip(model.forward(x), peers[0].forward()(x), strict=True):
        if not np.std(ours - theirs) < 0.02 * np.std(theirs):
            sys.exit(f"{files[0]}: darkpy and PyTorch disagree")
    counts = len(model.detect(PHOTO)), len(peers[0].detector()(PHOTO))
    yield (
        "photo to boxes ({} and {} found)".format(*counts),
        2,
        lambda: model.detect(PHOTO),
        (lambda run=peer.detector(): run(PHOTO) for peer in peers),  # noqa: B008
    )
    yield (
        f"forward, {batch} images",
        1,
        lambda: model.forward(x),
        (lambda run=peer.forward(): run(x) for peer in peers),  # noqa: B008
    )
    yield (
        f"training, {batch} images",
        1,
        training_step(files, model.backend, batch),
        (peer.training_step(batch) for peer in peers),
    )


@click.command(help=__doc__)
@click.argument("models", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--device", default="cuda", show_default=True)
@click.option("--network", "names", multiple=True, default=NETWORKS, show_default=True)
@click.option("--batch", default=16, show_default=True)
@click.option("--seconds", default=3.0, show_default=True, help="For each timing.")
@click.option("--tests/--no-tests", default=True)
@click.option("--compile/--no-compile", "compiled", default=True, help="Try torch.compile too.")
def main(models, device, names, batch, seconds, tests, compiled):
    failed = tests and subprocess.call(
        [sys.executable, "-m", "pytest", "-q", "-k", "torch"],
        cwd=ROOT,
        env=os.environ | {"DARKPY_TEST_DEVICE": device},
    )
    place = backends.open(device).device
    card = torch.cuda.get_device_name(place) if place.type == "cuda" else place
    print(f"\nPyTorch {torch.__version__} on {card}\n")
    print("| Network | Task | darkpy, ms | PyTorch, ms | Speed-up | Goal |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            files, modes = files_of(name, models, Path(scratch)), {False, compiled}
            for task, goal, ours, theirs in races(files, device, batch, sorted(modes)):
                own = 1e3 * median_seconds(ours, seconds)
                best = 1e3 * min(median_seconds(run, seconds) for run in theirs)
                cells = name, task, f"{own:.2f}", f"{best:.2f}", f"{best / own:.2f}x", f"{goal}x"
                print("|", " | ".join(cells), "|", flush=True)
    sys.exit("Some tests failed." if failed else 0)


if __name__ == "__main__":
    main()
