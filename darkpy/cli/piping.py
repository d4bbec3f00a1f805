"""Tell what standard input holds: an image, a video, or a list of paths."""

import codecs
import contextlib
import io
import re
import shutil
import sys
import tempfile
from typing import IO, Any, Literal, cast

from darkpy import limits
from darkpy.errors import LimitError
from darkpy.formats.inputs import note_input

HEAD = 4096  # bytes by which it is told
# The first bytes of each of `images.FORMATS`.
IMAGE = re.compile(
    rb"\xff\xd8|\x89PNG|BM....\0\0\0\0|GIF8[79]a|P[1-6][\r\n]|P[1-6] \d+ \d"
    rb"|RIFF....WEBP|II[*+]\0|MM\0[*+]|....ftypavif",
    re.DOTALL,
)
BINARY = re.compile(rb"[\0-\x08\x0e-\x19]|^YUV4MPEG2")
# Where one JPEG or PNG ends and another starts, as in Motion JPEG.
NEXT_IMAGE = re.compile(rb"\xff\xd9\xff\xd8|IEND\xaeB`\x82\x89PNG")
CHUNK = 1 << 16


def read_stdin() -> tuple[Literal["image", "video", "list"], bytes | IO[bytes]]:
    """A video is a file to read on from, and the others are their bytes."""
    stdin = sys.stdin.buffer
    with contextlib.suppress(OSError):
        note_input(stdin.fileno())
    head = stdin.read(HEAD)
    if IMAGE.match(head):
        return _image_or_images(head, stdin)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or not BINARY.search(head):
        return "list", head + stdin.read(limits.LIST_BYTES)
    if head[4:8] == b"ftyp" and b"moov" not in head:  # an MP4 whose index is at its end
        whole = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the command)
        whole.write(head)
        shutil.copyfileobj(stdin, whole)
        whole.seek(0)
        return "video", whole
    return "video", cast(IO[bytes], _Resumed(head, stdin))


def _image_or_images(
    head: bytes, stdin: IO[bytes]
) -> tuple[Literal["image", "video"], bytes | IO[bytes]]:
    """A photo may hold further pictures, such as a depth map, which its MPF segment lists."""
    data, searched = bytearray(head), 0
    while True:
        if (found := NEXT_IMAGE.search(data, searched)) and b"MPF\0" not in data[: found.start()]:
            return "video", cast(IO[bytes], _Resumed(bytes(data), stdin))
        searched = max(0, len(data) - 16)
        if not (chunk := stdin.read(CHUNK)):
            return "image", bytes(data)
        data += chunk
        if len(data) > limits.PIPED_IMAGE_BYTES:
            most = limits.describe_bytes(limits.PIPED_IMAGE_BYTES)
            raise LimitError(f"the image on standard input is larger than {most}; give a file")


class _Resumed(io.RawIOBase):
    """Gives `head` again, and then the `rest` as it comes."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto1(buffer))
