"""Turn the sources on a command line into images and videos."""

import glob
import logging
import os
import re
from pathlib import Path
from typing import IO, NamedTuple

from darkpy import limits
from darkpy.errors import DarkpyError, DataError
from darkpy.formats.addresses import is_address
from darkpy.formats.data import locate
from darkpy.formats.files import read_lines, require_legible, split_lines
from darkpy.vision import feeds
from darkpy.vision.feeds import VIDEO_SUFFIXES
from darkpy.vision.images import SUFFIXES
from darkpy.vision.outputs import is_own_output

STDIN = "-"

log = logging.getLogger("darkpy")


class Source(NamedTuple):
    content: str | bytes | IO[bytes]  # a path or address; or an image or a video from stdin

    @property
    def name(self) -> str:
        """What may be shown of it."""
        return feeds.name_of(self.content) if isinstance(self.content, str) else STDIN

    @property
    def stem(self) -> str:
        return feeds.stem_of(self.content) if isinstance(self.content, str) else "stdin"

    @property
    def is_fleeting(self) -> bool:
        """Whether it is a video that cannot be read again."""
        return not isinstance(self.content, bytes) and feeds.is_fleeting(self.content)

    @property
    def is_video(self) -> bool:
        if isinstance(self.content, str):
            return feeds.is_video(self.content)
        return not isinstance(self.content, bytes)


def is_list(argument: str) -> bool:
    """Lists and names files both end in .txt, so the first line tells them apart."""
    if not re.search(r"\.(txt|list|lst)$", argument.lower()) or not os.path.isfile(argument):
        return False
    first = next(iter(_listed(read_lines(Path(argument), limits.LIST_BYTES, DataError))), "")
    suffix = os.path.splitext(first)[1].lower()
    return suffix in SUFFIXES or suffix in VIDEO_SUFFIXES or "://" in first


def for_classifying(arguments: list[str]) -> list[Source]:
    return [source for argument in arguments for source in _expanded(argument, set())]


def for_detecting(arguments: list[str], out: Path) -> list[Source]:
    """Pictures and videos that darkpy drew are left out, unless there is nothing else.

    One that is named, and is not in the folder `out`, is taken to be wanted.
    """
    sources, drawn = list[Source](), list[Source]()
    for argument in arguments:
        for source in _expanded(argument, VIDEO_SUFFIXES):
            path = source.content
            wanted = not isinstance(path, str) or (
                path == argument and not Path(path).absolute().is_relative_to(out.absolute())
            )
            (sources if wanted or not is_own_output(str(path)) else drawn).append(source)
    if sources and drawn:
        log.warning("Left out what darkpy drew earlier: %s (%d in all)", drawn[0].name, len(drawn))
    return sources or drawn


def _expanded(argument: str, otherwise: set[str]) -> list[Source]:
    """A missing file stays in the list, to be named when its turn comes."""
    if argument == STDIN:
        from darkpy.cli.piping import read_stdin

        kind, content = read_stdin()
        if kind != "list":
            return [Source(content)]
        assert isinstance(content, bytes)
        path, lines = Path("stdin"), split_lines(content, "stdin", limits.LIST_BYTES, DataError)
    elif is_list(argument):
        path, lines = Path(argument), read_lines(Path(argument), limits.LIST_BYTES, DataError)
    else:
        return list(map(Source, _matches(argument, otherwise) or [argument]))
    for number, line in enumerate(lines, 1):
        require_legible(path, number, "" if is_address(line) else line)
    if not (listed := _listed(lines)):
        raise DataError(f"{path} is empty; give an image, a video, or a path on each line")
    return [Source(str(locate(text, path) or text)) for text in listed]


def _listed(lines: list[str]) -> list[str]:
    texts = (line.strip().strip('"') for line in lines)
    return [text for text in texts if text and not (text[0] == "#" and not os.path.exists(text))]


def _matches(argument: str, otherwise: set[str]) -> list[str] | None:
    """The images in a folder or a pattern. None for anything else, such as a missing file.

    A pattern may also match the `otherwise` suffixes, as may a folder that holds no images.
    """
    if is_folder := os.path.isdir(argument):
        names = (name for name in os.listdir(argument) if not name.startswith("."))
        candidates = [os.path.join(argument, name) for name in names]
    elif re.search(r"[*?\[]", argument) and not (os.path.exists(argument) or is_address(argument)):
        candidates = glob.glob(argument, recursive=True)
    else:
        return None
    kinds = {path: os.path.splitext(path)[1].lower() for path in sorted(candidates)}
    found = [path for path, kind in kinds.items() if kind in SUFFIXES]
    if not is_folder or all(map(is_own_output, found)):
        found = [path for path, kind in kinds.items() if kind in SUFFIXES or kind in otherwise]
    if not found:
        raise DarkpyError(f"{argument}: no images here ({', '.join(sorted(SUFFIXES))})")
    return found
