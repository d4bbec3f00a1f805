"""Detections in the forms that VOC's and COCO's tools take, and COCO's own scores."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from darkpy.errors import extra, needing
from darkpy.formats.files import Names, replacing
from darkpy.training.datasets import Dataset
from darkpy.vision.boxes import to_corners
from darkpy.vision.detections import Detections

COCO_CATEGORIES = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
COCO_FIGURES = "map", "map50", "map75", "map_small", "map_medium", "map_large"


def write_voc(
    folder: Path, images: list[Path], found: list[Detections], stem: str = "", origin: int = 1
) -> None:
    """A file for each class. VOC counts pixels from 1.

    As in Darknet, an image's id is its name up to the first dot; unless those repeat.
    """
    ids = [image.name.partition(".")[0] for image in images]
    ids = ids if len(set(ids)) == len(set(images)) else [image.stem for image in images]
    lines: list[list[str]] = [[] for _ in found[0].class_names]
    for image_id, detections in zip(ids, found, strict=True):
        for number, figures in _scored_corners(detections, origin):
            lines[number].append(f"{image_id} {figures}\n")
    names = Names()
    for name, rows in zip(found[0].class_names, lines, strict=True):
        with replacing(folder / f"{names.new((stem or 'comp4_det_test_') + name)}.txt") as file:
            file.write("".join(rows).encode(errors="replace"))


def write_imagenet(folder: Path, images: list[Path], found: list[Detections], stem: str) -> None:
    with replacing(folder / f"{Names().new(stem or 'imagenet-detection')}.txt") as file:
        for image_id, detections in enumerate(found, 1):
            for number, figures in _scored_corners(detections, 0):
                file.write(f"{image_id} {number + 1} {figures}\n".encode())


def _scored_corners(found: Detections, origin: int) -> Iterator[tuple[int, str]]:
    boxes = (found.xyxy + origin).clip(origin, found.image_size * 2)
    rows = np.column_stack([found.confidence, boxes]).tolist()
    texts = ("{:f} {:f} {:f} {:f} {:f}".format(*row) for row in rows)
    return zip(found.class_id.tolist(), texts, strict=True)


def write_coco(folder: Path, images: list[Path], found: list[Detections], stem: str = "") -> None:
    """An image's id is the number that ends its name; unless those repeat, and then its place."""
    ends = [re.search(r"\d{1,18}$", image.stem) for image in images]
    ids = [int(match[0]) for match in ends if match]
    ids = ids if len(set(ids)) == len(images) else list(range(1, len(images) + 1))
    count = len(found[0].class_names)
    categories = COCO_CATEGORIES if count == len(COCO_CATEGORIES) else range(1, count + 1)
    with replacing(folder / f"{Names().new(stem or 'coco_results')}.json") as file:
        entries = json.dumps(_entries(ids, found, categories), separators=(", ", ":"))[1:-1]
        file.write(("[\n" + entries.replace("}, ", "},\n") + "\n]\n").encode())


def _entries(ids: Sequence[int], found: list[Detections], categories: Sequence[int]) -> list[Any]:
    return [
        {"image_id": image_id, "category_id": categories[number], "bbox": box, "score": score}
        for image_id, detections in zip(ids, found, strict=True)
        for number, box, score in zip(
            detections.class_id.tolist(),
            _corner_and_size(detections.relative, detections.image_size),
            detections.confidence.astype(float).round(6).tolist(),
            strict=True,
        )
    ]


def _corner_and_size(boxes: np.ndarray, size: tuple[int, int]) -> list[list[float]]:
    corners = to_corners(boxes.astype(float)).clip(0, 1) * (size * 2)
    corners[:, 2:] -= corners[:, :2]
    rows: list[list[float]] = corners.round(6).tolist()
    return rows


def coco_scores(
    dataset: Dataset, found: list[Detections]
) -> tuple[dict[str, float | None], np.ndarray]:
    """COCO's figures, and each class's (AP, AP@0.5). Difficult boxes count as crowds."""
    with needing("the coco metric", extra("coco")):
        from faster_coco_eval import COCO, COCOeval_faster
    classes, ids = range(len(found[0].class_names)), range(1, len(found) + 1)
    annotations: list[dict[str, Any]] = []
    for crowd, truths in enumerate((dataset.truths, dataset.difficult or [])):
        for image_id, truth, detections in zip(ids, truths, found, strict=False):
            for box, number in zip(
                _corner_and_size(truth, detections.image_size), truth[:, 4], strict=True
            ):
                entry = {
                    "image_id": image_id,
                    "category_id": int(number),
                    "bbox": box,
                    "iscrowd": crowd,
                }
                annotations.append(entry | {"id": len(annotations) + 1, "area": box[2] * box[3]})
    if not (entries := _entries(ids, found, classes)):
        return dict.fromkeys(COCO_FIGURES, 0.0), np.zeros((len(classes), 2))
    wanted = COCO({
        "images": [{"id": image_id} for image_id in ids],
        "categories": [{"id": number} for number in classes],
        "annotations": annotations,
    })  # fmt: skip
    scorer = COCOeval_faster(wanted, wanted.loadRes(entries), "bbox")
    scorer.run()
    precision = np.maximum(scorer.eval["precision"][..., 0, -1], 0)  # [IoUs, recalls, classes]
    figures = (float(value) if value >= 0 else None for value in scorer.stats)
    by_class = np.column_stack([precision.mean((0, 1)), precision[0].mean(0)])
    return dict(zip(COCO_FIGURES, figures, strict=False)), by_class
