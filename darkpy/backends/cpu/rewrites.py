"""The limits of the CPU's kernels, and the rewrites that bring a graph within them."""

from dataclasses import replace

from darkpy.graph import ops
from darkpy.graph.graph import Graph, Node, Value, applies
from darkpy.graph.ops import Shape

WIDEST_VECTOR = 16  # lanes
SHUFFLED_STRIDE = 16  # the most neighbouring channels that kernels part within their registers
LARGEST_UNROLLED = 15  # the side and stride of a window that depthwise kernels are unrolled over
LARGEST_REPEAT = 8  # of a channel, for a depth multiplier to run as a depthwise convolution


def runs_depthwise(op: ops.Convolution) -> bool:
    """Whether the depthwise kernels take it. Otherwise each group is a dense convolution."""
    return op.depthwise and max(*op.weights.shape[2:], *op.stride) <= LARGEST_UNROLLED


def adapted(graph: Graph) -> Graph:
    """The same function, in operations that suit the kernels. It comes before any fusion."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if applies(node, ops.Convolution):
            nodes += _repeat_channels(node)
        elif applies(node, ops.ChannelMax):
            nodes += _turn_wide_maximum(node) if node.op.adjacent else _narrow_in_stages(node)
        else:
            nodes.append(node)
    return graph._replace(nodes=nodes)


class _Replacement:
    """The nodes that stand in for one node."""

    def __init__(self, original: Node) -> None:
        self.original = original
        self.nodes: list[Node] = []

    def emit(self, op: ops.Operation, *inputs: Value, shape: Shape) -> Value:
        self.nodes.append(Node(op, inputs, Value(shape), self.original.layer))
        return self.nodes[-1].output

    def finish(self, op: ops.Operation, x: Value) -> list[Node]:
        return [*self.nodes, Node(op, (x,), self.original.output, self.original.layer)]


def _repeat_channels(node: Node[ops.Convolution]) -> list[Node]:
    """A few filters for each channel become one filter for each copy of the channel."""
    op, x = node.op, node.inputs[0]
    channels, height, width = x.shape
    filters = op.weights.shape[0]
    repeats = filters // channels
    if not (op.groups == channels > 1 and 1 < repeats <= LARGEST_REPEAT):
        return [node]
    new, shape = _Replacement(node), Shape(filters, height, width)
    copies = new.emit(ops.Concat(), *[x] * repeats, shape=shape)
    interleave = ops.Permute(view=(repeats, channels, height * width), order=(1, 0, 2))
    return new.finish(replace(op, groups=filters), new.emit(interleave, copies, shape=shape))


def _turn_wide_maximum(node: Node[ops.ChannelMax]) -> list[Node]:
    """With too many neighbours for the registers, pixels become channels and a pool does it."""
    members, x = node.op.members, node.inputs[0]
    if members <= SHUFFLED_STRIDE:
        return [node]
    pixels, outputs = x.shape.height * x.shape.width, node.output.shape.channels
    new = _Replacement(node)
    turn = ops.Permute(view=(x.shape.channels, pixels), order=(1, 0))
    turned = new.emit(turn, x, shape=Shape(pixels, outputs, members))
    maxima = new.emit(node.op.as_pool(), turned, shape=Shape(pixels, outputs, 1))
    return new.finish(ops.Permute(view=(pixels, outputs), order=(1, 0)), maxima)


def _narrow_in_stages(node: Node[ops.ChannelMax]) -> list[Node]:
    """Few outputs would leave most lanes idle, so a first stage reduces to one whole vector."""
    x, outputs = node.inputs[0], node.output.shape.channels
    if WIDEST_VECTOR % outputs or not outputs < WIDEST_VECTOR < x.shape.channels:
        return [node]
    new = _Replacement(node)

    def with_channels(count: int) -> Shape:
        return x.shape._replace(channels=count)

    if spare := -x.shape.channels % WIDEST_VECTOR:  # fill the last vector from the first
        filler = new.emit(ops.Take(WIDEST_VECTOR - spare), x, shape=with_channels(spare))
        x = new.emit(ops.Concat(), x, filler, shape=with_channels(x.shape.channels + spare))
    first_stage = ops.ChannelMax(x.shape.channels // WIDEST_VECTOR, adjacent=False)
    vector = new.emit(first_stage, x, shape=with_channels(WIDEST_VECTOR))
    return new.finish(ops.ChannelMax(WIDEST_VECTOR // outputs, adjacent=False), vector)
