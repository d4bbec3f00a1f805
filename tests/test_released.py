"""Projects and checkpoints that earlier releases wrote still open, score the same and resume."""

import csv
import json
import shutil

import pytest
from helpers import ROOT, run_cli

import darkpy

RELEASED = ROOT / "tests/data/released"


@pytest.fixture(params=sorted(RELEASED.glob("*/*/")), ids=lambda path: path.parent.name)
def project(request, tmp_path):
    """The stem of its files, in a copy."""
    name = request.param.name
    return shutil.copytree(request.param, tmp_path / name) / name


def run_file(project, ending):
    return project.parent / f"{project.name}_runs" / f"{project.name}_{ending}"


def log_of(project):
    with run_file(project, "log.csv").open(newline="") as file:
        return list(csv.reader(file))[1:]


def command(name, project, *others):
    result = run_cli(name, project.with_suffix(".cfg"), project.with_suffix(".data"), *others)
    assert result.returncode == 0, result.stderr
    return result


def test_it_scores_what_its_own_log_says(project):
    weights = run_file(project, "final.weights")
    scores = json.loads(command("test", project, weights, "--json").stdout)
    assert scores["map50"] == pytest.approx(float(log_of(project)[-1][4]), abs=1e-6)
    assert darkpy.load(project.with_suffix(".cfg"), weights).names == (
        project.with_suffix(".names").read_text().split()
    )


def test_it_resumes_where_it_stopped(project):
    before = log_of(project)
    command("train", project, "--resume", "--max-batches", len(before) + 5)
    after = log_of(project)
    assert [row[:5] for row in after[: len(before)]] == before
    assert [int(row[0]) for row in after] == list(range(1, len(before) + 6))
    # Fresh weights, or Adam without its moments, would lose far more than this.
    losses = [float(row[2]) for row in after]
    assert max(losses[-5:]) < 1.5 * max(losses[-25:-5])
