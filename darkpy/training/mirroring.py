"""Decide from a data set whether a mirror image would carry another label.

Each example is described twice, as it is and mirrored. The sum of the two descriptions is all that
a network can go by if it is trained on mirror images. Their difference, the example's *lean*, is
what it would lose. Two classes mirror each other if they lean opposite ways.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.formats.labels import NO_BOX
from darkpy.graph.ops import Array
from darkpy.training import looks
from darkpy.training.datasets import Dataset
from darkpy.vision.images import Pixels

EXAMPLES = 1200  # in all, as far as the next line allows
FEWEST_OF_A_CLASS, MOST_OF_A_CLASS = 24, 300
MOST_FROM_AN_IMAGE = 4  # of one class
PAIRS_TRIED = 5  # in each view: those whose leans are most opposed
SIGNIFICANCE = 4.0  # deviations beyond chance for one pair of classes; more pairs raise it
LEAST_OPPOSITION = 0.5  # 1 if one class's lean is exactly the reverse of the other's
LEAST_GAIN = 0.05  # of accuracy between two classes, that is worth giving up mirror images for
# The length of a class's mean lean, where a description has length 1. Arrows and letters have 0.18
# to 0.5, and a symmetric shape whose box is a pixel off has up to 0.08.
ONE_WAY_LEAN = 0.15
ONE_WAY_IMAGES = 16  # the fewest that it is measured on

Mask = NDArray[np.bool_]


class Decision(NamedTuple):
    flip: bool
    reason: str


class Example(NamedTuple):
    image: int
    row: int  # of the image's boxes
    label: int


class View(NamedTuple):
    """One kind of description. Each field is [examples, values]."""

    raw_leans: Array
    leans: Array  # whitened, as are the sums
    sums: Array


def decide(
    dataset: Dataset, names: Sequence[str], read: Callable[[Path], Pixels], threads: int = 1
) -> Decision:
    """The same data always give the same decision."""
    if pair := _named_left_and_right(names):
        return Decision(False, "{!r} and {!r} are a left and a right".format(*pair))
    examples = _choose_examples(dataset.truths)
    labels = np.array([example.label for example in examples])
    if len(examples) > 1:
        shapes, places = _describe(dataset, examples, read, threads)
        if classes := _opposed_classes(shapes, places, labels):
            first, second = (names[number] for number in classes)
            return Decision(False, f"a mirrored {first!r} looks like {second!r}")
        for number in np.unique(labels).tolist():
            if _faces_one_way(shapes[0], examples, number):
                return Decision(False, f"{names[number]!r} always faces the same way")
    return Decision(True, "no class looks like another when mirrored")


def _named_left_and_right(names: Sequence[str]) -> tuple[str, str] | None:
    plain = {name.casefold(): name for name in names}
    for name in plain:
        if (other := re.sub("left", "right", name)) != name and other in plain:
            return plain[name], plain[other]
    return None


def _choose_examples(truths: Sequence[Any]) -> list[Example]:
    """A like number of each class, in the order of the list."""
    labels_by_image = [
        np.where(truth[:, 0] < NO_BOX, truth[:, 4], -1).astype(int).tolist()
        if np.ndim(truth)
        else [truth]
        for truth in truths
    ]
    present = {label for labels in labels_by_image for label in labels} - {-1}
    quota = min(max(EXAMPLES // max(len(present), 1), FEWEST_OF_A_CLASS), MOST_OF_A_CLASS)
    from_each = max(MOST_FROM_AN_IMAGE, quota // len(truths))
    wanted, chosen = dict.fromkeys(present, quota), []
    for image in np.random.default_rng(0).permutation(len(truths)).tolist():
        taken = Counter[int]()
        for row, label in enumerate(labels_by_image[image]):
            if wanted.get(label) and taken[label] < from_each:
                wanted[label] -= 1
                taken[label] += 1
                chosen.append(Example(image, row, label))
    return sorted(chosen)


def _describe(
    dataset: Dataset, examples: list[Example], read: Callable[[Path], Pixels], threads: int
) -> tuple[list[View], list[View]]:
    """Views of what the examples look like, and of where in their images they are."""
    rows_by_image: dict[int, list[int]] = {}
    for example in examples:
        rows_by_image.setdefault(example.image, []).append(example.row)
    has_boxes = bool(np.ndim(dataset.truths[0]))

    def cut(image: int) -> list[list[Pixels]]:
        pixels = read(dataset.images[image])
        if not has_boxes:
            return [[looks.thumbnail(pixels)]]
        return looks.cut_outs(pixels, dataset.truths[image][rows_by_image[image]])

    with ThreadPoolExecutor(threads) as pool:
        pictures = [sizes for found in pool.map(cut, rows_by_image) for sizes in found]
        stacks = [np.array(same_size) for same_size in zip(*pictures, strict=True)]
        shapes = [
            _view(*both)
            for stack in stacks
            for both in zip(*pool.map(looks.describe, (stack, stack[:, :, ::-1])), strict=True)
        ]
    if not has_boxes:
        return shapes, []
    boxes = np.array([dataset.truths[image][row] for image, row, _ in examples])
    middles = np.array([dataset.truths[image][:, 0].mean() for image, _, _ in examples])
    # From the middle of the image, and from the middle of its objects.
    offsets = boxes[:, :1] - 0.5, boxes[:, :1] - middles[:, None]
    return shapes, [
        _view(*(np.hstack([side * offset, abs(offset), boxes[:, 1:4]]) for side in (1, -1)))
        for offset in offsets
    ]


def _view(plain: Array, mirrored: Array) -> View:
    leans, sums = plain - mirrored, plain + mirrored
    return View(leans, _whitened(leans), _whitened(sums - sums.mean(0)))


def _whitened(rows: Array) -> Array:
    """So that lighting and clutter, which vary most, do not drown a small mark."""
    covariance = rows.T @ rows / len(rows)
    floor = np.trace(covariance) / len(covariance) + 1e-8  # keeps faint noise faint
    covariance[np.diag_indices_from(covariance)] += floor
    result: Array = rows @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    return result


def _opposed_classes(
    shapes: list[View], places: list[View], labels: NDArray[np.int64]
) -> tuple[int, int] | None:
    views = [*shapes, *places]
    bar = SIGNIFICANCE + math.log(max(math.comb(len(np.unique(labels)), 2), 1)) / 2
    for index, view in enumerate(views):
        for pair in _likeliest_pairs(view, labels):
            first, second = (labels == number for number in pair)
            products = view.leans[first] @ view.leans[second].T
            # If each example were as likely as its mirror image, these would have random signs.
            if -products.sum() <= bar * np.linalg.norm(products):
                continue
            # Near copies, such as a video's frames, pass that test by chance. So either the leans
            # must be each other's reverse, or they tell the classes apart better than the sums.
            strength = max(_mean_product(view.leans[own]) for own in (first, second))
            if index < len(shapes) and -products.mean() >= LEAST_OPPOSITION * strength:
                return pair
            without = max(_accuracy(other.sums, first, second) for other in views)
            if _accuracy(view.leans, first, second) >= without + LEAST_GAIN:
                return pair
    return None


def _likeliest_pairs(view: View, labels: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Of each class and the one that it most opposes, the few most opposed pairs."""
    classes = np.unique(labels).tolist()
    leans = (view.leans[labels == number] for number in classes)
    totals = np.array([own.sum(0) / (np.linalg.norm(own) + 1e-9) for own in leans])
    totals /= np.sqrt(np.linalg.norm(totals, axis=1, keepdims=True)) + 1e-9  # or the strongest win
    agreement = {}
    for number, total in zip(classes, totals, strict=True):
        products = totals @ total
        if (other := classes[products.argmin()]) != number:
            agreement[min(number, other), max(number, other)] = products.min()
    return sorted(agreement, key=agreement.__getitem__)[:PAIRS_TRIED]


def _mean_product(rows: Array) -> float:
    """Over all pairs of different rows: the squared length of their mean, less its noise."""
    pairs = max(len(rows) * (len(rows) - 1), 1)
    return float(np.square(rows.sum(0)).sum() - np.square(rows).sum()) / pairs


def _accuracy(rows: Array, first: Mask, second: Mask) -> float:
    """How often an example is nearer to the mean of the rest of its class than to the other's."""
    shares = []
    for own, other in (rows[first], rows[second]), (rows[second], rows[first]):
        rest = (own.sum(0) - own) / max(len(own) - 1, 1)
        nearer = np.square(own - rest).sum(1) < np.square(own - other.mean(0)).sum(1)
        shares.append(nearer.mean())
    return float(np.mean(shares))


def _faces_one_way(view: View, examples: list[Example], label: int) -> bool:
    """Then its mirror image is something that the data leave unlabelled, or never hold.

    The two halves of the list are held against each other, since neighbours may be near copies.
    """
    own = [index for index, example in enumerate(examples) if example.label == label]
    if len({examples[index].image for index in own}) < ONE_WAY_IMAGES:
        return False
    early, late = np.array_split(view.raw_leans[own], 2)
    return bool(early.mean(0) @ late.mean(0) >= ONE_WAY_LEAN**2)
