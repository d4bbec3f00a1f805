"""`darkpy.to_torch`."""

import copy
import io

import numpy as np
import pytest
import reference
from checks import conv, net
from helpers import relative_error, torch_device
from test_export import files_for
from test_manual import blocks
from test_torch import NETWORKS

import darkpy
from darkpy.layers.storage import load_arrays

torch_device()
import torch  # noqa: E402


def images_for(model, count=4):
    return np.random.default_rng(0).random((count, *model.network.graph.input.shape), np.float32)


@pytest.mark.parametrize("name", NETWORKS)
def test_it_gives_what_forward_gives(tmp_path, name):
    files = files_for(tmp_path, NETWORKS[name])
    model, module = darkpy.load(*files, precision="float32"), darkpy.to_torch(*files)
    x = images_for(model)
    for _ in range(2):  # recurrent layers go on from where they were
        (found,) = module(torch.from_numpy(x))
        assert relative_error(found.detach().numpy(), model.forward(x)[0]) < 1e-4


def test_it_is_an_ordinary_module():
    module, model = darkpy.to_torch(size=96), darkpy.load(size=96, precision="float32")
    assert isinstance(module.conv0, torch.nn.Conv2d) and not module.training
    assert sum(p.numel() for p in module.parameters()) == sum(p.size for p in model.network.rates)
    saved = io.BytesIO()
    torch.save(module, saved)
    other = darkpy.to_torch(model.network.path, size=96)
    other.load_state_dict(module.state_dict())
    x = torch.from_numpy(images_for(model, 1))
    copies = (
        other,
        copy.deepcopy(module),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
        torch.export.export(module, (x,)).module(),
    )
    for one in copies:
        for ours, theirs in zip(one(x), model.forward(x.numpy()), strict=True):
            assert relative_error(ours.detach().numpy(), theirs) < 1e-4
    assert all(y.is_meta for y in module.to("meta")(x.to("meta")))
    with pytest.raises(darkpy.DarkpyError, match="size="):
        other(x[..., :64])


@pytest.mark.parametrize("last", ["[softmax] temperature=2", "[logistic]"])
def test_its_gradients_are_the_true_ones(tmp_path, last):
    files = files_for(tmp_path, net(4, 3) + conv(5, 3, "batch_normalize=1", "tanh") + last)
    model, module = darkpy.load(*files), darkpy.to_torch(*files).train()
    graph, arrays = model.network.graph, load_arrays(model.network, files[1])
    x, rng = images_for(model), np.random.default_rng(1)
    tensor = torch.tensor(x, requires_grad=True)
    (y,) = module(tensor)
    upstream, direction = rng.standard_normal(y.shape), rng.standard_normal(x.shape)
    y.backward(torch.tensor(upstream, dtype=torch.float32))
    ahead, behind = (
        reference.forward(graph, arrays, x + s * direction, True)[0] for s in (1e-6, -1e-6)
    )
    slope = ((ahead - behind) * upstream).sum() / 2e-6
    assert (tensor.grad.numpy() * direction).sum() == pytest.approx(slope, rel=1e-3)


def test_pjreddies_batch_norm_where_it_differs_most(tmp_path):
    """A new network's variances are zero."""
    cfg, _ = files_for(tmp_path, net(4, 3) + conv(5, 3, "batch_normalize=1"))
    model = darkpy.load(cfg, lineage="pjreddie", precision="float32")
    x = images_for(model)
    (found,) = darkpy.to_torch(cfg, lineage="pjreddie")(torch.from_numpy(x))
    assert relative_error(found.detach().numpy(), model.forward(x)[0]) < 1e-4


def test_the_manuals_example(capsys):
    exec(blocks("docs/gpus.md", "python")[0], {})
    assert capsys.readouterr().out.startswith("Conv2d(3, ")
