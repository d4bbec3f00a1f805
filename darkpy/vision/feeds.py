"""Tell videos, cameras and streams from images, without loading PyAV."""

import os
import re
from pathlib import Path
from typing import IO

from darkpy.errors import ImageError
from darkpy.formats.addresses import is_address, public_name

VIDEO_SUFFIXES = {
    ".3gp",
    ".asf",
    ".avi",
    ".flv",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ts",
    ".webm",
    ".wmv",
}
SCHEMES = "rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "tcp", "srt"

type Feed = str | IO[bytes]  # a path, a camera or an address; or a video's bytes, as they come


def camera_of(source: str) -> str | None:
    """The number or name in 0, /dev/video0 or camera:NAME."""
    match = re.fullmatch(r"/dev/video(\d+)|camera:(.+)|(\d{1,2})", source)
    if not match or os.path.isfile(source) or os.path.isdir(source):
        return None
    return match[match.lastindex or 0]


def is_live(source: Feed) -> bool:
    """A camera, or anything that was meant as an address."""
    return isinstance(source, str) and (camera_of(source) is not None or is_address(source))


def is_fleeting(source: Feed) -> bool:
    """Whether it cannot be read again, so that what is made from it must not be replaced."""
    return is_live(source) or not isinstance(source, str)


def is_video(source: str) -> bool:
    return is_live(source) or os.path.splitext(source)[1].lower() in VIDEO_SUFFIXES


def stem_of(source: Feed) -> str:
    """What its outputs are named after."""
    if not isinstance(source, str):
        return "video"
    return name_of(source).rpartition("/")[2] if is_live(source) else Path(source).stem


def name_of(source: Feed) -> str:
    """What may be shown of any source."""
    if not isinstance(source, str):
        return "the video's data"
    return source if camera_of(source) is not None else public_name(source)


def scheme_of(address: str) -> str:
    scheme, slashes, _ = address.partition("://")
    if not slashes or scheme.lower() not in SCHEMES:
        raise ImageError(
            f"{public_name(address)}: not a file, nor an address that darkpy reads; "
            f"those begin with {'://, '.join(SCHEMES)}://"
        )
    return scheme.lower()
