"""What is made of detections besides printing them, for images and videos alike."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from darkpy.errors import DarkpyError
from darkpy.formats.files import Names, PathLike
from darkpy.vision import drawing, regions
from darkpy.vision.detections import Classes, Detections, class_numbers
from darkpy.vision.images import Pixels

if TYPE_CHECKING:
    from darkpy.vision.table import Table
    from darkpy.vision.viewer import Viewer


class Results(contextlib.ExitStack):
    """Leaving it closes the table and the viewer. Any thread may hide, draw and save crops."""

    def __init__(
        self,
        names: Sequence[str],
        *,
        blur: Classes | None = None,
        crops: PathLike | None = None,
        font: PathLike | None = None,
        line_width: int | None = None,
        labels: bool = True,
        scores: bool = True,
    ) -> None:
        super().__init__()
        if line_width is not None and not 0 <= line_width <= 1000:
            raise DarkpyError(f"a line's width is from 0 to 1000 pixels, not {line_width}")
        self.font, self.line_width, self.labels, self.scores = font, line_width, labels, scores
        everything = isinstance(blur, str) and blur == "all" and blur not in names
        chosen = range(len(names)) if everything else () if blur is None else blur
        self.blurred_classes = class_numbers(chosen, names)
        self.crop_folders = (
            list(map(Path(crops).joinpath, map(Names().new, names))) if crops else []
        )
        self.table: Table | None = None
        self.viewer: Viewer | None = None

    def open_table(self, path: PathLike, live: bool) -> None:
        from darkpy.vision.table import Table

        self.table = self.enter_context(contextlib.closing(Table(Path(path), live)))

    def open_viewer(self) -> Viewer:
        from darkpy.vision.viewer import Viewer

        self.viewer = self.viewer or self.enter_context(contextlib.closing(Viewer()))
        return self.viewer

    def hide(self, pixels: Pixels, everything: Detections) -> Pixels:
        """`everything` includes what will not be reported, since that must be hidden too."""
        if not self.blurred_classes:
            return pixels
        hidden = everything[np.isin(everything.class_id, self.blurred_classes)]
        return regions.blurred(pixels, hidden.pixel_boxes) if len(hidden) else pixels

    def draw(
        self,
        pixels: Pixels,
        found: Detections,
        overlay: Callable[[drawing.Labeller], None] | None = None,
    ) -> Image.Image:
        return drawing.draw(
            pixels,
            found,
            self.font,
            self.scores,
            labels=self.labels,
            line_width=self.line_width,
            overlay=overlay,
        )

    def show(self, pixels: Pixels, found: Detections) -> None:
        if self.viewer:
            self.viewer.show(lambda: self.draw(pixels, found))

    def save_crops(self, pixels: Pixels, found: Detections, stem: str) -> None:
        """As CLASS/STEM_N.jpg, where N is the object's track, or else counts from the best."""
        if not self.crop_folders:
            return
        numbers = range(1, len(found) + 1) if found.track_id is None else found.track_id.tolist()
        for number, class_id, box in zip(numbers, found.class_id, found.pixel_boxes, strict=True):
            path = self.crop_folders[class_id] / f"{stem}_{number}.jpg"
            drawing.save(regions.cut_out(pixels, box), path)
