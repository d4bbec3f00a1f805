"""`darkpy classifier`, `darkpy rnn` and `darkpy partial`."""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from darkpy import surgery
from darkpy.cli.darknet import flags, serving, training
from darkpy.cli.darknet.flags import files, say
from darkpy.cli.text import print_generated
from darkpy.formats.data import DataFile
from darkpy.layers.network import Network
from darkpy.model import Model, load
from darkpy.training import evaluation, team
from darkpy.training.datasets import Dataset, read_datasets
from darkpy.training.settings import DarknetConventions


@click.group(cls=flags.Group, hidden=True)
def classifier() -> None:
    """Darknet's commands for classifiers."""


@classifier.command()
@files("data cfg weights [image]")
@click.option("-t", "top", type=click.IntRange(0), default=0, help="How many classes to print.")
@flags.shared
def predict(data: str, image: str | None, top: int, **options: Any) -> None:
    """Classify IMAGE, or each path on stdin."""
    source = DataFile(Path(data))
    model, top = load(names=source, **options), top or source.integer("top") or 1
    model.require_classifier(top)

    def work(path: str) -> None:
        pixels, began = model.read(path), time.perf_counter()
        best = model.classify(pixels, top)
        say("{} {}".format(*model.size))
        say(f"{path}: Predicted in {1e3 * (time.perf_counter() - began):f} milli-seconds.")
        say("\n".join(f"{p.name}: {p.confidence:f}" for p in best))

    flags.for_each_image(image, work)


def running_accuracy(model: Model, dataset: Dataset, top: int) -> np.ndarray:
    """[images, (top 1, top k)], each over the images so far."""
    hits = evaluation.hits(dataset, evaluation.classify_all(model, dataset, top))
    sums = np.cumsum(np.column_stack([hits[:, 0], hits.any(1)]), axis=0)
    return sums / np.arange(1, len(hits) + 1)[:, None]


@classifier.command()
@files("data cfg weights")
@flags.shared
def valid(data: str, **options: Any) -> None:
    """Print the accuracy so far after each image of the valid list."""
    source = DataFile(Path(data))
    model = load(names=source, **options)
    top = min(source.integer("top") or 1, model.network.classes)
    rows = running_accuracy(model, read_datasets(source, model.network, ["valid"])[0], top)
    say(" TOP calculation...\n")
    say("\n".join(f"{i}: top 1: {one:f}, top {top}: {k:f}" for i, (one, k) in enumerate(rows)))


@classifier.command("train")
@files("data cfg [weights]")
@click.option("-topk", is_flag=True, help="Measure accuracy, and keep the best weights.")
@serving.chart_options
@flags.show_imgs
@flags.clear
@flags.shared
def classifier_train(data: str, topk: bool, show_imgs: bool, **options: Any) -> None:
    """Train, going on from the iteration that WEIGHTS records."""
    source = DataFile(Path(data))
    top = source.integer("top") or 5

    def score(model: Model, dataset: Dataset) -> float:
        one, k = running_accuracy(model, dataset, top)[-1]
        if team.current().leads:
            say(f"\n accuracy top{top} = {k:f} ")
        return float(one)

    conventions = DarknetConventions(
        validation_epochs=2 * topk, score=score, shows_samples=show_imgs
    )
    training.train("classifier", data=source, conventions=conventions, **options)


@click.group(cls=flags.Group, hidden=True)
def rnn() -> None:
    """Darknet's commands for character models."""


@rnn.command("train")
@files("cfg [weights]")
@click.option("-file", "data", default="data/shakespeare.txt", show_default=True)
@flags.clear
@flags.shared
def rnn_train(**options: Any) -> None:
    """Train on a text, into backup."""
    training.train("rnn", conventions=DarknetConventions(validation_epochs=0), **options)


@rnn.command()
@files("cfg weights")
@click.option("-len", "length", default=1000, show_default=True)
@click.option("-temp", "temperature", default=0.7, show_default=True)
@click.option("-seed", "prompt", default="\n\n", help="The text to go on from.")
@click.option("-srand", "seed", type=int, default=time.time_ns, help="[default: the time]")
@flags.shared
def generate(length: int, temperature: float, prompt: str, seed: int, **options: Any) -> None:
    """Print the seed, and what follows from it."""
    print_generated(load(**options), prompt, length, temperature, seed)


@click.command(cls=flags.Command, hidden=True)
@files("cfg weights out")
@click.argument("layers", type=int)
@flags.shared
def partial(cfg: str, weights: str, out: str, layers: int, lineage: str | None, **_: Any) -> None:
    """Keep the first LAYERS layers, as a backbone."""
    surgery.partial(Network.read(Path(cfg), None, lineage), Path(weights), layers, Path(out))
    say(f"Saving weights to {out}", err=True)
