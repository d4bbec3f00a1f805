"""OpenCV 4's `dnn.Model` and its kinds, which take an image and prepare the blob themselves."""

from typing import Any, Self

import numpy as np

from darkpy.compat.dnn_net import Net, normalised, readNet
from darkpy.compat.indices import indices
from darkpy.graph.ops import Array
from darkpy.vision import resize
from darkpy.vision.boxes import suppress
from darkpy.vision.images import read_image


class Model:
    def __init__(self, model: Any = "", config: Any = "", *, network: Net | None = None) -> None:
        """From a `Net`, or from the two files."""
        self.net = network or (model if isinstance(model, Net) else readNet(model, config))
        self.setInputParams()

    def setInputParams(
        self, scale: Any = 1.0, size: Any = None, mean: Any = 0, swapRB: bool = False,
        crop: bool = False,
    ) -> None:  # fmt: skip
        self._options = {"scale": scale, "size": size, "mean": mean, "swap": swapRB, "crop": crop}

    def _with(self, **options: Any) -> Self:
        self._options |= options
        return self

    def setInputSize(self, size: Any = None, height: int = 0, *, width: int = 0) -> Self:
        """A size, or a width and a height."""
        return self._with(size=(width or size, height) if height else size)

    def setInputScale(self, scale: Any) -> Self:
        return self._with(scale=scale)

    def setInputMean(self, mean: Any) -> Self:
        return self._with(mean=mean)

    def setInputSwapRB(self, swapRB: bool) -> Self:
        return self._with(swap=swapRB)

    def setInputCrop(self, crop: bool) -> Self:
        return self._with(crop=crop)

    def setPreferableBackend(self, backendId: int) -> Self:
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self.net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        return self

    def predict(self, frame: Any, outs: Any = None) -> tuple[Array, ...]:
        """Resizes as OpenCV does, with pixels' centres aligned."""
        options, channels = self._options, self.net.model.network.graph.input.shape.channels
        pixels = read_image(np.asarray(frame), channels)
        size, source = np.array(options["size"] or self.net.model.size), pixels.shape[1::-1]
        zoom = size / source
        zoom = zoom.max().repeat(2) if options["crop"] else zoom
        first = (np.rint(zoom * source) - size) // 2
        columns, rows = (
            (np.arange(n) + at + 0.5) / z - 0.5 for n, at, z in zip(size, first, zoom, strict=True)
        )
        x = np.empty((1, channels, len(rows), len(columns)), np.float32)
        resize.resample(x[0, ::-1] if options["swap"] else x[0], pixels, rows, columns)
        mean, scale = np.divide(options["mean"], 255), np.multiply(options["scale"], 255)
        return tuple(self.net.run(normalised(x, mean, scale)))


class ClassificationModel(Model):
    _softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._softmax = enable
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._softmax

    def classify(self, frame: Any) -> tuple[int, float]:
        self.net.model.require_classifier(1)
        scores = self.predict(frame)[0].ravel()
        best = float(scores.max())
        return int(scores.argmax()), 1 / float(
            np.exp(scores - best).sum()
        ) if self._softmax else best


class DetectionModel(Model):
    def __init__(self, model: Any = "", config: Any = "", *, network: Net | None = None) -> None:
        super().__init__(model, config, network=network)
        self.net.model.search()  # refuses a classifier
        self.net.region_nms = False
        self._across = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across

    def detect(
        self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[Any, Any, Any]:
        """Classes, confidences and whole-pixel boxes as (left, top, width, height)."""
        tables, size = self.predict(frame), np.array(frame.shape[1::-1], np.int32)
        rows = np.concatenate([table[table[:, 4] >= confThreshold] for table in tables])
        rows = rows[rows[:, 5:].max(1, initial=0) >= confThreshold]
        classes, scores = rows[:, 5:].argmax(1), rows[:, 5:].max(1, initial=0)
        pixels = (
            (rows[:, :4] * np.tile(size, 2).astype(np.float32)).clip(-1e9, 1e9).astype(np.int32)
        )
        corners = (pixels[:, :2] - pixels[:, 2:] // 2).clip(0, size - 1)
        sides = pixels[:, 2:].clip(1, size - corners)
        kept = np.arange(len(rows))
        if nmsThreshold:
            groups = classes * (not self._across)
            fractions = np.hstack([corners + sides / 2, sides]).astype(np.float32) / int(size.max())
            kept = suppress(fractions, scores, groups, nmsThreshold)
            kept = kept[np.argsort(groups[kept], kind="stable")]
        if not len(kept):
            return (), (), ()
        return indices(classes[kept]), scores[kept], np.hstack([corners, sides])[kept]
