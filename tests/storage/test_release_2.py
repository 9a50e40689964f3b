"""Files and pickles of the second release keep opening, and keep every answer."""

import gzip
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures import subjects
from fixtures.answers import full_answers, status_answers
from test_released import FIXTURES, WEIGHTS, assert_close

from posthocdir import load

FOLDER = FIXTURES / "release-2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
ESTIMATORS = EXPECTED["estimators"]

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def unpickled(name):
    return pickle.loads(gzip.decompress((FOLDER / f"{name}.pickle.gz").read_bytes()))


def model_of(name):
    return subjects.network(ESTIMATORS[name]["network"], WEIGHTS)


def assert_answers(uq, name):
    assert_close(full_answers(uq, ESTIMATORS[name]["x"]), ESTIMATORS[name]["answers"])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_file_gives_its_answers_and_keeps_them_when_saved_again(name, tmp_path):
    uq = load(FOLDER / f"{name}.safetensors", model_of(name))
    assert_answers(uq, name)
    uq.save(tmp_path / "again")
    assert_answers(load(tmp_path / "again", model_of(name)), name)


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if (FOLDER / f"{name}.pickle.gz").exists()])
def test_a_pickle_gives_its_answers(name):
    assert_answers(unpickled(name), name)


def test_a_pipeline_gives_its_answers():
    expected = EXPECTED["pipeline"]
    for pipeline in (unpickled("pipeline"), load(FOLDER / "pipeline.safetensors", subjects.mlp)):
        assert_close(full_answers(pipeline, pd.DataFrame(expected["x"], columns=list("wxyz"))), expected["answers"])


@pytest.mark.parametrize("name", EXPECTED["monitors"])
def test_a_pickled_module_gives_its_answers(name):
    outputs, expected = unpickled(f"{name}-module")(torch.tensor(ESTIMATORS[name]["x"])), ESTIMATORS[name]["answers"]
    np.testing.assert_allclose(outputs["score"], expected["score"], rtol=3e-3)
    assert all(outputs[field].tolist() == expected[field] for field in ("is_ood", "in_set"))


@pytest.mark.parametrize("name", EXPECTED["monitors"])
def test_a_monitor_goes_on_where_it_stopped(name):
    expected = EXPECTED["monitors"][name]
    for monitor in (unpickled(f"{name}-monitor"), load(FOLDER / f"{name}-monitor.safetensors", model_of(name))):
        assert_close(status_answers(monitor.observe(np.array(expected["x"]))), expected["status"])


@pytest.mark.parametrize("name", EXPECTED["reports"])
def test_pickled_results_open_whole(name, tmp_path):
    status, page, result, report, *others = unpickled(f"{name}-results")
    assert status_answers(status) == EXPECTED["monitors"][name]["status"] and "rows" in repr(status)
    np.testing.assert_allclose(result.score, ESTIMATORS[name]["answers"]["score"], rtol=1e-4)
    assert len(result.to_frame()) == len(result) and "flagged" in repr(result)
    assert json.loads(json.dumps(report.to_dict())) == EXPECTED["reports"][name]
    for document in (page, report):
        document.save(tmp_path / "page.html")
        assert "</html>" in (tmp_path / "page.html").read_text(encoding="utf-8")
    if others:
        explanation, neighbours, fidelity = others
        assert explanation.parts["layers"].shape == (6,) and neighbours.indices.shape == (6, 2)
        assert "same label" in repr(fidelity)
