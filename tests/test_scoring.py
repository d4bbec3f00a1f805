"""What `darkpy test` adds to mAP."""

import csv
import json

import numpy as np
import pytest
from helpers import write_cfg
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import darkpy
from darkpy.cli.darknet.scoring import mean_precision
from darkpy.formats.files import Names, write_csv
from darkpy.training import evaluation, metrics
from darkpy.training.datasets import Dataset
from darkpy.vision.boxes import pairwise_iou, to_corners


def test_coco_figures_equal_pycocotools(shared, tmp_path):
    folder, model = shared / "data/coco40", shared / "models/yolo-fastest-1.1"
    project = darkpy.init(folder, tmp_path / "p", model / "yolo-fastest-1.1.cfg", link=True)
    weights = model / "yolo-fastest-1.1.weights"
    options = {"metric": "coco", "out": tmp_path}
    ours = darkpy.evaluate(weights.with_suffix(".cfg"), project.data, weights, **options)
    truth = COCO(folder / "instances.json")
    scorer = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_results.json")), "bbox")
    scorer.params.imgIds = [int(image.stem) for image in (tmp_path / "p").glob("p_valid/*.jpg")]
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert [ours[key] for key in ("map", "map50", "map75")] == pytest.approx(scorer.stats[:3])
    assert ours["map"] > 0.05

    best = max(json.loads((tmp_path / "coco_results.json").read_text()), key=lambda d: d["score"])
    name = truth.cats[best["category_id"]]["name"]
    rows = np.loadtxt(tmp_path / f"comp4_det_test_{name}.txt", ndmin=2)
    row = rows[rows[:, 1].argmax()]
    np.testing.assert_allclose(
        row[:4], [best["image_id"], best["score"], *np.add(best["bbox"][:2], 1)], atol=1e-3
    )


def test_the_best_threshold_lies_between_scores():
    scores, correct = np.float32([0.9, 0.8, 0.6, 0.6, 0.2]), np.array([1, 1, 1, 0, 0], bool)
    best = metrics.best_threshold(metrics.curve(scores, correct, 3))
    assert best == pytest.approx({"threshold": 0.4, "precision": 0.75, "recall": 1, "f1": 6 / 7})


def test_classes_with_no_objects_are_named_and_not_averaged(tmp_path, monkeypatch):
    cfg = "[net] width=8 height=8 channels=3 [conv] filters=8 [yolo] classes=3"
    model = darkpy.load(write_cfg(tmp_path / "a.cfg", cfg), names=list("abc"))
    truth = np.float32([[0.2, 0.2, 0.1, 0.1, 0], [0.7, 0.7, 0.1, 0.1, 2]])
    found = darkpy.Detections(truth[:1, :4], np.float32([0.9]), np.array([0]), (9, 9), "abc")
    monkeypatch.setattr(evaluation, "detect_all", lambda *arguments: [found])
    dataset = Dataset([tmp_path / "a.png"], [truth])
    for metric in metrics.METRICS:
        scores = evaluation.score_detector(model, dataset, metric)
        assert (scores["map50"], scores["absent"]) == (pytest.approx(1 / 2), ["b"])
    assert mean_precision(model, dataset, 0.25, 0.5) == pytest.approx(1 / 3)  # as in Darknet


def test_boxes_are_compared_only_within_their_class(monkeypatch):
    rng, compared = np.random.default_rng(0), []
    truth, guesses = (
        np.float32(np.c_[rng.uniform(0.2, 0.5, (n, 4)), rng.integers(50, size=n)])
        for n in (100, 2000)
    )
    found = darkpy.Detections(guesses[:, :4], np.ones(2000), guesses[:, 4].astype(int), (9, 9), "")
    every = pairwise_iou(to_corners(guesses), to_corners(truth))
    every *= guesses[:, 4:] == truth[:, 4]

    def counting(a, b):
        compared.append(len(a) * len(b))
        return pairwise_iou(a, b)

    monkeypatch.setattr(metrics, "pairwise_iou", counting)
    matches = metrics.match(found, truth, truth[:0], "darknet")
    np.testing.assert_allclose(matches.overlaps, every.max(1), atol=1e-6)
    assert matches.correct.sum() == len(set(every.argmax(1)[every.max(1) > 0.5])) > 50
    assert sum(compared) == (guesses[:, 4:] == truth[:, 4]).sum()


def test_users_text_stays_text(tmp_path):
    write_csv(tmp_path / "a.csv", [["=1+1", " @x", 'a,"b', -1]])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [["'=1+1", "' @x", 'a,"b', "-1"]]
    names = Names()
    made = [names.new(text) for text in ("../a", "..\\A", "..", "nul", "_a2")]
    assert made == ["_a", "_A2", "_", "nul_", "_a22"]
