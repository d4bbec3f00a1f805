"""Where a kernel or a pooling window lies along one axis, and the weights that follow from it."""

from typing import NamedTuple

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.layers.builder import Builder
from darkpy.limits import WINDOW_SIDE

SIDES = {"z": ("front", "back"), "y": ("top", "bottom"), "x": ("left", "right")}
BLURS = {1: (0.25, 0.5, 0.25), 2: (0.5, 0.5)}  # by `antialiasing`


class Window(NamedTuple):
    inputs: int
    size: int
    stride: int
    before: int
    after: int
    dilation: int = 1
    ceil: bool = False

    @property
    def outputs(self) -> int:
        room = self.before + self.inputs + self.after - (self.size - 1) * self.dilation - 1
        count = room // self.stride + 1
        # As in Caffe, rounding up adds no window that would start after the input.
        starts_inside = count * self.stride < self.before + self.inputs
        return count + (self.ceil and room % self.stride > 0 and starts_inside)

    @property
    def entries(self) -> int:
        """In a table of all its cells."""
        return self.outputs * self.size

    def cells(self) -> list[range]:
        """Each output's positions, including those in the padding."""
        starts = (i * self.stride - self.before for i in range(self.outputs))
        return [range(start, start + self.size) for start in starts]

    def means(self, count_padding: bool) -> ops.Taps:
        taps = []
        for cells in self.cells():
            inside = range(max(cells.start, 0), min(cells.stop, self.inputs))
            padded = min(cells.stop, self.inputs + self.after) - cells.start
            taps.append(tuple((i, 1 / (padded if count_padding else len(inside))) for i in inside))
        return tuple(taps)


def read_window(
    section: Section, axis: str, inputs: int, size: int, padding: tuple[int, int], dilation: int = 1
) -> Window:
    """The section's keys for this axis replace `size` and `padding`."""
    stride = section.integer("stride", 1, 1, WINDOW_SIDE)
    stride = section.integer(f"stride_{axis}", stride, 1, WINDOW_SIDE)
    before, after = (
        section.integer(f"padding_{side}", usual, 0, WINDOW_SIDE)
        for side, usual in zip(SIDES[axis], padding, strict=True)
    )
    window = Window(inputs, size, stride, before, after, dilation, section.flag("ceil"))
    if window.outputs < 1:
        cause = f"the window is larger than its input, which is {inputs} across; use a larger image"
        raise section.error("size", cause)
    return window


def read_size(section: Section, axis: str, default: int = 1) -> int:
    size = section.integer("size", default, 1, WINDOW_SIDE)
    return section.integer(f"size_{axis}", size, 1, WINDOW_SIDE)


def unstrided(section: Section, windows: list[Window]) -> list[Window]:
    """With `antialiasing`, a layer leaves its stride to `blur`."""
    return [w._replace(stride=1) for w in windows] if section.flag("antialiasing") else windows


def blur(section: Section, net: Builder, x: Value, windows: list[Window]) -> Value:
    if not (kind := section.integer("antialiasing", 0)):
        return x
    weights, axes = BLURS.get(kind, BLURS[1]), []
    for inputs, window in zip(x.shape[1:], windows, strict=True):
        padding = len(weights) % 2
        blurring = Window(inputs, len(weights), window.stride, padding, padding)
        net.count_table(blurring.entries)
        cells = blurring.cells()
        if not cells:
            raise section.error("antialiasing", f"the {x.shape} map is too small to blur")
        pairs = (zip(positions, weights, strict=True) for positions in cells)
        axes.append(tuple(tuple((i, w) for i, w in row if 0 <= i < inputs) for row in pairs))
    return net.resample(x, *axes)


def picks(positions: list[int], inputs: int) -> ops.Taps:
    """Copies of these positions, and zero for those outside."""
    return tuple(((i, 1.0),) if 0 <= i < inputs else () for i in positions)
