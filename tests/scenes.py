"""A detector whose answers are known, and images and videos for it."""

import contextlib
import http.server
import io
import threading
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from click.testing import CliRunner
from helpers import network_from, write_cfg

from darkpy.cli import cli
from darkpy.layers.storage import initial_arrays, save_arrays

# Finds each cell of 8x8 pixels that is red or green all over.
CFG = "[net] width=64 height=32 channels=3 [local_avg] size=8 stride=8 padding=0"
CFG += " [conv] filters=7 activation=linear [yolo] classes=2 anchors=8,8"
RED, GREEN = 0, 1


def write_detector(folder, names="red\ngreen\n", cfg=CFG):
    """Returns its cfg and weights. m.names and m.data lie beside them."""
    network = network_from(cfg)
    biases, weights = (arrays := initial_arrays(network)).values()
    weights[:], biases[:4], biases[4:] = 0, 0, (-24, -10, -10)
    weights[4:, :2, 0, 0] = np.array([[30, 30], [20, 0], [0, 20]])[:, : weights.shape[1]]
    save_arrays(network, folder / "m.weights", arrays, 0)
    (folder / "m.names").write_text(names, "utf-8")
    (folder / "m.data").write_text("names = m.names\n")
    return write_cfg(folder / "m.cfg", cfg), folder / "m.weights"


def scene(*squares, size=(64, 32)):
    """Each square is (x, y, channel)."""
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    for x, y, channel in squares:
        pixels[y : y + 8, x : x + 8, channel] = 255
    return pixels


def write_video(path, scenes=50, codec="libx264", sound=None, aspect=1, **options):
    """At 25 frames a second. Given a number of `scenes`, a green square runs along the bottom."""
    if isinstance(scenes, int):
        scenes = [scene((8 * (number % 8), 24, GREEN)) for number in range(scenes)]
    with av.open(path if isinstance(path, io.BytesIO) else str(path), "w", **options) as file:
        video = file.add_stream(codec, 25, {"crf": "5", "g": "5"} if codec == "libx264" else {})
        video.cctx.height, video.cctx.width = scenes[0].shape[:2]
        video.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        video.cctx.sample_aspect_ratio = Fraction(aspect)
        audio = sound and file.add_stream(sound, 8000, layout="mono", bit_rate=32000)
        for number, pixels in enumerate(scenes):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            file.mux(video.encode(frame))
            if audio:
                times = np.arange(320 * number, 320 * (number + 1)) / 8000
                tone = np.sin(2 * np.pi * 440 * times, dtype=np.float32)[None] / 2
                samples = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
                samples.sample_rate, samples.pts = 8000, 320 * number
                file.mux(audio.encode(samples))
        file.mux(video.encode() + (audio.encode() if audio else []))
    return path


def count_frames(path):
    with av.open(str(Path(path))) as file:
        return sum(1 for _ in file.decode(video=0))


def run(*arguments, status=0, **options):
    """A command, in this process."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


@contextlib.contextmanager
def serving(answer):
    """Yields a loopback host and port. `answer(request, stopping)` handles each GET."""
    stopping = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(ConnectionError):
                answer(self, stopping)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            stopping.set()
            server.shutdown()
