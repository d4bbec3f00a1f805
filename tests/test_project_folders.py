"""A project's folder stands for its files, which change together or not at all."""

import shutil
from pathlib import Path

import pytest

import darkpy
from darkpy import zoo
from darkpy.cli.folders import with_project
from darkpy.formats import transactions
from darkpy.formats.project import find_project


@pytest.fixture
def pets(tmp_path):
    (tmp_path / "pets_runs/pets_run2").mkdir(parents=True)
    (tmp_path / "pets.data").write_text("pretrained = pets_start.weights\nbackup = pets_runs\n")
    for name in "pets.cfg", "other.cfg", "pets_start.weights":
        (tmp_path / name).touch()
    return tmp_path


def test_a_project_gives_its_best_weights_and_never_its_starting_ones(pets):
    with pytest.raises(darkpy.DarkpyError, match="no trained weights"):
        darkpy.load(pets)
    for name in "pets_run2/pets_best", "pets_last", "pets_final", "pets_best":
        (weights := pets / f"pets_runs/{name}.weights").touch()
        assert zoo.model_files(pets) == (pets / "pets.cfg", weights)


def test_a_models_folder_may_hold_a_data_file(tmp_path):
    for name in "net.cfg", "coco.data", "net_9000.weights":
        (tmp_path / name).touch()
    assert zoo.model_files(tmp_path) == (tmp_path / "net.cfg", tmp_path / "net_9000.weights")


def test_a_named_file_takes_the_place_of_the_projects(pets):
    given = with_project([str(pets), "mine.weights"], "cfg data weights")
    assert given == ["mine.weights", str(pets / "pets.cfg"), str(pets / "pets.data")]


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_commit_that_is_cut_short_is_finished_by_the_next_reader(pets, monkeypatch, steps):
    (pets / "a").write_text("old")
    replace, left = Path.replace, iter(range(steps + 1))

    def replace_until_killed(path, target):
        if next(left) == steps:
            raise KeyboardInterrupt
        replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_killed)
        with transactions.transaction(pets) as changes:
            changes.move(pets / "a", pets / "aside/a")
            changes.stage(pets / "a").write_text("new")
            changes.stage(pets / "b").write_text("b")
    moved = shutil.copytree(pets, pets / "pets_runs/copy", ignore=lambda *_: ["pets_runs"])
    assert find_project(moved) and not list(moved.glob(".*"))
    assert [(moved / name).read_text() for name in ("aside/a", "a", "b")] == ["old", "new", "b"]
