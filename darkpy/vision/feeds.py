"""Tell videos, cameras and streams from images, without loading PyAV."""

import os
import re

VIDEO_SUFFIXES = {
    ".avi",
    ".flv",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".ts",
    ".webm",
    ".wmv",
}


def camera_of(source: str) -> str | None:
    """The number or name in 0, /dev/video0 or camera:NAME."""
    match = re.fullmatch(r"/dev/video(\d+)|camera:(.+)|(\d{1,2})", source)
    return (
        match[match.lastindex or 0]
        if match and not os.path.isfile(source) and not os.path.isdir(source)
        else None
    )


def is_live(source: str) -> bool:
    return camera_of(source) is not None or bool(
        re.match(r"(?i)(rtsps?|rtmps?|https?|udp|tcp|srt)://", source)
    )


def is_video(source: str) -> bool:
    return is_live(source) or os.path.splitext(source)[1].lower() in VIDEO_SUFFIXES


def public_name(source: str) -> str:
    """Without the password or the query that an address may hold."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", source) if "://" in source else source
