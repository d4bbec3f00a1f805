"""Layers that change a map's size: [upsample], [resize] and [crop]."""

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.graph.ops import Shape
from darkpy.layers.builder import Builder
from darkpy.limits import RESIZED_SIDE, WINDOW_SIDE
from darkpy.vision.crop import Crop


def upsample(section: Section, net: Builder) -> Value:
    x = net.previous(section)
    channels, height, width = x.shape
    stride = section.integer("stride", 2, -WINDOW_SIDE, WINDOW_SIDE)
    scale = section.number("scale", 1, -1e30)
    if stride > 0:
        shape = Shape(channels, height * stride, width * stride)
        return net.emit(ops.Upsample((stride, stride), scale), x, shape=shape)
    if stride == 0 or height % stride or width % stride:
        raise section.error(
            "stride", f"must be positive, or divide the sides of its {x.shape} input"
        )
    shape = Shape(channels, height // -stride, width // -stride)
    return net.emit(ops.SumPool((-stride, -stride), scale), x, shape=shape)


def resize(section: Section, net: Builder) -> Value:
    """Bilinear, to another layer's size, or to `width` and `height`, or by `scale`."""
    x, scale = net.previous(section), section.number("scale", 1, 1 / WINDOW_SIDE, WINDOW_SIDE)
    sides = [max(1, int(side * scale)) for side in x.shape[1:]]
    if section.text("from"):
        sides = list(net.sources(section, "from")[0].shape[1:])
    sides = [
        section.integer(key, side, 1) for key, side in zip(("height", "width"), sides, strict=True)
    ]
    if max(sides) > RESIZED_SIDE:
        raise section.error(None, f"a side may be at most {RESIZED_SIDE}, not {max(sides)}")
    aligned = section.flag("align_corners", True)
    net.count_table(2 * sum(sides))
    return net.resample(
        x, *(_bilinear(*pair, aligned) for pair in zip(x.shape[1:], sides, strict=True))
    )


def _bilinear(inputs: int, outputs: int, aligned: bool) -> ops.Taps:
    taps = []
    for i in range(outputs):
        at = (
            i * (inputs - 1) / max(outputs - 1, 1)
            if aligned
            else (i + 0.5) * inputs / outputs - 0.5
        )
        low, share = divmod(float(min(max(at, 0), inputs - 1)), 1)
        taps.append(((int(low), 1 - share), (int(low) + 1, share))[: 2 if share else 1])
    return tuple(taps)


def crop(section: Section, net: Builder) -> Value:
    if net.layers:
        raise section.error(None, "must be the first layer")
    x = net.input
    window = []
    for axis, key in (1, "crop_height"), (2, "crop_width"):  # a resized network keeps the ratio
        side = section.integer(key, 1, 1, net.declared[axis])
        window.append(max(1, side * x.shape[axis] // net.declared[axis]))
    net.crop = Crop(
        x.shape[1:],
        tuple(window),
        section.flag("flip"),
        section.number("angle", 0, 0, 360),
        section.positive("saturation", 1),
        section.positive("exposure", 1),
        section.number("shift", 0),
    )
    shape = Shape(x.shape.channels, *window)
    return net.emit(ops.Crop(adjust=not section.flag("noadjust")), x, shape=shape)
