"""The `activation=` key, [activation] and [lookup]."""

from darkpy.formats.cfg import Section
from darkpy.graph import ops
from darkpy.graph.graph import Value
from darkpy.layers.builder import Builder

_SLOPES = {"linear": 1.0, "relu": 0.0, "leaky": 0.1, "revleaky": 0.1, "relie": 0.01}
_CURVES = (
    "logistic loggy tanh ramp elu selu plse hardtan lhtan stair relu6 swish mish hard_mish gelu"
)

ACTIVATIONS: dict[str, ops.Activation | ops.ChannelNorm] = {
    **{name: ops.Activation("leaky", slope) for name, slope in _SLOPES.items()},
    **{name: ops.Activation(name) for name in _CURVES.split()},
    "normalize_channels": ops.ChannelNorm("rectified"),
    "normalize_channels_softmax": ops.ChannelNorm("exponential"),
    "normalize_channels_softmax_maxval": ops.ChannelNorm("shifted"),
}


def activate(section: Section, net: Builder, x: Value, default: str = "linear") -> Value:
    return apply_named(net, x, section.choice("activation", default, ACTIVATIONS))


def apply_named(net: Builder, x: Value, name: str) -> Value:
    return x if name == "linear" else net.emit(ACTIVATIONS[name], x)


def activation(section: Section, net: Builder) -> Value:
    return activate(section, net, net.previous(section))


def lookup(section: Section, net: Builder) -> Value:
    values = section.numbers("table", low=-1e30)
    low, high = section.number("low", -1, -1e30), section.number("high", 1, -1e30)
    if len(values) < 2 or not high - low > 1e-30:
        raise section.error("table", "needs two values or more, and a low= below high=")
    return net.emit(ops.Lookup(tuple(values), low, high), net.previous(section))
