"""One self-contained web page of a model's scores and its worst images."""

import base64
import heapq
import html
import io
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string.templatelib import Template
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from darkpy.formats.files import replacing
from darkpy.model import Prediction
from darkpy.training.datasets import Dataset
from darkpy.training.mistakes import CONFIDENT, LOOSE, MISTAKES, TIGHT, Review, Verdict
from darkpy.vision.boxes import to_corners
from darkpy.vision.images import read_image

# These keep the page to about 10 MB for any data set.
WORST_IMAGES, WORST_OF_A_KIND, MOST_GAPS, MOST_MISCLASSIFIED = 40, 10, 40, 300
MOST_BOXES = 500  # drawn on one picture
PICTURE_SIDE, THUMBNAIL_SIDE = 640, 224
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"  # no script, no request


class Markup(str):
    """HTML that `markup` made, and so needs no more escaping."""


def markup(template: Template) -> Markup:
    """Whatever is put into the template stays text, unless it is `Markup` or a list of that."""

    def escaped(value: Any, spec: str = "") -> str:
        if isinstance(value, list):
            return "".join(map(escaped, value))
        return value if isinstance(value, Markup) else html.escape(format(value, spec))

    parts = (p if isinstance(p, str) else escaped(p.value, p.format_spec) for p in template)
    return Markup("".join(parts))


class Picture(NamedTuple):
    address: str  # a data: URL
    size: tuple[int, int]


def write_detector_page(
    path: Path, scores: Mapping[str, Any], dataset: Dataset, reviews: Sequence[Review],
    charts: Mapping[str, Path], threads: int,
) -> None:  # fmt: skip
    counts = [review.mistakes() for review in reviews]
    gaps = [
        (float(review.found.confidence[index]), image, review.found[index].names[0])
        for image, review in enumerate(reviews)
        for index in review.gaps
    ]
    listed_gaps = heapq.nlargest(MOST_GAPS, gaps)
    shown = _worst_images(counts, also={image for _, image, _ in listed_gaps})
    pictures = _pictures([dataset.images[image] for image in shown], PICTURE_SIDE, threads)
    cards = [
        _card(image, dataset.images[image], picture, reviews[image])
        for image, picture in zip(shown, pictures, strict=True)
    ]
    totals, best = sum(counts, Counter()), scores["best"]
    choices = [
        markup(t"""<label class="{kind}"><input type="radio" name="only" id="only-{kind}">
{_words(kind)}: {totals[kind]:,}</label>""")
        for kind in MISTAKES
    ]
    gap_rows = [
        [markup(t'<a href="#image-{image}">{dataset.images[image]}</a>'), name, f"{score:.0%}"]
        for score, image, name in listed_gaps
    ]
    summary = markup(t"""mAP@0.5 {scores["map50"] or 0:.1%} on {scores["images"]:,} images.
Everything below is at the threshold with the best F1, {best["threshold"]:.3f}, where precision is
{best["precision"]:.1%} and recall {best["recall"]:.1%}.""")
    gap_list = markup(t"""<p>These detections score {CONFIDENT:.0%} or more where there is no label,
and have dashed boxes below. If the object is real, label it. The surest {len(listed_gaps)} are
listed.</p>{_table(["image", "class", "score"], gap_rows)}""")
    body = markup(t"""<h2 id="gaps">Likely gaps in the labels: {len(gaps):,}</h2>
{gap_list if gaps else ""}
<h2 id="images">The worst images</h2>
<p>{sum(map(bool, counts)):,} images have mistakes, and {len(shown)} are shown. A box is right if it
has a label's class and overlaps it by an IoU above {TIGHT}, and loose if only above {LOOSE}.
Right boxes are thin and green.</p>
<div id="filter"><label><input type="radio" name="only" id="all" checked>
all: {totals.total():,}</label>{choices}</div>
<div id="cards">{cards}</div>""")
    _write_page(path, summary, scores["classes"], charts, body)


def write_classifier_page(
    path: Path, scores: Mapping[str, Any], dataset: Dataset, guesses: Sequence[Prediction],
    names: Sequence[str], charts: Mapping[str, Path], threads: int,
) -> None:  # fmt: skip
    wrong = [i for i, guess in enumerate(guesses) if guess.class_id != dataset.truths[i]]
    shown = heapq.nlargest(MOST_MISCLASSIFIED, wrong, lambda i: guesses[i].confidence)
    pictures = _pictures([dataset.images[image] for image in shown], THUMBNAIL_SIDE, threads)
    cards = [
        markup(t"""<article class="small"><img src="{picture.address}" alt="">
<p>Truth: {names[dataset.truths[image]]}<br>
Predicted: {guesses[image].name} {guesses[image].confidence:.0%}</p>
<h3>{dataset.images[image]}</h3></article>""")
        for image, picture in zip(shown, pictures, strict=True)
    ]
    summary = markup(t"Top-1 accuracy {scores['top1']:.1%} on {scores['images']:,} images.")
    body = markup(t"""<h2 id="images">The worst images</h2>
<p>{len(wrong):,} images are given the wrong class, and {len(shown)} are shown, the surest first.
Among the first may be images whose label is wrong.</p>
<div id="cards">{cards}</div>""")
    _write_page(path, summary, scores["classes"], charts, body)


def _worst_images(counts: list[Counter[Verdict]], also: set[int]) -> list[int]:
    """Those with the most mistakes, in all and of each kind; the worst first."""

    def worst(most: int, count: Callable[[Counter[Verdict]], int]) -> set[int]:
        numbers = np.array([count(one) for one in counts])
        return {i for i in np.argsort(-numbers, kind="stable")[:most].tolist() if numbers[i]}

    chosen = also | worst(WORST_IMAGES, Counter.total)
    for kind in MISTAKES:
        chosen |= worst(WORST_OF_A_KIND, operator.itemgetter(kind))
    return sorted(chosen, key=lambda image: (-counts[image].total(), image))


def _card(image: int, path: Path, picture: Picture, review: Review) -> Markup:
    counts, found, (width, height) = review.mistakes(), review.found, picture.size
    labels = [
        _box(row, picture, review.truth_verdict(index), found.class_names[int(row[4])])
        for index, row in _mistakes_last(review.truth, review.truth_verdict)
    ]
    predictions = [
        _box(
            row,
            picture,
            review.verdicts[index],
            f"{found.class_names[found.class_id[index]]} {found.confidence[index]:.0%}",
            gap=index in review.gaps,
        )
        for index, row in _mistakes_last(found.relative, review.verdicts.__getitem__)
    ]
    kinds = [kind for kind in MISTAKES if counts[kind]]
    tags = [markup(t'<span class="tag {k}">{counts[k]} {_words(k)}</span> ') for k in kinds]
    return markup(t"""<article id="image-{image}" class="{" ".join(f"has-{k}" for k in kinds)}"
style="{";".join(f"--{kind}:{-counts[kind]}" for kind in kinds)}">
<h3>{path}</h3><p>{tags}</p><div class="pair">
<figure><svg viewBox="0 0 {width} {height}"><image id="picture-{image}" width="{width}"
height="{height}" href="{picture.address}"/>{labels}</svg><figcaption>Truth</figcaption></figure>
<figure><svg viewBox="0 0 {width} {height}"><use href="#picture-{image}"/>{predictions}</svg>
<figcaption>Prediction</figcaption></figure></div></article>""")


def _mistakes_last(boxes: np.ndarray, verdict: Callable[[int], Verdict]) -> list[tuple[int, Any]]:
    """The boxes to draw, with their indices, so that mistakes lie on top."""
    order = sorted(range(len(boxes)), key=lambda index: verdict(index) not in MISTAKES)
    return [(index, boxes[index]) for index in reversed(order[:MOST_BOXES])]


def _box(
    row: np.ndarray, picture: Picture, verdict: Verdict, name: str, gap: bool = False
) -> Markup:
    left, top, right, bottom = (to_corners(row).clip(0, 1) * (picture.size * 2)).tolist()
    text = markup(t'<text x="{left + 3:.0f}" y="{top + 17:.0f}">{name}</text>')
    return markup(t"""<g class="{verdict}{" gap" * gap}"><title>{name}: {_words(verdict)}</title>
<rect x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" height="{bottom - top:.1f}"/>
{text if verdict in MISTAKES else ""}</g>""")


def _words(verdict: Verdict) -> str:
    return verdict.replace("-", " ")


def _pictures(paths: list[Path], side: int, threads: int) -> list[Picture]:
    """Each has `side` pixels along its longer side."""

    def reduced(path: Path) -> Picture:
        image, file = Image.fromarray(read_image(path, at_least=(side, side))), io.BytesIO()
        size = tuple(max(1, round(length * side / max(image.size))) for length in image.size)
        image = image.resize((size[0], size[1]))
        image.save(file, "JPEG", quality=80)
        return Picture(_data_address("jpeg", file.getvalue()), image.size)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(reduced, paths))


def _data_address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> Markup:
    heads = [markup(t"<th>{name}</th>") for name in header]
    lines = [markup(t"<tr>{[markup(t'<td>{cell}</td>') for cell in row]}</tr>") for row in rows]
    return markup(t'<div class="scroll"><table><tr>{heads}</tr>{lines}</table></div>')


def class_table(classes: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header and rows for `evaluate`'s classes, less those that have no examples."""
    detects = "ap50" in classes[0]
    figures = {"ap50": "AP@0.5"} if detects else {}
    figures |= {"precision": "precision", "recall": "recall"}
    rows = [
        [row["name"], str(row["truths"]), *(f"{row[key]:.2%}" for key in figures)]
        for row in classes
        if row["truths"]
    ]
    return ["class", "objects" if detects else "images", *figures.values()], rows


def _write_page(
    path: Path, summary: Markup, classes: Sequence[Mapping[str, Any]], charts: Mapping[str, Path],
    body: Markup,
) -> None:  # fmt: skip
    style = Markup(Path(__file__).with_suffix(".css").read_text("utf-8"))
    absent = ", ".join(row["name"] for row in classes if not row["truths"])
    figures = [
        markup(t"""<h2>{title}</h2>
<img alt="{title}" src="{_data_address("png", chart.read_bytes())}">""")
        for title, chart in charts.items()
    ]
    page = markup(t"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Mistakes</title><style>{style}</style></head><body>
<h1>Mistakes</h1><p id="summary">{summary}</p>
<nav><a href="#classes">Classes</a><a href="#images">The worst images</a>
<a href="#charts">Charts</a></nav>
<h2 id="classes">Classes</h2>{_table(*class_table(classes))}
<p>{absent and f"These have no examples in the list, and are not scored: {absent}"}</p>
{body}<div id="charts">{figures}</div></body></html>""")
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))  # a file's name need not be valid Unicode
