"""Turn the sources on a command line into images and videos."""

import glob
import logging
import os
import re
from pathlib import Path

from darkpy.errors import DarkpyError
from darkpy.formats.addresses import is_address
from darkpy.vision.feeds import VIDEO_SUFFIXES
from darkpy.vision.images import SUFFIXES
from darkpy.vision.outputs import is_own_output

log = logging.getLogger("darkpy")


def for_classifying(arguments: list[str]) -> list[str]:
    return [path for argument in arguments for path in _matches(argument, set()) or [argument]]


def for_detecting(arguments: list[str], out: Path) -> list[str]:
    """Pictures and videos that darkpy drew are left out, unless there is nothing else.

    One that is named, and is not in the folder `out`, is taken to be wanted.
    """
    sources, drawn = list[str](), list[str]()
    for argument in arguments:
        matches = _matches(argument, VIDEO_SUFFIXES)
        if matches is None and not Path(argument).absolute().is_relative_to(out.absolute()):
            sources.append(argument)
            continue
        for path in matches or [argument]:
            (drawn if is_own_output(path) else sources).append(path)
    if sources and drawn:
        log.warning("Left out what darkpy drew earlier: %s (%d in all)", drawn[0], len(drawn))
    return sources or drawn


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
