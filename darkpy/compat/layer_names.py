"""The layers that OpenCV 4's importer makes of a cfg, by name and type."""

from typing import NamedTuple

from darkpy.layers.network import Network

KINDS = {
    "avgpool": ("avgpool", "Pooling"),
    "connected": ("fullyConnected", "InnerProduct"),
    "convolutional": ("conv", "Convolution"),
    "cost": ("identity", "Identity"),
    "crop": ("crop", "Slice"),
    "dropout": ("identity", "Identity"),
    "maxpool": ("pool", "Pooling"),
    "reorg": ("reorg", "Reorg"),
    "sam": ("sam", "Eltwise"),
    "scale_channels": ("scale_channels", "Scale"),
    "shortcut": ("shortcut", "Eltwise"),
    "softmax": ("softmax", "Softmax"),
    "upsample": ("upsample", "Resize"),
}
ACTIVATIONS = {"leaky": "ReLU", "relu": "ReLU", "logistic": "Sigmoid", "tanh": "TanH"}


class Layer(NamedTuple):
    name: str
    type: str


def opencv_layers(network: Network) -> list[Layer]:
    """Most sections take one number. An activation is named for the number after its layer's."""
    layers: list[Layer] = []
    number = 0
    for section, kind, _, _ in network.layers:
        if kind == "route":
            sources, sliced = len(section.integers("layers", -(2**31))), section.is_set("groups", 1)
            parts = [("slice", "Slice")] * sources * sliced + [("concat", "Concat")] * (sources > 1)
            parts = parts or [("identity", "Identity")]
        elif kind in ("yolo", "gaussian_yolo", "region", "detection"):
            layers.append(Layer(f"permute_{number}", "Permute"))
            parts = [("yolo", "Region")]
        else:
            parts = [KINDS.get(kind, (kind, kind))]
            parts += [("adjust_crop", "Power")] * (kind == "crop" and not section.flag("noadjust"))
        for stem, layer_type in parts:
            layers.append(
                Layer("detection_out" if kind == "region" else f"{stem}_{number}", layer_type)
            )
            number += 1
        if section.is_set("batch_normalize"):
            layers.append(Layer(f"bn_{number - 1}", "BatchNorm"))
        if (name := section.text("activation", "linear")) != "linear":
            layers.append(Layer(f"{name}_{number}", ACTIVATIONS.get(name, name.title())))
    return layers
