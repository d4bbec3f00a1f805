"""Every key of a cfg or a .data file is honoured, refused, or reported as having no effect."""

import numpy as np
import pytest
from helpers import ROOT, network_from, write_cfg
from test_augmentation import batches
from test_training import BODY, YOLO, tiny_cfg

import darkpy
from darkpy import DarkpyError
from darkpy.formats.data import DataFile
from darkpy.layers.network import Network
from darkpy.training import unused
from darkpy.training.datasets import read_datasets
from darkpy.training.shapes import write_shapes
from darkpy.vision.boxes import pairwise_iou, to_corners

NET = "[net] width=64 height=64 channels=3 "
CLASSES = " [conv] filters=2 [avg] [softmax]"


@pytest.fixture
def data(tmp_path):
    return write_shapes(tmp_path / "data", train=8, valid=2)


def add_line(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


@pytest.mark.parametrize(
    ("text", "idle"),
    [
        ("angle=0 aspect=1 policy=steps steps=9 scales=.1" + YOLO, ""),
        ("angle=15 min_crop=32 random=1 label_smooth_eps=.1" + YOLO,
         "min_crop angle label_smooth_eps random"),
        ("policy=sgdr steps=9 gamma=.5 power=2 sgdr_cycle=5 B1=.8" + YOLO, "steps gamma power b1"),
        ("adam=1 momentum=.8 mosaic_bound=1 resize_step=16" + YOLO,
         "momentum mosaic_bound resize_step"),
        (YOLO + "random=1 jitter=.3 cls_normalizer=.5 [route] layers=0" + YOLO + "jitter=.3",
         "random cls_normalizer"),
        ("angle=15 center=1 augment_speed=3" + CLASSES, "angle augment_speed"),
        (CLASSES.replace("[avg]", "dot=1 [avg]"), "dot"),
        ("angle=15 max_crop=99 max_ratio=2" + CLASSES, "max_crop"),
    ],
)  # fmt: skip
def test_keys_that_do_nothing_in_this_run_are_reported(data, text, idle):
    notices = unused.notices(network_from(NET + text), DataFile(data))
    assert [notice.split()[2] for notice in notices] == idle.split()


@pytest.mark.parametrize("cfg", [*ROOT.glob("cfg/*.cfg"), ROOT / "darkpy/bundled/voc.cfg"])
def test_our_own_cfgs_have_no_idle_keys(data, cfg):
    assert unused.notices(Network.read(cfg), DataFile(data)) == []


def test_train_reports_idle_keys_and_what_it_will_not_learn(data, tmp_path, caplog):
    add_line(data, "top = 3")
    for label in data.parent.glob("train/*.txt"):
        label.write_text("0 .5 .5 .3 .3\n1 .5 .5 .001 .3\n")
    cfg = tiny_cfg(tmp_path, "angle=7 batch=5")
    darkpy.train(cfg, data, out=tmp_path, max_batches=1)
    for notice in (
        "angle has no effect on a detector",
        "top has no effect on a detector",
        "batch is rounded down to 4",
        "8 of the 16 training boxes (50%) are dropped",
        "The train list has no examples of: triangle",
        "too short to show every image: it drew 4 of the list's 8",
    ):
        assert caplog.text.count(notice) == 1


def test_a_cfg_that_is_set_for_testing_is_refused(data, tmp_path):
    cfg = write_cfg(tmp_path / "a.cfg", NET + "batch=1 max_batches=1" + BODY + YOLO)
    with pytest.raises(DarkpyError, match=r"a.cfg:5.*batch=1.*to train, set batch=64"):
        darkpy.train(cfg, data, out=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_a_data_files_map_is_refused(data, tmp_path):
    add_line(data, "map = some.map")
    with pytest.raises(DarkpyError, match=r"shapes.data:5: darkpy does not support map"):
        darkpy.train(tiny_cfg(tmp_path), data, out=tmp_path)


def test_savelast_and_saveweights_set_the_checkpoints(data, tmp_path):
    add_line(data, "savelast = 3\nsaveweights = 4")
    last, saved = tmp_path / "tiny_last.weights", []

    def note(progress):
        seen = int.from_bytes(last.read_bytes()[12:20], "little") if last.exists() else 0
        saved.append(seen // 4)

    darkpy.train(tiny_cfg(tmp_path), data, out=tmp_path, max_batches=8, report=note)
    assert saved == [0, 0, 3, 3, 3, 6, 6, 8]
    assert {p.name for p in tmp_path.glob("tiny_?.weights")} == {"tiny_4.weights", "tiny_8.weights"}


@pytest.mark.parametrize("bound", [0, 1])
def test_boxes_pass_a_mosaics_cut_only_without_mosaic_bound(data, bound):
    network = network_from(f"{NET} batch=16 mosaic=1 mosaic_bound={bound} {YOLO} jitter=.3")
    (dataset,) = read_datasets(DataFile(data), network, ["train"])
    dataset = dataset._replace(truths=[np.float32([[0.5, 0.5, 1, 1, 0]])] * 8)
    overlap = 0
    for batch in batches(network, dataset, 4):
        for truth in batch.truths:
            pairs = pairwise_iou(to_corners(truth), to_corners(truth))
            overlap = max(overlap, np.triu(pairs, 1).max())
    assert overlap < 1e-5 if bound else overlap > 0.02
