"""Score a model on a data set."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from darkpy.errors import DarkpyError, DataError
from darkpy.formats.data import DataFile
from darkpy.formats.files import PathLike
from darkpy.model import Model, Size, load
from darkpy.training import metrics, text
from darkpy.training.datasets import Dataset, read_datasets

SCORE_THRESHOLD, NMS_THRESHOLD = 0.005, 0.45  # Darknet's, for mAP
Tracker = Callable[
    [Iterable[Any], int], Iterable[Any]
]  # wraps results as they come, given their number


def evaluate(
    cfg: PathLike,
    data: PathLike,
    weights: PathLike,
    metric: str = "darknet",
    letterbox: bool | None = None,
    size: Size | None = None,
    top: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    lineage: str | None = None,
    track: Tracker | None = None,
) -> dict[str, Any]:
    """Score the data file's `valid` list, or a text's end, as `darkpy test --json` prints it."""
    if metric not in metrics.METRICS:
        raise DarkpyError(
            f"darkpy has no metric {metric!r}; choose from {', '.join(metrics.METRICS)}"
        )
    if text.is_text(Path(data)):
        model = load(cfg, weights, None, size, threads, device, lineage)
        return text.score(model, text.read_text(Path(data), model.network)[1])
    data_file = DataFile(Path(data))
    model = load(cfg, weights, data_file, size, threads, device, lineage)
    keys = ["valid"] + ["difficult"] * (
        "difficult" in data_file.options and bool(model.network.heads)
    )
    dataset, *difficult = read_datasets(data_file, model.network, keys)
    if not model.network.heads:
        return score_classifier(
            model, dataset, top or data_file.integer("top") or 5, letterbox, track
        )
    if difficult and len(difficult[0].images) != len(dataset.images):
        raise DataError(
            f"{data}: the difficult list must have one line for each line of the valid list"
        )
    return score_detector(model, dataset, metric, letterbox, track, *difficult)


def _results(
    model: Model, dataset: Dataset, work: Callable[[int, int], Any], track: Tracker | None
) -> list[Any]:
    results = model.each(work, range(len(dataset.images)))
    return list(track(results, len(dataset.images)) if track else results)


def score_detector(
    model: Model,
    dataset: Dataset,
    metric: str = "darknet",
    letterbox: bool | None = None,
    track: Tracker | None = None,
    difficult: Dataset | None = None,
) -> dict[str, Any]:
    def work(index: int, threads: int) -> metrics.Matches:
        pixels, truth = model.read(dataset.images[index]), dataset.truths[index]
        found = model.detect_one(pixels, SCORE_THRESHOLD, NMS_THRESHOLD, letterbox, threads, None)
        return metrics.match(
            found, truth, difficult.truths[index] if difficult else truth[:0], metric
        )

    labels = np.concatenate(dataset.truths)[:, 4].astype(np.int64)
    counts = np.bincount(labels, minlength=model.network.classes)
    precisions = metrics.average_precisions(_results(model, dataset, work, track), counts, metric)
    scored = np.unique(model.network.class_map).tolist()
    return {
        "map50": float(np.mean([precisions[number] for number in scored])),
        "metric": metric,
        "images": len(dataset.images),
        "classes": [
            {
                "class_id": number,
                "name": model.names[number],
                "ap50": precisions[number],
                "truths": int(counts[number]),
            }
            for number in scored
        ],
    }


def score_classifier(
    model: Model,
    dataset: Dataset,
    top: int = 1,
    letterbox: bool | None = None,
    track: Tracker | None = None,
) -> dict[str, Any]:
    model.require_classifier(top)

    def work(index: int, threads: int) -> tuple[bool, bool]:
        best = model.classify_one(model.read(dataset.images[index]), top, letterbox, threads)
        hits = [prediction.class_id == dataset.truths[index] for prediction in best]
        return hits[0], any(hits)

    first, within = np.mean(_results(model, dataset, work, track), axis=0).tolist()
    return {"top1": first, f"top{top}": within, "images": len(dataset.images)}
