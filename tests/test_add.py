"""`darkpy add`: a project grows, and keeps what it had."""

import shutil

import numpy as np
import pytest
from exports import NAMES, PIXELS, put, voc, xml
from helpers import random_arrays, run_cli
from test_projects import CFG, contents, read_project

import darkpy
from darkpy.formats.project import open_project
from darkpy.layers.network import Network
from darkpy.layers.storage import save_arrays
from darkpy.projects import grow
from darkpy.training.checkpoints import RunFiles

BIRD = "<object><name>bird</name><bndbox><xmin>60</xmin><ymin>0</ymin><xmax>90</xmax>"
BIRD += "<ymax>30</ymax></bndbox></object></annotation>"


def pretend_trained(project):
    network = Network.read(project.cfg)
    save_arrays(network, project.best, random_arrays(network, np.random.default_rng(0)), 9)


def birds(root, stems, others=PIXELS):
    for stem in stems:
        put(root / f"{stem}.jpg")
        put(root / f"{stem}.xml", xml(others).replace("</annotation>", BIRD))
    return root


def visible(folder):
    return {path: raw for path, raw in contents(folder).items() if path.suffix != ".lock"}


@pytest.fixture
def pets(tmp_path):
    voc(tmp_path / "set", "train", "abc")
    voc(tmp_path / "set", "val", "ab")
    pretend_trained(darkpy.init(tmp_path / "set", tmp_path / "pets", CFG))
    return tmp_path / "pets"


def test_old_images_classes_and_outputs_stay_as_they_were(pets, tmp_path):
    model, (_, names, before) = darkpy.load(pets, precision="float32"), read_project(pets)
    done = run_cli("add", pets, birds(tmp_path / "more", "abcdefg"), check=True)
    assert "7 taken (6 train, 1 valid)" in done.stdout and "New classes: bird" in done.stdout
    _, grown_names, after = read_project(pets)
    assert grown_names == [*names, "bird"]
    for old, new in zip(before, after, strict=True):
        assert new.images[: len(old.images)] == old.images
        np.testing.assert_array_equal(new.truths[0], old.truths[0])
        np.testing.assert_allclose(new.truths[-1], [*old.truths[0], [0.375, 0.15, 0.15, 0.3, 2]])
    x = np.random.default_rng(0).random((1, 3, 128, 224), np.float32)
    (old,), (new,) = model.forward(x), darkpy.load(pets, precision="float32").forward(x)
    kept = new.reshape(-1, 8, *new.shape[2:])[:, :7].reshape(old.shape)
    np.testing.assert_allclose(kept, old, atol=1e-4 * abs(old).max())
    # Training starts from those weights however it is called, and the earlier run still loads.
    assert (pets / "pets_start.weights").read_bytes() == open_project(pets).weights().read_bytes()
    assert darkpy.load(pets / "pets_runs/pets_run1").names == names


def test_duplicates_keep_their_split_and_gain_only_new_classes(pets, tmp_path):
    before = visible(pets)
    assert darkpy.add(pets, tmp_path / "set").counts == {} and visible(pets) == before
    more = birds(tmp_path / "more", "x", [[0, 0, 20, 20, 0]])
    shutil.copy(tmp_path / "set/JPEGImages/vala.jpg", more / "x.jpg")
    for relabel, classes in (False, [1, 0, 2]), (True, [0, 1, 2]):
        assert darkpy.add(pets, more, relabel=relabel).counts == {}
        train, valid = read_project(pets)[2]
        assert len(train.images) == 3 and valid.truths[0][:, 4].tolist() == classes
    np.testing.assert_allclose(valid.truths[0][1], [0.05, 0.1, 0.1, 0.2, 1])


@pytest.mark.parametrize("step", ["relabel", "adapt_model", "write_data_file"])
def test_an_interrupted_add_changes_nothing(pets, tmp_path, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = visible(pets)
    monkeypatch.setattr(grow.Growth, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        darkpy.add(pets, birds(tmp_path / "more", "ab"))
    assert visible(pets) == before


def test_add_waits_for_no_training_run_and_guesses_no_numbering(pets, tmp_path):
    put(tmp_path / "more/a.jpg")
    put(tmp_path / "more/a.txt", "1 .5 .5 .2 .2")
    with pytest.raises(darkpy.DarkpyError, match="--names"):
        darkpy.add(pets, tmp_path / "more")
    running = RunFiles(pets / "pets_runs", "pets").locked()
    with running, pytest.raises(darkpy.DarkpyError, match="another run"):
        darkpy.add(pets, tmp_path / "more", names=pets / "pets.names")
    assert darkpy.add(pets, tmp_path / "more", names=pets / "pets.names").counts == {"train": 1}


def test_new_difficult_objects_get_a_list_that_covers_the_old_images_too(pets, tmp_path, caplog):
    for path in birds(tmp_path / "more/val", "ab", others=[]).glob("b.xml"):
        put(path, path.read_text().replace("</name>", "</name><difficult>1</difficult>"))
    darkpy.add(pets, tmp_path / "more")
    valid = read_project(pets)[2][1]
    assert [len(boxes) for boxes in valid.truths] == [2, 2, 1, 0]
    assert [len(boxes) for boxes in valid.ignored] == [0, 0, 0, 1]
    assert f"no labels of {NAMES[1]}, {NAMES[0]}" in caplog.text


def test_a_classifier_gains_a_class_whose_name_is_no_folders(tmp_path):
    for name in "cat/1", "cat/2", "dog/1", "dog/2":
        put(tmp_path / f"set/{name}.png", size=(9, 9))
    pretend_trained(darkpy.init(tmp_path / "set", tmp_path / "p"))
    for name in "ab":
        put(tmp_path / f"more/{name}.png", size=(9, 9))
    put(tmp_path / "more/labels.csv", "file,label\na.png,Dog\nb.png,fish/bird")
    darkpy.add(tmp_path / "p", tmp_path / "more")
    _, names, (train, _) = read_project(tmp_path / "p")
    assert names == ["cat", "dog", "fish/bird"] and train.truths[-2:] == [1, 2]
    assert darkpy.load(tmp_path / "p").names == names
