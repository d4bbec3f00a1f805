"""The commands, run as users run them."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import AWKWARD, DARKPY, ROOT, run_cli
from PIL import Image

import darkpy

CFG, WEIGHTS = AWKWARD / "cfg/clean.cfg", AWKWARD / "weights/clean.weights"
IMAGE, DATA = AWKWARD / "images/reference.png", AWKWARD / "dataset/obj.data"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_bad_image_is_named_and_the_others_are_done(tmp_path):
    result = run_cli("detect", WEIGHTS, IMAGE.parent, CFG, "--json")
    assert result.returncode == 1 and "truncated.jpg" in result.stderr
    assert len(json.loads(result.stdout)) == len(list(IMAGE.parent.iterdir())) - 1
    assert not list(tmp_path.iterdir())


def test_pictures_overwrite_neither_each_other_nor_the_images(tmp_path):
    for name in "a/x.png", "b/x.png", "a/x_boxes.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(IMAGE, tmp_path / name)
    run_cli("detect", "*/x*", CFG, WEIGHTS, "--out", "a", check=True)
    assert (tmp_path / "a/x_boxes.jpg").read_bytes() == IMAGE.read_bytes()
    assert len(list(tmp_path.glob("a/*.jpg"))) == 4
    with Image.open(tmp_path / "a/x_boxes2.jpg") as picture:
        assert picture.size == (96, 64)


def test_names_stay_text(tmp_path):
    names = ['a "b" \\ [red]', "\x1b[2Jé"]
    (tmp_path / "n.names").write_text("\n".join(names), "utf-8")
    arguments = "detect", IMAGE, CFG, WEIGHTS, "n.names", "--thresh", "0"
    assert {
        found["name"] for found in json.loads(run_cli(*arguments, "--json").stdout)[0]["objects"]
    } == set(names)
    printed = run_cli(*arguments).stdout
    assert names[0] in printed and "\x1b" not in printed


def test_a_model_folder_gives_its_names_only_if_they_fit(tmp_path):
    for path in CFG, WEIGHTS:
        shutil.copy(path, tmp_path)
    for text, expected in ("a\nb\n", {"a", "b"}), ("a\nb\nc\n", {"0", "1"}):
        (tmp_path / "x.names").write_text(text)
        (frame,) = json.loads(
            run_cli("detect", IMAGE, "--model", ".", "--json", "--thresh", "0").stdout
        )
        assert {found["name"] for found in frame["objects"]} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["detect", IMAGE, "--model", "yolov4tiny"], 'did you mean "yolov4-tiny"'),
        (["detect", IMAGE, CFG], "give a .weights file"),
        (["detect", "*.jpg", CFG, WEIGHTS], "no images here"),
        (["detect", IMAGE, CFG, WEIGHTS, "--thresh", "25"], "from 0 to 1"),
        (["detect", IMAGE, CFG, WEIGHTS, "--device", "tpu"], "not available"),
        (["detect", IMAGE, CFG, WEIGHTS, "--size", "0x5"], "such as 416x416"),
        (["detect", IMAGE, CFG, WEIGHTS, "--out", CFG], "cannot be written"),
        (["classify", IMAGE, CFG, WEIGHTS], "not a classifier"),
        (["train", CFG, DATA, "--max-batches", "0"], "above 0"),
        (["train", CFG, DATA, "--out", CFG], "cannot write here"),
        (["summary", CFG, WEIGHTS.with_stem("half")], "too short"),
    ],
)
def test_mistakes_get_one_message(arguments, message):
    result = run_cli(*arguments)
    assert result.returncode and message in result.stderr
    assert "Traceback" not in result.stderr and not result.stdout


def test_train_then_test_with_files_in_darknets_order():
    run_cli(
        "train", DATA, CFG, AWKWARD / "weights/backbone.conv.2", "--minutes", "0.01", check=True
    )
    arguments = "test", DATA, CFG, "backup/clean_best.weights", "--metric", "voc07"
    scores = json.loads(run_cli(*arguments, "--json").stdout)
    assert [(row["name"], row["truths"]) for row in scores["classes"]] == [
        ("red box", 3),
        ("yellow disc", 3),
    ]
    assert f"mAP@0.5 {scores['map50']:.2%} on 3 images" in run_cli(*arguments).stdout


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_saves_a_checkpoint(tmp_path):
    command = [*DARKPY, "train", CFG, DATA, "--minutes", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("iteration"))
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.stderr.read()
    assert process.returncode == 130 and (tmp_path / "backup/clean_last.state").exists()


def test_summary_counts():
    # 8 x (27 + 4) + 14 x (8 + 1) parameters
    assert "Input 96x64x3, 4 layers, 374 parameters" in run_cli("summary", CFG, WEIGHTS).stdout


@pytest.mark.parametrize("mode", [[], ["--train"]])
def test_bench_lists_layers(mode):
    timing = json.loads(run_cli("bench", CFG, "--seconds", "0", "--json", *mode).stdout)
    assert [layer["layer"] for layer in timing["layers"]] == [0, 1, 2]


def test_classify(shared):
    model = shared / "models/tiny-darknet"
    arguments = (
        shared / "data/images/eagle.png",
        model / "imagenet.shortnames.list",
        "--model",
        model,
    )
    (frame,) = json.loads(
        run_cli("classify", *arguments, "--lineage", "pjreddie", "--top", "2", "--json").stdout
    )
    assert len(frame["predictions"]) == 2 and frame["predictions"][0]["name"] == "bald eagle"


def test_demo_runs_end_to_end(tmp_path):
    run_cli("shapes", "d", "--train", "16", "--valid", "2", check=True)
    assert "drawn in" in run_cli("demo", "d", "--minutes", "0.005").stdout
    assert (tmp_path / "d/small-yolo.cfg").read_text() == (ROOT / "cfg/small-yolo.cfg").read_text()


def test_weights_commands(tmp_path):
    run_cli("weights", "partial", CFG, WEIGHTS, "--layers", "2", "--out", "p", check=True)
    assert (tmp_path / "p").read_bytes()[20:] == WEIGHTS.read_bytes()[20 : 20 + 4 * 8 * 31]
    again = run_cli("weights", "partial", CFG, WEIGHTS, "--layers", "1", "--out", "p")
    assert again.returncode and "p exists" in again.stderr
    assert "Version 0.2.5, 248 values, trained on 0" in run_cli("weights", "info", "p", CFG).stdout

    values = np.frombuffer(WEIGHTS.read_bytes()[20:], np.float32)
    (tmp_path / "w").write_bytes(WEIGHTS.read_bytes()[:20] + (3 * values).tobytes())
    run_cli("weights", "average", WEIGHTS, "w", CFG, "--out", "mean", check=True)
    np.testing.assert_allclose(np.fromfile("mean", np.float32, offset=20), 2 * values, 1e-6)

    run_cli("weights", "fold", CFG, WEIGHTS, "--out", "f.weights", check=True)
    assert "batch_normalize" not in (tmp_path / "f.cfg").read_text()
    x = np.random.default_rng(0).random((1, 3, 64, 96), np.float32)
    folded, plain = (darkpy.load(*f).forward(x) for f in (("f.cfg", "f.weights"), (CFG, WEIGHTS)))
    np.testing.assert_allclose(folded, plain, atol=1e-5)


def test_summary_shows_the_fused_plan():
    printed = run_cli("summary", ROOT / "cfg/yolov3-tiny.cfg", "--plan", "--size", "64").stdout
    assert "convolution + leaky + maxpool" in printed.splitlines()[1]
