"""The data that users bring."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from problems import assert_same, blobs, digits_problem, fit, mlp, trained
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from posthocdir import DirichletDistiller, HeadStudent

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def batches(*tensors):
    return list(zip(*(tensor.split(50) for tensor in tensors), strict=True))


def read_only(x):
    array = x.double().numpy()
    array.flags.writeable = False
    return array


FORMS = {
    "tensor": lambda x, y: x,
    "nested lists": lambda x, y: x.tolist(),
    "list of rows": lambda x, y: list(x),
    "[x, y]": lambda x, y: [x, y],
    "batches of x": lambda x, y: list(x.split(50)),
    "batches of [x]": lambda x, y: DataLoader(TensorDataset(x), 50),
    "batches of (x, y)": batches,
    "batches of one": lambda x, y: DataLoader(TensorDataset(x, y), 1),
    "with an index": lambda x, y: batches(x, y, torch.arange(len(x))),
    "dicts": lambda x, y: [{"input": a, "label": b, "name": ["n"] * len(a)} for a, b in batches(x, y)],
    "dicts with another key": lambda x, y: [{"pixels": a, "labels": b} for a, b in batches(x, y)],
    "data set": TensorDataset,
    "list of examples": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "stream of examples": lambda x, y: Stream(list(zip(x, y, strict=True))),
    "stream of batches": lambda x, y: Stream(batches(x, y)),
    "generator": lambda x, y: (batch for batch in batches(x, y)),
    "shuffling loader": lambda x, y: DataLoader(TensorDataset(x, y), 32, shuffle=True),
    "sorted": lambda x, y: batches(x[y.argsort()], y.sort().values),
    "one-hot": lambda x, y: (x, nn.functional.one_hot(y).float()),
    "read-only float64": lambda x, y: (read_only(x), y.numpy()),
    "frame": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_data(digits, form):
    uq = fit(digits.model, FORMS[form](*digits.train), FORMS[form](*digits.validation))
    assert uq.score_ood(FORMS[form](*digits.test), digits.unseen).auroc > 0.94
    if form not in ("shuffling loader", "sorted"):
        assert_same(uq.predict_uncertainty(FORMS[form](*digits.test)), uq.predict_uncertainty(digits.test[0]))


def test_an_augmenting_loader_keeps_rows_paired(digits):
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + 0.02 * torch.randn(64), y

    loader = DataLoader(Augmented(*digits.train), 32, shuffle=True)
    uq = fit(digits.model, loader, digits.validation, student="head", support=False)
    assert uq.fidelity(digits.test).epistemic.rank_correlation > 0.9


class TwoInputs(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, left, right):
        return self.model(torch.cat([left, right], 1))


class Optional(TwoInputs):
    def forward(self, x, gain=None):
        return self.model(x if gain is None else x * gain[:, None])


class TakesDict(TwoInputs):
    def forward(self, batch):
        return super().forward(batch["left"], batch["right"])


@pytest.mark.parametrize(
    ("wrap", "form"),
    [
        (TwoInputs, lambda a, b: (a, b)),
        (TwoInputs, lambda a, b: [a, b]),
        (TwoInputs, lambda a, b: {"right": b, "left": a}),
        (TakesDict, lambda a, b: {"right": b, "left": a}),
    ],
)
def test_several_inputs(digits, wrap, form):
    def pack(x, y=None):
        inputs = form(x[:, :32], x[:, 32:])
        return inputs if y is None else {**inputs, "label": y} if isinstance(inputs, dict) else (*inputs, y)

    uq = fit(wrap(digits.model), [pack(*batch) for batch in batches(*digits.train)], pack(*digits.validation))
    assert uq.score_ood(pack(*digits.test), pack(digits.unseen)).auroc > 0.93


def test_an_ambiguous_batch_names_unpack(digits):
    x, y = digits.train
    data = batches(x, torch.ones(len(x)), y)
    with pytest.raises(ValueError, match="could be the labels or the model's argument 'gain'.*unpack="):
        fit(Optional(digits.model), data)
    uq = fit(Optional(digits.model), data, unpack=lambda batch: (batch[:2], batch[2]))
    assert (uq.predict(data) == y.numpy()).mean() > 0.98


def test_string_labels(digits):
    names = np.array(list("gfedcba"))
    x, y = digits.train
    with pytest.raises(ValueError, match="classes="):
        fit(digits.model, (x, names[y]))
    loader = DataLoader(list(zip(x, names[y].tolist(), strict=True)), 32)
    uq = fit(digits.model, loader, classes=names)
    np.testing.assert_array_equal(uq.predict(x), names[digits.model(x).argmax(1)])
    with pytest.raises(ValueError, match="one distinct name per output"):
        fit(digits.model, x, classes=names[:3])


def test_columns_in_another_order(digits, brief):
    frame = pd.DataFrame(digits.train[0].numpy()).add_prefix("pixel")
    for uq in (fit(digits.model, frame), DirichletDistiller().fit(frame, digits.train[1])):
        with pytest.raises(ValueError, match="feature names should match"):
            uq.predict_uncertainty(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="feature names should match"):
        fit(digits.model, frame, frame.iloc[:, ::-1])


def test_one_row_equals_the_same_row_in_a_batch(digits):
    uq = fit(digits.model, batches(*(part[:651] for part in digits.train)))
    together = uq.predict_uncertainty(digits.unseen[:257])
    assert_same(uq.predict_uncertainty(DataLoader(TensorDataset(digits.unseen[:257]), 1)), together)
    with pytest.raises(ValueError, match=r"x\[None\]"):
        uq.predict_uncertainty(digits.unseen[0])


@pytest.mark.parametrize(("value", "name"), [(torch.nan, "NaN"), (torch.inf, "infinity")])
def test_values_that_are_not_finite(digits, value, name):
    class Hides(TwoInputs):
        def forward(self, x):
            return self.model(x.nan_to_num(0, 0, 0))

    bad = digits.test[0].clone()
    bad[300, 5] = value
    for model in (digits.model, Hides(digits.model))[: 1 + (name != "NaN")]:  # a model may fill in NaN
        uq = fit(model, digits.train)
        for call in (uq.predict, uq.predict_uncertainty, uq.explain, lambda x, m=model: fit(m, x)):
            with pytest.raises(ValueError, match=f"inputs contain {name}"):
                call(bad)
        assert uq.to_module()(bad)["is_ood"][300]


def test_bad_data(digits):
    x, y = digits.train
    spent = iter(batches(x, y))
    list(spent)
    uq = fit(digits.model, x)
    for data in ([], x[:0], (x[:0], y[:0]), spent, DataLoader(TensorDataset(x[:0]))):
        for call in (uq.predict, lambda rows: fit(digits.model, rows)):
            with pytest.raises(ValueError, match="no rows"):
                call(data)
    for labels, message in [(y - 1, "-1 is out of range"), (y + 0.5, "out of range"), (y[:-1], "different numbers")]:
        with pytest.raises(ValueError, match=message):
            fit(digits.model, (x, labels))
    with pytest.raises(TypeError, match="cannot be read"):
        fit(digits.model, "train.csv")


@pytest.mark.parametrize("case", ["absent classes", "wide", "dead features"])
def test_awkward_tables_keep_their_false_alarm_rate(case):
    def rows(count):
        x, y = blobs(count, classes=5, features=300 if case == "wide" else 12, spread=1)
        return x * (torch.arange(x.shape[1]) > 5) + 3 * (case == "dead features") if case != "wide" else x, y

    def known(count):
        x, y = rows(count)
        return (x[y < 3], y[y < 3]) if case == "absent classes" else (x, y)

    x, y = rows(100 if case == "wide" else 600)
    model = trained(mlp(x.shape[1], 5, width=256), x, y, steps=60)
    result = fit(model, known(600) if case == "absent classes" else (x, y), known(500)).predict_uncertainty(known(3000))
    assert np.isfinite(result.alpha).all() and 0.02 < result.is_ood.mean() < 0.09


@pytest.fixture(scope="module")
def memorised():
    torch.manual_seed(1)  # not the tests' own seed, which would draw the same rows as fresh ones
    x, y = blobs(300, spread=0.7)
    return trained(mlp(8, 3, width=128), x, y, steps=1200, rate=1e-2), x, y


@pytest.mark.parametrize("validation", ["none", "trained on", "fresh"])
def test_memorised_rows_get_one_warning(memorised, validation):
    model, x, y = memorised
    held = {"none": None, "trained on": (x[:150], y[:150]), "fresh": blobs(150, spread=0.7)}[validation]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, (x, y), held)
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == (validation != "fresh")
    assert all("run high" in message and "validation=" in message for message in messages)


@pytest.mark.parametrize("form", ["three lines", "fifteen easy rows", "scikit-learn"])
def test_fifty_rows(form):
    rates = []
    for seed in range(8):
        torch.manual_seed(seed)
        (x, y), test = blobs(50), blobs(500)[0]
        model = trained(mlp(8, 3), x, y, steps=150)
        uq = DirichletDistiller(student=HeadStudent(epochs=20), random_state=seed)
        if form == "fifteen easy rows":
            v, labels = blobs(30)
            right = model(v).argmax(1) == labels
            uq.fit(model, (x, y), validation=(v[right][:15], labels[right][:15]))
            assert (uq.predict_proba(test).max(1) <= model(test).softmax(1).amax(1).detach().numpy() + 1e-6).all()
        else:
            uq.fit(*((model, (x, y)) if form == "three lines" else (x.numpy(), y.numpy())))
        rates.append(uq.predict_uncertainty(test).is_ood.mean())
    assert np.mean(rates) < 0.15


@pytest.mark.parametrize("validated", [True, False])
def test_a_rare_class_is_not_taken_for_unfamiliar(validated):
    def rows(count):
        x, y = blobs(count, classes=4, features=12, spread=3)
        keep = (y > 0) | (torch.rand(count) < 0.06)
        return x[keep], y[keep]

    rates = []
    for seed in range(4):
        torch.manual_seed(seed)
        data, (x, y) = rows(3000), blobs(2000, classes=4, features=12, spread=3)
        uq = fit(trained(mlp(12, 4), *data), data, rows(800) if validated else None)
        rates.append(uq.predict_uncertainty(x[y == 0]).is_ood.mean())
    assert np.mean(rates) <= 0.15


def test_the_three_lines_on_another_split():
    problem = digits_problem((0, 4, 5), seed=1)
    loader = DataLoader(TensorDataset(*problem.train), 64, shuffle=True)
    assert DirichletDistiller().fit(problem.model, loader).score_ood(problem.test, problem.unseen).auroc > 0.9
