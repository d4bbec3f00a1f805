"""The part of OpenCV 4's cv2.dnn that ran Darknet models. It does not import OpenCV."""

import functools
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from darkpy.compat.layer_names import Layer, opencv_layers
from darkpy.compat.slots import Boxes
from darkpy.decoding import HeadMap
from darkpy.errors import DarkpyError, ImageError
from darkpy.graph.ops import Array
from darkpy.model import Model, load
from darkpy.vision import resize
from darkpy.vision.boxes import suppress
from darkpy.vision.images import read_image

DNN_BACKEND_DEFAULT, DNN_BACKEND_INFERENCE_ENGINE, DNN_BACKEND_OPENCV, DNN_BACKEND_CUDA = 0, 2, 3, 5
DNN_TARGET_CPU, DNN_TARGET_OPENCL, DNN_TARGET_OPENCL_FP16 = 0, 1, 2
DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16 = 6, 7
KEPT_SIZES = 4  # input sizes whose plans are kept

log = logging.getLogger("darkpy")


def readNetFromDarknet(cfgFile: Any, darknetModel: Any = None) -> Net:
    """Each is a path, or the file's bytes."""
    if darknetModel is None:
        raise DarkpyError("give the .weights file too")
    if isinstance(cfgFile, str | os.PathLike):
        return Net(load(cfgFile, darknetModel))
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "buffer.cfg"), Path(folder, "buffer.weights")
        for path, buffer in zip(paths, (cfgFile, darknetModel), strict=True):
            path.write_bytes(buffer)
        return Net(load(*paths))


def readNet(model: Any, config: Any = "", framework: str = "") -> Net:
    """The two paths may come in either order."""
    cfg, weights = sorted((model, config), key=lambda path: Path(path).suffix.lower() != ".cfg")
    return readNetFromDarknet(cfg, weights or None)


class Net:
    def __init__(self, model: Model) -> None:
        self.model, self._layers = model, opencv_layers(model.network)
        ends = [n for n, layer in enumerate(self._layers, 1) if layer.type == "Region"]
        self._ends = ends or [len(self._layers)]
        self._at_size = functools.lru_cache(KEPT_SIZES)(model.resized)
        self._blob: Array | None = None
        self._nanoseconds = 0
        self.region_nms = True

    def empty(self) -> bool:
        return False

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers)

    def getLayerId(self, layer: str) -> int:
        return self.getLayerNames().index(layer) + 1 if layer in self.getLayerNames() else -1

    def getLayer(self, layerId: int | str) -> Layer:
        number = self.getLayerId(layerId) if isinstance(layerId, str) else layerId
        if not 1 <= number <= len(self._layers):
            raise DarkpyError(f"there is no layer {layerId!r}")
        return self._layers[number - 1]

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array(self._ends, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[number - 1].name for number in self._ends)

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """The last pass, in cv2.getTickCount's nanoseconds. Fused layers have no times."""
        return self._nanoseconds, np.zeros(len(self._layers))

    def setPreferableBackend(self, backendId: int) -> None:
        """darkpy's engine is the only one."""

    def setPreferableTarget(self, targetId: int) -> None:
        if targetId != DNN_TARGET_CPU:
            log.warning("Target %s is not available; running on the CPU", targetId)

    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1, mean: Any = 0) -> None:
        channels = self.model.network.graph.input.shape.channels
        x = np.array(blob, np.float32, order="C")
        if x.ndim != 4 or x.shape[1] != channels or not x.size:
            raise ImageError(f"a blob is [images, {channels}, height, width], not {list(x.shape)}")
        self._blob = _normalised(x, mean, scalefactor)

    def forward(self, outBlobNames: str | Sequence[str] | None = None) -> Any:
        """A name, or none, gives an array, and a list of names a tuple."""
        names, wanted = self.getUnconnectedOutLayersNames(), outBlobNames
        if wanted is None or isinstance(wanted, str):
            return self.forward([wanted or names[-1]])[0]
        if unknown := [name for name in wanted if name not in names]:
            raise DarkpyError(f"layers are fused, so {unknown[0]!r} cannot be read; use {names}")
        if self._blob is None:
            raise DarkpyError("call setInput before forward")
        began = time.perf_counter_ns()
        results = self._run(self._blob)
        self._nanoseconds = time.perf_counter_ns() - began
        return tuple(results[names.index(name)] for name in wanted)

    def _run(self, x: Array) -> list[Array]:
        model = self._at_size((x.shape[3], x.shape[2]))
        network = model.network
        if not network.heads:
            kinds = [layer.kind for layer in network.layers]
            scores = model.forward(x, 1)[0]
            return [scores.reshape(len(x), -1) if "connected" in kinds else scores]
        with model.run(x) as lent:
            by_image = [[self._rows(head) for head in maps.heads] for maps in lent]
        by_head = zip(*by_image, strict=True)
        return [np.stack(tables) if len(x) > 1 else tables[0] for tables in by_head]

    def _rows(self, head_map: HeadMap) -> Array:
        """[slots, (centre, size, objectness, scores...)]. OpenCV zeroes the low scores."""
        section = head_map.head.section
        region = section.name == "region"
        floor = section.number("thresh", 0.001 if region else 0.2)
        overlap = 0.4 if region else section.number("nms_threshold", 0)
        boxes, objectness = head_map.every_box()
        rows = np.zeros((len(boxes), 5 + head_map.head.classes), np.float32)
        rows[:, :4], rows[:, 4] = boxes, objectness
        likely = head_map.scored(floor, hier=None)
        rows[likely.places, 5:] = likely.scores
        if overlap and self.region_nms:
            Boxes(rows[:, :4], rows[:, 4], rows[:, 5:]).suppress_by_class(overlap)
        return rows


def _normalised(x: Array, mean: Any, scale: Any) -> Array:
    """In place. As with OpenCV's scalars, a lone mean is the first channel's."""
    if not np.any(mean) and np.all(np.float32(scale) == 1):
        return x
    channels = x.shape[1]
    means = np.append(mean, np.zeros(channels))[:channels, None, None]
    scales = np.resize(scale, channels)[:, None, None]
    x -= means.astype(np.float32)
    x *= scales.astype(np.float32)
    return x


class DetectionModel:
    def __init__(self, model: Any, config: Any = "") -> None:
        """From a `Net`, or from the two files."""
        self.net = model if isinstance(model, Net) else readNet(model, config)
        self.net.model.search()  # refuses a classifier
        self.net.region_nms = False
        self._across = False
        self.setInputParams()

    def setInputParams(
        self, scale: Any = 1.0, size: Any = None, mean: Any = 0, swapRB: bool = False,
        crop: bool = False,
    ) -> None:  # fmt: skip
        self._options = {"scale": scale, "size": size, "mean": mean, "swap": swapRB, "crop": crop}

    def _with(self, **options: Any) -> DetectionModel:
        self._options |= options
        return self

    def setInputSize(self, *size: Any) -> DetectionModel:
        return self._with(size=size if size[1:] else size[0])

    def setInputScale(self, scale: Any) -> DetectionModel:
        return self._with(scale=scale)

    def setInputMean(self, mean: Any) -> DetectionModel:
        return self._with(mean=mean)

    def setInputSwapRB(self, swapRB: bool) -> DetectionModel:
        return self._with(swap=swapRB)

    def setInputCrop(self, crop: bool) -> DetectionModel:
        return self._with(crop=crop)

    def setNmsAcrossClasses(self, value: bool) -> DetectionModel:
        self._across = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across

    def setPreferableBackend(self, backendId: int) -> DetectionModel:
        return self

    def setPreferableTarget(self, targetId: int) -> DetectionModel:
        self.net.setPreferableTarget(targetId)
        return self

    def predict(self, frame: Any) -> tuple[Array, ...]:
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
        return tuple(self.net._run(_normalised(x, mean, scale)))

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
        return classes[kept].astype(np.int32), scores[kept], np.hstack([corners, sides])[kept]
