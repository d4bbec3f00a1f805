"""What a model finds in one image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from darkpy.vision.boxes import to_corners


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

    @property
    def xyxy(self) -> NDArray[np.float32]:
        """[n, 4]: left, top, right and bottom, in pixels."""
        return to_corners(self.relative) * np.array(self.image_size * 2, np.float32)

    @property
    def names(self) -> list[str]:
        return [self.class_names[number] for number in self.class_id]

    def __len__(self) -> int:
        return len(self.confidence)

    def __repr__(self) -> str:
        found = (
            f"{name} {score:.0%}" for name, score in zip(self.names, self.confidence, strict=True)
        )
        return f"<Detections: {', '.join(found) or 'none'}>"

    def to_objects(self) -> list[dict[str, Any]]:
        """The `objects` of Darknet's result.json."""
        keys = "center_x", "center_y", "width", "height"
        boxes, scores = (
            array.astype(float).round(6).tolist() for array in (self.relative, self.confidence)
        )
        return [
            {
                "class_id": number,
                "name": self.class_names[number],
                "relative_coordinates": dict(zip(keys, box, strict=True)),
                "confidence": score,
            }
            for number, box, score in zip(self.class_id.tolist(), boxes, scores, strict=True)
        ]
