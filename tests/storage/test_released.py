"""The two promises: released programs keep working, and released files and pickles keep opening."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures import subjects
from fixtures.answers import answers, public_signatures
from safetensors import safe_open
from safetensors.torch import load_file

from posthocdir import load

FIXTURES = Path(subjects.__file__).parent
FOLDER = FIXTURES / "format-1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
FILES = [name for name in EXPECTED if name != "pipeline"]
WEIGHTS = load_file(FOLDER / "networks.safetensors")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def unpickled(name):
    return pickle.loads(gzip.decompress((FOLDER / f"{name}.pickle.gz").read_bytes()))


def assert_answers(uq, name, x=None):
    assert_close(answers(uq, EXPECTED[name]["x"] if x is None else x), EXPECTED[name]["answers"])


def assert_close(found, expected):
    assert found.keys() >= expected.keys()
    for key, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(found[key], values, rtol=3e-3, atol=2e-5, err_msg=key)
        else:
            assert found[key] == values, key


@pytest.mark.parametrize("name", FILES)
def test_a_released_file_gives_its_answers_and_keeps_them_when_saved_again(name, tmp_path):
    model = subjects.network(EXPECTED[name]["network"], WEIGHTS)
    uq = load(FOLDER / f"{name}.safetensors", model)
    assert_answers(uq, name)
    uq.save(tmp_path / "again")
    assert_answers(load(tmp_path / "again", model), name)


@pytest.mark.parametrize("name", [name for name in FILES if name != "compiled"])
def test_a_released_pickle_gives_its_answers_and_keeps_them_when_stored_again(name, tmp_path):
    uq = unpickled(name)
    assert_answers(uq, name)
    assert_answers(pickle.loads(pickle.dumps(uq)), name)
    uq.save(tmp_path / "again")
    assert_answers(load(tmp_path / "again", subjects.network(EXPECTED[name]["network"], WEIGHTS)), name)


def test_a_released_pipeline():
    table, pipeline = pd.DataFrame(EXPECTED["pipeline"]["x"], columns=list("wxyz")), unpickled("pipeline")
    assert_answers(pipeline, "pipeline", table)
    assert_answers(pickle.loads(pickle.dumps(pipeline)), "pipeline", table)


def test_a_released_pickle_of_a_module():
    outputs, expected = unpickled("module")(torch.tensor(EXPECTED["default"]["x"])), EXPECTED["default"]["answers"]
    np.testing.assert_allclose(outputs["score"], expected["score"], rtol=3e-3)
    assert outputs["is_ood"].tolist() == expected["is_ood"]


def test_released_pickles_of_results_and_settings():
    result, explanation, fidelity, info, score, report, unfitted = unpickled("results")
    np.testing.assert_allclose([result.score, explanation.score], [EXPECTED["default"]["answers"]["score"]] * 2, 1e-4)
    assert "5 rows" in repr(result) and "5 rows" in repr(explanation) and "same label" in repr(fidelity)
    assert info.n_classes == 3 and 0.5 < score.auroc <= 1
    assert "far" in json.dumps(report.to_dict())
    assert unfitted.get_params()["teacher__n_samples"] == 3


def test_the_files_cover_all_fifty_released_classes():
    def names(node):
        if isinstance(node, dict):
            yield from (node[key] for key in ("class", "estimator") if key in node)
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from names(child)

    found = set()
    for path in {*FIXTURES.glob("format-1-*.safetensors"), *FOLDER.glob("*.safetensors")}:
        with safe_open(path, "pt") as file:
            found |= set(names(json.loads((file.metadata() or {}).get("document", "{}"))))
    assert len(found) == 50


# Errors are found by `risk` since it exists. A call that leaves these out still runs, and keeps its guarantee.
NEW_DEFAULTS = {
    f"{name} KEYWORD_ONLY = 'total'": f"{name} KEYWORD_ONLY = 'risk'" for name in ("measure", "error_measure")
}


def test_released_signatures_still_hold():
    now = public_signatures()
    for name, released in json.loads((FIXTURES / "signatures.json").read_text(encoding="utf-8")).items():
        assert name in now, name
        if name == "posthocdir.Pipeline":  # its defaults are scikit-learn's, and change with it
            assert [p.split()[0] for p in now[name][: len(released)]] == [p.split()[0] for p in released]
        elif released is not None:
            released = [NEW_DEFAULTS.get(p, p) for p in released]
            positional = [p for p in released if "KEYWORD_ONLY" not in p and "VAR_KEYWORD" not in p]
            assert now[name][: len(positional)] == positional, name
            assert set(released) <= set(now[name]), name
            assert all(" = " in p or "VAR_" in p for p in set(now[name]) - set(released)), name
