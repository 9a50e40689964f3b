"""Whoever edits a file can compute a new checksum, so `load` checks what a document declares.

For a longer run of the fuzzer, call ``python tests/storage/test_edited_files.py MUTATIONS_PER_FILE``.
"""

import copy
import io
import json
import random
import signal
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pytest
import skops.io
import torch
from fixtures import subjects
from scipy import sparse
from sklearn.cluster import FeatureAgglomeration
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from test_released import FIXTURES, WEIGHTS

from posthocdir import load
from posthocdir.storage import transformers
from posthocdir.storage.archive import read_archive, write_archive
from posthocdir.storage.migrations import migrated

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

SPARE_MEMORY, SECONDS = 2**29, 20  # caps on one load, far over what any needs
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    7,
    12_000,
    10**6,
    10**9,
    10**30,
    0.5,
    float("nan"),
    "",
    "x",
    "<U99999999",
    [],
    {},
    [10**9],
]


def opened(name):
    """A released file as an up-to-date document, its tensors, and its model."""
    document, tensors, version = read_archive(path := FIXTURES / f"{name}.safetensors")
    if version == 1 and path.parent == FIXTURES or "pipeline" in name or "factory" in name:
        return migrated(document, version), tensors, subjects.mlp
    expected = json.loads((path.parent / "expected.json").read_text(encoding="utf-8"))
    kind = expected.get("estimators", expected)[path.stem.removesuffix("-monitor")].get("network", "mlp")
    return migrated(document, version), tensors, subjects.network(kind, WEIGHTS)


def first(document, name):
    return [part["class"] for part in document["parts"]].index(name)


def fields(document, name):
    return document["parts"][first(document, name)]["fields"]


@contextmanager
def capped():
    """On Linux, an allocation past the cap fails. A load that outlasts the other cap is interrupted."""
    limits, pages = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm")
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("load did not end"))
    if pages.exists():
        used = int(pages.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def shared_many_times(document):
    start = len(document["parts"])
    for level in range(40):
        inner = [{"part": start + level - 1}] * 2 if level else []
        document["parts"].append({"class": "members", "fields": {"networks": inner}, "weights": {}})
    fields(document, "predictor")["method"] = {"part": start + 39}


BUILT_IN, FLOW, PIPELINE = "format-1-built-in", "release-2/flow", "release-2/pipeline"
EDITS = {
    "width": (BUILT_IN, lambda d: fields(d, "table-network").update(width=12_000), "larger layers"),
    "smaller width": (BUILT_IN, lambda d: fields(d, "table-network").update(width=12), "do not fit"),
    "flow's width": (FLOW, lambda d: fields(d, "simplex-flow").update(width=10**8), "larger layers"),
    "couplings": (FLOW, lambda d: fields(d, "simplex-flow").update(n_couplings=10**9, width=1), "larger layers"),
    "factory's inputs": (PIPELINE, lambda d: fields(d, "network").update(input_shape=[10**8]), "larger layers"),
    "inputs": (FLOW, lambda d: fields(d, "network").update(input_shape=[10**5] * 2), "inputs shaped"),
    "fewer inputs": (FLOW, lambda d: fields(d, "network").update(input_shape=[10**7]), "damaged"),
    "classes": (FLOW, lambda d: fields(d, "predictor")["classes"]["array"].append(3), "names 4 classes"),
    "dtype": (FLOW, lambda d: fields(d, "predictor")["classes"].update(dtype="<U99999999"), "arrays declare"),
    "cache": (PIPELINE, lambda d: d["root"]["settings"].update(memory="cache"), "memory="),
    "method": (FLOW, lambda d: d["root"]["state"].update(predict=1), "has no 'predict'"),
    "field": (FLOW, lambda d: fields(d, "predictor").update(_modules=None), "cannot have"),
    "type": (FLOW, lambda d: fields(d, "predictor").update(threshold="high"), "threshold='high'"),
    "loop": ("format-2/dropout", lambda d: fields(d, "thinned").update(n_samples=10**9), "n_samples="),
    "cycle": (FLOW, lambda d: fields(d, "predictor").update(method={"part": first(d, "predictor")}), "holds itself"),
    "sharing": (FLOW, shared_many_times, "100,000 others"),
    "window": ("format-2/monitor", lambda d: d["root"]["settings"].update(window=10**9), "over the limit"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_refused_by_name(name, tmp_path):
    file, edit, message = EDITS[name]
    document, tensors, model = opened(file)
    edit(document)
    write_archive(tmp_path / "edited", document, tensors)
    with pytest.raises(ValueError, match=message), capped():
        load(tmp_path / "edited", model)


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def changed(step, **attributes):
    vars(step).update(attributes)
    return step


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (FeatureAgglomeration(memory="cache"), "memory="),
        (FunctionTransformer(kw_args={"hidden": np.array([FeatureAgglomeration(memory="cache")])}), "memory="),
        (TfidfVectorizer(input="filename"), "input='filename'"),
        (changed(CountVectorizer(), vocabulary_={"word": 10**6}), "vocabulary"),
        (changed(OneHotEncoder().fit([[0], [1]]), _n_features_outs=[1]), "widths"),
        (changed(CountVectorizer(), x=sparse.csr_matrix(([1.0], [9], [0, 1]), shape=(1, 2))), "sparse"),
        (changed(CountVectorizer(), x=sparse.csc_matrix(([1.0], [0], [0, 99, 1]), shape=(1, 2))), "sparse"),
        (changed(CountVectorizer(), x=range(10**12)), "range"),
    ],
    ids=["cache", "hidden cache", "paths", "vocabulary", "widths", "index", "pointer", "range"],
)
def test_a_transformer_that_reaches_for_files_or_out_of_an_array_is_refused(step, message):
    with pytest.raises(ValueError, match=message):
        transformers.load_transformer(as_tensor(skops.io.dumps(step)), may_name_cache=False)


def test_what_would_be_refused_is_never_saved_and_a_released_cache_is_dropped():
    step = FeatureAgglomeration(memory="cache")
    assert transformers.load_transformer(transformers.dump_transformer("step", step), False).memory is None
    assert transformers.load_transformer(as_tensor(skops.io.dumps(step)), may_name_cache=True).memory is None
    with pytest.raises(TypeError, match="input='filename'.*needs pickle"):
        transformers.dump_transformer("step", TfidfVectorizer(input="filename"))
    with ZipFile(buffer := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        archive.writestr("schema.json", " " * 10**6)
    with pytest.raises(ValueError, match="compressed"):
        transformers.load_transformer(as_tensor(buffer.getvalue()), False)


def slots(node):
    """Each container of a document, with each of its keys."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


def mutate(tree, rng):
    everywhere = list(slots(tree))
    numbers = [(holder, key) for holder, key in everywhere if type(holder[key]) is int]
    (holder, key), (other, other_key) = rng.choice(rng.choice([everywhere, numbers])), rng.choice(everywhere)
    if (draw := rng.random()) < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[other_key] if draw < 0.4 else rng.choice(VALUES))


def mutated_archive(tensor, rng):
    with ZipFile(io.BytesIO(tensor.numpy().tobytes())) as old, ZipFile(buffer := io.BytesIO(), "w") as new:
        mutate(schema := json.loads(old.read("schema.json")), rng)
        for name in old.namelist():
            new.writestr(name, json.dumps(schema) if name == "schema.json" else old.read(name))
    return as_tensor(buffer.getvalue())


def fuzz(name, count, path):
    """How many mutations were refused, and how many opened. Any other end is raised."""
    (original, tensors, model), ends = opened(name), Counter()
    archives = [holder[key]["tensor"] for holder, key in slots(original) if key == "skops"]
    for seed in range(count):
        rng, document, changes = random.Random(f"{name} {seed}"), copy.deepcopy(original), {}
        if archives and seed % 3 == 0:
            changes[archives[0]] = mutated_archive(tensors[archives[0]], rng)
        elif seed % 4 == 0:
            x = tensors[key := rng.choice(sorted(tensors))]
            changes[key] = rng.choice([x.flatten(), x.flatten()[1:], x[None], x.long() - 10**6, torch.empty(0, 10**9)])
        else:
            mutate(document, rng)
        write_archive(path, document, tensors | changes)
        try:
            with warnings.catch_warnings(), capped():
                warnings.simplefilter("ignore")
                load(path, model)
            ends["opened"] += 1
        except ValueError as error:
            assert not any(word in repr(error.__cause__) for word in ("MemoryError", "allocate")), (name, seed)
            ends["refused"] += 1
    return ends


@pytest.mark.parametrize("name", [FLOW, PIPELINE, "release-2/tokens-task-monitor"])
def test_a_mutated_file_opens_or_is_refused_within_bounds(name, tmp_path):
    assert fuzz(name, 20, tmp_path / "mutated")["refused"] > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for file in [FIXTURES / BUILT_IN, *sorted(FIXTURES.glob("*-2/*.safetensors"))]:
            name = file.relative_to(FIXTURES).as_posix().removesuffix(".safetensors")
            print(name, dict(fuzz(name, int(sys.argv[1]), Path(folder) / "mutated")), flush=True)
