"""The page of mistakes, in a real browser."""

import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import write_cfg
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import darkpy
from darkpy.training import evaluation, mistakes
from darkpy.training.datasets import Dataset

NAMES = ["<script>document.title='run'</script>", '"><img src=x> & $co$', "unused"]
FILE_NAME = "'a' &amp; b.png"


def boxes(*rows):
    return np.float32([[x, 0.5, 0.1, 0.1, label] for x, label in rows]).reshape(-1, 5)


def detections(rows, scores=0.9):
    scores = np.broadcast_to(np.float32(scores), len(rows))
    return darkpy.Detections(rows[:, :4], scores, rows[:, 4].astype(int), (64, 48), NAMES)


def test_each_box_gets_its_verdict():
    truth, difficult = boxes((0.1, 0), (0.3, 1), (0.5, 1), (0.7, 0)), boxes((0.9, 1))
    guesses = boxes((0.1, 1), (0.11, 0), (0.3, 0), (0.75, 0), (0.9, 1), (0.9, 0), (0.91, 0))
    review = mistakes.review(detections(guesses, [0.9] * 6 + [0.3]), truth, difficult)
    assert " ".join(review.verdicts) == "false right wrong-class loose ignored false false"
    assert review.truth_verdict(2) == "missed" and review.gaps == [5]
    assert review.mistakes() == Counter({"false": 3, "missed": 1, "wrong-class": 1, "loose": 1})
    assert review.confusions(2) == {
        (0, 0): 1,
        (1, 0): 1,
        (1, 2): 1,
        (0, 2): 1,
        (2, 1): 1,
        (2, 0): 3,
    }


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, path):
    """With every request that it makes but its own."""
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri(), timeout=0)
    assert requests == [path.as_uri()]
    assert page.title() == "Mistakes" and not page.locator("script").count()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def model_from(tmp_path, layers):
    cfg = write_cfg(tmp_path / "a.cfg", "[net] width=8 height=8 channels=3 " + layers)
    return darkpy.load(cfg, names=NAMES)


def test_a_detectors_page(browser, tmp_path, monkeypatch):
    cases = {
        "perfect.png": (boxes((0.1, 0), (0.3, 0), (0.5, 0)),) * 2,
        "gap.png": (boxes((0.1, 0)), boxes((0.1, 0), (0.8, 1))),
        FILE_NAME: (boxes((0.1, 0), (0.3, 0), (0.5, 1), (0.7, 1)), boxes((0.5, 0), (0.75, 1))),
    }
    for name in cases:
        Image.new("RGB", (64, 48), "blue").save(tmp_path / name)
    dataset = Dataset([tmp_path / name for name in cases], [truth for truth, _ in cases.values()])
    found = [detections(guesses) for _, guesses in cases.values()]
    monkeypatch.setattr(evaluation, "detect_all", lambda *arguments: found)
    model = model_from(tmp_path, "[conv] filters=8 [yolo] classes=3")
    evaluation.score_detector(model, dataset, out=tmp_path / "page.html")
    assert not (tmp_path / "curves.png").exists()

    page = opened(browser, tmp_path / "page.html")
    first_row = page.locator("#classes + div tr").nth(1).locator("td").all_text_contents()
    assert first_row == [NAMES[0], "6", "66.67%", "80.00%", "66.67%"]
    assert "are not scored: unused" in page.inner_text("body")
    assert page.locator("#charts img").count() == 2
    titles = page.locator("article:visible h3")
    assert titles.all_text_contents() == [str(tmp_path / FILE_NAME), str(tmp_path / "gap.png")]
    truth, prediction = page.locator("#image-2 svg").all()
    assert truth.locator(".missed").count() == 2
    assert prediction.locator(".loose text").text_content() == f"{NAMES[1]} 90%"
    left, right = truth.bounding_box(), prediction.bounding_box()
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    for kind, name in ("missed: 2", FILE_NAME), ("false: 1", "gap.png"), ("loose: 1", FILE_NAME):
        page.get_by_label(kind).check()
        expect(titles).to_have_text([str(tmp_path / name)])
    page.get_by_label("all: 5").check()
    page.get_by_role("link", name="gap.png").click()
    expect(page.locator("#image-1 .gap")).to_be_in_viewport()


def test_a_classifiers_page(browser, tmp_path):
    model, paths = model_from(tmp_path, "[conn] output=3 [softmax]"), []
    for name in "a.png", "b.png", FILE_NAME:
        Image.new("RGB", (8, 8), "blue").save(tmp_path / name)
        paths.append(tmp_path / name)
    guess = model.classify(paths[0])[0].class_id
    dataset = Dataset(paths, [guess, guess, (guess + 1) % 3])
    scores = evaluation.score_classifier(model, dataset, out=tmp_path)
    assert (scores["classes"][guess]["precision"], scores["classes"][guess]["recall"]) == (2 / 3, 1)
    card = opened(browser, tmp_path / "mistakes.html").inner_text("article")
    assert f"Truth: {NAMES[(guess + 1) % 3]}\nPredicted: {NAMES[guess]}" in card
    assert FILE_NAME in card
