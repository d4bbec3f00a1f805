"""Score a model on a data set."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from darkpy.arguments import Size, read_model
from darkpy.errors import DarkpyError
from darkpy.formats.data import DataFile
from darkpy.formats.files import PathLike, make_folder, write_csv
from darkpy.model import Model, Search
from darkpy.training import metrics, results, text
from darkpy.training.datasets import Dataset, read_datasets
from darkpy.training.team import Team, current
from darkpy.vision.detections import Detections

SCORE_THRESHOLD, NMS_THRESHOLD = 0.005, 0.45  # Darknet's, for mAP
NOTHING = "(nothing)"  # in a confusion matrix
Tracker = Callable[[Iterable[Any], int], Iterable[Any]]  # wraps results, given their number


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
    split: str = "valid",
    out: PathLike | None = None,
    track: Tracker | None = None,
    precision: str = "auto",
) -> dict[str, Any]:
    """Score one of the data file's lists, or a text's end, as `darkpy test --json` prints it.

    The folder `out` receives charts, a confusion matrix and Darknet's result files.
    """
    if metric not in metrics.METRICS:
        raise DarkpyError(
            f"darkpy has no metric {metric!r}; choose from {', '.join(metrics.METRICS)}"
        )
    team = current()
    with team.together(list(map(str, (cfg, data, weights, metric, letterbox, size, top, split)))):
        backend = team.open_backend(device, precision=precision, threads=threads)
        if text.is_text(Path(data)):
            model = Model(*read_model(cfg, weights, None, size, lineage), backend)
            return text.score(model, text.read_text(Path(data), model.network)[1])
        data_file, folder = DataFile(Path(data)), Path(out) if out and team.leads else None
        model = Model(*read_model(cfg, weights, data_file, size, lineage), backend)
        (dataset,) = read_datasets(data_file, model.network, [split])
        if folder:
            make_folder(folder)
        if model.network.heads:
            return score_detector(model, dataset, metric, letterbox, track, folder)
        top = top or data_file.integer("top") or 5
        return score_classifier(model, dataset, top, letterbox, track, folder)


def _results(
    model: Model, dataset: Dataset, work: Callable[[Path, int], Any], track: Tracker | None
) -> list[Any]:
    """Each rank takes a run of the images, unless the network needs to see them in turn."""
    team, count = Team() if model.engine.recurrent else current(), len(dataset.images)
    images = dataset.images[count * team.rank // team.size : count * (team.rank + 1) // team.size]
    model.reset()
    done = model.each(work, images)
    own = list(track(done, len(images)) if track and team.leads else done)
    return [result for part in team.gather(own) for result in part]


def detect_all(
    model: Model, dataset: Dataset, search: Search, track: Tracker | None = None
) -> list[Detections]:
    def work(image: Path, threads: int) -> Detections:
        return model.detect_one(model.read(image), search, threads)

    return _results(model, dataset, work, track)


def match_all(
    dataset: Dataset, found: list[Detections], metric: str = "darknet", iou: float = 0.5
) -> metrics.Matches:
    images = zip(found, dataset.truths, dataset.ignored, strict=True)
    return metrics.joined([metrics.match(*image, metric, iou) for image in images])


def score_detector(
    model: Model,
    dataset: Dataset,
    metric: str = "darknet",
    letterbox: bool | None = None,
    track: Tracker | None = None,
    out: Path | None = None,
) -> dict[str, Any]:
    search = model.search(SCORE_THRESHOLD, NMS_THRESHOLD, letterbox, hier=None)
    found = detect_all(model, dataset, search, track)
    matches, counts = match_all(dataset, found, metric), dataset.class_counts(model.network.classes)
    curves = metrics.class_curves(matches, counts)
    overall = metrics.curve(matches.scores, matches.correct, int(counts.sum()))
    best = metrics.best_threshold(overall)
    rows: list[dict[str, Any]] = [
        {
            "class_id": number,
            "name": model.names[number],
            "ap50": metrics.average_precision(curves[number], 11 * (metric == "voc07")),
            "truths": int(counts[number]),
        }
        for number in np.unique(model.network.class_map).tolist()
    ]
    figures: dict[str, Any] = {"map50": float(np.mean([row["ap50"] for row in rows]))}
    if metric == "coco":
        figures, by_class = results.coco_scores(dataset, found)
        for row in rows:
            row["ap"], row["ap50"] = by_class[row["class_id"]].tolist()
    if out:
        from darkpy.vision import charts

        charts.precision_recall(
            out / "curves.png", model.names, curves, counts, overall, best["threshold"]
        )
        pairs: Counter[tuple[int, int]] = Counter()
        for detections, truth, ignored in zip(found, dataset.truths, dataset.ignored, strict=True):
            sure = detections.filter(thresh=best["threshold"])
            pairs.update(metrics.confusions(sure, truth, ignored, len(model.names)))
        _write_confusion(out, [*model.names, NOTHING], pairs)
        results.write_voc(out, dataset.images, found)
        results.write_coco(out, dataset.images, found)
    return figures | {"metric": metric, "images": len(found), "best": best, "classes": rows}


def rankings(
    model: Model,
    dataset: Dataset,
    top: int,
    letterbox: bool | None = None,
    track: Tracker | None = None,
) -> list[list[int]]:
    """Each image's likeliest classes."""
    model.require_classifier(top)

    def work(image: Path, threads: int) -> list[int]:
        return [p.class_id for p in model.classify_one(model.read(image), top, letterbox, threads)]

    return _results(model, dataset, work, track)


def score_classifier(
    model: Model,
    dataset: Dataset,
    top: int = 1,
    letterbox: bool | None = None,
    track: Tracker | None = None,
    out: Path | None = None,
) -> dict[str, Any]:
    ranked = np.array(rankings(model, dataset, top, letterbox, track))
    hits = ranked == np.array(dataset.truths)[:, None]
    if out:
        _write_confusion(
            out, model.names, Counter(zip(dataset.truths, ranked[:, 0].tolist(), strict=True))
        )
    return {
        "top1": float(hits[:, 0].mean()),
        f"top{top}": float(hits.any(1).mean()),
        "images": len(hits),
    }


def _write_confusion(out: Path, names: list[str], pairs: Counter[tuple[int, int]]) -> None:
    from darkpy.vision import charts

    rows = [(names[truth], names[guess], count) for (truth, guess), count in sorted(pairs.items())]
    write_csv(out / "confusion.csv", [("truth", "predicted", "count"), *rows])
    charts.confusion(out / "confusion.png", names, pairs)
