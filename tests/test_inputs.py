"""No output replaces an input, no address gives away a secret, and outputs are not inputs."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from scenes import GREEN, run, scene, serving, write_detector, write_video

import darkpy

MODEL = "m.cfg", "m.weights"
TEST, DEMO = (("detector", name, "m.data", *MODEL) for name in ("test", "demo"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_detector(tmp_path)


def photo(name):
    Path(name).parent.mkdir(exist_ok=True)
    Image.fromarray(scene((40, 16, GREEN))).save(name, quality=100, subsampling=0)
    return Path(name).read_bytes()


@pytest.mark.parametrize(
    ("name", "arguments", "paths"),
    [
        ("photo.jpg", ["photo.jpg", "-out", "photo"], None),
        ("photo.jpg", ["photo.jpg", "-out", "a/../photo"], None),
        ("predictions.jpg", ["predictions.jpg"], None),
        ("photo.jpg", ["-out", "photo"], "a/first.jpg\nphoto.jpg\na/first.jpg"),
    ],
)
def test_a_drawing_never_replaces_an_image(name, arguments, paths):
    photo("a/first.jpg")
    before = photo(name)
    assert "is one of the files being read" in run(*TEST, *arguments, input=paths).stderr
    assert Path(name).read_bytes() == before and Path(name.replace(".", "2.")).exists()


@pytest.mark.parametrize(
    ("victim", "arguments"),
    [
        ("a.mp4", [*DEMO, "a.mp4", "-json_file_output", "a.mp4"]),
        ("m.names", [*DEMO, "a.mp4", "-json_file_output", "m.names"]),
        ("m.weights", [*DEMO, "a.mp4", "-out_filename", "m.weights"]),
        ("a.mp4", [*DEMO, "a.mp4", "-out_filename", "link.mp4"]),
        ("m.weights", ["partial", *MODEL, "link.weights", 2]),
        ("anchors.txt", ["detector", "calc_anchors", "l.data", "-width", 64, "-height", 32,
                         "-num_of_clusters", 1]),
        ("red.txt", ["detector", "valid", "l.data", *MODEL, "-out", "r"]),
        ("n.txt", ["detect", "n.png", *MODEL, "n.txt", "--overwrite-labels"]),
        ("n.txt", ["detector", "test", "l.data", *MODEL, "n.png", "-save_labels"]),
    ],
)  # fmt: skip
def test_no_command_writes_over_a_file_that_it_reads(victim, arguments):
    write_video("a.mp4", 3), photo("a.png"), photo("n.png")
    os.link("a.mp4", "link.mp4"), os.link("m.weights", "link.weights")
    Path("a.txt").write_text("1 .5 .5 .2 .2\n")
    Path("n.txt").write_text("ed\ngreen\n")
    for name in "anchors.txt", "red.txt":
        Path(name).write_text("a.png\n")
    Path("l.data").write_text("classes=2\nnames=n.txt\ntrain=anchors.txt\nvalid=red.txt\nresults=.")
    before = Path(victim).read_bytes()
    assert "is one of the files being read" in run(*arguments, status=1).stderr
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize("pattern", [None, "a/*"])
def test_its_own_drawings_are_not_inputs(pattern):
    photo("a/x.jpg"), photo("a/mine_boxes.jpg")
    for _ in range(3):
        sources = sorted(Path("a").glob("*.jpg")) if pattern is None else [pattern]
        run("detect", *sources, *MODEL, "--out", "a", "--save-labels")
        run("detect", "a", *MODEL, "--out", "a", "--save-labels")
    assert sorted(os.listdir("a")) == [
        *("classes.txt", "mine_boxes.jpg", "mine_boxes.txt", "mine_boxes_boxes.jpg"),
        *("x.jpg", "x.txt", "x_boxes.jpg"),
    ]


def test_its_own_videos_are_not_inputs():
    Path("a").mkdir(), write_video("a/x.mp4", 3)
    for _ in range(2):
        run("detect", "a", *MODEL, "--out", "a")
    assert sorted(os.listdir("a")) == ["x.mp4", "x_boxes.mp4"]


def test_saved_labels_keep_their_class_names():
    for number in range(4):
        Path("a").mkdir(exist_ok=True)
        Image.fromarray(scene((8 * number, 16, GREEN))).save(f"a/{number}.png")
    run("detect", "a", *MODEL, "--save-labels")
    assert Path("a/classes.txt").read_text() == "red\ngreen\n"
    run("init", "a", "--out", "p")
    assert next(Path("p").glob("*.names")).read_text() == "red\ngreen\n"


def test_labels_are_not_mixed_with_those_of_other_classes():
    photo("a/x.png")
    Path("a/classes.txt").write_text("green\nred\n")
    assert "other classes" in run("detect", "a", *MODEL, "--save-labels", status=1).stderr
    assert not Path("a/x.txt").exists() and Path("a/classes.txt").read_text() == "green\nred\n"


@pytest.mark.parametrize("name", ["best.pt", "model.ONNX", "m.tflite"])
def test_another_frameworks_model_is_refused_first(name):
    photo("a.png"), shutil.copy("m.weights", name)
    for arguments in [name], ["--model", name], ["m.cfg", name]:
        result = run("detect", "a.png", *arguments, status=1)
        assert "a model format that darkpy does not read" in result.stderr and not result.stdout
    with pytest.raises(darkpy.DarkpyError, match="does not read"):
        darkpy.load(name)


# None of these can be connected to: each is refused for its form.
@pytest.mark.parametrize(
    "address",
    ["rtps://me:SECRET@127.0.0.1/a", "rtsp:/me:SECRET@127.0.0.1/a", "rtsp//me:SECRET@127.0.0.1",
     "me:SECRET@127.0.0.1/a.mp4", "127.0.0.1/video?pwd=SECRET", "htp://127.0.0.1/SECRET/a.txt",
     "rtsp;//127.0.0.1/SECRET", "rtsp:\\\\127.0.0.1\\SECRET", " rtsp://me:a SECRET@127.0.0.1"],
)  # fmt: skip
def test_a_mistyped_address_is_not_shown(address):
    photo("a.png")
    for arguments, status in (
        (["detect", address, *MODEL, "--out", "rec", "--json"], 1),
        (["detect", "a.png", f"--model={address}"], 1),
        ([*TEST, address], 1),
        ([*DEMO, address], 1),
        ([*DEMO, "a.mp4", address], 2),
    ):
        assert "SECRET" not in run(*arguments, status=status).output
    for call in darkpy.load(*MODEL).detect, darkpy.load:
        with pytest.raises(darkpy.DarkpyError) as raised:
            call(address)
        assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:p@ss@camera:554/a?b=c#d", "rtsp://camera:554"),
        ("rtsp://me:a/b?c#d@[::1]:554/a", "rtsp://[::1]:554"),
        ("rtsp://me:12/34@camera/a", "rtsp://..."),  # or the host "me", at port 12
        ("rtsp://me:a@b/c@camera/a", "rtsp://..."),
        ("http://camera&password=x/a", "http://..."),
        ("photos/a@2x.png", "photos/a@2x.png"),
        ("C:\\photos\\a@2x.png", "C:\\photos\\a@2x.png"),
    ],
)
def test_public_names(address, shown):
    from darkpy.formats.addresses import public_name

    assert public_name(address) == shown


def test_a_mirrors_secrets_are_not_shown(monkeypatch, tmp_path):
    monkeypatch.setattr("darkpy.zoo.cache_folder", tmp_path.joinpath)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(lambda request, _: request.send_error(404)) as host:
        for mirror in f"http://me:SECRET@{host}/SECRET", f"htp://{host}/SECRET", "SECRET":
            result = run("pull", "yolov4-tiny", status=1, env={"DARKPY_MIRROR": mirror})
            assert "SECRET" not in result.output and "yolov4-tiny" in result.output


def test_labels_of_a_picture_named_images_replace_no_other_file():
    photo("images.png"), Path("labels.txt").write_text("mine")
    run("detect", "images.png", *MODEL, "--overwrite-labels")
    assert Path("labels.txt").read_text() == "mine" and Path("images.txt").read_text()[0] == "1"


def test_a_file_whose_name_looks_like_an_address_is_read():
    photo("a&width=64.png")
    (entry,) = json.loads(run("detect", "a&width=64.png", *MODEL, "--json").stdout)
    assert entry["filename"] == "a&width=64.png" and len(entry["objects"]) == 1
