"""The router example and the benchmarks of deployment, on made-up stand-ins for their data."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from problems import blobs, mlp, trained
from scipy.special import softmax

from benchmarks.deployed import __main__ as command
from benchmarks.deployed import monitoring, pages, peers, selection


def write_router_inputs(folder):
    """Each of three intents has eight words of its own, and so has what is out of scope. The encoder is untrained."""
    from transformers import BertConfig, BertModel, BertTokenizer

    rng, words = np.random.default_rng(0), [f"w{number}" for number in range(32)]
    for part, rows in {"train": 150, "val": 150, "test": 800, "oos-test": 240}.items():
        kinds = np.full(rows, 3) if part == "oos-test" else np.arange(rows) % 3
        texts = [" ".join(rng.choice(words[8 * kind : 8 * kind + 8], rng.integers(4, 8))) for kind in kinds]
        table = pd.DataFrame({"text": texts, "label": np.array(["alarm", "music", "weather", "oos"])[kinds]})
        table.to_csv(folder / f"clinc150-{part}.csv", index=False)
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    BertTokenizer(vocab=vocabulary, model_max_length=16).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=16, **sizes)).save_pretrained(folder)


def test_the_router_is_certified_served_through_onnx_workers_monitored_and_updated(
    brief, tmp_path, monkeypatch, capsys
):
    write_router_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["intent_router.py", str(tmp_path), str(tmp_path)])
    with pytest.warns(UserWarning):  # the task is so easy that its rows look memorised
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / "intent_router.py"), run_name="__main__")
    printed = capsys.readouterr().out
    answered, wrong = map(float, re.search(r"mix it answers ([\d.]+)%, and ([\d.]+)%", printed).groups())
    assert (
        answered > 60 and wrong < 6 and re.search(r"-> (alarm|music|weather)\n", printed) and "-> a person" in printed
    )
    assert re.search(r"Usual traffic: .*no drift", printed) and re.search(r"scope: .*drifted since", printed)
    assert float(re.search(r"([\d.]+)% after", printed)[1]) > 90 and (tmp_path / "output/router-monitor.html").exists()


def test_the_peers_know_a_calibrated_models_accuracy_and_see_a_change():
    rng = np.random.default_rng(0)
    reference, harder = 2 * rng.normal(size=(4000, 3)), 1.5 * rng.normal(size=(4000, 3))
    y = (reference + rng.gumbel(size=reference.shape)).argmax(1)
    accuracy, truth = (reference.argmax(1) == y).mean(), softmax(harder, 1).max(1).mean()
    assert peers.cbpe(3 * reference, y)(3 * harder) == pytest.approx(truth, abs=0.015)  # though it is overconfident
    assert peers.atc(3 * reference, y)(3 * reference) == pytest.approx(accuracy, abs=0.001)
    assert peers.atc(reference, y)(harder) < accuracy - 0.05
    assert peers.ks_alarm(reference, np.r_[2 * rng.normal(size=(400, 3)), harder / 5], 0.01) == 600


def test_the_command_measures_goes_on_and_fills_the_tables(brief, tmp_path, monkeypatch):
    train, (x, y) = blobs(300), blobs(400)
    scenario = monitoring.Scenario(trained(mlp(8, 3), *train, 50), train, blobs(300), x[:200], [("1", (x / 4, y))])
    monkeypatch.setattr(command, "JOBS", {"monitoring/Gas sensors": lambda folder: monitoring.watch(scenario)})
    arguments = [str(tmp_path), "--output", str(tmp_path / "deployed.json")]
    command.main(arguments)
    monkeypatch.setattr(monitoring, "watch", None)
    command.main(arguments)
    change = json.loads((tmp_path / "deployed.json").read_bytes())["monitoring/Gas sensors"]["changes"]["1"]
    assert 0 < change["delays"]["Monitor"] < change["delays"]["KS"] == 200
    assert "| Gas sensors | 1 | 1 |" in pages.DEPLOYED_BLOCKS["monitor drift"](tmp_path)


def test_a_learning_curve_labels_the_rows_that_were_picked(monkeypatch):
    monkeypatch.setattr(selection, "STEPS", 2)
    (x, y), sizes = blobs(100), []

    def last(model, labelled, pool, n):
        sizes.append(len(labelled[1]))
        assert torch.equal(pool, x[10 : 110 - sizes[-1]])
        return torch.arange(len(pool) - n, len(pool))

    assert len(selection.curve(last, (x, y), blobs(30), 10, 0)) == 4 and sizes == [10, 20, 30]
