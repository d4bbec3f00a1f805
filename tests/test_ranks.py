"""Training and testing under an MPI launcher."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import DARKPY, run_cli, write_cfg
from test_training import tiny_cfg

import darkpy

MPIEXEC = Path(sys.executable).with_name("mpiexec")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the mpich wheel has no launcher")


def launch(ranks, *arguments, **options):
    command = [MPIEXEC, "-n", str(ranks), *DARKPY, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, text=True, **pipes, **options)


def finished(ranks, *arguments):
    process = launch(ranks, *arguments)
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output


def assert_same_weights(*folders):
    ours, theirs = (np.fromfile(next(f.glob("*_final.weights")), np.float32)[5:] for f in folders)
    np.testing.assert_allclose(ours, theirs, 1e-3, 1e-5)


def test_two_ranks_give_one_processs_weights_and_scores(tmp_path, shapes):
    cfg = tiny_cfg(tmp_path, "batch=8 subdivisions=4")
    alone = darkpy.train(cfg, shapes, out=tmp_path / "one", max_batches=6, threads=1)
    printed = finished(2, "train", cfg, shapes, "--out", tmp_path / "two", "--max-batches", 6)
    assert printed.count("After 6 iterations") == 1
    assert_same_weights(tmp_path / "one", tmp_path / "two")
    scores = json.loads(finished(3, "test", cfg, shapes, alone.final, "--json"))
    assert scores["images"] == 20
    assert scores["best"] == pytest.approx(darkpy.evaluate(cfg, shapes, alone.final)["best"], 1e-4)


def test_statistics_inside_a_loop_and_more_subdivisions(tmp_path, device):
    (tmp_path / "t.txt").write_text("to be or not to be " * 50)
    layers = "[lstm] output=8 batch_normalize=1 [conn] output=128 activation=linear [softmax]"
    start = "[net] inputs=128 batch=8 time_steps=3 max_batches=4"
    cfg = write_cfg(tmp_path / "t.cfg", f"{start} subdivisions=2 {layers}")
    darkpy.train(cfg, tmp_path / "t.txt", out=tmp_path / "one", threads=1)
    write_cfg(cfg, f"{start} {layers}")
    engine = "--device", device, "--precision", "float32"
    finished(2, "train", cfg, tmp_path / "t.txt", "--out", tmp_path / "two", *engine)
    assert_same_weights(tmp_path / "one", tmp_path / "two")


def test_killing_a_rank_ends_all_and_the_run_resumes(tmp_path, shapes):
    arguments = "train", tiny_cfg(tmp_path), shapes, "--out", tmp_path
    process = launch(2, *arguments, "--max-batches", 10**6)
    next(line for line in process.stderr if "mAP" in line)
    family = psutil.Process(process.pid).children(recursive=True)
    next(p for p in family if p.environ().get("PMI_RANK") == "1").send_signal(signal.SIGKILL)
    process.communicate(timeout=30)
    _, alive = psutil.wait_procs(family, 0.5)
    assert process.returncode and all(p.status() == psutil.STATUS_ZOMBIE for p in alive)
    done = json.loads(str(np.load(tmp_path / "tiny_last.state")["position"]))["iteration"]
    printed = finished(2, *arguments, "--resume", "--max-batches", done + 2)
    assert done >= 120 and f"After {done + 2} iterations" in printed


def test_darknets_lines_are_printed_once(tmp_path, shapes):
    cfg = tiny_cfg(tmp_path, "max_batches=2")
    output, errors = launch(2, "detector", "train", shapes, cfg, "-map", cwd=tmp_path).communicate()
    assert errors.count("Saving weights") == errors.count("Mirroring") == 1
    assert output.count("name = disc") == 1


def test_a_fault_is_told_once_and_ends_all(tmp_path, shapes):
    (tmp_path / "file").touch()
    process = launch(2, "train", tiny_cfg(tmp_path), shapes, "--out", tmp_path / "file/x")
    assert process.communicate(timeout=60)[1].count("cannot write here") == 1
    assert process.returncode


def test_a_launcher_that_mpi_does_not_know_is_refused(tmp_path, shapes):
    environment = os.environ | {"SLURM_STEP_NUM_TASKS": "4"}
    result = run_cli("train", tiny_cfg(tmp_path), shapes, "--out", tmp_path, env=environment)
    assert "4 processes were started, but MPI sees 1" in result.stderr
