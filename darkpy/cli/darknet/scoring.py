"""What `detector map`, `recall` and `valid` print and write."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from darkpy.cli.darknet.flags import say
from darkpy.compat.slots import boxes_of
from darkpy.errors import DataError
from darkpy.formats.data import DataFile, read_list
from darkpy.formats.files import make_folder
from darkpy.graph.ops import Array
from darkpy.model import Model, Search
from darkpy.training import evaluation, metrics, results, team
from darkpy.training.datasets import Dataset, fault_list, read_datasets
from darkpy.vision import resize
from darkpy.vision.boxes import pairwise_iou, to_corners

WRITERS: dict[str, Callable[..., None]] = {
    "voc": results.write_voc,
    "coco": results.write_coco,
    "imagenet": results.write_imagenet,
}


def mean_precision(
    model: Model, dataset: Dataset, thresh: float, iou: float, points: int = 0,
    letterbox: bool | None = None,
) -> float:  # fmt: skip
    search = model.search(evaluation.SCORE_THRESHOLD, evaluation.NMS_THRESHOLD, letterbox, None)
    matches = evaluation.match_all(dataset, evaluation.detect_all(model, dataset, search), iou=iou)
    counts = dataset.class_counts(model.network.classes)
    precisions = [
        metrics.average_precision(c, points) for c in metrics.class_curves(matches, counts)
    ]
    sure, truths, mean = matches.scores > thresh, int(counts.sum()), float(np.mean(precisions))
    right, wrong = metrics.counts_above(matches, thresh, len(counts))
    found, taken = right.sum(), max(int(sure.sum()), 1)
    overlap = matches.overlaps[sure & matches.correct].sum() / taken
    rule = f"{points} Recall-points" if points else "Area-Under-Curve for each unique Recall"
    lines = [
        "\n calculation mAP (mean average precision)...",
        f"\n detections_count = {len(matches.scores)}, unique_truth_count = {truths}  ",
        *(
            f"class_id = {i}, name = {name}, ap = {precisions[i]:.2%}   \t "
            f"(TP = {right[i]}, FP = {wrong[i]}) "
            for i, name in enumerate(model.names)
        ),
        f"\n for conf_thresh = {thresh:.2f}, precision = {found / taken:.2f}, "
        f"recall = {found / max(truths, 1):.2f}, F1-score = {2 * found / (taken + truths):.2f} ",
        f" for conf_thresh = {thresh:.2f}, TP = {found}, FP = {wrong.sum()}, "
        f"FN = {truths - found}, average IoU = {100 * overlap:.2f} % ",
        f"\n IoU threshold = {100 * iou:2.0f} %, used {rule} ",
        f" mean average precision (mAP@{iou:.2f}) = {mean:f}, or {100 * mean:.2f} % ",
    ]
    if team.current().leads:
        say("\n".join(lines))
    return mean


def recall(model: Model, data: DataFile) -> None:
    """Of boxes of any class. Each line has the totals so far."""
    model.search()  # refuses a classifier
    (dataset,) = read_datasets(data, model.network, ["valid"])

    def proposals(image: Path, threads: int) -> Array:
        x, _ = model.fitted(model.read(image), resize.stretch)
        with model.run(x, threads, thresh=0.001) as (maps,):
            boxes = boxes_of(maps, thresh=0.001)
        boxes.suppress_by_objectness(0.4)
        return boxes.places[boxes.objectness > 0.001]

    proposed = total = correct = overlap = 0
    for index, boxes in enumerate(model.each(proposals, dataset.images)):
        best = pairwise_iou(to_corners(dataset.truths[index]), to_corners(boxes)).max(1, initial=0)
        proposed, total = proposed + len(boxes), total + len(best)
        correct, overlap = correct + int((best > 0.5).sum()), overlap + best.sum()
        say(
            f"{index:5d} {correct:5d} {total:5d}\tRPs/Img: {proposed / (index + 1):.2f}\t"
            f"IOU: {overlap / max(total, 1):.2%}\tRecall:{correct / max(total, 1):.2%}",
            err=True,
        )


def write_results(model: Model, data: DataFile, search: Search, stem: str, **options: int) -> None:
    """The images need no labels."""
    data.refuse("map", "remove the line to write the network's own classes")
    kind, folder = data.text("eval", "voc"), Path(data.text("results", "results"))
    if kind not in WRITERS:
        raise DataError(f"{data.path}: darkpy has no eval = {kind}; it has {', '.join(WRITERS)}")
    faults, began = list[str](), time.monotonic()
    images = read_list(data.file("valid"), data.path, faults)
    if faults:
        raise DataError(fault_list(data.path, faults))
    make_folder(folder)
    found = evaluation.detect_all(model, Dataset(images, []), search)
    WRITERS[kind](folder, images, found, stem, **options)
    say(f"Total Detection Time: {time.monotonic() - began:f} Seconds", err=True)
