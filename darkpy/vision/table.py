"""A CSV file with a row for each object, which grows as they are found."""

import contextlib
import csv
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from darkpy.errors import DarkpyError
from darkpy.formats.files import inert, make_folder, reason
from darkpy.formats.inputs import require_not_input
from darkpy.vision.detections import Detections
from darkpy.vision.outputs import claim_new

COLUMNS = "source frame seconds track class_id name confidence left top right bottom".split()  # noqa: SIM905

log = logging.getLogger("darkpy")


class Table:
    def __init__(self, path: Path, live: bool) -> None:
        """The rows of a `live` source cannot be made again, so they never replace a file."""
        if path.suffix.lower() != ".csv":  # as when `--csv *.jpg` lacks the table's name
            raise DarkpyError(f"{path}: the name of a CSV file must end in .csv")
        require_not_input(path)
        self.path, self._live = path, live
        self._file: TextIO | None = None

    def _open(self) -> TextIO:
        """Not before the first frame, so that a mistyped source costs no earlier table."""
        make_folder(self.path.parent)
        if self._live and (new := claim_new(self.path)) != self.path:
            log.warning("%s exists; writing the rows in %s", self.path, new)
            self.path = new
        # Spreadsheets take a file without the byte-order mark for the local code page.
        file = self.path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="")
        csv.writer(file).writerow(COLUMNS)
        return file

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            raise DarkpyError(f"{self.path}: cannot be written: {reason(problem)}") from None

    def add(
        self, source: str, found: Detections, frame: int = 1, seconds: float | None = None
    ) -> None:
        """A frame's rows reach the file at once, so a killed program leaves them whole."""
        start = inert(source), frame, None if seconds is None else round(seconds, 3)
        tracks = [None] * len(found) if found.track_id is None else found.track_id.tolist()
        names = {
            number: inert(found.class_names[number]) for number in set(found.class_id.tolist())
        }
        columns = tracks, found.class_id.tolist(), found.confidence.tolist(), found.pixel_boxes
        with self._naming_faults():
            self._file = self._file or self._open()
            csv.writer(self._file).writerows(
                (*start, track, number, names[number], round(score, 4), *box)
                for track, number, score, box in zip(*columns, strict=True)
            )
            self._file.flush()

    def close(self) -> None:
        with self._naming_faults():
            if self._file:
                self._file.close()
