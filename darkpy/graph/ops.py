"""Operations. A backend gives each a forward and a backward; `reference` defines them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, dataclass_transform

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Pair = tuple[int, int]  # (along y, along x)


class Shape(NamedTuple):
    """Of one image's tensor."""

    channels: int
    height: int = 1
    width: int = 1

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channels}"


class Parameter(NamedTuple):
    """Names a stored array. The same layer at another input size has equal parameters."""

    layer: int
    role: str  # "weights", "biases", "scales", "mean", "variance", or the fixed "constant", "ones"
    shape: tuple[int, ...]
    block: str = ""  # tells apart the arrays of a layer that has several of one role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Arrays = dict[Parameter, Array]


class Rate(NamedTuple):
    """How one parameter is trained."""

    gain: float = 1.0  # multiplies the learning rate
    clip: float = math.inf  # bounds its values' size
    after: int = 0  # iterations for which it is left alone


@dataclass_transform(frozen_default=True)
class Operation:
    """Each subclass is a read-only dataclass. Two are equal if their kind and fields are.

    They share these methods, since generating them for each class adds 7 ms to every start.
    """

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    @property
    def parameters(self) -> list[Parameter]:
        return [field for field in vars(self).values() if isinstance(field, Parameter)]


class Activation(Operation):
    """f(gain * x + shift)."""

    name: str
    slope: float = 1.0  # of "leaky", which is max(slope * x, x); the exponent of "power"
    gain: float = 1.0
    shift: float = 0.0


LINEAR = Activation("leaky")


class Convolution(Operation):
    """After fusion: pool(activation(convolution + bias) + or * the second input)."""

    weights: Parameter  # [filters, channels / groups, height, width]
    bias: Parameter | None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # before the first row and column; the output's shape tells the rest
    dilation: int = 1
    groups: int = 1
    transposed: bool = False  # then the input has a channel for each filter; there is no bias
    binary: bool = False  # each filter is its signs times its mean size; gradients pass straight
    activation: Activation = LINEAR
    multiplies: bool = False
    pool: MaxPool | SumPool | None = None  # over squares that tile the map

    @property
    def depthwise(self) -> bool:
        """Whether it has one filter for each channel."""
        filters, channels_in_group = self.weights.shape[:2]
        return 1 < self.groups == filters and channels_in_group == 1


class BatchNorm(Operation):
    """activation(scales * (x - mean) / deviation + biases). Training uses the batch's moments."""

    scales: Parameter
    biases: Parameter
    mean: Parameter
    variance: Parameter
    old_denominator: bool = False  # inference divides by sqrt(v) + 1e-6, not sqrt(v + 1e-5)
    activation: Activation = LINEAR


class MaxPool(Operation):
    """The largest value in each window. Its gradient goes to the first of equal maxima."""

    size: Pair
    stride: Pair
    padding: Pair  # before the first row and column


class MaxIndex(Operation):
    """Given a pool's input and output: row * width + column of each first maximum. No backward."""

    pool: MaxPool


class ChannelMax(Operation):
    """Each output channel is the maximum of `members` neighbours, or of as many evenly spread."""

    members: int
    adjacent: bool

    def as_pool(self) -> MaxPool:
        """The same maxima, on a map whose rows hold the members."""
        return MaxPool(size=(1, self.members), stride=(1, self.members), padding=(0, 0))


class SumPool(Operation):
    """Sums of blocks that tile the input, times `scale`."""

    size: Pair
    scale: float


Taps = tuple[tuple[tuple[int, float], ...], ...]  # for each output, its (input, weight) pairs


class Resample(Operation):
    """Weighted sums along each axis: average pooling, interpolation, blurring and padding."""

    rows: Taps
    columns: Taps


class Upsample(Operation):
    """Each value times `scale`, repeated over a block."""

    size: Pair
    scale: float


class Concat(Operation):
    """Joins its inputs' channels."""


class Take(Operation):
    """x[first_channel:, ::step, ::step], cut to the output's shape."""

    first_channel: int = 0
    step: int = 1


class Spread(Operation):
    """The transpose of `Take`: zeros, with the input at [:, ::step, ::step]."""

    step: int = 1


class Flatten(Operation):
    """The values in channel, row, column order, as the channels of one pixel."""


class Permute(Operation):
    """x.reshape(view).transpose(order), reshaped to the output. It does not touch the batch."""

    view: tuple[int, ...]
    order: tuple[int, ...]

    def inverse(self) -> Permute:
        view = tuple(self.view[axis] for axis in self.order)
        return Permute(view, tuple(map(self.order.index, range(len(view)))))


class MatrixProduct(Operation):
    """Channel by channel, each a matrix of `height` rows."""

    transposed: tuple[bool, bool]  # whether each input holds its operands' transposes


class Lookup(Operation):
    """Straight lines between values that are evenly spaced from `low` to `high`; flat beyond."""

    values: tuple[float, ...]
    low: float
    high: float


class Learned(Operation):
    """A parameter [channels, height, width], the same for every image. It has no input."""

    values: Parameter


class Detach(Operation):
    """A copy through which no gradient passes."""


class Delay(Operation):
    """What its `Carry` was given one time step ago. It has no input.

    The nodes from here to there run once for each time step; a batch is [time steps, sequences].
    """

    name: str  # within its layer


class Carry(Operation):
    """Hands its input on to the `Delay` of the same name. Its output is not for reading."""

    name: str


class Add(Operation):
    """alpha * first input + beta * second input."""

    alpha: float = 1.0
    beta: float = 1.0


class Multiply(Operation):
    """The first input times the second, which may have one pixel or one channel; plus any third."""


class Softmax(Operation):
    """Over each run of channels from one edge to the next.

    If it `feeds_loss`, backward hands the gradient on unchanged, as in Darknet: cross-entropy
    states its gradient with respect to this operation's input.
    """

    edges: tuple[int, ...]
    temperature: float = 1.0
    feeds_loss: bool = False


class ChannelNorm(Operation):
    """f(x) / (1e-4 + the sum of f(x) over channels); or, if "euclidean", x over its length."""

    kind: str  # f is "rectified": relu(x); "exponential": exp(x); "shifted": exp(x - max(x))


class Dropout(Operation):
    """In training, sets random values to zero and scales up the rest. At inference, nothing."""

    probability: float
    block: int = 0  # if set, a channel loses one square, whose side grows to this during a run


class Crop(Operation):
    """A window of the network's input, as `vision.crop` draws it. It has no backward."""

    adjust: bool  # map [0, 1] to [-1, 1]
