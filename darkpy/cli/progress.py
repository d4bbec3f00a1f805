"""What `darkpy detect` prints of a video: its progress, and then its totals."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from darkpy.cli.common import printable

if TYPE_CHECKING:
    from darkpy.vision.counting import Counts
    from darkpy.watching import Sighting

LOG_PERIOD = 10  # seconds between lines of progress, where stderr is not a terminal


def _by_name(names: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in names.most_common())


def _total(names: Counter[str], noun: str) -> str:
    return f"{names.total()} {noun}" + f" ({_by_name(names)})" * bool(names)


def _plural(count: int, noun: str) -> str:
    return noun + "s" * (count != 1)


def counts_as_json(counts: Counts) -> dict[str, Any]:
    zones = zip(counts.visits, counts.inside, strict=True)
    return {
        "objects": counts.objects,
        "lines": counts.crossings,
        "zones": [{"visits": visits, "inside": inside} for visits, inside in zones],
    }


class Totals:
    def __init__(self, name: str) -> None:
        self.name, self.frames = name, 0
        self.last: Sighting | None = None
        self._frames_with, self._most = Counter[str](), Counter[str]()  # by class name
        self._began = time.perf_counter()

    def add(self, sighting: Sighting) -> None:
        self.frames, self.last = self.frames + 1, sighting
        if sighting.counts is None and len(sighting.found):
            seen = Counter(sighting.found.names)
            self._frames_with.update(seen.keys())
            self._most |= seen

    def now(self) -> str:
        """A few words on the latest frame."""
        assert self.last
        if counts := self.last.counts:
            return f"{_by_name(counts.objects) or 'nothing'} so far"
        return _by_name(Counter(self.last.found.names)) or "nothing"

    def lines(self) -> list[str]:
        if not self.last:
            return []
        seconds, dropped = time.perf_counter() - self._began, self.last.number - self.frames
        title = f"{self.name}: {self.frames} {_plural(self.frames, 'frame')} in {seconds:.1f} s"
        title += f", and {dropped} dropped to keep up" * bool(dropped)
        rows = _counted(self.last.counts) if self.last.counts else self._seen()
        return [title, *(f"  {row}" for row in rows)]

    def _seen(self) -> list[str]:
        return [
            f"{name}: in {frames} {_plural(frames, 'frame')}, at most {self._most[name]} at once"
            for name, frames in self._frames_with.most_common()
        ] or ["nothing found"]


def _counted(counts: Counts) -> list[str]:
    rows = [_total(counts.objects, _plural(counts.objects.total(), "object"))]
    for number, ways in enumerate(counts.crossings, 1):
        rows.append(f"line {number}: " + ", ".join(_total(n, way) for way, n in ways.items()))
    for number, visits in enumerate(counts.visits, 1):
        rows.append(f"zone {number}: {_total(visits, _plural(visits.total(), 'visit'))}")
    return rows


@contextlib.contextmanager
def showing(totals: Totals, bar: bool) -> Iterator[Callable[[int | None], None]]:
    """Yields a function to call after each frame, with the number of frames that are expected."""
    if not (bar and sys.stderr.isatty()):
        due = time.monotonic() + LOG_PERIOD

        def log_line(expected: int | None) -> None:
            nonlocal due
            if time.monotonic() > due:
                due, of = time.monotonic() + LOG_PERIOD, f" of {expected}" * bool(expected)
                line = f"{totals.name}: frame {totals.frames}{of}: {totals.now()}"
                click.echo(printable(line), err=True)

        yield log_line
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    words = progress.TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    with progress.Progress(
        *columns,
        words,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    ) as display:
        task = display.add_task("", total=None)
        yield lambda expected: display.update(
            task, total=expected, completed=totals.frames, description=printable(totals.now())
        )
