"""What a model finds in one image."""

import copy
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from darkpy.errors import DarkpyError, needing
from darkpy.formats.cfg import suggest
from darkpy.formats.files import PathLike
from darkpy.vision import drawing, regions
from darkpy.vision.boxes import suppress, to_centres, to_corners
from darkpy.vision.images import ImageLike, Pixels, read_image

Classes = str | int | Iterable[str | int]

# Boxes of different classes that overlap by more than this are taken for one object.
SAME_OBJECT = 0.7


class Detection(NamedTuple):
    xyxy: tuple[float, ...]
    confidence: float
    class_id: int
    name: str


class NameList(list[str]):
    """A list that gives a mask when it is compared with one name, as an array would."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


def class_numbers(wanted: Classes, names: Sequence[str]) -> list[int]:
    """Each is a name, in any letter case if that is unambiguous, or a number."""
    numbers = []
    for one in [wanted] if isinstance(wanted, str | int | np.integer) else wanted:
        matches = [number for number, name in enumerate(names) if name == one]
        matches = matches or [
            n for n, name in enumerate(names) if name.casefold() == str(one).casefold()
        ]
        if not matches and str(one).isdecimal() and int(one) < len(names):
            matches = [int(one)]
        if not matches:
            raise DarkpyError(f"the model has no class {one!r}; {suggest(str(one), names)}")
        numbers += matches
    return numbers


class Detections:
    """One row for each box and class, best first. As in Darknet, boxes may reach past the image."""

    def __init__(
        self,
        relative: NDArray[np.float32],
        confidence: NDArray[np.float32],
        class_id: NDArray[np.int64],
        image_size: tuple[int, int],
        class_names: Sequence[str],
        embeddings: NDArray[np.float32] | None = None,
    ) -> None:
        self.relative = relative  # [n, 4]: centre x and y, width and height, in image fractions
        self.confidence, self.class_id = confidence, class_id
        self.image_size = image_size  # (width, height)
        self.class_names = class_names
        self.embeddings = embeddings  # [n, features], from a cfg's `embedding_layer`
        self.track_id: NDArray[np.int64] | None = None  # from 1, in a video that is tracked
        self.source: tuple[ImageLike, bool] | None = None  # the image as given, and if it is BGR

    @staticmethod
    def joined(parts: list[Detections]) -> Detections:
        """For the image of the first."""
        whole = copy.copy(parts[0])
        for key in ("relative", "confidence", "class_id", "embeddings") if parts[1:] else ():
            if getattr(whole, key) is not None:
                setattr(whole, key, np.concatenate([getattr(part, key) for part in parts]))
        return whole

    @property
    def xyxy(self) -> NDArray[np.float32]:
        """[n, 4]: left, top, right and bottom, in pixels."""
        return to_corners(self.relative) * np.array(self.image_size * 2, np.float32)

    @property
    def pixel_boxes(self) -> list[list[int]]:
        """`xyxy`, rounded and clipped to the image: each is `image[top:bottom, left:right]`."""
        return drawing.whole_pixels(self.xyxy, self.image_size)

    @property
    def names(self) -> NameList:
        return NameList(self.class_names[number] for number in self.class_id.tolist())

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, rows: Any) -> Detections:
        """By a number, a slice, a mask or a list of numbers."""
        chosen, part = np.atleast_1d(np.arange(len(self))[rows]), copy.copy(self)
        part.relative, part.confidence = self.relative[chosen], self.confidence[chosen]
        part.class_id = self.class_id[chosen]
        part.embeddings = None if self.embeddings is None else self.embeddings[chosen]
        part.track_id = None if self.track_id is None else self.track_id[chosen]
        return part

    def __iter__(self) -> Iterator[Detection]:
        boxes = map(tuple, self.xyxy.tolist())
        return map(
            Detection,
            boxes,
            self.confidence.tolist(),
            self.class_id.tolist(),
            self.names,
            strict=True,
        )

    def filter(self, classes: Classes | None = None, thresh: float = 0.0) -> Detections:
        kept = self.confidence > thresh
        if classes is not None:
            kept &= np.isin(self.class_id, class_numbers(classes, self.class_names))
        return self[kept]

    def one_name_each(self) -> Detections:
        """An object that was given several classes keeps its best. A rider keeps the horse."""
        if len(self) < 2:
            return self
        one_class = np.zeros(len(self), np.int64)
        return self[np.sort(suppress(self.relative, self.confidence, one_class, SAME_OBJECT))]

    def draw(
        self,
        image: ImageLike | None = None,
        bgr: bool = False,
        font: PathLike | None = None,
        *,
        line_width: int | None = None,
        labels: bool = True,
        scores: bool = True,
    ) -> Image.Image:
        """A new picture of `image`, or else of the one that they were found in."""
        pixels, scaled = self._on(image, bgr)
        return drawing.draw(pixels, scaled, font, scores, labels=labels, line_width=line_width)

    def blur(self, image: ImageLike | None = None, bgr: bool = False) -> Image.Image:
        """A new picture in which these boxes are blurred."""
        pixels, scaled = self._on(image, bgr)
        return Image.fromarray(regions.blurred(pixels, scaled.pixel_boxes))

    def crops(self, image: ImageLike | None = None, bgr: bool = False) -> list[Image.Image]:
        pixels, scaled = self._on(image, bgr)
        return [regions.cut_out(pixels, box) for box in scaled.pixel_boxes]

    def _on(self, image: ImageLike | None, bgr: bool) -> tuple[Pixels, Detections]:
        """The image's RGB pixels, and these detections at its size."""
        given = self.source if image is None else (image, bgr)
        if given is None:
            raise DarkpyError("give the image to draw on")
        pixels, scaled = read_image(given[0], 3, given[1]), copy.copy(self)
        scaled.image_size = pixels.shape[1], pixels.shape[0]
        return pixels, scaled

    def _repr_jpeg_(self) -> bytes | None:
        """For notebooks."""
        if self.source is None:
            return None
        picture, file = self.draw(), io.BytesIO()
        picture.thumbnail((1280, 1280))
        picture.save(file, "JPEG", quality=90)
        return file.getvalue()

    def __repr__(self) -> str:
        found = (
            f"{name} {score:.0%}" for name, score in zip(self.names, self.confidence, strict=True)
        )
        return f"<Detections: {', '.join(found) or 'none'}>"

    def to_objects(self) -> list[dict[str, Any]]:
        """The `objects` of Darknet's result.json, with `box` in pixels, and `track` if known."""
        keys, sides = (
            ("center_x", "center_y", "width", "height"),
            ("left", "top", "right", "bottom"),
        )
        boxes, scores = (
            array.astype(float).round(6).tolist() for array in (self.relative, self.confidence)
        )
        objects = [
            {
                "class_id": number,
                "name": self.class_names[number],
                "relative_coordinates": dict(zip(keys, box, strict=True)),
                "confidence": score,
                "box": dict(zip(sides, pixels, strict=True)),
            }
            for number, box, score, pixels in zip(
                self.class_id.tolist(), boxes, scores, self.pixel_boxes, strict=True
            )
        ]
        if self.track_id is not None:
            for one, track in zip(objects, self.track_id.tolist(), strict=True):
                one["track"] = track
        return objects

    def to_json(self) -> str:
        return json.dumps(self.to_objects())

    def to_labels(self, clipped: bool = True) -> NDArray[np.float32]:
        """[boxes, (centre, size, class)]: each box with its best class alone."""
        best = self[np.sort(np.unique(self.relative, axis=0, return_index=True)[1])]
        boxes = to_centres(to_corners(best.relative).clip(0, 1)) if clipped else best.relative
        return np.column_stack([boxes, best.class_id]).astype(np.float32)[(boxes[:, 2:] > 0).all(1)]

    def to_supervision(self) -> Any:
        """A `supervision.Detections`."""
        with needing("supervision", "pip install supervision"):
            import supervision
        return supervision.Detections(
            xyxy=self.xyxy,
            confidence=self.confidence,
            class_id=self.class_id,
            tracker_id=self.track_id,
            data={"class_name": np.array(self.names, str)},
        )
