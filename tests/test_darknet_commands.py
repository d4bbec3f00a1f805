"""Darknet's command lines. The expected lines were printed by AlexeyAB's Darknet."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import AWKWARD, write_cfg
from test_training import tiny_cfg

from darkpy.cli import cli
from darkpy.formats.weights import read_header

CLEAN = AWKWARD / "cfg/clean.cfg", AWKWARD / "weights/clean.weights"
EXACT = "--precision=float32"  # to match Darknet's printed digits


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, status=0, **options):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def voc(shared):
    """A model, and a photo whose labels are a car, a bicycle and a dog."""
    folder = shared / "models/mobilenetv2-yolo-fastest-voc"
    shutil.copy(shared / "data/images/dog.png", "dog.png")
    Path("dog.txt").write_text("6 .75 .22 .28 .16\n1 .45 .48 .6 .52\n11 .28 .66 .24 .55\n")
    Path("v.txt").write_text("dog.png\n")
    Path("v.data").write_text(f"classes=20\nnames={folder}/voc.names\nvalid=v.txt\ntrain=v.txt\n")
    return "v.data", next(folder.glob("*.cfg")), next(folder.glob("*.weights")), EXACT


def test_detector_test(voc):
    labels, flags = Path("dog.txt").read_text(), ("-ext_output", "--dontshow", "-save_labels")
    paths = "dog.png\r\n\nnone.png\ndog.png"
    result = run("-i", 0, "detector", "test", *voc, *flags, "-out", "r.json", input=paths, status=1)
    assert re.sub(r"[\d.]+ milli", "T milli", result.stdout).startswith(
        "Enter Image Path:  Detection layer: 69 - type = 28 \n"
        " Detection layer: 79 - type = 28 \n"
        "dog.png: Predicted in T milli-seconds.\n"
        "dog: 33%\t(left_x:  109   top_y:  251   width:  205   height:  269)\n"
        "bicycle: 54%\t(left_x:  135   top_y:   79   width:  563   height:  367)\n"
        "Enter Image Path: "
    )
    assert "none.png" in result.stderr and Path("predictions.jpg").exists()
    assert [frame["frame_id"] for frame in json.loads(Path("r.json").read_text())] == [1, 2]
    assert sorted(Path("dog.txt").read_text().splitlines()) == [
        "1 0.5427 0.4557 0.7325 0.6377",
        "11 0.2748 0.6693 0.2667 0.4678",
    ]
    assert Path("dog.txt.bak").read_text() == labels
    assert "dog: " in run("detect", *voc[1:], "dog.png", "-thresh", 0.3).stdout


def test_detector_map_recall_valid_and_anchors(voc):
    printed = run("detector", "map", *voc, "-points", 11, "-iou_thresh", 0.6).stdout.splitlines()
    assert {
        " detections_count = 25, unique_truth_count = 3  ",
        "class_id = 11, name = dog, ap = 100.00%   \t (TP = 1, FP = 0) ",
        " for conf_thresh = 0.25, precision = 1.00, recall = 0.67, F1-score = 0.80 ",
        " for conf_thresh = 0.25, TP = 2, FP = 0, FN = 1, average IoU = 69.87 % ",
        " IoU threshold = 60 %, used 11 Recall-points ",
        " mean average precision (mAP@0.60) = 0.100000, or 10.00 % ",
    } <= set(printed)
    assert run("detector", "recall", *voc).stderr.endswith(
        "    0     3     3\tRPs/Img: 49.00\tIOU: 73.22%\tRecall:100.00%\n"
    )
    run("detector", "valid", *voc, "-out", "x_")
    name, *figures = Path("results/x_dog.txt").read_text().splitlines()[0].split()
    assert (name, list(map(float, figures))) == (
        "dog",
        pytest.approx([0.325651, 109.656853, 251.75029, 314.48465, 521.230774], abs=1e-3),
    )
    run("detector", "calc_anchors", voc[0], "-num_of_clusters", 3, "-width", 100, "-height", 200)
    assert Path("anchors.txt").read_text() == " 28, 32,  24,110,  60,104"
    assert Path("counters_per_class.txt").read_text().startswith("counters_per_class = 0, 1, 0,")


def test_classifier(shared):
    folder = shared / "models/tiny-darknet"
    shutil.copy(shared / "data/images/dog.png", "malamute.png")
    Path("v.txt").write_text("malamute.png")
    Path("l.txt").write_text("\n".join("malamute" if i == 14 else f"c{i}" for i in range(1000)))
    names = folder / "imagenet.shortnames.list"
    Path("c.data").write_text(f"top=2\nnames={names}\nlabels=l.txt\nvalid=v.txt")
    files = "c.data", folder / "tiny.cfg", folder / "tiny.weights", EXACT
    printed = run("classifier", "predict", *files, "malamute.png").stdout
    assert re.search(r"milli-seconds.\ndogsled: 0.4506\d\d\nmalamute: 0.1200\d\d\n$", printed)
    assert "\n0: top 1: 0.000000, top 2: 1.000000" in run("classifier", "valid", *files).stdout


def test_training_goes_on_from_its_weights_and_overwrites_nothing(tmp_path, shapes):
    data = shutil.copy(shapes, shapes.with_name("numbered.data"))
    data.write_text(f"backup={tmp_path}\nsaveweights=10\n{shapes.read_text()}")
    command = "detector", "train", data, tiny_cfg(tmp_path)
    printed = run(*command, "-map", "-dont_show", "-mjpeg_port", 0).stdout
    line = r"^ (\d+): \S+, \S+ avg loss, \S+ rate, \S+ seconds, (\d+) images, \S+ hours left$"
    assert re.findall(line, printed, re.M) == [(str(i), str(4 * i)) for i in range(1, 31)]
    assert "\n mean_average_precision (mAP@0.50) = 0." in printed
    first = Path("tiny_30.weights").read_bytes()
    assert "-clear" in run(*command, "tiny_final.weights", status=1).stderr
    assert re.search(line, run(*command, "tiny_20.weights").stdout, re.M)[1] == "21"
    assert Path("tiny_run1/tiny_30.weights").read_bytes() == first
    assert Path("tiny_20.weights").exists() and not Path("tiny_best.weights").exists()
    tiny_cfg(tmp_path, "max_batches=32")
    assert re.search(line, run(*command, "tiny_last.weights").stdout, re.M)[1] == "31"
    assert not Path("tiny_run2").exists()
    assert re.search(line, run(*command, "tiny_last.weights", "-clear").stdout, re.M)[1] == "1"
    run("partial", "tiny.cfg", "tiny_final.weights", "tiny.conv.1", 1)
    assert read_header(Path("tiny.conv.1"))[1:] == (bytes(8), 20 + 4 * 8 * (4 + 27))


def test_yolo_uses_vocs_paths_and_names(tmp_path, shapes):
    Path("data/voc").mkdir(parents=True)
    images = sorted(shapes.parent.glob("valid/*.jpg"))
    for name in "train.txt", "2007_test.txt":
        Path("data/voc", name).write_text("\n".join(map(str, images)))
    cfg = tiny_cfg(tmp_path, head=" [conn] output=32 [detection] side=2 classes=3")
    assert re.search(
        r"\n30: \S+, \S+ avg, \S+ rate, \S+ seconds, 120 images\n", run("yolo", "train", cfg).stdout
    )
    files = cfg, "backup/tiny_final.weights"
    printed = run("yolo", "test", *files, images[0], "-thresh", 0).stdout
    assert re.fullmatch(
        r".*Predicted in \S+ seconds.\n((aeroplane|bicycle|bird): \d+%\n)+", printed
    )
    run("yolo", "valid", *files)
    assert np.loadtxt("results/comp4_det_test_bird.txt").shape[1] == 6


def test_rnn(tmp_path):
    Path("text").write_text("abc" * 200)
    start = "[net] inputs=128 batch=4 time_steps=3 max_batches=60 adam=1 learning_rate=.05"
    cfg = write_cfg(
        tmp_path / "r.cfg", f"{start} [gru] output=8 [conn] output=128 activation=linear [softmax]"
    )
    assert re.search(
        r"\n60: .* seconds, [\d.]+ epochs\n", run("rnn", "train", cfg, "-file", "text").stderr
    )
    flags = "-seed", "-ab", "-len", 4, "-temp", 0.1, "-srand", 1
    assert run("rnn", "generate", cfg, "backup/r_final.weights", *flags).stdout == "-abcabc\n"


def test_demo(shared, voc):
    flags = "-json_file_output", "o.json", "-out_filename", "o.mp4", "-ext_output"
    printed = run("detector", "demo", *voc, shared / "data/car-detection.mp4", *flags).stdout
    assert printed.count("Objects:") == len(json.loads(Path("o.json").read_text())) == 377
    assert re.search(r"\ncar: \d+% \t\(left_x: ", printed) and Path("o.mp4").exists()


@pytest.mark.parametrize("flag", ["-show_imgs", "-mjpeg_port", "-thres"])
def test_an_unsupported_flag_is_refused_by_name(flag):
    assert flag in run("detector", "test", "a.data", *CLEAN, flag, status=2).stderr


def test_darknets_spellings_stay_out_of_the_list_of_commands():
    assert "detector" not in run("--help").stdout.partition("Commands:")[2].replace(
        "a detector", ""
    )
    assert "no `detector draw`" in run("detector", "draw", status=2).stderr
