"""Build a cfg's layers into a graph, and move its arrays to and from weights files."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from darkpy import limits
from darkpy.errors import CfgError, DarkpyError, LimitError, WeightsError
from darkpy.formats import weights as weights_format
from darkpy.formats.cfg import Section, read_cfg, suggest
from darkpy.graph.graph import Graph, Value
from darkpy.graph.ops import Arrays, Parameter, Shape
from darkpy.layers import activations, classifying, combining, resampling, weighted
from darkpy.layers.builder import Builder, Layer, Stored
from darkpy.layers.heads import detection, region, yolo
from darkpy.layers.heads.base import DetectionHead, Loss
from darkpy.vision.resize import Frame

# Each returns its output, with its head if it has one.
LAYERS: dict[str, Callable[[Section, Builder], Any]] = {
    "activation": activations.activation,
    "avgpool": resampling.avgpool,
    "connected": weighted.connected,
    "convolutional": weighted.convolutional,
    "cost": classifying.cost,
    "crop": resampling.crop,
    "detection": detection.build,
    "dropout": classifying.dropout,
    "maxpool": resampling.maxpool,
    "region": region.build,
    "route": combining.route,
    "scale_channels": combining.scale_channels,
    "shortcut": combining.shortcut,
    "softmax": classifying.softmax,
    "upsample": resampling.upsample,
    "yolo": yolo.build,
}
ALIASES = {
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
}
UNSUPPORTED = """batchnorm contrastive conv_lstm crnn deconv deconvolutional empty gaussian_yolo gru
    history implicit implicit_add implicit_mul iseg l2norm local local_avg local_avgpool logistic
    lrn
    lstm normalization reorg reorg3d rnn sam silence"""
# Keys of [net] that `training.settings` reads, or that training refuses.
TRAINING_KEYS = """adam angle aspect b1 b2 batch burn_in decay ema_alpha eps exposure
    first_scale flip freeze gamma hue label_smooth_eps learning_rate learning_rate_min max_batches
    max_crop max_ratio min_crop min_ratio mixup momentum mosaic mosaic_bound policy power random
    resize_step saturation scale scales sgdr_cycle sgdr_mult step steps subdivisions"""
UNTRAINABLE_KEYS = """adversarial_lr attention badlabels_rejection_percentage blur center clip
    contrastive cutmix dynamic_minibatch equidistant_point gaussian_noise
    num_sigmas_reject_badlabels track weights_reject_freq"""
LINEAGES = "alexeyab", "pjreddie"

log = logging.getLogger("darkpy")


class Network:
    """A cfg at one input size. It holds no weights."""

    def __init__(
        self, sections: list[Section], size: tuple[int, int] | None, lineage: str | None
    ) -> None:
        """`size` is (width, height)."""
        if lineage not in (None, *LINEAGES):
            raise DarkpyError(f"unknown lineage {lineage!r}; choose from {', '.join(LINEAGES)}")
        self.sections, self.lineage, self.path = sections, lineage, sections[0].path
        self.options = sections[0]
        declared = _input_shape(self.options)
        shape = Shape(declared.channels, size[1], size[0]) if size else declared
        net = Builder(shape, declared, lineage == "pjreddie")
        self.options.asked.update(TRAINING_KEYS.split())
        net.refuse_training(self.options, *UNTRAINABLE_KEYS.split())
        self.letterbox = self.options.flag("letter_box")
        self.gains: dict[Parameter, float] = {}  # learning-rate multipliers of what is trained
        for section in sections[1:]:
            self._add_layer(section, net)
        if not net.layers:
            raise CfgError(f"{self.path}: there are no layers after [net]")
        self.layers, self.stored, self.crop = net.layers, net.stored, net.crop
        self.untrainable = net.untrainable
        self._find_outputs(net)
        self._require_size()

    @staticmethod
    def read(
        path: Path, size: tuple[int, int] | None = None, lineage: str | None = None
    ) -> "Network":
        network = Network(read_cfg(path), size, lineage)
        network._report_unread_keys()
        return network

    def resized(self, size: tuple[int, int]) -> "Network":
        """Raises `WeightsError` if the same weights would not fit it."""
        other = Network(self.sections, size, self.lineage)
        if other.stored != self.stored:
            raise WeightsError(
                f"{self.path}: "
                f"a [connected] layer ties this network to {self.size[0]}x{self.size[1]}"
            )
        return other

    @property
    def size(self) -> tuple[int, int]:
        return self.graph.input.shape.width, self.graph.input.shape.height

    @property
    def classes(self) -> int:
        return self.heads[0].classes if self.heads else self.graph.outputs[0].shape.size

    @property
    def window(self) -> Frame:
        """The part of the input that the heads' boxes are fractions of."""
        if not self.crop:
            return Frame()
        (height, width), (rows, columns) = self.crop.source, self.crop.window
        left, top = (width - columns) // 2, (height - rows) // 2
        return Frame(left / width, top / height, columns / width, rows / height)

    def _add_layer(self, section: Section, net: Builder) -> None:
        kind = ALIASES.get(section.name, section.name)
        if kind in UNSUPPORTED.split():
            raise section.error(None, "darkpy does not support this layer")
        if kind not in LAYERS:
            raise section.error(None, f"unknown section; {suggest(kind, LAYERS)}")
        first = len(net.stored)
        built = LAYERS[kind](section, net)
        output, head = (built, None) if isinstance(built, Value) else built
        net.layers.append(Layer(section, kind, output, head))
        net.refuse_training(
            section, "onlyforward", "dont_update", "burnin_update", "train_only_bn", "clip", "truth"
        )
        gain = section.number("learning_rate", 1)
        for entry in net.stored[first:]:
            if entry.parameter.role not in ("mean", "variance"):
                self.gains[entry.parameter] = gain
        if stop := section.integer("stopbackward", 0):
            self.gains.clear()
            if stop > 1:
                net.refuse_training(section, "stopbackward")

    def _find_outputs(self, net: Builder) -> None:
        detectors = [layer for layer in self.layers if isinstance(layer.head, DetectionHead)]
        self.heads: list[DetectionHead] = [layer.head for layer in detectors]  # type: ignore[misc]
        for layer, head in zip(detectors, self.heads, strict=True):
            if head.classes != self.heads[0].classes:
                cause = f"the first head has {self.heads[0].classes} classes; all must agree"
                raise layer.section.error("classes", cause)
        last = self.layers[-1]
        outputs = [layer.output for layer in detectors or [last]]
        self.graph = Graph(net.input, net.nodes, outputs)
        self.loss = last.head if isinstance(last.head, Loss) and not detectors else None
        for layer in self.layers:
            if isinstance(layer.head, Loss) and (detectors or layer.output is not last.output):
                self.untrainable.append(
                    layer.section.error(None, "can be trained only as the last layer")
                )

    def _require_size(self) -> None:
        values = self.graph.input, *(node.output for node in self.graph.nodes)
        floats = sum(v.shape.size for v in values) + sum(e.parameter.size for e in self.stored)
        if 4 * floats > limits.NETWORK_BYTES:
            raise LimitError(
                f"{self.path}: at {self.graph.input.shape} this network needs "
                f"{limits.describe_bytes(4 * floats)} of memory, and the limit is "
                f"{limits.describe_bytes(limits.NETWORK_BYTES)}; check width, height and filters"
            )

    def _report_unread_keys(self) -> None:
        reported = set()
        for section in self.sections:
            for key in section.options:
                if key not in section.asked and (section.name, key) not in reported:
                    reported.add((section.name, key))
                    hint = suggest(key, section.asked)
                    hint = f"; {hint}" if hint.endswith("?") else ""
                    log.warning(
                        "%s: [%s] %s has no effect%s", section.where(key), section.name, key, hint
                    )

    def initial_arrays(self, seed: int = 0, entries: list[Stored] | None = None) -> Arrays:
        """Darknet's initial values, but for the heads' objectness, which starts low."""
        arrays = {}
        for parameter, mean, spread, *_ in self.stored if entries is None else entries:
            if spread:
                rng = np.random.default_rng([seed, parameter.layer])
                arrays[parameter] = (rng.random(parameter.shape, np.float32) - 0.5) * (2 * spread)
            else:
                arrays[parameter] = np.full(parameter.shape, mean, np.float32)
        for index, layer in enumerate(self.layers):
            biases = Parameter(index - 1, "biases", (layer.output.shape.channels,))
            if isinstance(layer.head, DetectionHead) and biases in arrays:
                layer.head.initialise(arrays[biases])
        return arrays

    def load_arrays(self, path: Path | None, allow_backbone: bool = False, seed: int = 0) -> Arrays:
        limits.require_memory(
            8 * sum(e.parameter.size for e in self.stored), "use a smaller network"
        )
        if path is None:
            return self.initial_arrays(seed)
        wanted = [entry for entry in self.stored if entry.loaded]
        entries = [weights_format.Entry(e.parameter.layer, e.parameter.shape) for e in wanted]
        contents = weights_format.read_weights(path, entries, allow_backbone)
        arrays = {}
        for entry, array in zip(wanted, contents.arrays, strict=False):
            if entry.parameter.role == "variance" and array.min() < -1e-6:
                raise WeightsError(
                    f"{path}: layer {entry.parameter.layer} has negative variances, so these "
                    f"weights belong to another cfg than {self.path}"
                )
            if entry.flipped or (entry.flipped_in_2015 and contents.from_2015):
                array = np.ascontiguousarray(array.reshape(-1, len(array)).T).reshape(array.shape)
            arrays[entry.parameter] = array
        if len(arrays) < len(wanted):
            last = wanted[len(arrays) - 1].parameter.layer
            log.warning(
                "%s is a backbone: loaded layers 0 to %d; the rest start afresh", path, last
            )
        return arrays | self.initial_arrays(
            seed, [e for e in self.stored if e.parameter not in arrays]
        )

    def save_arrays(self, path: Path, arrays: Arrays, seen: int) -> None:
        ordered = ((entry, arrays[entry.parameter]) for entry in self.stored)
        stored = (
            array.reshape(len(array), -1).T if entry.flipped else array for entry, array in ordered
        )
        weights_format.write_weights(path, stored, seen)


def _input_shape(options: Section) -> Shape:
    shape = Shape(*(options.integer(key, 0) for key in ("channels", "height", "width")))
    inputs = options.integer("inputs", 0)
    if not shape.size and (any(shape) or not inputs):
        missing = Shape._fields[shape.index(0)]
        raise options.error(missing, f"needs a {missing}= above 0")
    return shape if shape.size else Shape(inputs)
