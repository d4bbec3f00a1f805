"""The scripts keep up with the code that they import."""

import runpy

import pytest
from helpers import ROOT


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/*.py")), ids=lambda path: path.stem)
def test_each_script_imports(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    try:
        assert runpy.run_path(script, run_name="imported")
    except ModuleNotFoundError as problem:
        if problem.name.partition(".")[0] == "darkpy":
            raise
        pytest.skip(f"needs {problem.name}")
