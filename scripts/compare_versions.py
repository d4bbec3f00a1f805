"""Time this checkout of darkpy beside another, such as an earlier release, in alternating runs.

OTHER is that checkout's folder. The other arguments are those of benchmark.py.
"""

import contextlib
import statistics
import tempfile
from pathlib import Path

import click
from benchmark import (
    BATCH,
    FASTEST,
    FOLDER,
    FORWARD,
    PEERS,
    Benchmark,
    images_a_second,
    row,
    run,
    table,
)

HERE = Path(__file__).resolve().parents[1]
PARTS = "forward", "jobs", "start", "training"


class Comparison:
    """A job is a function from environment variables to the time that it took."""

    def __init__(self, benchmark, other):
        self.benchmark, self.threads = benchmark, benchmark.threads
        self.versions = [
            {"PYTHONPATH": str(folder), "DARKPY_CACHE": f"cache{number}"}
            for number, folder in enumerate((HERE, other))
        ]

    def compare(self, title, job, rounds=0):
        times = [
            [job(**version) for version in self.versions]
            for _ in range(rounds or self.benchmark.rounds)
        ]
        ours, theirs = map(min, zip(*times, strict=True))
        row(title, f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.2f}x")
        return theirs / ours

    def printed_time(self, script, *arguments):
        return lambda **version: float(
            run(PEERS / script, *arguments, **version).output.split()[-1]
        )

    def detection(self, *arguments):
        return lambda **version: self.benchmark.darkpy("detect", *arguments, **version).seconds

    def forward(self):
        ratios = []
        for name in FORWARD:
            arguments = "forward", "darkpy", *self.benchmark.model(name), self.threads, "outputs"
            ratios.append(self.compare(f"{name}, ms", self.printed_time("measure.py", *arguments)))
        row("Their geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x")

    def jobs(self):
        photos, video = self.benchmark.photos, self.benchmark.video_file
        for name in FASTEST, "yolov4-tiny":
            files = self.benchmark.model(name)
            self.compare(f"{name}, a folder, s", self.detection(*files, photos, "--json"))
            self.compare(f"{name}, a video, s", self.detection(*files, video))
            script = self.printed_time("usual_script.py", "darkpy", *files, photos, self.threads)
            self.compare(f"{name}, a cv2.dnn script, s", script)

    def start(self):
        for name in None, FASTEST, "yolov4-tiny", "yolov4":
            files = self.benchmark.model(name) if name else ()
            warm = self.detection(*files, self.benchmark.photos / "0000.jpg")

            def cold(warm=warm, **version):
                with tempfile.TemporaryDirectory() as cache:
                    return warm(**version | {"DARKPY_CACHE": cache})

            self.compare(f"{name or 'The bundled detector'}, one process, s", warm, rounds=11)
            self.compare(f"{name or 'The bundled detector'}, with an empty cache, s", cold)

    def training(self):
        self.benchmark.write_data_sets()
        keys = {"batch": BATCH, "subdivisions": 1, "random": 0, "learning_rate": 1e-5}
        for name in FASTEST, "yolov4-tiny":
            command = "train", self.benchmark.model(name, **keys)[0], "detector.data"

            def train(command=command, **version):
                done = self.benchmark.darkpy(*command, "--minutes", 0.2, **version)
                return 1e3 / images_a_second(done)

            self.compare(f"{name}, training, ms an image", train)


@click.command(help=__doc__)
@click.argument("other", type=FOLDER)
@click.argument("models", type=FOLDER)
@click.argument("photos", type=FOLDER)
@click.argument("video", type=click.Path(exists=True, resolve_path=True))
@click.option("--only", type=click.Choice(PARTS), multiple=True)
@click.option("--threads", default=2)
@click.option("--rounds", default=2, help="The best counts.")
def main(other, models, photos, video, only, threads, rounds):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        comparison = Comparison(Benchmark(models, photos, video, threads, rounds), other)
        table("", "This checkout", "The other", "Speed-up")
        for part in only or PARTS:
            getattr(comparison, part)()


if __name__ == "__main__":
    main()
