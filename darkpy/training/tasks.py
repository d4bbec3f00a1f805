"""What a run learns from and is scored on: images with labels, or a text."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from darkpy.arguments import find_names
from darkpy.errors import TrainingError
from darkpy.formats.data import DataFile
from darkpy.layers.network import Network
from darkpy.model import Model
from darkpy.training import evaluation, text
from darkpy.training.datasets import Dataset, read_datasets
from darkpy.training.loader import Loader
from darkpy.training.settings import Habits, Settings

STAND_IN_IMAGES = 500  # of the training list, scored when there is no validation list

log = logging.getLogger("darkpy")


class Task(NamedTuple):
    loader: Loader | text.TextLoader
    period: int  # samples from one validation to the next; 0 for never
    samples: int  # in one epoch
    metric: str  # "map50", "top1" or "nats"
    score: Callable[[Model], float]

    def beats(self, score: float, best: float | None) -> bool:
        return best is None or (score <= best if self.metric == "nats" else score >= best)


def text_task(path: Path, network: Network, settings: Settings, habits: Habits, seed: int) -> Task:
    training, held_out = text.read_text(path, network)
    loader = text.TextLoader(training, settings.mini_batch, seed)
    period = len(training) * bool(habits.validation_epochs)
    return Task(
        loader, period, len(training), "nats", lambda model: text.score(model, held_out)["nats"]
    )


def image_task(
    data: DataFile, network: Network, settings: Settings, habits: Habits, seed: int, threads: int
) -> Task:
    find_names(network, data, None)  # checks their count
    validates = "valid" in data.options and habits.validation_epochs > 0
    training, *others = read_datasets(data, network, ["train"] + ["valid"] * validates)
    if network.heads and not any(map(len, training.truths)):
        raise TrainingError(f"{data.file('train')}: none of its images has a labelled object")
    if habits.validation_epochs and not others:
        log.warning("%s has no valid list, so scores are measured on training images", data.path)
        step = math.ceil(len(training.images) / STAND_IN_IMAGES)
        others = [Dataset(training.images[::step], training.truths[::step])]
    metric = "map50" if network.heads else "top1"
    score = evaluation.score_detector if network.heads else evaluation.score_classifier
    measure = habits.score or (lambda model, dataset: score(model, dataset)[metric])
    period = habits.validation_epochs * len(training.images)
    loader = Loader(training, settings, seed, threads)
    return Task(
        loader, period, len(training.images), metric, lambda model: measure(model, others[0])
    )
