"""A network's number of classes is changed, whatever feeds its heads."""

import numpy as np
import pytest
from helpers import ROOT, copied, network_from, random_arrays

import darkpy
from darkpy import backends
from darkpy.layers.network import Network
from darkpy.layers.retarget import with_classes, with_more_classes
from darkpy.layers.storage import initial_arrays

STEM = "[net] width=32 height=32 channels=3 [convolutional] filters=8 size=3 stride=4 pad=1 "
BRANCH = "[route] layers=0 [convolutional] filters={} size=1 activation=linear "
# Layer 2 makes boxes and objectness, and layer 4 classes.
SPLIT = STEM + BRANCH.format(5) + BRANCH.format(3)
SPLIT += "[route] layers=2,4 [yolo] classes=3 num=1 anchors=8,8"
# Two anchors share one class branch.
SHARED = STEM + BRANCH.format(5) * 2 + BRANCH.format(3)
SHARED += "[route] layers=2,6,4,6 [yolo] classes=3 num=2 anchors=8,8,16,16"
# The branches part in the middle of the classes.
UNALIGNED = STEM + BRANCH.format(6) + BRANCH.format(10)
UNALIGNED += "[route] layers=2,4 [yolo] classes=3 num=2 anchors=8,8,16,16"


def test_objectness_starts_low_behind_a_route():
    arrays = initial_arrays(network_from(SHARED))
    biases = {p.layer: array.tolist() for p, array in arrays.items() if p.role == "biases"}
    assert biases[2] == biases[4] == [0, 0, 0, 0, -4] and biases[6] == [0, 0, 0]


@pytest.mark.parametrize(
    ("text", "filters"), [(SPLIT, [8, 5, 2]), (SHARED, [8, 5, 5, 2]), (UNALIGNED, [8, 6, 8])]
)
def test_only_the_class_branch_is_resized(text, filters):
    layers = with_classes(network_from(text), 2).layers
    assert [x.output.shape.channels for x in layers if x.kind == "convolutional"] == filters


@pytest.mark.parametrize("cfg", [SPLIT, SHARED, "small-yolo", "small-yolov1"])
def test_added_classes_leave_the_old_outputs_as_they_were(cfg):
    old = network_from(cfg) if "[" in cfg else Network.read(ROOT / f"cfg/{cfg}.cfg")
    rng, new = np.random.default_rng(0), with_classes(old, old.classes + 2)
    arrays, x = random_arrays(old, rng), rng.random((1, *old.graph.input.shape), np.float32)
    grown = with_more_classes(old, copied(arrays), new)
    backend = backends.open(threads=1, precision="float32")
    (before,) = darkpy.Model(old, arrays, None, backend).forward(x)
    (after,) = darkpy.Model(new, grown, None, backend).forward(x)
    if cfg == "small-yolov1":  # each cell's classes, then everything else
        cells = old.heads[0].side ** 2
        classes, rest = np.split(after.ravel(), [cells * new.classes])
        kept = np.concatenate([classes.reshape(cells, -1)[:, :-2].ravel(), rest])
    else:
        kept = after.reshape(-1, 5 + new.classes, *after.shape[2:])[:, :-2].ravel()
    np.testing.assert_allclose(kept, before.ravel(), atol=1e-4 * abs(before).max())


def test_tiny_yolov3_has_the_masks_of_its_published_weights():
    heads = Network.read(ROOT / "cfg/yolov3-tiny.cfg").heads
    assert [head.mask.tolist() for head in heads] == [[3, 4, 5], [1, 2, 3]]
