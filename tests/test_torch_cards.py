"""What can be known without a card: where tensors are, and what a recorded pass does."""

import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from checks import exact_backend
from click.testing import CliRunner
from helpers import AWKWARD, network_from, random_arrays, relative_error, torch_device
from test_torch import (
    NETWORKS,
    RUNS,
    SGD,
    assert_same_training,
    assert_states_carry,
    model_on,
)

import darkpy
from darkpy import backends
from darkpy.backends import Conditions
from darkpy.cli.darknet import detector
from darkpy.compat import darknet, dnn

torch_device()
import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from darkpy.backends.torch import cuda, queues  # noqa: E402
from darkpy.backends.torch.backend import TorchBackend  # noqa: E402

EVERYTHING = NETWORKS | {
    f"run {name}": f"[net] width=12 height=10 channels=3 {text}" for name, (text, _) in RUNS.items()
}


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class OnlyOnMeta(TorchDispatchMode):
    """A recorded pass may touch no tensor of the host's. Lone numbers are mere arguments."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        assert all(x.is_meta or not x.ndim for x in tensors_in(arguments, result)), function
        return result


@pytest.mark.parametrize("name", EVERYTHING)
def test_every_tensor_is_on_the_device(monkeypatch, name):
    """`meta` has no values, so this also fails if a pass reads one or has a size that varies."""
    warm_up, recorded = queues.Queue.record, []

    def record(queue, *works):
        warm_up(queue, *works)
        with OnlyOnMeta():
            recorded.extend(warm_up(queue, *works))
        return list(works)

    monkeypatch.setattr(queues.Queue, "record", record)
    monkeypatch.setattr(queues.Mirror, "download", lambda mirror: None)
    backend, network = backends.open("torch:meta"), network_from(EVERYTHING[name])
    x = np.zeros((4, *network.graph.input.shape), np.float32)
    model_on(backend, EVERYTHING[name]).forward(x)
    arrays = random_arrays(network, np.random.default_rng(0))
    engine = backend.training(network.graph, arrays, network.rates, SGD)
    engine.resize(network.graph, 4, network.time_steps, iteration=9)
    engine.forward(x, Conditions())
    engine.backward()
    with OnlyOnMeta():
        engine.update(0.1, iteration=9)
    assert len(recorded) == 3


class ReplayedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same kernels on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default
        result = function(*arguments, **(options or {}))
        if not function.is_view:
            self.calls.append((function, arguments, options or {}, tensors_in(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for function, arguments, options, places in self.calls:
            results = tensors_in(function(*arguments, **options))
            for place, result in zip(places, results, strict=True):
                if place.data_ptr() != result.data_ptr():
                    place.copy_(result)


@pytest.fixture
def pretended_card(monkeypatch):
    """`CudaQueue` on the CPU. The stand-ins for torch.cuda insist on the real signatures."""
    settings = []

    @contextlib.contextmanager
    def capture(graph, *_, **__):
        settings.append(torch.backends.cudnn.conv.fp32_precision)
        with graph:
            yield

    for name in "Stream", "current_stream", "graph_pool_handle", "synchronize":
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    idle = lambda *_: contextlib.nullcontext()  # noqa: E731
    for name, effect in {"device": idle, "stream": idle, "graph": capture}.items():
        stand_in = mock.create_autospec(getattr(torch.cuda, name), side_effect=effect)
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", ReplayedGraph)
    monkeypatch.setattr(cuda.CudaQueue, "host_tensor", queues.Queue.host_tensor)
    monkeypatch.setattr(TorchBackend, "new_queue", lambda b: cuda.CudaQueue(b.device, exact=True))
    before = torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.benchmark
    yield exact_backend("torch:cpu")
    assert set(settings) == {"ieee"}
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.benchmark) == before


@pytest.mark.parametrize("name", RUNS)
def test_recorded_training_matches_the_cpu_engine(pretended_card, name):
    assert_same_training(name, pretended_card)


@pytest.mark.parametrize("name", ["lstm", "history"])
def test_recording_leaves_recurrent_states_alone(pretended_card, name):
    assert_states_carry(name, pretended_card)


def test_recorded_inference_reads_each_new_input(pretended_card):
    ours, theirs = (
        model_on(b, NETWORKS["resize layer"]) for b in (pretended_card, exact_backend())
    )
    for x in np.random.default_rng(0).random((3, 7, 3, 10, 12), np.float32):
        assert relative_error(ours.forward(x)[0], theirs.forward(x)[0]) < 1e-4


@pytest.fixture
def four_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(
    ("name", "cards"),
    [("cuda", [0, 1, 2, 3, 0]), ("torch:cuda:2", [2] * 5), ("cuda:3,1", [3, 1, 3, 1, 3])],
)
def test_ranks_take_a_card_each(four_cards, name, cards):
    assert [backends.open(name, local_rank=rank).device.index for rank in range(5)] == cards


def test_one_process_says_that_it_takes_one_card(four_cards, caplog):
    assert backends.open("cuda:2,3").device.index == 2
    assert "mpiexec -n 2" in caplog.text
    with pytest.raises(darkpy.DarkpyError, match="no card 4; the cards are 0 to 3"):
        backends.open("cuda:4")


CFG, WEIGHTS = str(AWKWARD / "cfg/clean.cfg"), str(AWKWARD / "weights/clean.weights")


@pytest.mark.parametrize(
    ("flags", "device"),
    [
        ("", "auto"),
        ("-i 2", "cuda:2"),
        ("-gpus 1,3 -i 0", "cuda:1,3"),
        ("-i -1", "cpu"),
        ("-i 1 -nogpu", "cpu"),
        ("-i 7", "cpu"),
        ("--device mps -i 1", "mps"),
    ],
)
def test_darknets_flags_choose_the_card(four_cards, monkeypatch, caplog, flags, device):
    monkeypatch.setattr(detector, "load", mock.Mock(side_effect=SystemExit))
    CliRunner().invoke(detector.detect, [CFG, WEIGHTS, "photo.jpg", *flags.split()])
    assert detector.load.call_args.kwargs["device"] == device
    assert ("-i 7: running on the CPU, because there is no card" in caplog.text) == ("7" in flags)


def test_the_drop_ins_choose_the_card(four_cards, monkeypatch):
    def place(model):
        return model.backend.options.device, model.backend.options.precision

    net = dnn.readNetFromDarknet(*(Path(path).read_bytes() for path in (CFG, WEIGHTS)))
    for target, expected in [
        (dnn.DNN_TARGET_CUDA, ("cuda", "float32")),
        (dnn.DNN_TARGET_CUDA_FP16, ("cuda", "auto")),
        (dnn.DNN_TARGET_CPU, ("auto", "auto")),
    ]:
        net.setPreferableTarget(target)
        assert place(net.model) == expected
    monkeypatch.setitem(darknet._engine, "device", "auto")
    darknet.set_gpu(3)
    assert place(darknet.load_net(CFG, WEIGHTS, precision="float32").model) == ("cuda:3", "float32")


def test_without_a_card_opencvs_target_stays_on_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    net = dnn.readNet(CFG, WEIGHTS)
    model = net.model
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA)
    assert net.model is model and "finds no CUDA card" in caplog.text
