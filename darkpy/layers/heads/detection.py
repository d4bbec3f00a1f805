"""The [detection] head of YOLOv1."""

import numpy as np

from darkpy.formats.cfg import Section
from darkpy.graph.graph import Value
from darkpy.graph.ops import Array
from darkpy.jit.cache import Kernel
from darkpy.layers.builder import Builder
from darkpy.layers.heads.base import Candidates, DetectionHead, loss_scales, softmax, squares

DETECTION_LOSS = Kernel("darkpy.layers.heads.kernels.detection", "detection_loss")
RANDOM_IMAGES = 64000  # with random=1, until this many are seen, any box may be made responsible


def build(section: Section, net: Builder) -> tuple[Value, "Detection"]:
    return net.previous(section), Detection(section, net)


class Detection(DetectionHead):
    def __init__(self, section: Section, net: Builder) -> None:
        super().__init__(section, classes=1)
        self.side, self.boxes = section.integer("side", 7, 1), section.integer("num", 1, 1)
        section.integer("coords", 4, 4, 4)
        self.softmax, self.sqrt, self.rescore, self.forced, self.random = (
            section.flag(key) for key in ("softmax", "sqrt", "rescore", "forced", "random")
        )
        if self.forced and self.boxes < 2:
            raise section.error("forced", "needs num=2 or more")
        self.scales = loss_scales(section)
        self.most_boxes = section.integer("max", self.most_boxes, 1)
        needed, found = (
            self.side**2 * (self.classes + 5 * self.boxes),
            net.previous(section).shape.size,
        )
        if found != needed:
            rule = (
                f"{self.side}x{self.side} cells x ({self.classes} classes + 5 x {self.boxes} boxes)"
            )
            raise section.error(
                None, f"the layer before gives {found} values and must give {needed}: {rule}"
            )

    def _parts(self, flat: Array) -> tuple[Array, Array, Array]:
        """Views: classes [cells, classes], confidence [cells, boxes], boxes [cells, boxes, 4]."""
        cells = self.side**2
        classes, confidence, boxes = np.split(
            flat, [cells * self.classes, cells * (self.classes + self.boxes)]
        )
        return (
            classes.reshape(cells, -1),
            confidence.reshape(cells, -1),
            boxes.reshape(cells, -1, 4),
        )

    def _predictions(self, raw: Array) -> tuple[Array, Array, Array]:
        classes, confidence, boxes = self._parts(raw.transpose(2, 0, 1).flatten())
        return softmax(classes) if self.softmax else classes, confidence, boxes

    def decode(self, raw: Array, threshold: float, hier: float | None = 0.5) -> Candidates:
        classes, confidence, boxes = self._predictions(raw)
        cells = np.indices((self.side, self.side))[::-1].reshape(2, -1, 1).transpose(1, 2, 0)
        sizes = boxes[..., 2:] ** 2 if self.sqrt else boxes[..., 2:]
        decoded = np.concatenate([(cells + boxes[..., :2]) / self.side, sizes], axis=2)
        scores = confidence[..., None] * classes[:, None]
        flat = decoded.reshape(-1, 4), scores.reshape(-1, self.classes)
        return Candidates.above(threshold, *flat, np.arange(confidence.size))

    def loss(self, delta: Array, raw: Array, truths: list[Array], seen: int) -> float:
        rng = np.random.default_rng(seen) if self.random and seen < RANDOM_IMAGES else None
        for image_delta, image, truth in zip(delta, raw, truths, strict=True):
            responsible = np.full(len(truth), -1, np.int64)  # -1: the box that fits best
            if self.forced:
                responsible[:] = truth[:, 2] * truth[:, 3] < 0.1
            if rng:
                responsible[:] = rng.integers(self.boxes, size=len(truth))
            flat = np.zeros(image.size, np.float32)
            arrays = *self._parts(flat), *self._predictions(image), truth, responsible
            DETECTION_LOSS(*arrays, self.side, self.sqrt, self.rescore, *self.scales)
            image_delta[:] = flat.reshape(-1, *image.shape[:2]).transpose(1, 2, 0)
        return squares(delta)
