"""`darkpy detector` and `darkpy yolo`. Each command imports only what it needs."""

import logging
from pathlib import Path
from typing import Any

import click

from darkpy import zoo
from darkpy.cli.darknet import flags, serving, showing
from darkpy.cli.darknet.flags import files, fraction, say
from darkpy.formats.data import DataFile, read_names
from darkpy.formats.files import replacing
from darkpy.model import Model, load

letter_box = click.option("-letter_box", is_flag=True, default=None)
ext_output = click.option("-ext_output", is_flag=True, help="Print each box's place too.")
log = logging.getLogger("darkpy")


@click.group(cls=flags.Group, hidden=True)
def detector() -> None:
    """Darknet's commands for detectors."""


@detector.command("test")
@files("data cfg weights [image]")
@fraction("-thresh", 0.25)
@fraction("-hier", 0.5)
@click.option("-out", help="A .json file for the results, or the picture's name.")
@click.option("-save_labels", is_flag=True, help="Replace each image's labels, keeping a .bak.")
@serving.no_window
@ext_output
@letter_box
@flags.shared
def test(
    data: str | None, cfg: str, weights: str, image: str | None, thresh: float, hier: float,
    out: str | None, save_labels: bool, ext_output: bool, letter_box: bool | None, **engine: Any,
) -> None:  # fmt: skip
    """Detect in IMAGE, or in each path on stdin."""
    model = load(cfg, weights, DataFile(Path(data)) if data else None, **engine)
    search = model.search(thresh, 0.45, letter_box, hier)
    showing.test(model, search, image, out, ext_output, save_labels)


@click.command(cls=flags.Command, params=test.params[1:])
def detect(**options: Any) -> None:
    """`detector test` with cfg/coco.data, if that is there."""
    data = "cfg/coco.data" if Path("cfg/coco.data").is_file() else None
    click.get_current_context().invoke(test, data=data, **options)


@detector.command("train")
@files("data cfg [weights]")
@click.option("-map", "scored", is_flag=True, help="Measure mAP, and keep the best weights.")
@click.option("-mAP_epochs", "epochs", type=click.IntRange(1), default=4, show_default=True)
@fraction("-thresh", 0.25)
@fraction("-iou_thresh", 0.5)
@serving.chart_options
@serving.no_window
@flags.show_imgs
@flags.clear
@flags.shared
def train(
    data: str, scored: bool, epochs: int, thresh: float, iou_thresh: float, show_imgs: bool,
    **options: Any,
) -> None:  # fmt: skip
    """Train, going on from the iteration that WEIGHTS records."""
    from darkpy.cli.darknet import scoring, training
    from darkpy.training.settings import DarknetConventions
    from darkpy.training.team import current

    def score(model: Model, dataset: Any) -> float:
        value = scoring.mean_precision(model, dataset, thresh, iou_thresh)
        if current().leads:
            say(f"\n mean_average_precision (mAP@{iou_thresh:.2f}) = {value:f} ")
        return value

    conventions = DarknetConventions(
        validation_epochs=epochs * scored, score=score, shows_samples=show_imgs
    )
    training.train("detector", data=DataFile(Path(data)), conventions=conventions, **options)


@detector.command("map")
@files("data cfg weights")
@fraction("-thresh", 0.25)
@fraction("-iou_thresh", 0.5)
@click.option("-points", type=click.IntRange(0, 10_000), default=0, help="0 for the whole area.")
@letter_box
@flags.shared
def mean_precision(
    data: str, thresh: float, iou_thresh: float, points: int, letter_box: bool | None, **model: Any
) -> None:
    """Print each class's average precision on the valid list."""
    from darkpy.cli.darknet import scoring
    from darkpy.training.datasets import read_datasets

    source = DataFile(Path(data))
    loaded = load(names=source, **model)
    (dataset,) = read_datasets(source, loaded.network, ["valid"])
    scoring.mean_precision(loaded, dataset, thresh, iou_thresh, points, letter_box)


@detector.command("recall")
@files("data cfg weights")
@flags.shared
def recall(data: str, **model: Any) -> None:
    """Print how many of the valid list's objects have a box, of any class."""
    from darkpy.cli.darknet import scoring

    scoring.recall(load(**model), DataFile(Path(data)))


@detector.command("valid")
@files("data cfg weights")
@click.option("-out", default="", help="The stem of the files' names.")
@letter_box
@flags.shared
def valid(data: str, out: str, letter_box: bool | None, **model: Any) -> None:
    """Write result files for the valid list into the results folder."""
    from darkpy.cli.darknet import scoring

    source = DataFile(Path(data))
    loaded = load(names=source, **model)
    scoring.write_results(loaded, source, loaded.search(0.001, 0.6, letter_box), out)


@detector.command("calc_anchors")
@files("data")
@click.option("-num_of_clusters", "count", default=5, show_default=True)
@click.option("-width", type=click.IntRange(1), required=True)
@click.option("-height", type=click.IntRange(1), required=True)
@click.option("-show", is_flag=True, help="Draw the boxes' sizes and the anchors in cloud.png.")
@flags.shared
def calc_anchors(data: str, count: int, width: int, height: int, show: bool, **_: Any) -> None:
    """Write anchors.txt and counters_per_class.txt."""
    import numpy as np

    from darkpy.projects.anchors import fit_anchors
    from darkpy.projects.check import network_for
    from darkpy.training.datasets import read_datasets

    source = DataFile(Path(data))
    network = network_for(source, None)
    (dataset,) = read_datasets(source, network, ["train"])
    boxes = np.concatenate(dataset.truths)[:, 2:4] * (width, height)
    sizes, overlap = fit_anchors(boxes, count)
    pair = "{:3.0f},{:3.0f}" if width > 32 else "{:.4f},{:.4f}"
    anchors = ", ".join(pair.format(*size) for size in sizes)
    counts = "counters_per_class = " + ", ".join(map(str, dataset.class_counts(network.classes)))
    for name, text in ("counters_per_class.txt", counts), ("anchors.txt", anchors):
        with replacing(Path(name)) as file:
            file.write(text.encode())
    say(f"\n num_of_clusters = {count}, width = {width}, height = {height} ")
    say(f" read labels from {len(dataset.images)} images \n\n{counts}")
    say(f"\n avg IoU = {100 * overlap:.2f} % ")
    say(f"\nSaving anchors to the file: anchors.txt \nanchors = {anchors}")
    if show:
        from darkpy.vision import charts

        say(f"Drawn in {charts.box_sizes(Path('cloud.png'), boxes, np.array(sizes))}", err=True)


@detector.command("demo")
@files("data cfg weights [video]")
@fraction("-thresh", 0.25)
@fraction("-hier", 0.5)
@click.option("-c", "camera", type=click.IntRange(0), default=0, help="A camera's number.")
@click.option("-out_filename", help="For the drawn video, which is MP4.")
@click.option("-prefix", help="Save each drawn frame as PREFIX_00000001.jpg and so on.")
@click.option("-json_file_output")
@click.option("-time_limit_sec", default=0.0)
@serving.demo_options
@ext_output
@letter_box
@flags.shared
def demo(
    data: str, cfg: str, weights: str, video: str | None, thresh: float, hier: float, camera: int,
    letter_box: bool | None, **outputs: Any,
) -> None:  # fmt: skip
    """Detect in each frame of VIDEO, or of a camera."""
    engine = {key: outputs.pop(key) for key in ("threads", "device", "precision", "lineage")}
    model = load(cfg, weights, DataFile(Path(data)), **engine)
    search = model.search(thresh, 0.45, letter_box, hier)
    showing.demo(model, search, video or str(camera), **outputs)


@click.group(cls=flags.Group, hidden=True)
def yolo() -> None:
    """Darknet's commands for YOLOv1, with PASCAL VOC's names and lists built in."""


def voc_lists() -> DataFile:
    lines = ["train = data/voc/train.txt", "valid = data/voc/2007_test.txt", "backup = backup"]
    return DataFile(Path("darkpy yolo"), lines)


def voc_model(**options: Any) -> Model:
    model, names = load(**options), read_names(zoo.BUNDLED_FOLDER / "voc.names")
    if len(model.names) != len(names):
        log.warning("`yolo` names classes after PASCAL VOC's; `detector` takes a names file")
    model.names[: len(names)] = names[: len(model.names)]
    return model


@yolo.command("test")
@files("cfg weights [image]")
@fraction("-thresh", 0.2)
@flags.shared
def yolo_test(image: str | None, thresh: float, **options: Any) -> None:
    """Detect in IMAGE, or in each path on stdin."""
    model = voc_model(**options)
    showing.test(model, model.search(thresh, 0.4), image, first_version=True)


@yolo.command("train")
@files("cfg [weights]")
@flags.clear
@flags.shared
def yolo_train(**options: Any) -> None:
    """Train on data/voc/train.txt, into backup."""
    from darkpy.cli.darknet import training
    from darkpy.training.settings import DarknetConventions

    training.train(
        "yolo", data=voc_lists(), conventions=DarknetConventions(validation_epochs=0), **options
    )


@yolo.command("valid")
@files("cfg weights")
@flags.shared
def yolo_valid(**options: Any) -> None:
    """Write result files for data/voc/2007_test.txt into results."""
    from darkpy.cli.darknet import scoring

    model = voc_model(**options)
    scoring.write_results(model, voc_lists(), model.search(0.001, 0.5), "", origin=0)
