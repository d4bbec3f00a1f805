"""`darkpy train` and `darkpy test`."""

import datetime
import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import rich.progress
from rich.console import Console

from darkpy.cli import common
from darkpy.formats.project import find_project
from darkpy.training import audit, evaluation, report, report_files, trainer
from darkpy.training.history import METRIC_NAMES
from darkpy.training.metrics import METRICS
from darkpy.training.run import Progress, Result
from darkpy.training.team import current

ESTIMATE_SECONDS = 3  # of training, from which the whole run's time is first told
LOG_SECONDS = 10  # between progress lines when stderr is not a terminal


class Display:
    """A bar in a terminal; otherwise a line now and then."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False)
        columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}")
        self.bar = rich.progress.Progress(
            *columns, console=self.console, disable=not self.console.is_terminal
        )
        self.task = self.bar.add_task("starting", total=1)
        self.first: Progress | None = None
        self.logged_at, self.estimated = -float(LOG_SECONDS), False

    def show(self, now: Progress) -> None:
        first = self.first = self.first or now
        line = f"iteration {now.iteration}  loss {now.loss:.4g}  rate {now.rate:.2g}"
        if now.spent > first.spent and now.elapsed > first.elapsed:
            seconds = now.elapsed - first.elapsed
            left = datetime.timedelta(
                seconds=round(min(seconds * (1 - now.spent) / (now.spent - first.spent), 1e10))
            )
            line += f"  {(now.images - first.images) / seconds:.1f} images/s  {left} left"
            if not self.estimated and seconds > ESTIMATE_SECONDS:
                print(f"This will take about {left}. Ctrl-C saves a checkpoint.", file=sys.stderr)
                self.estimated = True
        self.bar.update(self.task, completed=now.spent, description=line)
        if now.score:
            print(f"{line}  {METRIC_NAMES[now.score[0]]} {now.score[1]:.3f}", file=sys.stderr)
        elif not self.console.is_terminal and now.elapsed - self.logged_at >= LOG_SECONDS:
            print(line, file=sys.stderr)
        else:
            return
        self.logged_at = now.elapsed


def _project_files(arguments: Sequence[str]) -> dict[str, Any] | None:
    """A folder takes the cfg's place. A data file or weights beside it replace the project's."""
    if not (folder := next(filter(os.path.isdir, arguments), None)):
        return None
    others = [argument for argument in arguments if argument != folder]
    return common.sort_files(others, "", "data weights") | {"cfg": Path(folder)}


def train_with_display(**options: Any) -> Result:
    if not current().leads:
        return trainer.train(**options)
    display = Display()
    with display.bar:
        result = trainer.train(**options, report=display.show)
    print(common.printable(f"Best score {result.best_score:.3f}: {result.best}"))
    print(common.printable(f"After {result.iterations} iterations: {result.final}"))
    return result


@click.command(short_help="Train a detector or a classifier.")
@click.argument("arguments", nargs=-1, metavar="PROJECT | CFG DATA [WEIGHTS]")
@click.option("--out", type=Path, help="Folder for checkpoints [default: the data file's backup].")
@click.option("--epochs", type=float, help="Fit the schedule into this many passes over the data.")
@click.option("--max-batches", type=int, help="Fit the schedule into this many iterations.")
@click.option("--minutes", type=float, help="Fit the schedule into this much time.")
@click.option("--resume", is_flag=True, help="Continue the run in the checkpoint folder.")
@click.option(
    "--freeze",
    type=click.IntRange(0),
    help="Keep this many leading layers of WEIGHTS as they are [default: the cfg's freeze].",
)
@click.option(
    "--patience",
    type=click.IntRange(0),
    help="Stop after so many validations with no better score.",
)
@click.option("--seed", type=int, help="Seed of every random draw [default: 0].")
@common.engine_options
def train(arguments: tuple[str, ...], **options: Any) -> None:
    """Train CFG on DATA, from nothing or from WEIGHTS. Ctrl-C saves a checkpoint.

    A PROJECT is a folder that `init` made; it goes on from its best weights, if it has any.
    For a character model, DATA is a .txt file.
    """
    files = _project_files(arguments) or common.sort_files(arguments, "cfg data", "weights")
    train_with_display(**files, **options)


def track(results: Iterable[Any], total: int) -> Iterable[Any]:
    console = Console(stderr=True)
    return rich.progress.track(
        results, "Scoring", total, console=console, transient=True, disable=not console.is_terminal
    )


@click.command(short_help="Score a model on a validation list.")
@click.argument("arguments", nargs=-1, metavar="PROJECT | CFG DATA WEIGHTS")
@click.option(
    "--metric",
    type=click.Choice(METRICS),
    default="darknet",
    show_default=True,
    help="The rule for AP.",
)
@click.option(
    "--top", type=click.IntRange(1), help="A classifier's k [default: the data file's top, else 5]."
)
@click.option(
    "--split",
    type=click.Choice(["valid", "test", "train"]),
    default="valid",
    show_default=True,
    help="Which list.",
)
@click.option(
    "--out",
    type=Path,
    help="Folder for a page of the mistakes, charts and result files; or the page's .html name.",
)
@common.model_option
@common.image_options
@common.engine_options
def test(arguments: tuple[str, ...], named: str | None, as_json: bool, **options: Any) -> None:
    """Print each class's precision and recall, and the model's score, on one of DATA's lists."""
    if named and find_project(named) and "data" not in map(common.kind_of, arguments):
        arguments, named = (*arguments, named), None
    given = common.with_model(arguments, named)
    files = _project_files(given) or common.sort_files(given, "cfg data weights")
    scores = evaluation.evaluate(**files, **options, track=track)
    if not current().leads:
        return
    if as_json:
        print(json.dumps(scores))
    elif "nats" in scores:
        print(f"{scores['nats']:.3f} nats a character on the last {scores['characters']:,} bytes")
    else:
        _print_scores(scores)
        if "float32" in scores:
            _print_cost(scores, options["precision"])
    if options["out"] and "classes" in scores:
        page = report_files.page_in(options["out"])
        print(common.printable(f"Open {page} in a browser to see the mistakes"), file=sys.stderr)


def _print_cost(scores: dict[str, Any], precision: str) -> None:
    key, title = ("map50", "mAP@0.5") if "map50" in scores else ("top1", "top-1")
    rounded, exact = scores[key] or 0, scores["float32"][key] or 0
    change = 100 * (rounded - exact)
    print(f"In float32 {title} is {exact:.2%}, so {precision} changes it by {change:+.2f} points")


def _print_scores(scores: dict[str, Any]) -> None:
    common.print_table(*report.class_table(scores["classes"]), left=1)
    if scores["absent"]:
        absent = audit.some_of(scores["absent"])
        print(common.printable(f"Not scored, because the list has no examples of them: {absent}"))
    if "map50" not in scores:
        accuracies = (
            f"top-{key[3:]} {value:.2%}" for key, value in scores.items() if key.startswith("top")
        )
        print(f"{', '.join(accuracies)} on {scores['images']} images")
        return
    print(
        f"mAP@0.5 {scores['map50'] or 0:.2%} on {scores['images']} images, "
        f"by the {scores['metric']} rule"
    )
    if "map" in scores:
        print(f"mAP@0.5:0.95 {scores['map'] or 0:.2%}, mAP@0.75 {scores['map75'] or 0:.2%}")
    print(
        "Best F1 {f1:.3f} at --thresh {threshold:.3f}: "
        "precision {precision:.1%}, recall {recall:.1%}".format(**scores["best"])
    )
