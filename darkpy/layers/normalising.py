"""[batchnorm], [normalization] and [l2norm]."""

import numpy as np

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.layers import blocks
from darkpy.layers.builder import Builder, Stored
from darkpy.layers.windows import Window
from darkpy.limits import MIXED_CHANNELS, WINDOW_SIDE


def batchnorm(section: Section, net: Builder) -> Value:
    x = net.previous(section)
    norm = blocks.new_norm(net, x.shape.channels)
    net.stored += [Stored(norm.biases, alexeyab_only=True), *blocks.norm_entries(section, norm)]
    return net.emit(norm, blocks.by_ones(net, x, bias=None))


def normalization(section: Section, net: Builder) -> Value:
    """x * (kappa + alpha * a sum of squares) ** -beta."""
    x, size = net.previous(section), section.integer("size", 5, 1, WINDOW_SIDE)
    alpha, beta = section.number("alpha", 1e-4), section.number("beta", 0.75)
    region = section.choice("region", "darknet", ("darknet", "across", "within"))
    squares, before, after = net.emit(ops.Multiply(), x, x), (size - 1) // 2, size // 2
    if region == "within":
        net.count_table(size * (x.shape.height + x.shape.width))
        axes = (
            Window(side, size, 1, before, after).means(count_padding=True) for side in x.shape[1:]
        )
        sums = net.resample(squares, *axes)
    else:
        channels = x.shape.channels
        if channels > MIXED_CHANNELS:
            raise section.error(None, f"takes at most {MIXED_CHANNELS} channels, not {channels}")
        band = np.tri(channels, k=after, dtype=np.float32) - np.tri(channels, k=-before - 1)
        if region == "darknet":
            # forward_normalization_layer never adds this channel, but subtracts it.
            band[:, after : after + 1] -= 1
        sums = net.mix_channels(squares, band if region == "darknet" else band / size)
    power = ops.Activation("power", slope=-beta, gain=alpha, shift=section.number("kappa", 1))
    factors = net.emit(power, sums)
    return net.emit(ops.Multiply(), x, factors)


def l2norm(section: Section, net: Builder) -> Value:
    """A pixel of zeros stays so, where Darknet divides by zero."""
    return net.emit(ops.ChannelNorm("euclidean"), net.previous(section))
