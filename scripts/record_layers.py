"""Record what PyTorch's own modules give for the layers and keys that C Darknet lacks.

Each case is written from docs/layers.md, and nothing here imports darkpy, so the recording catches
a layer that is lowered to the wrong operations. tests/test_recorded_layers.py reads it.
"""

import struct
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

OUT = Path(__file__).resolve().parents[1] / "tests/data/recorded_layers.npz"
IMAGES, CHANNELS, HEIGHT, WIDTH = 3, 12, 7, 9
SIDES = "padding_top=2 padding_bottom=0 padding_left=1 padding_right=3"
LEFT_RIGHT_TOP_BOTTOM = 1, 3, 2, 0


def conv(keys, *modules):
    return f"[convolutional] activation=linear {keys}", nn.Sequential(*modules)


def in_depth(depth, pool):
    return lambda x: pool(x.unflatten(1, (-1, depth))).flatten(1, 2)


def pyramid(pool):
    return lambda x: torch.cat([pool(x, side).flatten(1) for side in (1, 2, 4)], 1)


def within_channel(x):
    means = functional.avg_pool2d(x * x, 3, stride=1, padding=1)
    return x * (1.5 + 2 * means) ** -0.75


def lookup(x):
    table = torch.tensor([[[[3, -1, 0.5, 0, 2]]]], dtype=x.dtype)
    across = (x.reshape(1, 1, -1) + 0.2) / 1.1 * 2 - 1
    places = torch.stack([across, 0 * across], -1)
    return functional.grid_sample(table, places, "bilinear", "border", True).reshape(x.shape)


def depth_column_row(x):
    return functional.pixel_shuffle(functional.channel_shuffle(x, 4), 2)


class Gru(nn.GRU):
    """The batch is three time steps of one sequence."""

    def forward(self, x):
        return super().forward(x.flatten(1))[0]


def cases():
    """By name: the cfg's text, and what it means."""
    return {
        "rectangular kernel": conv(
            "filters=5 size_x=5 size_y=2 stride_x=2", nn.Conv2d(12, 5, (2, 5), (1, 2))
        ),
        "padding by side": conv(
            f"filters=5 size=3 {SIDES}", nn.ZeroPad2d(LEFT_RIGHT_TOP_BOTTOM), nn.Conv2d(12, 5, 3)
        ),
        "convolution with ceil": conv(
            "filters=5 size=2 stride=2 ceil=1", nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(12, 5, 2, 2)
        ),
        "reflect": conv(
            "filters=5 size=5 pad=1 stride=2 pad_mode=reflect",
            nn.Conv2d(12, 5, 5, 2, 2, padding_mode="reflect"),
        ),
        "replicate": conv(
            "filters=5 size=3 pad=1 dilation=2 pad_mode=replicate",
            nn.Conv2d(12, 5, 3, padding=2, dilation=2, padding_mode="replicate"),
        ),
        "pad_value": conv(
            "filters=5 size=3 pad=1 pad_value=.7", nn.ConstantPad2d(1, 0.7), nn.Conv2d(12, 5, 3)
        ),
        "depth_multiplier": conv("depth_multiplier=3 size=3", nn.Conv2d(12, 36, 3, groups=12)),
        "maxpool with ceil": (
            "[maxpool] size_x=4 size_y=2 stride_x=3 stride_y=2 padding=0 ceil=1",
            nn.MaxPool2d((2, 4), (2, 3), ceil_mode=True),
        ),
        "maxpool by side": (
            f"[maxpool] size=4 stride=2 {SIDES}",
            nn.Sequential(nn.ConstantPad2d(LEFT_RIGHT_TOP_BOTTOM, -np.inf), nn.MaxPool2d(4, 2)),
        ),
        "count_padding": (
            "[local_avgpool] size=4 stride=2 padding=2 ceil=1 count_padding=1",
            nn.AvgPool2d(4, 2, 1, ceil_mode=True),
        ),
        "average with ceil": (
            "[local_avgpool] size=4 stride=2 padding=2 ceil=1",
            nn.AvgPool2d(4, 2, 1, ceil_mode=True, count_include_pad=False),
        ),
        "maxpool in 3-D": ("[maxpool] depth=6 size=3 stride=2", in_depth(6, nn.MaxPool3d(3, 2, 1))),
        "average in 3-D": (
            "[local_avgpool] depth=4 size=2 stride=2 stride_z=1 padding=0",
            in_depth(4, nn.AvgPool3d(2, (1, 2, 2))),
        ),
        "maxout": ("[maxout] groups=3", nn.MaxPool3d((3, 1, 1))),
        "spp": ("[spp] levels=3", pyramid(functional.adaptive_max_pool2d)),
        "average spp": ("[spp] pool=avg", pyramid(functional.adaptive_avg_pool2d)),
        "resize": ("[resize] width=14 height=5", nn.UpsamplingBilinear2d((5, 14))),
        "resize by centres": (
            "[resize] scale=2 align_corners=0",
            nn.Upsample(scale_factor=2, mode="bilinear"),
        ),
        "resize one pixel": (
            "[avgpool] [resize] width=8 height=8 align_corners=0",
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Upsample(8, mode="bilinear")),
        ),
        "matmul": (
            "[matmul] layers=0,0 transpose_b=1 [matmul] layers=-1,0,0",
            lambda x: x @ x.mT @ x + x,
        ),
        "matmul, transposed": (
            "[matmul] layers=0,0 transpose_a=1 [matmul] layers=-1,0,0 transpose_b=1 transpose_c=1",
            lambda x: x.mT @ x @ x.mT + x.mT,
        ),
        "depth_to_space, crd": ("[depth_to_space] order=crd", nn.PixelShuffle(2)),
        "depth_to_space, dcr": ("[depth_to_space]", depth_column_row),
        "lookup": ("[lookup] table=3,-1,.5,0,2 low=-.2 high=.9", lookup),
        "lrn across": (
            "[lrn] region=across size=5 alpha=2 kappa=1.5",
            nn.LocalResponseNorm(5, 2, k=1.5),
        ),
        "lrn within": ("[lrn] region=within size=3 alpha=2 kappa=1.5", within_channel),
        "softmax inside": (
            "[softmax] spatial=1 noloss=1 [convolutional] filters=2 activation=linear",
            nn.Sequential(nn.Softmax2d(), nn.Conv2d(12, 2, 1)),
        ),
        "gru": ("[gru] output=4 tanh=1 reset_after=1", Gru(CHANNELS * HEIGHT * WIDTH, 4)),
    }


def in_file_order(module):
    """Biases come before weights. A GRU has z, r and h for its input, and then for its state."""
    for part in module.modules() if isinstance(module, nn.Module) else ():
        if isinstance(part, nn.Conv2d):
            yield from (part.bias, part.weight)
        elif isinstance(part, nn.GRU):
            for weights, biases in (
                (part.weight_ih_l0, part.bias_ih_l0),
                (part.weight_hh_l0, part.bias_hh_l0),
            ):
                for gate in 1, 0, 2:  # PyTorch's order is r, z, h
                    yield from (biases.chunk(3)[gate], weights.chunk(3)[gate])


def record(text, meaning, x):
    """A convolution comes first, so that its weights' gradient shows the case's backward pass."""
    first = nn.Conv2d(3, CHANNELS, 1)
    y = meaning(first(x))
    upstream = torch.randint(-4, 5, y.shape).float()
    y.backward(upstream)
    stored = (
        array.detach().numpy().tobytes() for m in (first, meaning) for array in in_file_order(m)
    )
    weights = struct.pack("<iiiq", 0, 2, 5, 0) + b"".join(stored)
    start = f"[net] width={WIDTH} height={HEIGHT} channels=3 time_steps={IMAGES}"
    return {
        "cfg": f"{start} [convolutional] filters={CHANNELS} activation=linear {text}",
        "weights": np.frombuffer(weights, np.uint8),
        "output": y.detach().numpy(),
        "upstream": upstream.numpy().astype(np.int8),
        "gradient": first.weight.grad.numpy(),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    images = torch.randn(IMAGES, 3, HEIGHT, WIDTH)
    members = {
        f"{name}/{key}": value
        for name, case in cases().items()
        for key, value in record(*case, images).items()
    }
    np.savez_compressed(OUT, input=images.numpy(), **members)
