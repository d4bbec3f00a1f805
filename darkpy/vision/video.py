"""Decode the frames of a video, with the sound that goes with them."""

import contextlib
import struct
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from darkpy.errors import ImageError, extra, needing
from darkpy.vision import feeds
from darkpy.vision.containers import READING_TIMEOUT, naming_faults, open_container
from darkpy.vision.images import Pixels, require_size

with needing("video", extra("video")):
    import av
    from av.video.reformatter import VideoReformatter

USUAL_RATE = Fraction(25)  # for a video that states none
MOST_FAULTS_IN_A_ROW = 100  # of the container, before it is given up
LONGEST_GAP = 10  # seconds between an endless source's frames; past that, its clock has jumped
SLACK = 0.25  # seconds by which a whole file may fall short of its stated length
COPIED_SOUNDS = "aac", "mp3", "mp3float", "opus", "flac", "alac"  # MP4 holds these as they are
ASF_FILE_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le


class _Converters(threading.local):
    """Setting one up takes longer than converting a frame."""

    def __init__(self) -> None:
        self.reading, self.writing = VideoReformatter(), VideoReformatter()


CONVERTERS = _Converters()


class Sound(NamedTuple):
    seconds: Fraction
    piece: Any  # a packet to copy, or decoded samples


class Frame(NamedTuple):
    number: int  # from 1
    seconds: Fraction  # rising
    picture: Any
    sounds: list[Sound]  # those read since the frame before

    def pixels(self) -> Pixels:
        """Upright RGB."""
        array = CONVERTERS.reading.reformat(self.picture, format="rgb24", threads=1).to_ndarray()
        return np.ascontiguousarray(np.rot90(array, round(self.picture.rotation / 90)))


class SoundFormat(NamedTuple):
    rate: int
    channels: int
    template: Any  # the stream, if its packets are to be copied


@dataclass
class Tally:
    """What has become of a source so far, across its connections."""

    frames: int = 0  # decoded
    damaged: int = 0  # packets
    dropped: int = 0  # frames, to keep up with a live source
    seconds: Fraction | None = None  # the time of the last frame


class Video:
    """One reading of a source. A later one that is given the same `tally` goes on from it."""

    def __init__(
        self, source: feeds.Feed, with_sound: bool = False, tally: Tally | None = None
    ) -> None:
        self.source, self.name, self.tally = source, feeds.name_of(source), tally or Tally()
        self._container = container = open_container(source)
        self._stream = stream = container.streams.video[0]
        self.rate = Fraction(stream.average_rate or stream.guessed_rate or USUAL_RATE)
        self.time_base = Fraction(stream.time_base)
        self.pixel_aspect = Fraction(stream.sample_aspect_ratio or 1)
        # A file on a web server has a length; a camera or a broadcast has none.
        self.endless = feeds.is_live(source) and not (container.duration or container.size)
        self.expected_frames = stream.frames or round(self._stated_length * self.rate) or None
        self.sound = self._sound_format() if with_sound else None
        self.last_sounds: list[Sound] = []  # read since the last frame
        self.waited = 0.0  # seconds spent waiting for the last frame's packets
        self._shift = Fraction(0)  # from the source's times to ours
        self._video_packets = 0
        self._ends: dict[int, float] = {}  # how far each stream's packets reach, in seconds
        self._last_is_partial = False

    @property
    def _stated_length(self) -> float:
        return float(self._container.duration or 0) / av.time_base

    def _sound_format(self) -> SoundFormat | None:
        streams = self._container.streams.audio
        if not streams or not (codec := streams[0].cctx):
            return None
        # Other containers frame these codecs in their own ways, and a connection may be renewed.
        copied = (
            codec.name in COPIED_SOUNDS
            and self._container.format.name.startswith(("mov", "matroska"))
            and not feeds.is_live(self.source)
        )
        return SoundFormat(codec.sample_rate, codec.channels, streams[0] if copied else None)

    def frames(self) -> Iterator[Frame]:
        """Damaged packets are skipped. A file that is cut off raises after its last frame."""
        tally, began, first = self.tally, time.monotonic(), self.tally.frames + 1
        sound = self._container.streams.audio[0] if self.sound else None
        with naming_faults(self.source, "read"):
            for packet in self._packets():
                if packet.stream is sound and tally.frames >= first - (not self.endless):
                    self.last_sounds += self._sounds(packet)
                if packet.stream is not self._stream:
                    continue
                for picture in self._decoded(packet):
                    require_size(picture.width, picture.height, self.name)
                    tally.frames += 1
                    tally.seconds = self._time_of(picture, began, tally.frames == first)
                    sounds, self.last_sounds = self.last_sounds, []
                    yield Frame(tally.frames, tally.seconds, picture, sounds)
                    self.waited = 0.0
        if tally.frames < first or (not self.endless and self._is_cut_off()):
            raise ImageError(
                f"{self.name}: ends after {tally.frames} frames; it is damaged or cut off"
            )

    def _packets(self) -> Iterator[Any]:
        """Of every stream. An empty one for each comes last, which empties its decoder."""
        faults, heard = 0, time.monotonic()
        while True:
            try:
                for packet in self._container.demux():
                    self.waited += time.monotonic() - heard
                    self._account_for(packet)
                    yield packet
                    faults, heard = 0, time.monotonic()
                return
            except BlockingIOError:  # a camera on macOS has no frame yet
                if time.monotonic() - heard > READING_TIMEOUT:
                    raise
                time.sleep(0.002)
            except av.InvalidDataError:
                self.tally.damaged += not faults
                faults += 1
                if faults > MOST_FAULTS_IN_A_ROW:
                    raise
            except av.ExitError:
                raise TimeoutError(f"nothing came for {READING_TIMEOUT} seconds") from None

    def _account_for(self, packet: Any) -> None:
        if not packet.size:
            return
        self._video_packets += packet.stream is self._stream
        self._last_is_partial = packet.is_corrupt
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            end = (start + (packet.duration or 0)) * float(packet.time_base)
            self._ends[packet.stream_index] = max(end, self._ends.get(packet.stream_index, end))

    def _decoded(self, packet: Any) -> list[Any]:
        try:
            return list(packet.decode())
        except av.FFmpegError:
            self.tally.damaged += 1
            return []

    def _sounds(self, packet: Any) -> list[Sound]:
        assert self.sound
        pieces = [packet] * bool(packet.size) if self.sound.template else self._decoded(packet)
        now = self.tally.seconds or Fraction(0)
        return [
            Sound(now if piece.pts is None else piece.pts * packet.time_base + self._shift, piece)
            for piece in pieces
        ]

    def _time_of(self, picture: Any, began: float, first: bool) -> Fraction:
        """An endless source's times count from 0, and run on over a new connection or a jump."""
        last = self.tally.seconds
        following = Fraction(0) if last is None else last + 1 / self.rate
        if self.endless and self._container.format.name in ("mpjpeg", "mjpeg"):
            # These have no times of their own, and FFmpeg makes them up at 25 frames a second.
            stated = Fraction(round(1000 * (time.monotonic() - began)), 1000)
            following = Fraction(0) if last is None else last + Fraction(1, 1000)
        elif picture.pts is None:
            return following
        else:
            stated = picture.pts * self.time_base
        if self.endless and (first or abs(stated + self._shift - following) > LONGEST_GAP):
            self._shift = following - stated
        seconds: Fraction = stated + self._shift
        return seconds if last is None or seconds > last else following

    def _is_cut_off(self) -> bool:
        stream, kind = self._stream, self._container.format.name
        if self._last_is_partial and kind not in ("mpegts", "mpeg"):  # which may end anywhere
            return True
        if kind == "asf" and not feeds.is_fleeting(self.source):  # a cut one loses its length
            return _stated_asf_bytes(str(self.source)) > int(self._container.size)
        slack = max(SLACK, 2 / float(self.rate))
        if stream.frames:
            # An edit list may hide frames, so their number alone does not tell. FFmpeg shortens
            # the duration of a cut AVI, whose time base is one frame.
            length = stream.frames if kind == "avi" else stream.duration or 0
            stated = ((stream.start_time or 0) + length) * self.time_base
            short = self._ends.get(stream.index, 0) < stated - slack
            return bool(short and self._video_packets < stream.frames)
        measured = self._container.duration_estimation_method == "stream"  # else a guess
        return bool(measured and max(self._ends.values(), default=0) < self._stated_length - slack)

    def close(self) -> None:
        with contextlib.suppress(av.FFmpegError):
            self._container.close()


def _stated_asf_bytes(path: str) -> int:
    """A WMV file's size by its header. One that was written as a broadcast states none."""
    with open(path, "rb") as file:
        properties = file.read(1 << 16).partition(ASF_FILE_PROPERTIES)[2]
    size, flags = struct.unpack_from("<24xQ40xI", properties.ljust(76, b"\0"))
    return 0 if flags & 1 else int(size)
