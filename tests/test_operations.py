"""Convolution by each algorithm, and the layers that every YOLO has."""

import numpy as np
import pytest
import reference
from checks import check, conv, net, trainer
from helpers import network_from, random_arrays, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

from darkpy.backends import Conditions
from darkpy.backends.cpu.convolution import costs, lower
from darkpy.backends.cpu.kernels.tilings import FIXED_POINT_TILINGS, TILINGS, matrices
from darkpy.errors import CfgError
from darkpy.layers.activations import ACTIVATIONS
from darkpy.layers.storage import initial_arrays

pytestmark = pytest.mark.usefixtures("checked")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(each_width, name):
    spread = "[upsample] stride=1 scale=3"  # past every bend
    check(
        net(7, 5) + conv(19, 1, activation="linear") + spread + f" [activation] activation={name}"
    )


LAYERS = {
    "batch norm": conv(17, more="batch_normalize=1", activation="mish"),
    "stride 2": conv(33, more="stride=2"),
    "stride 3, size 7": conv(5, 7, "stride=3"),
    "1x1 at stride 2": conv(15, 1, "stride=2"),
    "two strides": conv(6, more="stride_x=2 stride_y=1"),
    "even size": conv(4, 2) + conv(4, 4, "stride=2"),
    "no padding": "[convolutional] filters=9 size=3 activation=leaky",
    "wide padding": "[convolutional] filters=9 size=1 padding=3 activation=leaky",
    "dilation": conv(8, more="dilation=2") + conv(8, more="dilation=2 stride=2"),
    "groups": conv(12, more="groups=3") + conv(140, 1, "groups=2")
    + conv(4, 3, "groups=4 stride=2"),
    "depthwise": conv(18, more="groups=18") + conv(18, 5, "groups=18 stride=2 batch_normalize=1"),
    "depthwise, dilated": conv(18, 3, "groups=18 dilation=2") + conv(18, 2, "groups=18")
    + conv(18, 3, "groups=18 dilation=3 stride=2"),
    "expand and filter": conv(150, 1, activation="mish") + conv(150, 3, "groups=150 stride=2"),
    "depth multiplier": conv(36, more="groups=18"),
    "inverted residual": conv(40, 1) + conv(40, 3, "groups=40", "mish") + conv(18, 1)
    + "[shortcut] from=0",
    "many panels": conv(200, 1) + conv(65, 1),
    "connected": "[connected] output=70 batch_normalize=1 [connected] output=3 activation=linear",
    "maxpool": "[maxpool] size=2 stride=2 [maxpool] size=2 stride=1 [maxpool] size=3 stride=2",
    "maxpool, unpadded": "[maxpool] size=2 stride=2 padding=0",
    "pyramid": "[maxpool] size=5 [route] layers=0 [maxpool] size=13 [route] layers=-1,1,0",
    "fused pool": "[upsample]" + conv(20, activation="mish") + "[maxpool] size=2 stride=2",
    "avgpool": "[avgpool]",
    "upsample": "[upsample] stride=3 scale=.5" + conv(4) + "[upsample] stride=-3 scale=2",
    "routes": "[route] layers=0 groups=2 group_id=1" + conv(7)
    + "[route] layers=-1,1,0,-1 [route] layers=-1,2",
    "flat route": "[maxpool] size=2 stride=2 [route] layers=0,1 [connected] output=4",
    "shortcut": conv(18, activation="mish")
    + "[shortcut] from=0 activation=leaky [shortcut] from=0,1,-1",
    "shortcut, other shapes": conv(5)
    + "[shortcut] from=0 alpha=.5 beta=2 [upsample] [shortcut] from=0"
    + conv(30, more="stride=2") + "[shortcut] from=3",
    "scale channels": "[avgpool]" + conv(18, 1, activation="logistic") + "[scale_channels] from=0",
    "scale pixels": conv(1, activation="logistic") + "[scale_channels] from=0 scale_wh=1",
}  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
def test_layers(each_width, name):
    check(net(13, 11) + conv(18) + LAYERS[name], batch=3)


@pytest.mark.parametrize("width", [1, 5, 6, 7, 8, 9, 17])
def test_sizes_around_the_tile_at_each_vector_width(each_width, width):
    layers = [
        conv(filters, size) for filters, size in ((15, 3), (16, 1), (17, 1), (49, 1), (65, 1))
    ]
    check(net(width, 1) + "".join(layers) + conv(65, 3, "groups=65") + conv(3, 1), batch=1)


def test_crop_feeds_the_first_convolution(each_width):
    check(net(15, 12) + "[crop] crop_width=10 crop_height=7" + conv(5))


@pytest.mark.parametrize("tiling", TILINGS + FIXED_POINT_TILINGS, ids=repr)
def test_tilings_are_exact(tiling):
    rng, (samples, weights, output) = np.random.default_rng(0), matrices(tiling).values()
    x, taps = rng.standard_normal(samples.shape[1]), rng.standard_normal(3)
    if tiling.kind == "up":
        expected = np.correlate(np.stack([0 * x, x], 1).ravel(), taps)
    else:
        expected = np.correlate(x, taps)[:: tiling.input_step // tiling.size]
    np.testing.assert_allclose(output @ (weights @ taps * (samples @ x)), expected, atol=1e-9)


@pytest.fixture
def force_winograd(monkeypatch):
    def force(size, first):
        def blocking(kind, shape, channels, *_):
            tiling = next(
                t for t in TILINGS if t.kind == kind and (t.size == size or kind != "plain")
            )
            return costs.Blocking(0, tiling, (2, 2, 2), 2, channels if first else 32, first)

        monkeypatch.setattr(costs, "winograd", blocking)
        monkeypatch.setattr(costs, "winograd_gradient", lambda *a: blocking(*a)._replace(chunk=32))
        monkeypatch.setattr(lower, "direct_cycles", lambda *_: 1)

    return force


WINOGRAD = (
    conv(40) + conv(150, more="batch_normalize=1") + conv(40, activation="mish")
    + "[shortcut] from=0"
    + conv(20) + "[maxpool] size=2 stride=2" + conv(9, more="stride=2")
)  # fmt: skip


@pytest.mark.parametrize("weights_first", [False, True])
@pytest.mark.parametrize("size", [4, 5, 6])
def test_winograd(each_width, force_winograd, size, weights_first):
    force_winograd(size, weights_first)
    labels = check(net(22, 14) + WINOGRAD, batch=3)
    assert {f"winograd plain{size} weight gradient", "winograd down4", "winograd up4"} <= labels


def test_winograd_at_each_vector_width(each_width, force_winograd):
    force_winograd(4, False)
    assert "winograd plain4" in check(net(14, 10) + WINOGRAD)


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_a_network_large_enough_for_many_tasks(threads):
    # Pooling comes first: further in, rounding settles some of this many near ties the other way.
    layers = conv(8, 1) + "[maxpool] size=2 stride=2" + conv(24, more="stride=2 batch_normalize=1")
    layers += conv(24, 3, "groups=24") + conv(64, 1) + conv(96, more="batch_normalize=1")
    layers += "[upsample] stride=-2 scale=.25" + conv(600, 1) + conv(130, 1)
    labels = check(net(176, 112) + layers.replace("leaky", "mish"), batch=2, threads=threads)
    assert any(label.startswith("winograd") for label in labels)


@st.composite
def random_layers(draw):
    text = conv(draw(st.sampled_from([4, 12, 20])))
    for index in range(1, draw(st.integers(2, 7))):
        earlier = st.integers(0, index - 1)
        options = (
            f"stride={draw(st.sampled_from([1, 1, 2]))} batch_normalize={draw(st.integers(0, 1))}"
        )
        options += f" groups={draw(st.sampled_from([1, 1, 2, 4]))}"
        size, activation = draw(st.sampled_from([1, 3])), draw(st.sampled_from(["linear", "mish"]))
        choices = [
            conv(draw(st.sampled_from([4, 12, 20])), size, options, activation),
            f" [route] layers={draw(earlier)},{draw(earlier)} ",
            f" [route] layers={draw(earlier)} groups=2 group_id={draw(st.integers(0, 1))} ",
            f" [shortcut] from={draw(earlier)} ",
            " [maxpool] size=2 stride=2 ",
            " [upsample] ",
        ]
        longer = text + draw(st.sampled_from(choices))
        try:
            network_from(net(12, 8) + longer + conv(3))
        except CfgError:
            longer = text + conv(4, activation="mish")
        text = longer
    return text


@settings(max_examples=150)
@given(random_layers(), st.integers(1, 3))
def test_random_graphs(layers, threads):
    check(net(12, 8) + layers + conv(3), batch=3, threads=threads)


def test_dropout_scales_survivors_and_masks_their_gradient(each_width):
    network = network_from(
        net(40, 30) + conv(20, 1, activation="linear") + "[dropout] probability=.3"
    )
    rng = np.random.default_rng(0)
    arrays, x = random_arrays(network, rng), rng.random((2, 3, 30, 40), np.float32)
    whole = reference.forward(network.graph, arrays, x)[0].transpose(0, 2, 3, 1)
    engine, masks = trainer(network, arrays, 2), []
    for seed in 1, 2:
        engine.forward(x, Conditions(seed=seed))
        masks.append(engine.outputs[0] != 0)
    assert relative_error(engine.outputs[0], whole * masks[1] / 0.7) < 1e-5
    assert masks[1].mean() == pytest.approx(0.7, abs=0.01)
    assert (masks[0] & masks[1]).mean() == pytest.approx(0.49, abs=0.01)
    upstream = engine.deltas[0][:] = rng.standard_normal(whole.shape)
    engine.backward()
    biases = engine.parameter_deltas()[network.stored[0].parameter]
    assert relative_error(biases, (upstream * masks[1]).sum((0, 1, 2)) / 0.7) < 1e-4


def test_batch_statistics_survive_a_large_mean():
    network = network_from(net(64, 64, 1) + conv(1, 1, "batch_normalize=1", "linear"))
    x = 1000 + np.random.default_rng(0).standard_normal((2, 1, 64, 64), np.float32)
    arrays = initial_arrays(network)
    *_, variance, weights = (entry.parameter for entry in network.stored)
    arrays[weights][:] = 1
    engine = trainer(network, arrays, 2)
    engine.forward(x, Conditions(rolling_rate=0.1))
    assert engine.arrays()[variance][0] == pytest.approx(x.var(ddof=1, dtype=float), rel=1e-3)


@pytest.mark.parametrize(
    "after", ["", "[max] size=2 stride=2", "[shortcut] from=0", "[sam] from=0"]
)
def test_wide_groups_take_winograd(checked, after):
    layers = conv(72, 1, "", "tanh") + conv(72, 3, "groups=2", "tanh") + after
    assert any(label.startswith("winograd plain") for label in check(net(40, 36) + layers))
