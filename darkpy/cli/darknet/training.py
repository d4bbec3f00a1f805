"""Train with Darknet's progress lines and checkpoint names."""

import contextlib
from pathlib import Path
from typing import Any

from darkpy.cli.darknet.flags import say
from darkpy.cli.darknet.serving import serving_chart
from darkpy.formats.cfg import read_cfg
from darkpy.formats.data import DataFile
from darkpy.training import team, trainer
from darkpy.training.checkpoints import RunFiles
from darkpy.training.run import Progress
from darkpy.training.settings import DarknetConventions

FIGURES = "{loss:f}, {average:f} avg{word}, {rate:f} rate, {seconds:f} seconds"
LINES = {
    "detector": "\n {iteration}: " + FIGURES + ", {images} images, {hours:f} hours left",
    "classifier": "{iteration}, {epochs:.3f}: "
    + FIGURES
    + ", {images} images, {hours:f} hours left",
    "yolo": "{iteration}: " + FIGURES + ", {images} images",
    "rnn": "{iteration}: " + FIGURES + ", {epochs:f} epochs",
}


def train(
    kind: str, cfg: str, data: DataFile | str, weights: str | None, clear: bool,
    conventions: DarknetConventions, mjpeg_port: int | None = None, host: str = "", **engine: Any,
) -> None:  # fmt: skip
    seen: list[Progress] = []  # the first report, and the latest

    def report(now: Progress) -> None:
        first, before = (seen[0], seen[-1].elapsed) if seen else (now, 0)
        seconds = now.elapsed - before if seen or now.iteration == 1 else 0
        pace = (now.elapsed - first.elapsed) / (now.spent - first.spent) if seen else 0
        fields = now._asdict() | {
            "loss": now.batch_loss,
            "average": now.loss,
            "word": " loss" * (kind == "detector"),
            "seconds": seconds,
            "hours": pace * (1 - now.spent) / 3600,
        }
        say(LINES[kind].format(**fields), err=kind == "rnn")
        seen[:] = first, now

    long = kind == "detector" and read_cfg(Path(cfg))[0].integer("max_batches", 0) >= 10_000
    conventions = conventions._replace(continues=not clear, keep_every=10_000 if long else 1000)
    with contextlib.ExitStack() as stack:
        if mjpeg_port is not None and isinstance(data, DataFile) and team.current().leads:
            chart = RunFiles(Path(data.backup()), Path(cfg).stem).chart
            stack.enter_context(serving_chart(chart, host, mjpeg_port))
        result = trainer.train(cfg, data, weights, report=report, conventions=conventions, **engine)
    if team.current().leads:
        say(f"Saving weights to {result.final}", err=True)
