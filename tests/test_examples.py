"""The examples that need no download, run as a user runs them."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed_by(name, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    plt.close("all")
    return capsys.readouterr().out


def test_digits(tmp_path, monkeypatch, capsys):
    printed = printed_by("digits.py", tmp_path, monkeypatch, capsys)
    softmax, ours = map(float, re.findall(r"(?:softmax entropy|posthocdir) +([\d.]+)", printed))
    assert ours > max(softmax, 0.95)
    assert plt.imread(tmp_path / "output" / "digits.png").std() > 0.1


def test_tabular_pipeline(tmp_path, monkeypatch, capsys):
    printed = printed_by("tabular_pipeline.py", tmp_path, monkeypatch, capsys)
    accuracy, familiar, *slips = map(float, re.findall(r"([\d.]+)%", printed))
    assert accuracy > 90 and familiar < 12 and len(slips) == 2 and min(slips) > 80
    assert "areas ten times too large" in (tmp_path / "output" / "tabular-report.html").read_text(encoding="utf-8")
