"""The stated rates hold with repeated rows, with tied rows, and on rows that were memorised."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import blobs, mlp, trained
from sklearn.datasets import load_digits

from posthocdir import DirichletDistiller, HeadStudent
from posthocdir.data.batch import Batch
from posthocdir.data.duplicates import content_keys, keyed
from posthocdir.methods import KNN, Softmax

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


def quick():
    return DirichletDistiller(student=HeadStudent(epochs=5), random_state=0)


@given(st.integers(0, 2**31), st.integers(1, 40), st.sampled_from([torch.float32, torch.float64, torch.int64]))
def test_keys_are_uniform_and_follow_the_content(seed, width, dtype):
    x = torch.randint(1, 1000, (300, width), generator=torch.Generator().manual_seed(seed)).unique(dim=0).to(dtype)
    keys = content_keys(Batch({"0": x}), seed)
    assert len(keys.unique()) == len(x) and abs(keys.mean() - 0.5) < 0.09 and 0 <= keys.min() <= keys.max() < 1
    assert torch.equal(content_keys(Batch({"0": torch.nn.functional.pad(x.flip(0), (0, 3))}), seed), keys.flip(0))


def test_rows_that_tie_by_chance_are_no_copies():
    copies, ties = torch.randn(100, 4).repeat(4, 1), torch.randint(2, (400, 4)).float()
    distinct = [len(next(keyed(iter([Batch({"0": x})])))[1].unique()) for x in (copies, ties)]
    assert distinct == [100, 400]


@pytest.mark.parametrize("order", ["repeat", "tile"])
def test_oversampled_rows_keep_the_false_alarm_rate(order):
    x, y = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(y))
    copies = np.repeat(rows[:700], 4) if order == "repeat" else np.tile(rows[:700], 4)
    uq = (quick() if order == "repeat" else KNN(random_state=0)).fit(x[copies], y[copies])
    assert 0.01 < uq.predict_uncertainty(x[rows[700:]]).is_ood.mean() < 0.11


def test_copies_stay_together_around_a_wrapped_model():
    model, (x, y) = trained(mlp(8, 3), *blobs(300), steps=60), blobs(1000)
    batches = list(zip(x.repeat(4, 1).split(128), y.repeat(4).split(128), strict=True))
    uq = KNN(k=1, random_state=0).fit(model, batches)
    assert 0.02 < uq.predict_uncertainty(blobs(3000)[0]).is_ood.mean() < 0.09


def test_validation_rows_that_copy_training_rows_get_a_warning():
    x, y = (part.numpy() for part in blobs(120, spread=0.5))
    with pytest.warns(UserWarning, match="copies of training rows.*after the split"):
        Softmax().fit(x, y, validation=(x[:50], y[:50]))


@pytest.fixture(scope="module")
def binary_columns():
    def rows(count):
        x = torch.randint(2, (count, 4)).float()
        return x, torch.multinomial((x @ torch.tensor([[2.0, 0, 1], [0, 2, 0], [1, 0, 2], [0, 1, 0]])).softmax(1), 1)[
            :, 0
        ]

    torch.manual_seed(0)
    train = rows(600)
    return quick().fit(trained(mlp(4, 3), *train, steps=100), train, validation=rows(300)), rows(1000)


@pytest.mark.parametrize("score", ["plain", "adaptive"])
def test_rounding_flips_no_tied_row_out_of_a_set(binary_columns, score):
    uq, (x, y) = binary_columns
    patterns = x.unique(dim=0)
    for coverage in (0.6, 0.7, 0.8, 0.9):
        together = uq.conformalize((x, y), coverage, score=score).predict_set(x)
        assert together[np.arange(len(y)), y].mean() >= coverage
        np.testing.assert_array_equal(uq.predict_set(list(patterns.split(1))), uq.predict_set(patterns))


@pytest.mark.parametrize("measure", ["total", "score", "max_probability"])
def test_rounding_flips_no_tied_row_into_abstaining(binary_columns, measure):
    uq, (x, y) = binary_columns
    patterns = x.unique(dim=0)
    for target in ({"coverage": 0.3}, {"coverage": 0.6}, {"coverage": 0.8}, {"error_rate": 0.37}):
        answered = ~uq.calibrate_abstention((x, y), measure=measure, **target).abstains(x)
        assert answered.mean() >= target.get("coverage", 0)
        assert (uq.predict(x) != y.numpy())[answered].mean() <= target.get("error_rate", 1)
        np.testing.assert_array_equal(uq.abstains(list(patterns.split(1))), uq.abstains(patterns))


@pytest.mark.parametrize("validated", [True, False])
def test_calibration_rows_that_look_memorised_get_a_warning(validated):
    train, fresh = blobs(150, spread=0.7), blobs(150, spread=0.7)
    model = trained(mlp(8, 3, width=128), *train, steps=300, rate=1e-2)
    uq = Softmax().fit(model, train, validation=blobs(150, spread=0.7) if validated else None)
    for calibrate in (uq.conformalize, lambda rows: uq.calibrate_abstention(rows, error_rate=0.5)):
        with pytest.warns(UserWarning, match="memorised the calibration rows"):
            calibrate(train)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            calibrate(fresh)
