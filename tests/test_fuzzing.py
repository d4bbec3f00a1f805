"""Every parser gives a sound result or a `DarkpyError`, whatever it is given."""

import contextlib
import re
import tempfile
from pathlib import Path

import exports
import numpy as np
import pytest
import reference
from checks import conv, net
from helpers import AWKWARD, copied, network_from, random_arrays
from hypothesis import given, settings
from hypothesis import strategies as st
from test_formats import CFG, WEIGHTS, labels_of
from test_layers import LAYERS, RECURRENT

import darkpy
from darkpy import DarkpyError, backends
from darkpy.formats.data import DataFile
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays
from darkpy.projects.readers.base import Choices
from darkpy.projects.sources import opened
from darkpy.training.schedule import Schedule
from darkpy.training.settings import read_settings
from darkpy.vision.images import SUFFIXES

TOKENS = [*b"= , - 0 1 7 99999999999 1e999 . [ \xff \0".split(), b"\n", b" ", b"\ngroups=2",
          b"\n[route]\nlayers=-1", b"\n[shortcut]\nfrom=0", b"\n[yolo]", b"\n[upsample]\n",
          b"\n[softmax]"]  # fmt: skip
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(TOKENS)), min_size=1, max_size=3
)


def mutated(original, edits, folder):
    raw = original.read_bytes()
    for place, cut, token in edits:
        at = int(place * len(raw))
        raw = raw[:at] + token + raw[at + cut :]
    (folder / original.name).write_bytes(raw)
    return folder / original.name


@settings(max_examples=400)
@given(EDITS)
def test_fuzzed_cfgs_run_or_are_refused(tmp_path, checked, edits):
    with contextlib.suppress(DarkpyError):
        network = Network.read(mutated(CFG, edits, tmp_path))
        if sum(node.output.shape.size for node in network.graph.nodes) < 1e6:
            shape = network.graph.input.shape
            outputs = darkpy.load(network.path).forward(np.ones((1, *shape), np.float32))
            assert [y.shape[1:] for y in outputs] == [
                value.shape for value in network.graph.outputs
            ]
        assert read_settings(network).batch > 0 and Schedule(network.options).base >= 0


@settings(max_examples=300)
@given(EDITS)
def test_fuzzed_labels_weights_and_data_files_are_sound_or_refused(tmp_path, edits):
    boxes = labels_of(mutated(AWKWARD / "labels/clean.txt", edits, tmp_path))[0].boxes
    assert ((boxes >= 0) & (boxes <= 1)).all()
    with contextlib.suppress(DarkpyError):
        arrays = load_arrays(Network.read(CFG), mutated(WEIGHTS, edits, tmp_path), True)
        assert all(np.isfinite(array).all() for array in arrays.values())
    with contextlib.suppress(DarkpyError):
        data = DataFile(mutated(AWKWARD / "dataset/obj.data", edits, tmp_path))
        assert data.backup().name is not None and data.integer("classes") != 0
        data.file("train")


MARKUP = [b"", *b'" [] {} null 1e999 NaN -1 true 0 : , < </name> & *a \xff 1e30 ""'.split()]


@pytest.mark.parametrize("write", exports.WRITERS)
def test_fuzzed_annotations_are_sound_or_refused(tmp_path, write):
    for split in "train", "val":
        write(tmp_path, split, "ab")
    texts = (path for path in tmp_path.rglob("*.*") if path.suffix.lower() not in SUFFIXES)
    files = {path: re.split(rb'("\w*"|[\w.]+)', path.read_bytes()) for path in sorted(texts)}

    @settings(max_examples=100)
    @given(st.sampled_from(list(files)), st.floats(0, 0.999), st.sampled_from(MARKUP))
    def check(path, place, token):
        words = files[path]
        at = int(place * len(words))
        path.write_bytes(b"".join([*words[:at], token, *words[at + 1 :]]))
        with contextlib.suppress(DarkpyError), opened([tmp_path], Choices(), False) as source:
            boxes = np.concatenate([sample.boxes for sample in source.samples])
            assert ((boxes[:, :4] >= 0) & (boxes[:, :4] <= 1)).all()
            assert ((boxes[:, 4] >= 0) & (boxes[:, 4] < len(source.names))).all()
        path.write_bytes(b"".join(words))

    check()


@settings(max_examples=100)
@given(EDITS)
def test_fuzzed_trees_are_sound_or_refused(edits):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DarkpyError):
        (tree := Path(folder, "t.tree")).write_text("a -1\nb -1\nc 0\nd 0\ne 2\n")
        mutated(tree, edits, tree.parent)
        parents = network_from(f"[net] inputs=5 [softmax] tree={tree}").tree.parents
        assert (parents < np.arange(5)).all()


@settings(max_examples=60)
@given(
    st.sampled_from([*LAYERS.values(), *RECURRENT.values()]),
    st.floats(0, 0.999),
    st.sampled_from(["0", "1", "2", "-1", "7", "300", "99999999"]),
)
def test_layers_with_any_numbers_run_right_or_are_refused(checked, layers, place, number):
    words = re.split(r"(?<==)(\d+)", layers)
    if len(words) > 1:
        words[1 + 2 * int(place * (len(words) // 2))] = number
    with contextlib.suppress(DarkpyError):
        network = network_from(net(12, 10) + conv(36, activation="tanh") + "".join(words))
        sizes = (node.flops + node.output.shape.size for node in network.graph.nodes)
        if sum(sizes) < 1e7 and "lrn" not in layers:  # its base may turn negative
            rng = np.random.default_rng(0)
            arrays, x = random_arrays(network, rng), rng.random((1, 3, 10, 12), np.float32)
            (ours,) = darkpy.Model(network, copied(arrays), None, backends.open(threads=2)).forward(
                x
            )
            (exact,) = reference.forward(network.graph, arrays, x)
            sound = np.isfinite(exact)  # a window may lie wholly in the padding
            np.testing.assert_allclose(ours[sound], exact[sound], 1e-3, 1e-3)
