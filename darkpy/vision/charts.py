"""Charts of a data set, a run and a model's scores. Each returns the path that it wrote."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from darkpy.formats.files import replacing

MOST_CLASSES = 100  # in a chart; the commonest are shown
MOST_CURVES = 20


@contextlib.contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Users' text stays text: no dollar sign starts a formula."""
    style: Any = {"text.parse_math": False, "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=100)


def _commonest(totals: NDArray[Any], most: int = MOST_CLASSES) -> NDArray[np.int64]:
    return np.sort(np.argsort(-totals, kind="stable")[:most])


def _labels(names: Sequence[str], chosen: NDArray[np.int64]) -> list[str]:
    return [names[i] if len(names[i]) <= 30 else names[i][:29] + "\u2026" for i in chosen]


def class_counts(path: Path, names: Sequence[str], counts: Mapping[str, NDArray[Any]]) -> Path:
    chosen = _commonest(counts["train"])
    with _figure(path, 7, 1.5 + 0.25 * len(chosen)) as figure:
        axes, left = figure.subplots(), np.zeros(len(chosen))
        for split, numbers in counts.items():
            bars = axes.barh(range(len(chosen)), numbers[chosen], left=left, label=split)
            left = left + numbers[chosen]
        axes.bar_label(bars, [f" {total:.0f}" for total in left])
        axes.set_yticks(range(len(chosen)), _labels(names, chosen))
        axes.set(xlabel="examples", ylim=(len(chosen) - 0.4, -0.6), xlim=(0, 1.12 * left.max() + 1))
        figure.legend(loc="outside upper center", ncols=len(counts), frameon=False)
    return path


def box_sizes(path: Path, sizes: NDArray[Any], anchors: NDArray[Any]) -> Path:
    with _figure(path, 5.5, 5) as figure:
        axes, shown = figure.subplots(), sizes[:: 1 + len(sizes) // 20_000]
        axes.scatter(
            shown[:, 0], shown[:, 1], 8, alpha=max(0.15, min(1, 100 / len(shown))), linewidths=0
        )
        if len(anchors):
            axes.scatter(anchors[:, 0], anchors[:, 1], 60, "C3", marker="+", label="anchors")
            axes.legend()
        axes.set(xlabel="width", ylabel="height", xlim=0, ylim=0)
        axes.set_title("Training boxes, in pixels of the network's input")
    return path


def progress(path: Path, rows: NDArray[Any], metric: str) -> Path:
    """`rows` are (iteration, loss, score or NaN)."""
    with _figure(path, 7, 4) as figure:
        axes, shown = figure.subplots(), rows[:: 1 + len(rows) // 5000]
        axes.plot(shown[:, 0], shown[:, 1], "C0")
        top = 1.5 * np.quantile(rows[:, 1], 0.9)  # the first iterations would dwarf the rest
        axes.set(xlabel="iteration", ylim=(0, top) if top > 0 else None, xlim=0)
        axes.set_ylabel("loss", color="C0")
        scored, twin = rows[~np.isnan(rows[:, 2])], axes.twinx()
        twin.plot(scored[:, 0], scored[:, 2], "C1o-", markersize=4)
        twin.set_ylabel(metric, color="C1")
        twin.set_ylim(0, max(1, 1.05 * scored[:, 2].max(initial=0)))
    return path


def precision_recall(
    path: Path, names: Sequence[str], curves: Sequence[NDArray[Any]], totals: NDArray[Any],
    overall: NDArray[Any], best: float,
) -> Path:  # fmt: skip
    """Each curve's rows are (score, precision, recall, F1), by falling score."""
    chosen = _commonest(totals, min(MOST_CURVES, max(1, int(np.count_nonzero(totals)))))
    colours = matplotlib.colormaps["tab10" if len(chosen) <= 10 else "tab20"]
    with _figure(path, 11, 4.6) as figure:
        left, right = figure.subplots(1, 2)
        lines = [
            left.plot(*curves[i][:, 2:0:-1].T, color=colours(n))[0] for n, i in enumerate(chosen)
        ]
        left.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        figure.legend(lines, _labels(names, chosen), loc="outside left center", frameon=False)
        for column, label in enumerate(("precision", "recall", "F1"), 1):
            right.plot(overall[:, 0], overall[:, column], label=label)
        right.axvline(best, color="grey", linestyle=":", label=f"best F1, at {best:.2f}")
        right.set(xlabel="threshold, for all classes together", xlim=(0, 1), ylim=(0, 1.02))
        right.legend()
    return path


def confusion(path: Path, names: Sequence[str], counts: Mapping[tuple[int, int], int]) -> Path:
    """`counts` is by (truth, prediction). Colours are shares of each row."""
    totals = np.zeros(len(names))
    for pair, count in counts.items():
        totals[list(pair)] += count
    chosen = _commonest(totals)
    matrix = np.array([[counts.get((i, j), 0) for j in chosen.tolist()] for i in chosen.tolist()])
    shares, side = (
        matrix / np.maximum(matrix.sum(1, keepdims=True), 1),
        min(3.5 + 0.3 * len(chosen), 20),
    )
    with _figure(path, side, side) as figure:
        axes = figure.subplots()
        axes.imshow(shares, "Blues", vmin=0, vmax=1)
        for i, j in zip(*matrix.nonzero(), strict=True):
            colour = "white" if shares[i, j] > 0.5 else "black"
            axes.text(j, i, matrix[i, j], ha="center", va="center", color=colour, size=8)
        axes.set_xticks(range(len(chosen)), _labels(names, chosen), rotation=90)
        axes.set_yticks(range(len(chosen)), _labels(names, chosen))
        axes.set(xlabel="predicted", ylabel="truth")
    return path
