"""YOLO9000's class hierarchy, and the map from a data set's classes into a network's."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from darkpy import limits
from darkpy.errors import CfgError
from darkpy.formats.cfg import INTEGER, Section
from darkpy.formats.data import locate
from darkpy.formats.files import read_lines


class Tree:
    """Each run of classes with the same parent is a group, with a softmax of its own."""

    def __init__(self, parents: list[int]) -> None:
        self.parents = np.array(parents, np.int64)
        self.edges = np.flatnonzero(np.diff(self.parents, prepend=-2, append=-2))
        self.groups = np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))
        self.leaves = ~np.isin(np.arange(len(parents)), self.parents)
        self.children = {parents[first]: group for group, first in enumerate(self.edges[:-1])}

    def ancestry(self, label: int) -> list[int]:
        """From the class itself up to its root."""
        line = [label]
        while self.parents[line[-1]] >= 0:
            line.append(int(self.parents[line[-1]]))
        return line

    def absolute(self, conditional: NDArray[np.float32]) -> NDArray[np.float32]:
        """Along the last axis, each probability times those of its ancestors."""
        result, ancestors = conditional.copy(), self.parents.copy()
        while (climbing := np.flatnonzero(ancestors >= 0)).size:
            result[..., climbing] *= result[..., ancestors[climbing]]
            ancestors[climbing] = ancestors[ancestors[climbing]]
        return result


def _last_numbers(section: Section, key: str) -> tuple[Path, list[tuple[int, int]]]:
    """The file that `key` names, and the last word of each line with that line's number."""
    path = locate(section.text(key), section.path, section.path.absolute().parent)
    if not path:
        raise section.error(key, "no such file in the working directory or beside this one")
    rows = []
    for number, line in enumerate(read_lines(path, limits.LABEL_BYTES, CfgError), 1):
        for word in line.split()[-1:]:
            if not (match := INTEGER.fullmatch(word)):
                raise CfgError(f"{path}:{number}: expected a class's number, not {word[:30]!r}")
            rows.append((number, int(match[1])))
    return path, rows


def read_tree(section: Section, classes: int) -> Tree | None:
    if not section.text("tree"):
        return None
    path, rows = _last_numbers(section, "tree")
    if len(rows) != classes:
        raise section.error("tree", f"it has {len(rows)} classes, and the network {classes}")
    for index, (number, parent) in enumerate(rows):
        if not -1 <= parent < index:
            raise CfgError(f"{path}:{number}: a parent is an earlier class, or -1; not {parent}")
    return Tree([parent for _, parent in rows])


def read_map(section: Section, classes: int) -> NDArray[np.int64] | None:
    if not section.text("map"):
        return None
    path, rows = _last_numbers(section, "map")
    for number, target in rows or [(1, -1)]:
        if not 0 <= target < classes:
            raise CfgError(f"{path}:{number}: expected a class from 0 to {classes - 1}")
    return np.array([target for _, target in rows], np.int64)
