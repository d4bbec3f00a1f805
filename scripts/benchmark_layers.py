"""Check each of the less common layers against PyTorch, then time both. Needs the `peers` extra.

darkpy's times are of the layer's own steps, with its input already channels-last, as it is inside
a network. PyTorch gets the better of its two memory formats. Arguments choose layers by name.
"""

import functools
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from darkpy.backends import Optimiser
from darkpy.backends.cpu.inference import Inference
from darkpy.backends.cpu.training import Training
from darkpy.layers.storage import initial_arrays

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import reference
from helpers import copied, network_from, relative_error

THREADS = 2
# (images or sequences, channels, side, time steps)
MAPS = (4, 32, 20, 1), (8, 128, 56, 1)
SMALL_MAPS = (4, 16, 6, 1), (8, 128, 14, 1)
VIDEO = (2, 16, 10, 4), (2, 64, 26, 8)
TEXT = (8, 64, 1, 16), (32, 512, 1, 64)


def conv(x, p, name="", **options):
    return F.conv2d(x, p[name + "weights"], p[name + "biases"], **options)


def dense(x, p, name):
    return F.linear(x, p[name + "weights"].flatten(1), p[name + "biases"])


def local(x, p, _):
    patches = F.unfold(x, 3, padding=1).permute(2, 0, 1)
    y = patches @ p["weights"].view(len(patches), -1, patches.shape[2]).mT
    return y.permute(1, 2, 0).reshape(len(x), *p["mapbiases"].shape) + p["mapbiases"]


def blurred(x, p, _):
    taps = torch.tensor([0.25, 0.5, 0.25])
    kernel = torch.outer(taps, taps).expand(x.shape[1], 1, 3, 3)
    return F.conv2d(conv(x, p), kernel, stride=2, padding=1, groups=x.shape[1])


def xnor(x, p, _):
    def through(value, like):
        return like + (value - like).detach()

    w = p["weights"]
    signs = through(w.sign() * w.abs().mean((1, 2, 3), keepdim=True), w)
    return F.conv2d(through(x.sign(), F.hardtanh(x)), signs, p["biases"], padding=1)


def weighted_sum(x, p, _):
    a, b = p["mapweights"].softmax(0)[..., None] / (1 + 1e-4 / 2)
    return torch.addcmul(x * a, x, b)


def lookup(x, p, _):
    table, position = torch.tensor([0.0, 1, 3, 2, 5]), ((x + 1) * 2).clamp(0, 4)
    entry = position.detach().clamp(max=3).long()
    return torch.lerp(table[entry], table[entry + 1], position - entry)


def pyramid(pool):
    return lambda x, p, _: torch.cat([pool(x, bins).flatten(1) for bins in (1, 2, 4)], 1)


def in_depth(pool):
    return lambda x, p, _: pool(x.unflatten(1, (-1, 8)), 2).flatten(1, 2)


def dropblock(x, p, _):
    seeds = (torch.rand_like(x) < 0.2 / 9).float()
    kept = 1 - F.max_pool2d(seeds, 3, 1, 1)
    return x * (kept / kept.mean((1, 2, 3), keepdim=True))


def over_time(cell, fed, steps, state):
    outputs = []
    for step in fed.chunk(steps):
        state = cell(step, *state)
        outputs.append(state[0])
    return torch.cat(outputs)


def rnn(x, p, steps):
    block = functools.partial(conv, padding=1) if x.shape[2] > 1 else dense
    fed = block(x.squeeze((2, 3)), p, "input").tanh()
    start = [torch.zeros_like(fed.chunk(steps)[0])]
    states = over_time(lambda u, h: [u + block(h, p, "self").tanh()], fed, steps, start)
    return block(states, p, "output").tanh()


def gru(x, p, steps):
    def cell(fed, h):
        z, r = (fed[:, : 2 * h.shape[1]] + dense(h, p, "WzWr")).sigmoid().chunk(2, 1)
        return [torch.lerp((fed[:, 2 * h.shape[1] :] + dense(r * h, p, "Wh")).tanh(), h, z)]

    return over_time(
        cell, dense(x.flatten(1), p, "UzUrUh"), steps, [0 * x.flatten(1).chunk(steps)[0]]
    )


def lstm(x, p, steps):
    """PyTorch's own fused layer; `for_torch` has put the gates in its order."""
    arrays = [p[f"{s}f{s}i{s}o{s}g{role}"] for role in ("weights", "biases") for s in "UW"]
    x = x.view(steps, -1, x.shape[1])
    start = [torch.zeros_like(x[:1])] * 2
    return torch.lstm(x, start, arrays, True, 1, 0.0, torch.is_grad_enabled(), False, False)[0]


def conv_lstm(x, p, steps):
    def cell(fed, h, c):
        f, i, o, g = (fed + conv(h, p, "WfWiWoWg", padding=1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    start = [torch.zeros_like(x.chunk(steps)[0])] * 2
    return over_time(cell, conv(x, p, "UfUiUoUg", padding=1), steps, start)


def history(x, p, steps):
    count = len(x) // steps
    padded = torch.cat([torch.zeros_like(x[: 2 * count]), x])
    return torch.cat([padded[(2 - age) * count :][: len(x)] for age in range(3)], 1)


def scrambled(x, p, _):
    n, c, h, w = x.shape
    return (
        x.reshape(n, c // 4, h, 2, w, 2).permute(0, 3, 5, 1, 2, 4).reshape(n, 4 * c, h // 2, w // 2)
    )


def space_to_depth(x, p, _):
    n, c, h, w = x.shape
    y = x.reshape(n, c, h // 2, 2, w // 2, 2).permute(0, 3, 5, 1, 2, 4)
    return y.reshape(n, 4 * c, h // 2, w // 2)


def batch_norm(x, p, _):
    statistics = p["mean"].detach(), p["variance"].detach()
    return F.batch_norm(x, *statistics, p["scales"], p["biases"], torch.is_grad_enabled())


def within(x, p, _):
    return x * (1 + 0.5 * F.avg_pool2d(x * x, 5, 1, 2)) ** -0.75


CONV = "[conv] filters={c} activation=linear "
# name: (the layer, PyTorch's as a function of input, parameters and time steps, sizes)
LAYERS = {
    "deconvolutional": (
        "[deconv] filters={half} size=4 stride=2 padding=1 activation=linear",
        lambda x, p, _: F.conv_transpose2d(x, p["weights"], p["biases"], 2, 1), MAPS,
    ),
    "local": ("[local] filters={half} size=3 pad=1 activation=linear", local, SMALL_MAPS),
    "rectangular kernel": (
        CONV + "size_x=7 size_y=1 pad=1", lambda x, p, _: conv(x, p, padding=(0, 3)), MAPS,
    ),
    "pad_mode": (
        CONV + "size=3 pad=1 pad_mode=reflect",
        lambda x, p, _: conv(F.pad(x, [1] * 4, "reflect"), p), MAPS,
    ),
    "depth_multiplier": (
        "[conv] depth_multiplier=2 size=3 pad=1 activation=linear",
        lambda x, p, _: conv(x, p, padding=1, groups=x.shape[1]), MAPS,
    ),
    "antialiasing": (CONV + "stride=2 antialiasing=1", blurred, MAPS),
    "xnor": (CONV + "size=3 pad=1 xnor=1", xnor, MAPS),
    "batchnorm": ("[batchnorm]", batch_norm, MAPS),
    "normalization": (
        "[lrn] region=across alpha=.5", lambda x, p, _: F.local_response_norm(x, 5, 0.5), MAPS,
    ),
    "normalization within": ("[lrn] region=within alpha=.5", within, MAPS),
    "l2norm": ("[l2norm]", lambda x, p, _: F.normalize(x), MAPS),
    "logistic": ("[logistic]", lambda x, p, _: x.sigmoid(), MAPS),
    "spatial softmax": ("[softmax] spatial=1", lambda x, p, _: x.softmax(1), MAPS),
    "lookup": ("[lookup] table=0,1,3,2,5", lookup, MAPS),
    "reorg": ("[reorg] stride=2", scrambled, MAPS),
    "reorg3d": ("[reorg3d] stride=2", space_to_depth, MAPS),
    "depth_to_space": ("[depth_to_space] order=crd", lambda x, p, _: F.pixel_shuffle(x, 2), MAPS),
    "maxpool": (
        "[max] size_x=3 size_y=2 stride=2 padding=0 ceil=1",
        lambda x, p, _: F.max_pool2d(x, (2, 3), 2, ceil_mode=True), MAPS,
    ),
    "local_avgpool": (
        "[local_avg] size=3 stride=2 ceil=1",
        lambda x, p, _: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), MAPS,
    ),
    "3-D maxpool": ("[max] depth=8 stride=2", in_depth(F.max_pool3d), MAPS),
    "3-D local_avgpool": ("[local_avg] depth=8 stride=2", in_depth(F.avg_pool3d), MAPS),
    "maxpool_depth": (
        "[max] maxpool_depth=1 out_channels=16",
        lambda x, p, _: x.unflatten(1, (-1, 16)).amax(1), MAPS,
    ),
    "maxout": ("[maxout]", lambda x, p, _: x.unflatten(1, (-1, 2)).amax(2), MAPS),
    "spp": ("[spp]", pyramid(F.adaptive_max_pool2d), MAPS),
    "spp, average": ("[spp] pool=avg", pyramid(F.adaptive_avg_pool2d), MAPS),
    "resize": (
        "[resize] scale=1.5",
        lambda x, p, _: F.interpolate(x, None, 1.5, "bilinear", align_corners=True), MAPS,
    ),
    "sam": ("[sam] from=0", lambda x, p, _: x * x, MAPS),
    "implicit": (
        "[implicit] filters={c} [scale_channels] from=0", lambda x, p, _: x * p["mapweights"], MAPS,
    ),
    "weighted shortcut": (
        "[shortcut] from=0 weights_type=per_channel weights_normalization=softmax",
        weighted_sum, MAPS,
    ),
    "matmul": ("[matmul] layers=0,0,0 transpose_b=1", lambda x, p, _: x @ x.mT + x, MAPS),
    "dropblock": ("[dropout] dropblock=1 dropblock_size_abs=3", dropblock, MAPS),
    "history": ("[history] history_size=3", history, VIDEO),
    "rnn": ("[rnn] output={c} activation=tanh", rnn, TEXT),
    "gru": ("[gru] output={c} tanh=1", gru, TEXT),
    "lstm": ("[lstm] output={c}", lstm, TEXT),
    "crnn": ("[crnn] hidden={c} output={c} pad=1 activation=tanh", rnn, VIDEO),
    "conv_lstm": ("[conv_lstm] output={c} pad=1 state_constrain=0", conv_lstm, VIDEO),
}  # fmt: skip


def for_torch(name, arrays):
    tensors = {p.block + p.role: torch.tensor(a) for p, a in arrays.items() if p.layer}
    for key, tensor in tensors.items():
        if name == "lstm":
            f, i, o, g = tensor.squeeze().chunk(4)
            tensors[key] = torch.cat([i, f, g, o])
        tensors[key].requires_grad_()
    return tensors


def seconds(run):
    times, deadline = [], time.perf_counter() + 0.08
    while len(times) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return np.median(times[1:])


def own_seconds(program, end):
    """Less the first layer, which is there to turn the input and to take its gradient."""
    own = [index for index, step in enumerate(program.steps[:end]) if step.layer]
    program.run(0, end)
    call = seconds(lambda: program.run(0, 0))  # a network pays for this once, not for each layer
    return seconds(lambda: program.run(own[0], own[-1] + 1)) - call


def compare(name, images, channels, side, steps):
    """PyTorch's time over darkpy's: forward, and forward with backward."""
    text, function, _ = LAYERS[name]
    first = f"[conv] filters={channels} groups={channels} activation=linear "
    net = f"[net] width={side} height={side} channels={channels} time_steps={steps} "
    network = network_from(net + first + text.format(c=channels, half=channels // 2))
    arrays, graph = initial_arrays(network), network.graph
    for parameter in network.parameters:
        if parameter.role == "variance" or (parameter.layer, parameter.role) == (0, "weights"):
            arrays[parameter][:] = 1
    x = np.random.default_rng(0).standard_normal((images * steps, *graph.input.shape), np.float32)
    tensors, training_only = for_torch(name, arrays), name == "dropblock"

    if not training_only and channels <= 64:
        (exact,) = reference.forward(graph, arrays, x, time_steps=steps)
        with torch.no_grad():
            theirs = function(torch.tensor(x), tensors, steps).numpy().reshape(exact.shape)
        assert relative_error(theirs, exact) < 1e-4, name

    theirs = []
    for layout in torch.contiguous_format, torch.channels_last:
        given = torch.tensor(x).contiguous(memory_format=layout).requires_grad_()
        run = functools.partial(function, given, tensors, steps)
        wanted, upstream = [given, *tensors.values()], torch.ones_like(run())
        both = seconds(lambda: torch.autograd.grad(run(), wanted, upstream, allow_unused=True))  # noqa: B023
        with torch.no_grad():
            theirs.append((seconds(run), both))
    time.sleep(0.02)  # for its threads to stop spinning

    engine = Training(graph, copied(arrays), network.rates, Optimiser(1, 0, 0), THREADS)
    engine.resize(graph, len(x), steps)
    engine.program.lend(x)
    both = own_seconds(engine.program, len(engine.program.steps))
    if training_only:
        return np.min(theirs, 0) / (own_seconds(engine.program, engine.first_backward_step), both)
    # A second output keeps the first layer from being fused with the one that is timed.
    apart = graph._replace(outputs=[*graph.outputs, network.layers[0].output])
    runnable = Inference(apart, arrays, THREADS, "float32").plan(len(x), THREADS, steps)
    runnable.program.lend(x)
    return np.min(theirs, 0) / (own_seconds(runnable.program, runnable.end), both)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    print("| Layer | Small: forward | with backward | Large: forward | with backward |")
    print("|---" * 5 + "|")
    ratios = []
    for name in sys.argv[1:] or LAYERS:
        ratios.append(np.concatenate([compare(name, *size) for size in LAYERS[name][2]]))
        print(f"| {name} |", *(f"{ratio:.2f} |" for ratio in ratios[-1]), flush=True)
    print(f"\nGeometric mean {np.exp(np.log(ratios).mean()):.2f}x, least {np.min(ratios):.2f}x")
