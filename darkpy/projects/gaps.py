"""Objects of a project's classes that a new data set leaves unlabelled.

A data set of helmets may show people too. Taken as it is, it would teach that they are background.
"""

import logging
from pathlib import Path

import numpy as np

from darkpy.graph.ops import Array
from darkpy.layers.network import Network
from darkpy.model import Model, load
from darkpy.projects.samples import Sample
from darkpy.training.audit import some_of
from darkpy.vision.boxes import to_centres, to_corners
from darkpy.vision.images import read_image

CONFIDENT = 0.5
MOST_COVERED = 0.5  # of a detection, by a labelled box; past that it is the labelled object

log = logging.getLogger("darkpy")


def fill_gaps(
    splits: dict[str, list[Sample]],
    network: Network,
    weights: Path | None,
    names: list[str],
    lacking: list[str],
) -> dict[str, list[Sample]]:
    """What `weights` find of the `lacking` classes becomes labels, or is ignored in scoring."""
    if not lacking or not splits:
        return splits
    if not weights:
        log.warning("Any %s in the new images will count as background", some_of(lacking))
        return splits
    model = load(network.path, weights, names)
    filled, count = {split: list[Sample]() for split in splits}, 0
    for split, samples in splits.items():
        for sample in samples:
            found = _unlabelled(model, sample, lacking)
            count += len(found)
            if split == "train":
                sample = sample._replace(boxes=np.concatenate([sample.boxes, found]))
            else:
                sample = sample._replace(ignored=np.concatenate([sample.ignored, found]))
            filled[split].append(sample)
    if count:
        log.warning(
            "The new labels have no %s, so the best weights marked %s in the new images; "
            "--no-fill leaves them as background",
            some_of(lacking),
            f"{count:,}",
        )
    return filled


def _unlabelled(model: Model, sample: Sample, classes: list[str]) -> Array:
    pixels = read_image(sample.image, at_least=model.network.size)
    found = model.detect(pixels, CONFIDENT, classes=classes)
    corners = (found.xyxy / np.tile(pixels.shape[1::-1], 2)).clip(0, 1)
    labelled = to_corners(np.concatenate([sample.boxes, sample.ignored])[:, :4])
    starts = np.maximum(corners[:, None, :2], labelled[:, :2])
    common = (np.minimum(corners[:, None, 2:], labelled[:, 2:]) - starts).clip(0).prod(-1)
    boxes = np.column_stack([to_centres(corners), found.class_id]).astype(np.float32)
    kept: Array = boxes[common.max(1, initial=0) < MOST_COVERED * boxes[:, 2:4].prod(1)]
    return kept
