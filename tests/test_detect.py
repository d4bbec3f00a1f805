"""Detections, tiles, saved labels and video."""

import functools
import http.server
import json
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import ROOT, run_cli
from PIL import Image
from scenes import scene, write_detector

import darkpy


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_detector(tmp_path, "\u043a\u043e\u0442\ngreen")


def test_detections_can_be_indexed_filtered_and_drawn(files):
    model, pixels = darkpy.load(*files), scene((8, 16, 0), (40, 16, 1))
    found = model.detect(pixels[..., ::-1], bgr=True)
    (green,) = found.filter("GREEN")
    assert (green.name, green.xyxy) == ("green", (40, 16, 48, 24))
    assert (
        found[found.class_id == 0].names == model.detect(pixels, classes=0).names == model.names[:1]
    )
    assert len(found[-1]) == 1 and not found.filter(thresh=1)
    assert json.loads(found.to_json())[0]["confidence"] > 0.99
    assert found.filter(0).draw().getpixel((12, 20)) == (255, 0, 0)
    assert found.draw().getpixel((8, 20)) != (255, 0, 0) and found._repr_jpeg_()[:2] == b"\xff\xd8"
    with pytest.raises(darkpy.DarkpyError, match='did you mean "green"'):
        found.filter("gren")


def test_tiles_find_small_objects_once(files):
    model = darkpy.load(*files)
    pixels = scene((48 + 8, 24 * 3, 0), (200, 8, 1), size=(64 + 48 * 4, 32 + 24 * 4))
    pixels = np.roll(pixels, 8, 0)
    assert not model.detect(pixels)
    found = model.detect(pixels, tile=64)
    np.testing.assert_allclose(
        sorted(found.xyxy.tolist()), [[56, 80, 64, 88], [200, 16, 208, 24]], atol=1e-3
    )


def test_labels_are_never_overwritten_unasked(files, tmp_path):
    for name in "images/a.png", "images/b.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(scene((40, 16, 1))).save(name)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text("mine")
    assert "a.png has labels" in run_cli("detect", "images", *files, "--save-labels").stderr
    assert (tmp_path / "labels/a.txt").read_text() == "mine" and not (
        tmp_path / "images/a.txt"
    ).exists()
    run_cli("detect", "images/a.png", *files, "--overwrite-labels", check=True)
    for name in "labels/a.txt", "images/b.txt":
        np.testing.assert_allclose(np.loadtxt(name), [1, 44 / 64, 20 / 32, 8 / 64, 8 / 32])


TIMES = [0, 1, 2, 5, 6, *range(10, 45)]  # the frame rate varies


def film(path, rotation=0):
    with av.open(str(path), "w", options={"movflags": "faststart"}) as file:
        video = file.add_stream("libx264", Fraction(30000, 1001), {"crf": "5"})
        video.cctx.width, video.cctx.height = (32, 64) if rotation else (64, 32)
        video.set_display_rotation(rotation)
        sound = file.add_stream("aac", 8000, layout="mono")
        for number, pts in enumerate(TIMES):
            pixels = np.rot90(scene((8 * (number % 8), 24, 1)), -rotation // 90)
            frame = av.VideoFrame.from_ndarray(pixels.copy(), "rgb24")
            frame.pts = pts
            file.mux(video.encode(frame))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        file.mux(video.encode() + sound.encode(silence) + sound.encode())


def columns(printed):
    lines = map(json.loads, printed.splitlines())
    return [int(8 * line["objects"][0]["relative_coordinates"]["center_x"]) for line in lines]


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_video_keeps_its_frames_their_times_and_its_sound(files, rotation):
    film("a.mp4", rotation)
    result = run_cli(
        "detect", "a.mp4", *files, "--json", "--out", "o", "--threads", "3", check=True
    )
    assert columns(result.stdout) == [number % 8 for number in range(len(TIMES))]
    with av.open("o/a_boxes.mp4") as drawn:
        assert drawn.streams.audio
        frames = list(drawn.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([pts * 1001 / 30000 for pts in TIMES])
    for number, frame in enumerate(frames):
        assert frame.to_ndarray(format="rgb24")[28, 4::8, 1].argmax() == number % 8


def test_a_cut_video_is_named_after_the_frames_it_has(files, tmp_path):
    film("a.mp4")
    whole = (tmp_path / "a.mp4").read_bytes()
    (tmp_path / "a.mp4").write_bytes(whole[: (whole.index(b"mdat") + 3 * len(whole)) // 4 - 200])
    result = run_cli("detect", "a.mp4", *files, "--json")
    assert result.returncode == 1 and "Error: a.mp4" in result.stderr and columns(result.stdout)


def test_a_stream_is_read_and_its_password_not_shown(files, tmp_path, monkeypatch):
    film("a.mp4")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        folder = f"http://me:secret@127.0.0.1:{server.server_port}"
        result = run_cli(
            "detect", f"{folder}/a.mp4?key=secret", f"{folder}/b.mp4", *files, "--json"
        )
        server.shutdown()
    assert len(columns(result.stdout)) == len(TIMES) and "cannot be read" in result.stderr
    assert "secret" not in result.stdout + result.stderr


def test_batches_and_streams_of_images():
    model = darkpy.load()
    photo = model.read(ROOT / "data/astronaut.jpg")
    frames = np.stack([photo, photo[:, ::-1]])
    singly = [model.detect(frame).xyxy for frame in frames]

    def camera():
        buffer = np.empty_like(photo)
        for frame in frames:
            buffer[:] = frame
            yield buffer

    np.testing.assert_allclose(
        [one.xyxy[0] for one in model.detect(frames)], [s[0] for s in singly]
    )
    stream = model.detect(camera())
    first = next(stream)
    assert first.draw().size == photo.shape[1::-1]
    np.testing.assert_array_equal(next(stream).xyxy, singly[1])
    assert first.source is None


def test_suppression_across_classes_comes_before_the_filter():
    model, photo = darkpy.load(), ROOT / "data/astronaut.jpg"
    within = model.detect(photo, thresh=0.0002)
    across = model.detect(photo, thresh=0.0002, across_classes=True)
    assert len(np.unique(across.xyxy, axis=0)) == len(across) < len(within)
    others = [name for name in model.names if name != "person"]
    filtered = model.detect(photo, thresh=0.0002, across_classes=True, classes=others)
    np.testing.assert_array_equal(filtered.xyxy, across.filter(others).xyxy)
