"""What `darkpy test --out` writes."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from darkpy.formats.files import write_csv
from darkpy.model import Model, Prediction
from darkpy.training import mistakes, report, results
from darkpy.training.datasets import Dataset
from darkpy.vision.detections import Detections

NOTHING = "(nothing)"  # in a confusion matrix


def page_in(out: Path) -> Path:
    return out if out.suffix.lower() in (".html", ".htm") else out / "mistakes.html"


def write_for_detector(
    out: Path, model: Model, dataset: Dataset, scores: Mapping[str, Any], found: list[Detections],
    curves: Sequence[NDArray[np.float64]], overall: NDArray[np.float64],
) -> None:  # fmt: skip
    """`curves` are each class's, and `overall` is that of all together; see `metrics.curve`."""
    from darkpy.vision import charts

    threshold, names = scores["best"]["threshold"], model.names
    reviews = [
        mistakes.review(detections.filter(thresh=threshold), truth, ignored)
        for detections, truth, ignored in zip(found, dataset.truths, dataset.ignored, strict=True)
    ]
    pairs = Counter[tuple[int, int]]()
    for review in reviews:
        pairs.update(review.confusions(nothing=len(names)))
    counts = dataset.class_counts(len(names))
    with _folder_for_parts(out) as folder:
        drawn = {
            "Precision and recall": charts.precision_recall(
                folder / "curves.png", names, curves, counts, overall, threshold
            ),
            "Confusion matrix": _write_confusion(folder, [*names, NOTHING], pairs),
        }
        report.write_detector_page(page_in(out), scores, dataset, reviews, drawn, model.threads)
    if folder == out:
        results.write_voc(out, dataset.images, found)
        results.write_coco(out, dataset.images, found)


def write_for_classifier(
    out: Path, model: Model, dataset: Dataset, scores: Mapping[str, Any], guesses: list[Prediction]
) -> None:
    pairs = Counter(zip(dataset.truths, (guess.class_id for guess in guesses), strict=True))
    with _folder_for_parts(out) as folder:
        drawn = {"Confusion matrix": _write_confusion(folder, model.names, pairs)}
        report.write_classifier_page(
            page_in(out), scores, dataset, guesses, model.names, drawn, model.threads
        )


@contextlib.contextmanager
def _folder_for_parts(out: Path) -> Iterator[Path]:
    """`out` itself, unless only the page is wanted."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch) if page_in(out) == out else out


def _write_confusion(folder: Path, names: list[str], pairs: Counter[tuple[int, int]]) -> Path:
    from darkpy.vision import charts

    rows = [(names[truth], names[guess], count) for (truth, guess), count in sorted(pairs.items())]
    write_csv(folder / "confusion.csv", [("truth", "predicted", "count"), *rows])
    return charts.confusion(folder / "confusion.png", names, pairs)
