"""Open a video file, a camera or a stream with PyAV, and name what goes wrong."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from darkpy.errors import ImageError, extra, needing
from darkpy.formats.addresses import is_address, with_quoted_password, without_secrets
from darkpy.formats.files import admit_input, reason
from darkpy.vision import feeds

with needing("video", extra("video")):
    import av

OPENING_TIMEOUT, READING_TIMEOUT = 10, 20  # seconds of silence from a stream
# AVFoundation takes only a rate that the camera lists. Its own default, 29.97, is not among those
# of Apple's built-in cameras.
MAC_CAMERA_RATES = "30", "30000/1001", "25", "60", "15"
# FFmpeg resumes a file on a web server from the byte at which the connection dropped.
HTTP_OPTIONS = {"reconnect": "1", "reconnect_delay_max": "4"}


@contextlib.contextmanager
def naming_faults(source: feeds.Feed, doing: str) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as problem:
        cause = without_secrets(reason(problem), [str(source)])
        raise ImageError(f"{feeds.name_of(source)}: cannot be {doing}: {cause}") from None


def open_container(source: feeds.Feed) -> Any:
    """It has a video stream that can be decoded."""
    with naming_faults(source, "read"):
        if not isinstance(source, str):
            # It may be a playlist, which must reach for neither files nor the network.
            container = av.open(source, "r", options={"protocol_whitelist": "none"})
        elif (camera := feeds.camera_of(source)) is not None:
            container = _open_camera(camera)
        elif is_address(source):
            container = _open_address(source)
        else:
            admit_input(source, ImageError)
            # A file may be a playlist, which must not reach for the network.
            options = {"protocol_whitelist": "file"}
            container = av.open("file:" + os.path.abspath(source), options=options)
    if not container.streams.video or not container.streams.video[0].cctx:
        container.close()
        raise ImageError(f"{feeds.name_of(source)} holds no video that can be decoded")
    return container


def _open_address(address: str) -> Any:
    scheme = feeds.scheme_of(address)
    return av.open(
        scheme + with_quoted_password(address)[len(scheme) :],  # FFmpeg wants it in lower case
        options=HTTP_OPTIONS if scheme.startswith("http") else {},
        timeout=(OPENING_TIMEOUT, READING_TIMEOUT),
    )


def _open_camera(camera: str, platform: str = "") -> Any:
    """`camera` is a number or a name."""
    platform = platform or sys.platform
    if platform == "darwin":
        for rate in MAC_CAMERA_RATES[:-1]:
            with contextlib.suppress(OSError):
                return av.open(camera, format="avfoundation", options={"framerate": rate})
        return av.open(camera, format="avfoundation", options={"framerate": MAC_CAMERA_RATES[-1]})
    if platform == "win32":  # DirectShow knows no numbers
        return av.open(f"video={_device_name('dshow', camera)}", format="dshow")
    device = f"/dev/video{camera}" if camera.isdecimal() else _device_name("v4l2", camera)
    return av.open(device, format="v4l2")


def _device_name(driver: str, camera: str) -> str:
    """The driver's own name for the camera with this number or description."""
    devices = [
        device
        for device in av.enumerate_input_devices(driver)
        if "video" in device.media_types or not device.media_types
    ]
    for number, device in enumerate(devices):
        if camera in (str(number), device.name, device.description):
            return device.name
    listed = ", ".join(f"{number} ({device.description})" for number, device in enumerate(devices))
    raise ImageError(f"there is no camera {camera}; this machine has {listed or 'none'}")
