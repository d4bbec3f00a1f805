"""The OpenVX backend, against the same arithmetic in Python's integers and fractions."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest
from helpers import ROOT, copied, network_from, random_arrays, relative_error, run_cli
from test_conformance import cases, open_case

import darkpy
from darkpy import backends
from darkpy.backends.openvx.calibration import Calibration
from darkpy.errors import DarkpyError
from darkpy.layers.storage import load_arrays
from darkpy.model import Model

PHOTO = ROOT / "data/astronaut.jpg"
NETWORK = """
[net] width=6 height=6 channels=3
[convolutional] filters=4 size=3 pad=1 activation=leaky
[convolutional] filters=4 groups=2 size=3 pad=1 activation=linear
[shortcut] from=-2 activation=relu
[maxpool] size=2 stride=2
[route] layers=-1,-1
[avgpool]
[connected] output=5 activation=linear
"""


class Device:
    """Maps are nested lists of integers, [channel][row][column]."""

    def __init__(self, bits, accumulator, rounding, overflow):
        self.bits, self.accumulator = bits, accumulator
        self.round = {"nearest": round, "zero": math.trunc}[rounding]  # `round` takes ties to even
        self.overflow, self.overflows = overflow, 0

    def confine(self, n, bits, overflow=None):
        half = 1 << bits - 1
        self.overflows += not -half <= n < half
        if (overflow or self.overflow) == "wrap":
            return (n + half) % (2 * half) - half
        return max(-half, min(n, half - 1))

    def load(self, array, position, bits=None):
        def one(value):
            n = round(Fraction(float(value)) * Fraction(2) ** position)
            return self.confine(n, bits or self.bits, "saturate")

        return np.vectorize(one, [object])(array)

    def store(self, exact, source, target):
        def one(n):
            return self.confine(self.round(n * Fraction(2) ** (target - source)), self.bits)

        return np.vectorize(one, [object])(exact)

    def convolve(self, x, weights, biases, groups=1):
        filters, channels, side, _ = weights.shape
        sums = np.empty((filters, *x.shape[1:]), object)
        for f, row, column in np.ndindex(sums.shape):
            total = biases[f]
            for c, i, j in np.ndindex(weights.shape[1:]):
                top, left = row + i - side // 2, column + j - side // 2
                if 0 <= top < x.shape[1] and 0 <= left < x.shape[2]:
                    total += (
                        x[f // (filters // groups) * channels + c, top, left] * weights[f, c, i, j]
                    )
            sums[f, row, column] = self.confine(total, self.accumulator)
        return sums

    def run(self, arrays, image, first, at, weights_at, biases_at):
        """`NETWORK`, with its input at position `first`, and layer n's results `at[n]`."""
        named = {(parameter.layer, parameter.role): array for parameter, array in arrays.items()}

        def weighted(layer, x, source, groups=1):
            weights, biases, position = named[layer, "weights"], named[layer, "biases"], weights_at
            if position is None:
                peak, greatest = Fraction(float(abs(weights).max())), 2 ** (self.bits - 1) - 1
                position = max(p for p in range(self.bits + 4) if peak * 2**p <= greatest)
            if biases_at is not None:
                biases = self.load(biases, biases_at) / 2**biases_at
            biases = self.load(biases, source + position, self.accumulator)
            sums = self.convolve(x, self.load(weights, position), biases, groups)
            return self.store(sums, source + position, at[layer])

        x = weighted(0, self.load(image, first), first)
        x = skipped = self.store(np.where(x > 0, x, x * Fraction(1, 10)), at[0], at[0])
        x = weighted(1, x, at[0], groups=2)
        x = self.store(x + skipped * Fraction(2) ** (at[1] - at[0]), at[1], at[2])
        x = self.store(np.maximum(x, 0).reshape(4, 3, 2, 3, 2).max((2, 4)), at[2], at[3])
        x = self.store(np.concatenate([x, x]), at[3], at[4])
        x = self.store(x.sum((1, 2), keepdims=True) * Fraction(1, 9), at[4], at[5])
        return weighted(6, x, at[5])


def engine_for(network, arrays, device, precision="auto"):
    return backends.open(device, precision=precision).inference(network.graph, copied(arrays))


@pytest.mark.parametrize("overflow", ["saturate", "wrap"])
@pytest.mark.parametrize("rounding", ["nearest", "zero"])
@pytest.mark.parametrize(
    ("bits", "accumulator", "first", "at", "weights_at", "biases_at", "overflows"),
    [
        (16, 32, 8, [8] * 7, 8, 8, False),  # Q7.8 throughout
        (16, 48, 13, [10, 9, 11, 9, 8, 12, 7], None, None, False),
        (16, 48, 13, [13] * 7, None, None, True),  # the maps overflow
        (16, 26, 10, [10] * 7, 14, None, True),  # the accumulator does
        (8, 32, 5, [3, 2, 1, 2, 0, 2, -1], None, None, False),
        (8, 16, 5, [5, 6, 4, 4, 3, 5, 4], 9, 6, True),
    ],
)
def test_it_is_exact(
    tmp_path, bits, accumulator, first, at, weights_at, biases_at, overflows, rounding, overflow
):
    rng, network = np.random.default_rng(bits + accumulator), network_from(NETWORK)
    arrays = random_arrays(network, rng)
    images = rng.uniform(-3, 3, (4, 3, 6, 6)).astype(np.float32)
    file = tmp_path / "a, b.json"
    layers = dict(enumerate(at))
    file.write_text(json.dumps({"format": 1, "bits": bits, "input": first, "layers": layers}))
    settings = {"position": first} if set(at) == {first} else {"positions": file}
    settings |= {"accumulator": accumulator, "weights": weights_at, "biases": biases_at}
    settings |= {"rounding": rounding, "overflow": overflow}
    name = ",".join(f"{key}={value}" for key, value in settings.items() if value is not None)
    engine = engine_for(network, arrays, f"openvx:{name}", f"int{bits}")
    device = Device(bits, accumulator, rounding, overflow)
    expected = [device.run(arrays, image, first, at, weights_at, biases_at) for image in images]
    assert (engine.forward(images)[0] * 2.0 ** at[-1]).tolist() == np.array(expected).tolist()
    assert bool(engine.overflowed) == bool(device.overflows) == overflows
    assert len(set(np.ravel(expected))) > 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("rounding=nearest", [0, 2, 2, -2, -2, 4]),
        ("rounding=zero", [0, 1, 2, -1, -2, 3]),
        ("weights=7", [1, 3, 5, -3, -5, 7]),
    ],
)
def test_ties(settings, expected):
    network = network_from("[net] width=6 height=1 channels=1 [convolutional] activation=linear")
    weight = 1 if "weights" in settings else 0.5  # 1 saturates to 127/128 at position 7
    arrays = {p: np.full(p.shape, weight * (p.role == "weights"), "f") for p in network.parameters}
    x = np.array([1, 3, 5, -3, -5, 7], np.float32).reshape(1, 1, 1, 6)
    engine = engine_for(network, arrays, f"openvx:position=0,{settings}", "int8")
    assert engine.forward(x)[0].ravel().tolist() == expected


@cases("forward")
def test_every_kind_of_layer_is_near_what_darknet_gives(case, tmp_path):
    folder, network, recorded = open_case(case)
    weights = folder / "net.weights"
    arrays = load_arrays(network, weights if weights.exists() else None)
    calibration, file = Calibration("int16"), tmp_path / "positions.json"
    calibration.inference(network.graph, copied(arrays)).forward(
        recorded["input"], network.time_steps
    )
    calibration.positions().write(file)
    engine = engine_for(network, arrays, f"openvx:positions={file}")
    (output,) = engine.forward(recorded["input"], network.time_steps)
    if "xnor" in case["case"]:  # an input that rounds to zero changes its sign
        assert np.mean(abs(output - recorded["output"]) < 0.002) > 0.9
    else:
        assert relative_error(output, recorded["output"]) < 0.002


def test_a_recurrent_network_goes_on_until_it_is_reset():
    model = darkpy.load(ROOT / "cfg/small-lstm.cfg", device="openvx:position=12")
    x = np.random.default_rng(0).random((4, *model.network.graph.input.shape), np.float32)
    (whole,) = model.forward(x, time_steps=4)
    assert not np.array_equal(model.forward(x, time_steps=4)[0], whole)
    model.reset()
    assert np.array_equal([model.forward(step[None], time_steps=1)[0][0] for step in x], whole)


def test_pool_indices_are_not_rounded():
    network = network_from(
        "[net] width=30 height=20 channels=2 [maxpool] size=3 stride=2 indices=1"
    )
    x = np.random.default_rng(0).integers(-9, 9, (2, 2, 20, 30)).astype(np.float32) / 4
    cpu, fixed = (
        Model(network, {}, None, backends.open(device, precision=precision)).pool_indices(x)[0]
        for device, precision in [("cpu", "float32"), ("openvx", "int8")]
    )
    assert np.array_equal(cpu, fixed) and fixed.max() > 500


def test_the_bundled_detector_with_positions_from_an_image(tmp_path):
    file, options = tmp_path / "positions.json", [PHOTO, "--size", 160]
    run_cli("positions", *options, "--out", file, check=True)
    result = run_cli("detect", *options, "--json", "--device", f"openvx:positions={file}")
    assert "overflows" not in result.stderr
    (found,) = json.loads(result.stdout)[0]["objects"]
    exact = darkpy.load(size=160, precision="float32").detect(PHOTO)
    assert found["confidence"] == pytest.approx(exact.confidence[0], abs=0.01)
    result = run_cli("detect", *options, "--json", "--device", "openvx:position=14")
    assert "Fixed point overflows in these layers: 0," in result.stderr


@pytest.mark.parametrize(
    ("device", "precision", "message"),
    [
        ("openvx", "float32", "int16 or int8"),
        ("openvx:rounding=up", "auto", "rounding is nearest or zero, not 'up'"),
        ("openvx:accumulator=64", "auto", "from 16 to 48"),
        ("openvx:position=1.5", "auto", "a whole number"),
        ("openvx:0", "auto", "no setting"),
        ("openvx:position=1,position=2", "auto", "given twice"),
        ("openvx:positions=absent.json", "auto", "no such file"),
    ],
)
def test_bad_settings_are_refused(device, precision, message):
    with pytest.raises(DarkpyError, match=message):
        darkpy.load(device=device, precision=precision)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 8}, "for 8 bits, not 16"),
        ({"format": 2}, "not a file of positions"),
        ({"layers": {"x": 1}}, "not a file of positions"),
        ({"layers": {"0": "8"}}, "a whole number"),
        ({"input": 99}, "a whole number"),
        ({}, "another network: the two differ at layer 1"),
    ],
)
def test_bad_positions_are_refused(tmp_path, change, message):
    file = tmp_path / "positions.json"
    file.write_text(json.dumps({"format": 1, "bits": 16, "input": 8, "layers": {"0": 8}} | change))
    with pytest.raises(DarkpyError, match=message):
        darkpy.load(device=f"openvx:positions={file}", precision="int16")


def test_nan_is_refused():
    model = darkpy.load(ROOT / "cfg/small-classifier.cfg", device="openvx")
    with pytest.raises(DarkpyError, match="NaN"):
        model.forward(np.full((1, *model.network.graph.input.shape), np.nan))
