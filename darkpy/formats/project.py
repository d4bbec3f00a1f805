"""A project's folder, which stands for its cfg, its data file and its best weights."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from darkpy.errors import DarkpyError
from darkpy.formats.data import DataFile
from darkpy.formats.files import PathLike
from darkpy.formats.transactions import finish_commit


class ProjectFolder(NamedTuple):
    folder: Path
    cfg: Path
    data: Path

    @property
    def runs(self) -> Path:
        """Where its checkpoints go, whatever the working directory."""
        backup = DataFile(self.data).text("backup", "backup")
        return self.folder / os.path.expanduser(backup.strip('"').replace("\\", "/"))

    def trained(self) -> Path | None:
        """Its best weights, or else the latest. They are never those that training starts from."""
        runs, stem = self.runs, self.cfg.stem
        # A run moves the one before it aside as it starts, and may be killed before it saves.
        earlier = {
            int(match[1]): path
            for path in (runs.iterdir() if runs.is_dir() else ())
            if (match := re.fullmatch(re.escape(stem) + r"_run([0-9]+)", path.name))
        }
        for folder in runs, *([earlier[max(earlier)]] if earlier else []):
            for kind in "best", "final", "last":
                if (path := folder / f"{stem}_{kind}.weights").is_file():
                    return path
        starting = Path(DataFile(self.data).text("pretrained", "")).name
        beside = [path for path in _files(self.folder, ".weights") if path.name != starting]
        return beside[0] if len(beside) == 1 else None

    def weights(self) -> Path:
        """As `trained`, but a project that has none is refused."""
        if not (path := self.trained()):
            raise DarkpyError(
                f"{self.folder} has no trained weights in {self.runs}; "
                f"run `darkpy train {self.folder}`, or name a weights file"
            )
        return path


def find_project(path: PathLike) -> ProjectFolder | None:
    """For a folder that holds a .data file, and a cfg that is its namesake or the only one."""
    folder = Path(path)
    if not os.path.isdir(folder):
        return None
    finish_commit(folder)
    pairs = [(cfg, data) for cfg in _files(folder, ".cfg") for data in _files(folder, ".data")]
    pairs = [(cfg, data) for cfg, data in pairs if cfg.stem == data.stem] or pairs
    return ProjectFolder(folder, *pairs[0]) if len(pairs) == 1 else None


def open_project(path: PathLike) -> ProjectFolder:
    if not (project := find_project(path)):
        raise DarkpyError(
            f"{path} is not a project, which is a folder with one .cfg and one .data file; "
            "`darkpy init` makes one"
        )
    return project


def _files(folder: Path, suffix: str) -> list[Path]:
    paths = folder.glob(f"[!.]*{suffix}", case_sensitive=False)
    return sorted(path for path in paths if path.is_file())
