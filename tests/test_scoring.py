"""What `darkpy test` adds to mAP."""

import csv
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import darkpy
from darkpy.formats.files import Names, write_csv
from darkpy.training import metrics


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


def test_confusions():
    def boxes(*rows):
        return np.float32([[x, 0.5, 0.1, 0.1, label] for x, label in rows])

    guesses = boxes((0.1, 1), (0.11, 0), (0.3, 0), (0.7, 1), (0.9, 1))
    found = darkpy.Detections(guesses[:, :4], np.ones(5), guesses[:, 4].astype(int), (9, 9), "ab")
    counts = metrics.confusions(found, boxes((0.1, 0), (0.3, 1), (0.5, 1)), boxes((0.9, 1)), 2)
    assert counts == {(0, 0): 1, (1, 0): 1, (1, 2): 1, (2, 1): 2}


def test_users_text_stays_text(tmp_path):
    write_csv(tmp_path / "a.csv", [["=1+1", " @x", 'a,"b', -1]])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [["'=1+1", "' @x", 'a,"b', "-1"]]
    names = Names()
    made = [names.new(text) for text in ("../a", "..\\A", "..", "nul", "_a2")]
    assert made == ["_a", "_A2", "_", "nul_", "_a22"]
