"""Files and pickles of format 2 keep opening, and keep their answers."""

import gzip
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from fixtures import subjects
from fixtures.answers import answers, task_answers
from test_released import FIXTURES, WEIGHTS, assert_close

from posthocdir import load

FOLDER = FIXTURES / "format-2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def assert_answers(uq, name):
    x = pd.DataFrame(EXPECTED[name]["x"], columns=list("wxyz")) if name == "pipeline" else EXPECTED[name]["x"]
    assert_close((task_answers if getattr(uq, "task", None) else answers)(uq, x), EXPECTED[name]["answers"])


@pytest.mark.parametrize("name", [name for name in EXPECTED if "network" in EXPECTED[name]])
def test_a_file_gives_its_answers(name):
    assert_answers(load(FOLDER / f"{name}.safetensors", subjects.network(EXPECTED[name]["network"], WEIGHTS)), name)


@pytest.mark.parametrize("name", sorted(path.name.partition(".")[0] for path in FOLDER.glob("*.pickle.gz")))
def test_a_pickle_gives_its_answers(name):
    assert_answers(pickle.loads(gzip.decompress((FOLDER / f"{name}.pickle.gz").read_bytes())), name)


def test_a_monitor_goes_on_where_it_stopped():
    monitor, expected = load(FOLDER / "monitor.safetensors", subjects.network("mlp", WEIGHTS)), EXPECTED["monitor"]
    status = monitor.observe(np.array(expected["x"]))
    assert status.drifted == expected["drifted"] and status.accuracy == pytest.approx(expected["accuracy"], abs=2e-3)
