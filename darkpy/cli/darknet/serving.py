"""Darknet's -mjpeg_port, -json_port and -show, which darkpy's viewer answers."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import click
from PIL import Image

from darkpy.cli import common
from darkpy.cli.darknet.flags import say
from darkpy.vision.results import Results

CHART_PERIOD = 1.0  # seconds between looks at the chart's file


def _port(flag: str, help: str) -> common.Decorator:
    def unless_off(context: click.Context, option: click.Parameter, port: int) -> int | None:
        return None if port < 0 else port

    kind = click.IntRange(-1, 65535)
    return click.option(flag, type=kind, default=-1, callback=unless_off, help=help)


_host = click.option(
    "--host", default="127.0.0.1", show_default=True, help="0.0.0.0 lets other machines connect."
)
demo_options = common.stacked(
    _port("-mjpeg_port", "Serve the drawn frames as Motion JPEG."),
    _port("-json_port", "Serve each frame's objects, as one growing JSON array."),
    click.option("-show", is_flag=True, help="Serve a page that shows the drawn frames."),
    _host,
)
no_window = click.option("-show", is_flag=True, expose_value=False, help="As in Darknet, ignored.")
chart_options = common.stacked(_port("-mjpeg_port", "Serve the chart as Motion JPEG."), _host)


def open_ports(
    results: Results, host: str, mjpeg_port: int | None, json_port: int | None, show: bool
) -> None:
    if mjpeg_port is not None:
        say(
            f"Motion JPEG at {results.open_viewer().listen('pictures', mjpeg_port, host)}", err=True
        )
    if json_port is not None:
        say(f"JSON at {results.open_viewer().listen('results', json_port, host)}", err=True)
    if show:
        say(f"Showing it at {results.open_viewer().listen('page', 0, host)}", err=True)


@contextlib.contextmanager
def serving_chart(chart: Path, host: str, port: int) -> Iterator[None]:
    """Viewers get the file as it is now, and again whenever training has replaced it."""
    from darkpy.vision.viewer import Viewer

    def follow() -> None:
        shown = None
        while True:
            last = done.is_set()
            with contextlib.suppress(OSError):  # there is none yet
                if (changed := chart.stat().st_mtime_ns) != shown:
                    with Image.open(chart) as picture:
                        viewer.show(picture.convert("RGB").copy)
                    shown = changed
            if last:
                return
            done.wait(CHART_PERIOD)

    with contextlib.closing(Viewer()) as viewer:
        say(f"The chart is at {viewer.listen('pictures', port, host)}", err=True)
        done, follower = threading.Event(), threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()
