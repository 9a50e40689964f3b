"""Files and pickles of format 3 keep opening, and keep every answer."""

import gzip
import json
import pickle

import pytest
from fixtures import subjects
from fixtures.make_format_3 import answers
from test_released import FIXTURES, WEIGHTS, assert_close

from posthocdir import load

FOLDER = FIXTURES / "format-3"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_gives_its_answers(name):
    uq = load(FOLDER / f"{name}.safetensors", subjects.network(EXPECTED[name]["network"], WEIGHTS))
    assert_close(answers(uq, EXPECTED[name]["x"]), EXPECTED[name]["answers"])


def test_a_pickle_gives_its_answers():
    uq = pickle.loads(gzip.decompress((FOLDER / "default.pickle.gz").read_bytes()))
    assert_close(answers(uq, EXPECTED["default"]["x"]), EXPECTED["default"]["answers"])
