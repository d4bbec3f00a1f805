"""The training keys of a cfg's [net] section."""

from typing import NamedTuple

from darkpy import limits
from darkpy.backends.cpu.training import Optimiser
from darkpy.layers.network import Network


class Augmentation(NamedTuple):
    flip: bool
    hue: float
    saturation: float
    exposure: float
    mosaic: bool
    # For classifiers.
    angle: float
    aspect: float
    crop_ratios: tuple[float, float]  # the short side's range, over the network's width
    label_smoothing: float


class Settings(NamedTuple):
    mini_batch: int
    subdivisions: int
    optimiser: Optimiser
    augmentation: Augmentation
    frozen: int  # layers

    @property
    def batch(self) -> int:
        return self.mini_batch * self.subdivisions


def read_settings(network: Network, freeze: int | None = None) -> Settings:
    """Raises for a network that darkpy cannot train as its cfg asks."""
    net = network.options
    if network.untrainable:
        raise network.untrainable[0]
    if not network.heads and not network.loss:
        raise network.layers[-1].section.error(
            None, "to train, end with a head, [softmax] or [cost]"
        )
    frozen = net.integer("freeze", 0) if freeze is None else freeze
    trainable = {parameter for parameter in network.gains if parameter.layer >= frozen}
    if not network.graph.needing_gradient(trainable).intersection(network.graph.outputs):
        cause = "no layer has weights that can be trained"
        raise net.error(None, cause + f" after the {frozen} frozen ones" * bool(frozen))
    batch = net.integer("batch", 1, 1, limits.BATCH)
    subdivisions = net.integer("subdivisions", 1, 1, batch)
    mini_batch = batch // subdivisions
    adam = None
    if net.flag("adam"):
        epsilon = net.positive("eps", 1e-7 if network.lineage == "pjreddie" else 1e-6)
        adam = net.number("b1", 0.9, 0, 0.999999), net.number("b2", 0.999, 0, 0.999999), epsilon
    momentum, decay = net.number("momentum", 0.9, 0, 1), net.number("decay", 0.0001)
    ema_alpha = net.number("ema_alpha", 0, 0, 0.999999)
    optimiser = Optimiser(mini_batch * subdivisions, momentum, decay, adam, ema_alpha)
    return Settings(mini_batch, subdivisions, optimiser, _read_augmentation(network), frozen)


def _read_augmentation(network: Network) -> Augmentation:
    net, width = network.options, network.size[0]
    mixup = net.integer("mixup", 0)
    if mixup not in (0, 3):
        raise net.error("mixup", "darkpy cannot train with this; remove it, or use mosaic=1")
    low = net.positive("min_ratio", net.integer("min_crop", width, 1) / width)
    high = net.positive("max_ratio", net.integer("max_crop", 2 * width, 1) / width)
    return Augmentation(
        net.flag("flip", True),
        net.number("hue", 0, 0, 1),
        net.positive("saturation", 1),
        net.positive("exposure", 1),
        net.flag("mosaic") or mixup == 3,
        net.number("angle", 0, 0, 360),
        net.positive("aspect", 1),
        (min(low, high), max(low, high)),
        net.number("label_smooth_eps", 0, 0, 1),
    )
