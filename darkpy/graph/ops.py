"""Operations. A backend gives each a forward and a backward; tests/reference.py defines them."""

import math
from typing import NamedTuple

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
    role: str  # "weights", "biases", "scales", "mean" or "variance"
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Arrays = dict[Parameter, Array]


class Activation(NamedTuple):
    name: str
    slope: float = 1.0  # of "leaky", which is max(slope * x, x)


LINEAR = Activation("leaky")


class Convolution(NamedTuple):
    """After fusion: pool(activation(convolution + bias) + second input)."""

    weights: Parameter  # [filters, channels / groups, height, width]
    bias: Parameter | None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # on each side
    dilation: int = 1
    groups: int = 1
    activation: Activation = LINEAR
    pooled: bool = False  # 2x2 max pooling at stride 2

    @property
    def depthwise(self) -> bool:
        """One filter for each channel, small enough for kernels that are unrolled over it."""
        filters, channels, *window = self.weights.shape
        return 1 < self.groups == filters and channels == 1 and max(*window, *self.stride) < 16


class BatchNorm(NamedTuple):
    scales: Parameter
    biases: Parameter
    mean: Parameter
    variance: Parameter
    old_denominator: bool = False  # inference divides by sqrt(v) + 1e-6, not sqrt(v + 1e-5)
    activation: Activation = LINEAR


class MaxPool(NamedTuple):
    size: int
    stride: Pair
    padding: int  # before the first row and column


class SumPool(NamedTuple):
    """Sums of blocks that tile the input, times `scale`."""

    block: Pair
    scale: float


class Upsample(NamedTuple):
    """Each value times `scale`, repeated over a block."""

    block: Pair
    scale: float


class Concat(NamedTuple):
    """Joins its inputs' channels."""


class Take(NamedTuple):
    """x[first_channel:, ::step, ::step], cut to the output's shape."""

    first_channel: int = 0
    step: int = 1


class Spread(NamedTuple):
    """The transpose of `Take`: zeros, with the input at [:, ::step, ::step]."""

    step: int = 1


class Flatten(NamedTuple):
    """The values in channel, row, column order, as the channels of one pixel."""


class Add(NamedTuple):
    """alpha * first input + beta * second input."""

    alpha: float = 1.0
    beta: float = 1.0


class Multiply(NamedTuple):
    """The first input times the second, which has one pixel or one channel."""


class Softmax(NamedTuple):
    """Over each of `groups` equal runs of channels.

    As in Darknet, backward hands the gradient on unchanged: the loss that follows is cross-entropy,
    and states its gradient with respect to this operation's input.
    """

    groups: int = 1
    temperature: float = 1.0


class ChannelNorm(NamedTuple):
    """f(x) / (1e-4 + the sum of f(x) over channels)."""

    kind: str  # f is "rectified": relu(x); "exponential": exp(x); "shifted": exp(x - max(x))


class Dropout(NamedTuple):
    probability: float


class Crop(NamedTuple):
    """A window of the network's input, as `vision.crop` draws it. It has no backward."""

    adjust: bool  # map [0, 1] to [-1, 1]


Operation = (
    Activation
    | Add
    | BatchNorm
    | ChannelNorm
    | Concat
    | Convolution
    | Crop
    | Dropout
    | Flatten
    | MaxPool
    | Multiply
    | Softmax
    | Spread
    | SumPool
    | Take
    | Upsample
)
