"""Pipelines in one file, with no pickle."""

import io
import json
import sys
from functools import cache
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import sklearn.pipeline
import torch
from problems import assert_same, blobs, mlp
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.decomposition import PCA, KernelPCA, TruncatedSVD
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem

from posthocdir import DirichletDistiller, HeadStudent, Pipeline, load, make_pipeline
from posthocdir.methods import KNN, Softmax
from posthocdir.storage import archive, transformers

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pipeline.safetensors"


@cache
def numbers():
    return [part.numpy() for part in blobs(60)]


def wrapped(*steps, last=Softmax):
    """A fitted pipeline, and the model in its last step."""
    x, y = numbers()
    front = sklearn.pipeline.make_pipeline(*steps)
    model = mlp(front.fit_transform(x, y).shape[1], 3, width=4)
    return make_pipeline(*steps, last(model=model)).fit(x, y), model


@pytest.mark.filterwarnings("error:This file holds")
def test_a_table_with_gaps_categories_and_text(path):
    x, y = numbers()
    table = pd.DataFrame(x[:, :4], columns=list("abcd")).assign(
        kind=np.array(["u", "v", "w"])[y], text=[f"word{label} __loader__ w{i % 5}" for i, label in enumerate(y)]
    )
    table.loc[::7, "a"] = table.loc[::9, "kind"] = np.nan
    columns = ColumnTransformer(
        [
            ("numbers", sklearn.pipeline.make_pipeline(SimpleImputer(add_indicator=True), PCA(2)), table.columns[:3]),
            ("kinds", pre.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=10), ["kind"]),
            ("words", make_pipeline(TfidfVectorizer(stop_words="english"), TruncatedSVD(2)), "text"),
            ("kept", "passthrough", make_column_selector("^c", dtype_include=np.number)),
        ],
        remainder="passthrough",
    )
    last = make_pipeline(pre.StandardScaler(), DirichletDistiller(student=HeadStudent(epochs=1), random_state=0))
    pipeline = Pipeline([("columns", columns), ("nothing", "passthrough"), ("last", last)]).fit(table, y)
    pipeline.conformalize((table, y), 0.8).save(path)
    assert isinstance(pipeline[0].transformers[0][2], pd.Index)
    load(path).save(path)
    twin = load(path)
    assert type(twin) is Pipeline and list(twin.named_steps) == ["columns", "nothing", "last"]
    assert_same(twin.predict_uncertainty(table), pipeline.predict_uncertainty(table), 0, 0)
    np.testing.assert_array_equal(twin.predict_set(table), pipeline.predict_set(table))
    with pytest.raises(ValueError, match="missing"):
        twin.predict(table.drop(columns="b"))


@pytest.mark.parametrize(
    "step",
    [
        pre.FunctionTransformer(np.tanh),
        pre.StandardScaler().set_output(transform="pandas"),
        pre.KBinsDiscretizer(3),
        SelectKBest(k=3),
        sklearn.pipeline.make_union(PCA(2, random_state=np.random.RandomState(0)), pre.PolynomialFeatures()),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_transformer_before_a_wrapped_model(step, path):
    pipeline, model = wrapped(step)
    pipeline.save(path)
    np.testing.assert_array_equal(load(path, model).predict_proba(numbers()[0]), pipeline.predict_proba(numbers()[0]))
    with pytest.raises(ValueError, match="does not hold the network"):
        load(path)


@pytest.mark.parametrize("named", [False, True])
def test_a_column_of_groups_is_read_before_the_transformers_and_is_no_input(named, path):
    x, y = numbers()
    table = pd.DataFrame(x).add_prefix("f").assign(patient=[f"p{row // 2}" for row in range(60)])
    inputs, model = table.drop(columns="patient"), mlp(8, 3, width=4)
    front = ColumnTransformer([("all", pre.StandardScaler(), [*inputs])]) if named else pre.StandardScaler()
    pipeline = make_pipeline(front, Softmax(model=model, random_state=0)).fit(table, y, groups="patient")
    scaled = pre.StandardScaler().fit_transform(inputs)
    alone = Softmax(model=model, random_state=0).fit(scaled, y, groups=table.patient)
    assert pipeline[-1].threshold_ == alone.threshold_ != clone(alone).fit(scaled, y).threshold_
    pipeline.save(path)
    for rows in (table, inputs):
        np.testing.assert_array_equal(load(path, model).predict_proba(rows), alone.predict_proba(scaled))
    sexes = np.array(["f", "m"])[np.arange(60) // 30]
    pipeline.conformalize((table.assign(sex=sexes), y), 0.6, by="sex", groups="patient")
    alone.conformalize((scaled, y), 0.6, by=sexes, groups=table.patient)
    np.testing.assert_array_equal(pipeline.predict_set(table), alone.predict_set(scaled))
    assert pipeline.monitor(reference=table).observe(table).rows == 60
    with pytest.raises(ValueError, match=r"pipeline\[-1\].export_onnx"):
        pipeline.export_onnx(path, table)


def doubled(x):
    return 2 * x


class Scaler(pre.StandardScaler):
    pass


@pytest.mark.parametrize(
    "step",
    [
        pre.FunctionTransformer(doubled),
        pre.FunctionTransformer(lambda x: x),
        Scaler(),
        RandomTreesEmbedding(2, random_state=0),
    ],
    ids=["function", "lambda", "class", "trees"],
)
def test_other_code_needs_pickle(step, path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=f"step '{type(step).__name__.lower()}'.*needs pickle"):
        wrapped(step)[0].save(path)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("step", "last"),
    [(KNNImputer(), Softmax), (KernelPCA(2), Softmax), (Nystroem(n_components=4), Softmax), (PCA(), KNN)],
)
def test_a_step_that_keeps_rows_warns(step, last, path):
    pipeline = wrapped(sklearn.pipeline.make_pipeline(step), last=last)[0]
    with pytest.warns(UserWarning, match=f"training rows.*{'KNN' if last is KNN else type(step).__name__}") as caught:
        pipeline.save(path)
    assert caught[0].filename == __file__


def node(loader, name, **rest):
    module, _, name = name.rpartition(".")
    return {"__loader__": loader, "__module__": module, "__class__": name, **rest}


def test_a_type_or_loader_outside_the_fixed_set_is_refused(path, tmp_path):
    pipeline, model = wrapped(PCA(2))
    pipeline.save(path)
    document, tensors, _ = archive.read_archive(path)
    key = document["root"]["pipeline"][0][1]["skops"]["tensor"]
    marker = node("JsonNode", "builtins.str", content=json.dumps(str(tmp_path / "ran")))
    call = node("ConstructorFromReduceNode", "os.mkdir", content=node("TupleNode", "builtins.tuple", content=[marker]))
    for schema in [
        call,
        node("ListNode", "builtins.list", content=[call]),
        {**call, "__module__": PCA.__module__, "__class__": "PCA"},  # a trusted type, by a loader that calls it
        node("ObjectNode", "sklearn.svm._classes.SVC"),  # which skops alone would trust
        {**marker, "protocol": 0},
    ]:
        with ZipFile(buffer := io.BytesIO(), "w") as file:
            file.writestr("schema.json", json.dumps({"protocol": transformers.PROTOCOL, **schema}))
        archive.write_archive(
            path, document, {**tensors, key: torch.tensor(list(buffer.getvalue()), dtype=torch.uint8)}
        )
        with pytest.raises(ValueError, match="does not trust|old protocol"):
            load(path, model)
    assert not (tmp_path / "ran").exists()


def test_an_unfitted_pipeline_and_a_missing_extra(path, monkeypatch):
    with pytest.raises(NotFittedError):
        make_pipeline(PCA(), Softmax()).save(path)
    monkeypatch.setitem(sys.modules, "skops.io", None)
    with pytest.raises(ImportError, match="extra 'skops'"):
        wrapped(PCA())[0].save(path)
