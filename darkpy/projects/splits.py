"""Which images are for training, validation and testing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from darkpy.projects.samples import Sample

SPLITS = "train", "valid", "test"
SPLIT_WORDS = {
    "train": "train", "training": "train", "trainval": "train", "trainset": "train",
    "val": "valid", "valid": "valid", "validation": "valid", "validate": "valid", "eval": "valid",
    "valset": "valid", "test": "test", "testing": "test", "testset": "test",
}  # fmt: skip
# Words that may stand beside a split's own, as in obj_train_data and instances_val2017.
FILLERS = """ann annotation annotations bbox coco data dataset dev folder image images img imgs
    instances json keypoints label labels list obj oidv person set split voc xml yolo"""
VALID_SHARE = 0.15


def named_splits(siblings: Iterable[str]) -> dict[str, str]:
    """The split of each of a folder's entries that is named for one.

    Other words may be in the name only if it has a partner: cars_train and cars_test are splits,
    but blood_test_march is not.
    """
    families: defaultdict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in siblings:
        words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        if splits := [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]:
            others = tuple(w for w in words if w not in SPLIT_WORDS and w not in FILLERS.split())
            families[others][name] = splits[0]
    return {
        name: split
        for others, family in families.items()
        if not others or len(set(family.values())) > 1
        for name, split in family.items()
    }


def by_split(samples: list[Sample]) -> dict[str, list[Sample]]:
    """As the data set has them. Images of no split are for training."""
    return {key: [s for s in samples if (s.split or "train") == key] for key in SPLITS}


def set_aside(
    splits: dict[str, list[Sample]], seed: int, copies: dict[Path, Path], fewest: int
) -> dict[str, list[Sample]]:
    """Where none validate, the test images do, or else a share of each class's training images."""
    train, valid, test = (splits[key] for key in SPLITS)
    if train and not valid:
        valid, test = test, []
    if not valid:
        count = max(fewest, round(VALID_SHARE * len(train)))
        aside = _picks(train, seed, {*copies, *copies.values()}, count)
        valid = [sample for index, sample in enumerate(train) if index in aside]
        train = [sample for index, sample in enumerate(train) if index not in aside]
    return {key: own for key, own in zip(SPLITS, (train, valid, test), strict=True) if own}


def _picks(samples: list[Sample], seed: int, copied: set[Path], count: int) -> set[int]:
    """Evenly spaced among the images, once they are shuffled and sorted by their rarest class."""
    classes = [set(sample.classes) for sample in samples]
    images_with = Counter(number for own in classes for number in own)
    rarest = [min(((images_with[n], n) for n in own), default=(0, -1)) for own in classes]
    order = np.random.default_rng(seed).permutation(len(samples)).tolist()
    order.sort(key=rarest.__getitem__)
    # Training needs a class's only image, and a copy of a training image would flatter the score.
    free = [i for i in order if rarest[i][0] != 1 and samples[i].image not in copied]
    order = free if len(free) >= count else order
    return {order[(2 * pick + 1) * len(order) // (2 * count)] for pick in range(count)}
