"""Character models, through the commands."""

import json

import pytest
from helpers import run_cli, write_cfg

import darkpy

CFG = "[net] inputs=256 batch=8 time_steps=12 adam=1 learning_rate=.03 decay=0 max_batches=150"
CFG += " [lstm] output=24 [conn] output=256 activation=linear [softmax]"
LINE = "abab\u00e9cabc\n"  # what follows a or b depends on what came before


def test_an_lstm_learns_a_line_and_writes_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = write_cfg(tmp_path / "c.cfg", CFG)
    (tmp_path / "t.txt").write_bytes((LINE * 500).replace("\n", "\r\n").encode("utf-16"))
    assert "nats/character" in run_cli("train", "t.txt", cfg, check=True).stderr
    weights = "backup/c_best.weights"
    assert json.loads(run_cli("test", cfg, "t.txt", weights, "--json").stdout)["nats"] < 0.05
    options = "--prompt", LINE, "--length", "22", "--temperature", "0"
    assert run_cli("generate", cfg, weights, *options, encoding="utf-8").stdout == LINE * 3 + "\n"


@pytest.mark.parametrize(
    ("cfg", "text", "message"),
    [
        (CFG, "short", "too short"),
        (CFG.replace("256", "100"), "z" * 99, "set inputs=256"),
        (CFG.replace("output=256", "output=9"), "z" * 99, "not a character model"),
    ],
)
def test_refusals(tmp_path, cfg, text, message):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(darkpy.DarkpyError, match=message):
        darkpy.train(write_cfg(tmp_path / "c.cfg", cfg), tmp_path / "t.txt", out=tmp_path)
