"""The commands and code in the README and under docs/, run as they are printed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, run_cli
from PIL import Image

from darkpy.layers.network import ALIASES, LAYERS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


@pytest.fixture(autouse=True)
def beside_the_photo(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data", ignore=shutil.ignore_patterns("shapes"))
    monkeypatch.chdir(tmp_path)


def test_the_readmes_first_command_prints_what_it_shows():
    command, *shown = blocks("README.md", "console")[0].splitlines()
    result = run_cli(*command.split()[2:], check=True)
    assert (result.stderr + result.stdout).splitlines()[-len(shown) :] == shown


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md"])
def test_the_python_examples(page, capsys):
    exec(blocks(page, "python")[0], {})
    assert "person" in capsys.readouterr().out


def test_the_openvx_example(capsys):
    exec(blocks("docs/openvx.md", "python")[0], {})
    assert re.fullmatch(r"\[[-\d ]+\] set\(\)\n", capsys.readouterr().out)


def test_the_tutorial(shared):
    for folder in "Annotations", "ImageSets", "JPEGImages":
        shutil.copytree(shared / "data/bccd" / folder, Path("BCCD", folder))
    Path("new").mkdir()
    for photo in sorted(Path("BCCD/JPEGImages").iterdir())[:3]:
        Image.open(photo).rotate(180).save(Path("new", photo.name))
    text = "".join(blocks("docs/tutorial.md", "console")).replace("--epochs 10", "--epochs 1")
    sessions = [session.splitlines() for session in text.split("$ darkpy ")[1:]]
    for command, *shown in sessions:
        done = run_cli(*shlex.split(command), check=True)
        if command.startswith(("init", "check", "add")):  # the others depend on a longer training
            assert set(shown) <= set((done.stderr + done.stdout).splitlines())
    assert "Images: 3 found, 3 taken (3 train)." in done.stdout
    assert Path("cells/cells.names").read_text().split() == ["RBC", "WBC", "Platelets"]
    made = {path.name for path in Path().rglob("*")}
    assert {"samples.jpg", "cells_chart.png", "mistakes.html", "BloodImage_00007_boxes.jpg"} <= made


def test_links_lead_somewhere_and_every_layer_has_a_row():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page, link)
    rows = "".join(re.findall(r"^\|[^|]*", (ROOT / "docs/layers.md").read_text("utf-8"), re.M))
    assert {*LAYERS, *ALIASES} <= set(re.findall(r"`(\w+)`", rows.lower()))
