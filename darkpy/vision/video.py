"""Video files, cameras and streams, through PyAV."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from darkpy.errors import ImageError, extra, needing
from darkpy.formats.files import make_folder, reason
from darkpy.vision.feeds import camera_of, is_live, public_name
from darkpy.vision.images import Pixels, require_size

with needing("video", extra("video")):
    import av
    from av.video.reformatter import VideoReformatter

CAMERA_DRIVERS = {
    "linux": ("v4l2", "/dev/video{}"),
    "darwin": ("avfoundation", "{}"),
    "win32": ("dshow", "video={}"),
}
BT601 = 6  # FFmpeg's number for it
TIMEOUT = 20  # seconds of silence from a stream


class _Converters(threading.local):
    """Setting one up takes longer than converting a frame."""

    def __init__(self) -> None:
        self.reading, self.writing = VideoReformatter(), VideoReformatter()


_CONVERTERS = _Converters()


class Frame(NamedTuple):
    number: int  # from 1
    pts: int  # in the stream's time base, rising
    seconds: float
    picture: Any

    def pixels(self) -> Pixels:
        """Upright RGB."""
        array = _CONVERTERS.reading.reformat(self.picture, format="rgb24", threads=1).to_ndarray()
        return np.ascontiguousarray(np.rot90(array, round(self.picture.rotation / 90)))


@contextlib.contextmanager
def _naming_faults(name: str, doing: str, source: str = "") -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as problem:
        cause = reason(problem).replace(source, name) if source else reason(problem)
        raise ImageError(f"{name}: cannot be {doing}: {cause}") from None


class Video:
    """Reads every frame. Given `out`, it also writes those it is handed, at their own times."""

    def __init__(self, source: str, out: Path | None = None) -> None:
        self.name, self.source, self.out = public_name(source), source, out
        if out and out.exists() and os.path.exists(source) and out.samefile(source):
            raise ImageError(f"{out} is the video being read; write to another file")
        self._output: Any = None
        self._encoder: Any = None
        self._sounds: dict[Any, Any] = {}
        self._waiting: list[Any] = []  # packets of sound, until the first frame is written
        with _naming_faults(self.name, "read", source):
            self._input = self._open()
        if not self._input.streams.video:
            self._input.close()
            raise ImageError(f"{self.name} holds no video")
        self._stream = self._input.streams.video[0]
        self.rate = self._stream.average_rate or self._stream.guessed_rate or Fraction(25)

    def _open(self) -> Any:
        if (camera := camera_of(self.source)) is not None:
            driver, device = CAMERA_DRIVERS.get(sys.platform, CAMERA_DRIVERS["linux"])
            return av.open(device.format(camera), format=driver)
        if is_live(self.source):
            return av.open(self.source, timeout=TIMEOUT)
        # A file may be a playlist, which must not reach for the network.
        return av.open(
            "file:" + os.path.abspath(self.source), options={"protocol_whitelist": "file"}
        )

    def frames(self) -> Iterator[Frame]:
        base, number, last = self._stream.time_base, 0, None
        with _naming_faults(self.name, "read", self.source):
            for packet in self._input.demux(
                self._stream, *self._input.streams.audio[: bool(self.out)]
            ):
                if packet.stream is not self._stream:
                    self._waiting += [packet] * (packet.dts is not None)
                    continue
                for picture in packet.decode():
                    require_size(picture.width, picture.height, self.name)
                    pts = picture.pts
                    if pts is None or (last is not None and pts <= last):
                        pts = 0 if last is None else last + max(1, round(1 / (self.rate * base)))
                    number, last = number + 1, pts
                    yield Frame(number, pts, float(pts * base), picture)
        if not number or (number < self._stream.frames and self._ends_early(last)):
            raise ImageError(f"{self.name}: ends after {number} frames; it is damaged or cut off")

    def _ends_early(self, last: int | None) -> bool:
        """An edit list may hide frames, so their number alone does not tell."""
        stream = self._stream
        missing = (stream.start_time or 0) + (stream.duration or 0) - (last or 0)
        return bool(missing * stream.time_base > max(1, 2 / self.rate))

    def write(self, frame: Frame, picture: Any) -> None:
        """`picture` is from `prepare`."""
        with _naming_faults(str(self.out), "written"):
            if not self._output:
                self._begin(picture)
            picture.pts, picture.time_base = frame.pts, self._stream.time_base
            self._output.mux(self._encoder.encode(picture))
            while self._waiting:
                packet = self._waiting.pop(0)
                if stream := self._sounds.get(packet.stream.index):
                    packet.stream = stream
                    self._output.mux(packet)

    @staticmethod
    def prepare(picture: Image.Image) -> Any:
        """Any thread may call this. Half-size colour planes need even sides."""
        layout = "yuv444p" if picture.width % 2 or picture.height % 2 else "yuv420p"
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(picture), "rgb24")
        return _CONVERTERS.writing.reformat(frame, format=layout, threads=1)

    def _begin(self, picture: Any) -> None:
        assert self.out
        make_folder(self.out.parent)
        self._output = av.open("file:" + os.path.abspath(self.out), "w", format="mp4")
        encoder = self._output.add_stream("libx264", self.rate, {"preset": "ultrafast"})
        codec = encoder.codec_context
        codec.width, codec.height, codec.pix_fmt = (
            picture.width,
            picture.height,
            picture.format.name,
        )
        encoder.time_base = codec.time_base = self._stream.time_base
        codec.thread_type = "FRAME"  # 7% faster overall than slices
        codec.colorspace = BT601  # what `prepare` converts with
        self._encoder = encoder
        for sound in self._input.streams.audio[:1]:
            with contextlib.suppress(ValueError):  # a kind of sound that MP4 cannot hold
                self._sounds[sound.index] = self._output.add_stream_from_template(sound)

    def close(self) -> None:
        try:
            if self._output:
                with _naming_faults(str(self.out), "written"), self._output:
                    self._output.mux(self._encoder.encode() if self._encoder else [])
        finally:
            self._input.close()
