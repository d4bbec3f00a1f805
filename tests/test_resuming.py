"""What may change between a run and its resume, and who may use a run's folder."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import DARKPY, run_cli
from test_training import interrupt_at, tiny_cfg

import darkpy
from darkpy import DarkpyError
from darkpy.layers.network import Network
from darkpy.layers.storage import load_arrays
from darkpy.training.shapes import write_shapes


@pytest.fixture
def data(tmp_path):
    return write_shapes(tmp_path / "data", train=8, valid=4)


def stop_at(iteration, *arguments, **options):
    with pytest.raises(KeyboardInterrupt):
        darkpy.train(*arguments, **options, report=interrupt_at(iteration))


def test_a_changed_valid_list_is_scored_afresh(data, tmp_path, caplog):
    cfg, valid = tiny_cfg(tmp_path, "adam=1 learning_rate=.02 flip=0"), data.parent / "valid.txt"
    honest = valid.read_text()
    shutil.copy(data.parent / "train.txt", valid)
    flattered = darkpy.train(cfg, data, out=tmp_path, max_batches=300).best_score
    assert "8 of the 8 images in the valid list are also in the train list" in caplog.text
    valid.write_text(honest)
    result = darkpy.train(cfg, data, out=tmp_path, max_batches=302, resume=True)
    assert result.best_score == darkpy.evaluate(cfg, data, result.best)["map50"] < flattered
    assert f"not {flattered:.3f}" in caplog.text


def test_an_edit_of_max_batches_holds(data, tmp_path):
    stop_at(2, tiny_cfg(tmp_path, "max_batches=4"), data, out=tmp_path)
    for length in 6, 8:  # before the run has ended, and after
        cfg = tiny_cfg(tmp_path, f"max_batches={length}")
        assert darkpy.train(cfg, data, out=tmp_path, resume=True).iterations == length


def test_a_length_from_the_command_line_outlasts_an_unchanged_cfg(data, tmp_path):
    stop_at(2, tiny_cfg(tmp_path), data, out=tmp_path, epochs=2.5)
    assert darkpy.train(tiny_cfg(tmp_path), data, out=tmp_path, resume=True).iterations == 5


def test_an_edit_of_freeze_holds(data, tmp_path):
    cfg = tiny_cfg(tmp_path)
    before = load_arrays(Network.read(cfg), darkpy.train(cfg, data, out=tmp_path, epochs=1).final)
    result = darkpy.train(tiny_cfg(tmp_path, "freeze=3"), data, out=tmp_path, epochs=2, resume=True)
    after = load_arrays(Network.read(cfg), result.final)
    assert {p.layer for p in before if not np.array_equal(before[p], after[p])} == {3}


def test_other_data_are_refused_but_moved_data_are_not(data, tmp_path):
    cfg = tiny_cfg(tmp_path)
    final = darkpy.train(cfg, data, out=tmp_path, max_batches=2).final
    before, again = final.read_bytes(), {"out": tmp_path, "max_batches": 4, "resume": True}
    other = write_shapes(tmp_path / "other", train=8, valid=4, seed=1)
    with pytest.raises(DarkpyError, match="a run on another data set"):
        darkpy.train(cfg, other, **again)
    other.with_suffix(".names").write_text("cat\ndog\nowl\n")
    with pytest.raises(DarkpyError, match=r"other classes \('disc' where there now is 'cat'"):
        darkpy.train(cfg, other, **again)
    assert final.read_bytes() == before
    moved = data.parent.rename(tmp_path / "moved") / data.name
    assert darkpy.train(cfg, moved, **again).iterations == 4


def test_a_second_run_is_refused_and_a_killed_one_leaves_no_lock(data, tmp_path):
    cfg = tiny_cfg(tmp_path)
    command = [*DARKPY, "train", cfg, data, "--out", tmp_path, "--max-batches", "1000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        try:
            next(line for line in first.stderr if line.startswith("iteration"))
            for resume in False, True:
                with pytest.raises(DarkpyError, match="another run of tiny is using this folder"):
                    darkpy.train(cfg, data, out=tmp_path, max_batches=1, resume=resume)
            assert not (tmp_path / "tiny_run1").exists()
            other = shutil.copy(cfg, tmp_path / "other.cfg")  # whose files have other names
            assert darkpy.train(other, data, out=tmp_path, max_batches=1).iterations == 1
        finally:
            first.kill()
    assert darkpy.train(cfg, data, out=tmp_path, max_batches=1).iterations == 1


def test_commands_may_replace_the_checkpoints_that_they_resume_from(data, tmp_path):
    words = "detector", "train", data, tmp_path / "tiny.cfg"
    tiny_cfg(tmp_path, "max_batches=2")
    run_cli(*words, "-map", "-show_imgs", cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("aug_*.jpg"))) == 48
    tiny_cfg(tmp_path, "max_batches=4")
    result = run_cli(*words, "backup/tiny_last.weights", "-map", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "\n 3: " in result.stdout and "\n 1: " not in result.stdout


def test_a_project_is_its_folder(data, tmp_path, monkeypatch):
    monkeypatch.chdir(write_shapes(tmp_path / "namesake", train=2, valid=2, seed=1).parent)
    project = data.parent
    tiny_cfg(project)
    assert "After 4 iterations" in run_cli("train", project, "--epochs", 2, check=True).stdout
    best = project / "backup/tiny_best.weights"
    scores = darkpy.evaluate(project)
    assert scores["images"] == 4
    monkeypatch.chdir(project)
    assert scores == darkpy.evaluate(project / "tiny.cfg", data, best)
    for words in [project], ["--model", project]:
        assert f"mAP@0.5 {scores['map50']:.2%}" in run_cli("test", *words, check=True).stdout
    earlier = load_arrays(Network.read(tiny_cfg(project, "learning_rate=0")), best)
    later = load_arrays(Network.read(project / "tiny.cfg"), darkpy.train(project, epochs=1).final)
    assert all(np.array_equal(earlier[p], later[p]) for p in earlier if p.role == "weights")
