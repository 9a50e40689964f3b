"""The examples that need no download, run as a user runs them."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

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


def test_pixels(tmp_path, monkeypatch, capsys):
    printed = printed_by("pixels.py", tmp_path, monkeypatch, capsys)
    assert "with blots" in (tmp_path / "output" / "pixels-report.html").read_text(encoding="utf-8")
    assert float(re.search(r"pixels: ([\d.]+)", printed)[1]) > 0.8


def test_multilabel(tmp_path, monkeypatch, capsys):
    printed = printed_by("multilabel.py", tmp_path, monkeypatch, capsys)
    own, ours = map(float, re.findall(r"(?:model|posthocdir) ([\d.]+)", printed))
    held, familiar, inverted = map(float, re.findall(r"([\d.]+)%", printed))
    assert ours < own and 87 < held < 93 and familiar < 9 and inverted > 90


def test_heart(tmp_path, monkeypatch, capsys):
    """On a made-up table, in which disease shows less in women."""
    rng, rows = np.random.default_rng(0), 2400
    sick, sex = rng.integers(2, size=rows), rng.choice(["Male", "Female"], rows, p=[0.8, 0.2])
    table = {
        name: rng.normal(sick * np.where(sex == "Male", 1.2, 0.3)) for name in ("Age", "trestbps", "thalch", "oldpeak")
    }
    table |= {name: rng.choice(["a", "b"], rows) for name in ("dataset", "cp", "restecg", "slope", "thal")}
    pd.DataFrame(table | {"sex": sex, "HeartDisease": sick}).to_csv(tmp_path / "heart-disease.csv")
    monkeypatch.setattr("sys.argv", ["heart.py", str(tmp_path)])
    printed = printed_by("heart.py", tmp_path, monkeypatch, capsys)
    overall, _, certified = (int(a) / int(b) for a, b in re.findall(r"Missed (\d+) of (\d+) sick, female", printed))
    assert certified < min(0.25, overall) and "'sick': 'women'" in printed
    assert "women" in (tmp_path / "output" / "heart-report.html").read_text(encoding="utf-8")
