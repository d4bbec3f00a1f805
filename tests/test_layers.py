"""The less common layers, and darkpy's own."""

import numpy as np
import pytest
import reference
from checks import check, conv, net, trainer
from helpers import copied, network_from, random_arrays, relative_error

import darkpy
from darkpy import backends
from darkpy.backends import Conditions, Optimiser
from darkpy.backends.cpu.training import Training
from darkpy.layers.network import Network
from darkpy.layers.storage import initial_arrays, load_arrays, save_arrays

pytestmark = pytest.mark.usefixtures("checked")
SIDES = "padding_top=2 padding_bottom=0 padding_left=1 padding_right=3"
WEIGHTED = conv(36) + conv(20) + conv(36) + "[shortcut] from=0,1,2 weights_type="

LAYERS = {
    "rectangular": conv(5, 3, "size_x=5 size_y=2 stride_x=2 ceil=1")
    + conv(5, 1, "size_y=3 groups=5"),
    "sides": conv(36, 3, SIDES) + conv(36, 3, "groups=36 padding_bottom=9") + conv(4, 1),
    "reflect": conv(5, 5, "pad_mode=reflect stride=2 ceil=1"),
    "replicate": conv(5, 3, "pad_mode=replicate dilation=2"),
    "pad value": conv(5, 3, "pad_value=.7"),
    "multiplier": "[conv] depth_multiplier=3 size=3 stride=2 batch_normalize=1",
    "antialiasing": conv(5, 3, "stride=2 antialiasing=1") + "[max] stride=2 antialiasing=2",
    "shared": conv(36, 3, "batch_normalize=1")
    + conv(36, 3, "batch_normalize=1 share_index=1 stride=2"),
    "deconvolutional": "[deconv] filters=17 size=4 stride=2 padding=1 batch_normalize=1"
    " [deconv] filters=3 size=2 stride=3 [deconv] filters=1 size=3 pad=1",
    "deconvolutional, wide": "[deconv] filters=17 size=4 stride=2 padding=1",
    "local": "[local] filters=17 size=3 stride=2 pad=1 [local] filters=3 size=2",
    "implicit": "[implicit] filters=36 [scale_channels] from=0",
    "batchnorm": "[batchnorm] [activation] activation=mish [max] stride=2 [batchnorm]",
    "lrn": "[lrn] alpha=.1 kappa=9 [lrn] region=across size=4 alpha=2 [lrn] region=within alpha=3",
    "l2norm": "[l2norm]",
    "lookup": "[lookup] table=3,-1,.5,0,2 low=-.2 high=.9",
    "reorg": "[reorg] stride=2 [reorg] stride=3 reverse=1 [reorg] flatten=1 [reorg] extra=2",
    "reorg3d": "[reorg3d] stride=2 [route] layers=-1 groups=2 [depth_to_space] order=crd",
    "permute, accumulating": "[reorg] flatten=1 [reorg3d] [route] layers=0 [reorg] flatten=1"
    " [route] layers=-1,1,2",
    "pool sides": f"[max] size_x=4 size_y=3 stride_x=3 stride_y=2 ceil=1 {SIDES}",
    "sparse pool": "[max] size=2 stride=3 padding=0",
    "average": f"[local_avg] size=3 [local_avg] size=4 stride=3 ceil=1 count_padding=1 {SIDES}",
    "3-D": "[max] depth=6 size=3 stride=2 [local_avg] depth=3 size=2 stride_z=1",
    "maxout": "[maxout] groups=3 [max] maxpool_depth=1 out_channels=5",
    "softmax inside": "[softmax] spatial=1 noloss=1 groups=3" + conv(4),
    "warm softmax": "[softmax] noloss=1 temperature=.5 groups=2 [route] layers=-1,0 [conn]",
    "wide maxout": "[maxout] groups=18",
    "one maximum": "[max] maxpool_depth=1",
    "spp": "[spp] levels=4 [route] layers=0 [spp] pool=avg [route] layers=1,-1",
    "resize": "[resize] width=17 height=5 [resize] from=0 align_corners=0 [resize] scale=.5",
    "resize one pixel": "[avgpool] [resize] width=8 height=8 align_corners=0",
    "sam": conv(36, activation="logistic") + "[sam] from=0 [shortcut] from=0",
    "fused average": conv(20, activation="mish") + "[local_avg] size=2 stride=2",
    "weights per channel": WEIGHTED + "per_channel weights_normalization=relu",
    "weights per layer": WEIGHTED + "per_feature weights_normalization=softmax",
    "plain weights": WEIGHTED + "per_channel",
    "matmul": conv(36) + "[matmul] layers=0,1 transpose_b=1 [matmul] layers=-1,0,1",
    "matmul, few": conv(1) + "[matmul] layers=1,1 transpose_b=1 [matmul] layers=-1,1,1",
    "matmul, turned": "[matmul] layers=0,0 transpose_a=1 [matmul] layers=-1,0,0 transpose_a=1"
    " transpose_b=1 transpose_c=1",
}  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
def test_layers(each_width, name):
    check(net(12, 10) + conv(36, activation="tanh") + LAYERS[name], batch=3, threads=3)


RECURRENT = {
    "rnn": "[rnn] output=7 hidden=18 activation=tanh shortcut=1 batch_normalize=1",
    "gru": "[gru] output=17 batch_normalize=1 [gru] output=5 tanh=1 reset_after=1",
    "lstm": "[lstm] output=17 [lstm] output=5 batch_normalize=1",
    "crnn": "[crnn] output=4 hidden=12 pad=1 activation=mish batch_normalize=1",
    "conv_lstm": "[conv_lstm] output=6 pad=1 peephole=1 groups=2 state_constrain=1",
    "bottleneck": "[conv_lstm] output=9 pad=1 bottleneck=1 shortcut=1 activation=leaky",
    "history": "[history] history_size=3" + conv(3),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_gradients_through_time(each_width, name):
    check(net(6, 5) + "time_steps=4" + conv(4, activation="tanh") + RECURRENT[name], batch=20)


def model_of(text):
    network = network_from(text)
    arrays = random_arrays(network, np.random.default_rng(0))
    return darkpy.Model(network, copied(arrays), None, backends.open(threads=2)), arrays


@pytest.mark.parametrize("name", RECURRENT)
def test_state_carries_across_calls_until_reset(name):
    model, arrays = model_of(net(6, 5, 4) + "time_steps=6 " + RECURRENT[name])
    x = np.random.default_rng(0).random((12, 4, 5, 6), np.float32)
    (expected,) = reference.forward(model.network.graph, arrays, x, time_steps=6)
    for _ in range(2):
        parts = [model.forward(part, len(part) // 2)[0] for part in np.split(x, [2, 8])]
        assert relative_error(np.concatenate(parts), expected) < 1e-5
        model.reset()
    with pytest.raises(darkpy.DarkpyError, match="whole sequences of 6"):
        model.forward(x[:5])


@pytest.mark.parametrize(
    ("layers", "plan"),
    [
        (conv(8) + "[max] size=2 stride=2", "direct"),
        (conv(8, activation="mish") + "[max] size=3 stride=3 padding=0", "direct"),
        (conv(8) + "[local_avg] size=2 stride=2", "direct"),
        (conv(4) + "[shortcut] from=0", "direct"),
        (conv(4, activation="logistic") + "[sam] from=0", "direct"),
        ("[connected] output=9 activation=relu", "transpose direct"),  # it flattens first
    ],
)
def test_fused_layers_are_one_step(layers, plan):
    model, _ = model_of(net(12, 6) + conv(4) + layers)
    _, *lowered = model.engine.plan(1, 2).lowered
    assert [label for _, labels in lowered for label in labels] == plan.split()


def test_pool_indices(each_width):
    model, _ = model_of(net(9, 7, 20) + "[max] size=3 stride=2 indices=1")
    x = np.random.default_rng(0).integers(4, size=(2, 20, 7, 9)).astype(np.float32)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    i, j = np.divmod(windows.reshape(2, 20, 4, 5, 9).argmax(-1), 3)
    rows, columns = 2 * np.indices((4, 5)) - 1
    np.testing.assert_array_equal(model.pool_indices(x)[0], (rows + i) * 9 + columns + j)
    assert len(model.forward(x)) == 1


def test_spatial_softmax():
    model, _ = model_of(net(3, 2, 37) + "[softmax] spatial=1")
    x = np.random.default_rng(0).normal(0, 5, (2, 37, 2, 3))
    np.testing.assert_allclose(model.forward(x)[0], np.exp(x) / np.exp(x).sum(1)[:, None], 1e-4)


@pytest.mark.parametrize("groups", [1, 6])
def test_xnor_passes_gradients_straight_through(each_width, groups):
    """It trains as a plain layer would on the signs, and only inputs within 1 learn."""
    first = net(7, 5) + conv(6, activation="linear")
    binary, plain = (
        network_from(first + conv(6, 3, f"groups={groups} {k}")) for k in ("xnor=1", "")
    )
    rng = np.random.default_rng(0)
    arrays, x = random_arrays(binary, rng), rng.uniform(-2, 2, (2, 3, 5, 7)).astype(np.float32)
    bias, _, _, weights = binary.parameters
    engine = trainer(binary, arrays, 2)
    engine.forward(x, Conditions())
    upstream = engine.deltas[0][:] = rng.standard_normal(engine.deltas[0].shape)
    engine.backward()
    (hidden,) = reference.forward(
        binary.graph._replace(outputs=[binary.layers[0].output]), arrays, x
    )
    signs = np.sign(arrays[weights]) * abs(arrays[weights]).mean((1, 2, 3), keepdims=True)
    tail = plain.graph._replace(input=plain.layers[0].output, nodes=plain.graph.nodes[1:])

    def total(inputs, filters):
        (y,) = reference.forward(tail, arrays | {weights: filters}, inputs)
        return (y.transpose(0, 2, 3, 1) * upstream).sum()

    a, b = rng.standard_normal(6), rng.standard_normal(weights.shape)
    moved = total(np.sign(hidden) + 1e-7 * a[:, None, None] * (abs(hidden) < 1), signs + 1e-7 * b)
    deltas = engine.parameter_deltas()
    slope = (moved - total(np.sign(hidden), signs.astype(float))) / 1e-7
    assert deltas[bias] @ a + (deltas[weights] * b).sum() == pytest.approx(slope, rel=1e-3)


def test_dropblock_drops_one_growing_square_from_a_channel(each_width):
    layers = conv(200, 1, activation="logistic") + "[dropout] dropblock=1 dropblock_size_abs=6"
    network = network_from(net(16, 12) + layers + " probability=.15")
    rng = np.random.default_rng(0)
    arrays, x = random_arrays(network, rng), rng.random((2, 3, 12, 16), np.float32)
    whole = reference.forward(network.graph, arrays, x)[0].transpose(0, 2, 3, 1)
    engine = trainer(network, arrays, 2, threads=8)
    for spent, ramp in (0.85 * 0.55, 0.55), (1, 1):
        engine.forward(x, Conditions(seed=1, spent=spent))
        lost, side = engine.outputs[0] == 0, int(6 * ramp)
        assert set(lost.sum((1, 2)).flat) == {0, side * side}
        assert set(lost.any(1).sum(1).flat) == {0, side}
        chance = 1 - (1 - 0.15 * ramp / side**2) ** 192
        assert lost.any((1, 2)).mean() == pytest.approx(chance, abs=0.07)
        kept = 1 - lost.mean((1, 2, 3), keepdims=True)
        assert relative_error(engine.outputs[0], whole * ~lost / kept) < 1e-5


@pytest.mark.parametrize(
    ("keys", "cost", "delta"),
    [
        ("type=seg noobj=.5", 0.25 + 2, [0.5, -1]),
        ("type=wgan", -0.5 + 2, [1, -1]),
        ("smooth=.2 scale=2", 0.16 + 3.61, [0.8, -3.8]),
        ("thresh=2", 4.25, [0, -2]),
    ],
)
def test_costs(keys, cost, delta):
    found, output = np.zeros((1, 1, 1, 2), np.float32), np.float32([[[[0.5, 2]]]])
    loss = network_from(f"[net] inputs=2 [cost] {keys}").loss
    assert loss.loss(found, output, np.float32([[1, 0]])) == pytest.approx(cost)
    np.testing.assert_allclose(found.ravel(), delta, atol=1e-6)


@pytest.mark.parametrize("cost", ["l1", "smooth", "wgan"])
def test_only_cross_entropy_skips_the_softmaxs_derivative(cost):
    check(net(3, 2) + conv(4) + f"[softmax] noloss=1 [cost] type={cost}")


@pytest.mark.parametrize(
    "layer",
    [
        "[local_avgpool] size=3",
        "[maxpool] stride=2 antialiasing=1",
        "[conv] size=3 pad=1 pad_mode=reflect",
        "[local]",
        "[spp]",
        "[lrn] region=within",
        "[softmax] groups=1000000000",
        "[route] layers=0 [softmax] [batchnorm]",
    ],
)
@pytest.mark.parametrize(
    "start", [net(2_000_000_000, 1, 1) + "[empty]", net(2000, 9, 1) + "[upsample] stride=100 " * 3]
)
def test_an_enormous_map_is_refused_before_its_windows_are_listed(start, layer):
    with pytest.raises(darkpy.DarkpyError, match=r"net.cfg:\d+: .* check width, height"):
        network_from(f"{start} {layer}")


def test_training_keys():
    keys = (
        "stopbackward=1",
        "onlyforward=1",
        "stopbackward=2",
        "dont_update=1",
        "burnin_update=2",
        "clip=.1",
    )
    layers = "".join(f" [conn] output=4 {key}" for key in keys)
    network = network_from("[net] inputs=4 burn_in=2" + layers)
    start, rng = initial_arrays(network), np.random.default_rng(0)
    engine = Training(network.graph, copied(start), network.rates, Optimiser(1, 0, 0), 1)
    for iteration, moved in enumerate([{5}, {3, 5}, {2, 3, 5}, {2, 3, 4, 5}], 1):
        engine.resize(network.graph, 1, 1, iteration)
        engine.forward(rng.random((1, 4, 1, 1), np.float32), Conditions())
        engine.deltas[0][:] = 1
        engine.backward()
        engine.update(1, iteration)
        arrays = engine.arrays()
        assert {p.layer for p in arrays if (arrays[p] != start[p]).any()} == moved
    assert abs(arrays[network.parameters[-1]]).max() == np.float32(0.1)


def test_file_keys(tmp_path):
    text = "[net] width=2 height=2 channels=1 [conv] filters=3 {} [conv] filters=2 {}"
    saved, loaded = (
        network_from(text.format("", "dontsave=1")),
        network_from(text.format("", "dontload=1")),
    )
    arrays = random_arrays(saved, np.random.default_rng(0))
    save_arrays(saved, tmp_path / "w", arrays, 0)
    found = load_arrays(loaded, tmp_path / "w")
    assert {p.layer for p in arrays if np.array_equal(arrays[p], found[p])} == {0}
    wider = network_from("[net] width=2 height=2 channels=1 [conv] filters=5 numload=3")
    for ours, theirs in zip(wider.parameters, saved.parameters, strict=False):
        np.testing.assert_array_equal(load_arrays(wider, tmp_path / "w")[ours][:3], arrays[theirs])


@pytest.mark.parametrize("lineage", [None, "pjreddie"])
def test_weights_survive_a_round_trip(tmp_path, lineage):
    layers = (
        "[batchnorm] [deconv] [local] [conv_lstm] pad=1 peephole=1 [lstm] output=3 [gru] output=2"
    )
    network = network_from(net(3, 3) + layers + " batch_normalize=1", lineage)
    arrays = random_arrays(network, np.random.default_rng(0))
    save_arrays(network, tmp_path / "w", arrays, 0)
    for reader in network, Network(network.sections, None, None):
        np.testing.assert_equal(load_arrays(reader, tmp_path / "w"), arrays)


def test_embeddings_belong_to_their_boxes():
    head = conv(12, 1) + "[yolo] classes=1 num=2 anchors=1,1,2,2 embedding_layer=0"
    model, arrays = model_of(net(4, 3) + conv(10) + head)
    image = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
    graph = model.network.graph
    graph = graph._replace(outputs=[model.network.layers[0].output, *graph.outputs])
    features, raw = reference.forward(graph, arrays, image.transpose(2, 0, 1)[None] / 255)
    scores = reference.sigmoid(raw.reshape(2, 6, 12)[:, 4:]).prod(1).ravel()
    expected = features.reshape(2, 5, 12).mT.reshape(24, 5)[np.argsort(-scores)]
    np.testing.assert_allclose(model.detect(image, 0, 0).embeddings, expected, atol=1e-5)
