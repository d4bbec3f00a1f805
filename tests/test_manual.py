"""The commands and code in the README and under docs/, run as they are printed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, run_cli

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
    commands = re.findall(r"^\$ darkpy (.*)", "".join(blocks("docs/tutorial.md", "console")), re.M)
    assert [c.split()[0] for c in commands] == ["init", "check", "train", "test", "detect"]
    for command in commands:
        shorter = ["--max-batches", 30] * command.startswith("train")
        run_cli(*shlex.split(command), *shorter, check=True)
    made = {path.name for path in Path().rglob("*")}
    assert {"samples.jpg", "cells_chart.png", "curves.png", "BloodImage_00007_boxes.jpg"} <= made


def test_links_lead_somewhere_and_every_layer_has_a_row():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page, link)
    rows = "".join(re.findall(r"^\|[^|]*", (ROOT / "docs/layers.md").read_text("utf-8"), re.M))
    assert {*LAYERS, *ALIASES} <= set(re.findall(r"`(\w+)`", rows.lower()))
