"""A project's folder among a command's arguments."""

import os
from collections.abc import Iterable

from darkpy.cli.common import kind_of
from darkpy.formats.project import open_project


def with_project(arguments: Iterable[str], kinds: str) -> list[str]:
    """A folder gives way to its files of these `kinds`, except those that are named as well.

    The kinds are cfg, data and weights.
    """
    given = list(arguments)
    folder = next(filter(os.path.isdir, given), None)
    if folder is None:
        return given
    given.remove(folder)
    project, named = open_project(folder), set(map(kind_of, given))
    files = {"cfg": lambda: project.cfg, "data": lambda: project.data, "weights": project.weights}
    return [*given, *(str(files[kind]()) for kind in kinds.split() if kind not in named)]
