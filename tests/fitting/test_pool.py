"""One pool of rows that the model never saw."""

import io
import sys

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, fit, mlp, trained

import posthocdir
from posthocdir import DirichletDistiller, HeadStudent, Laplace, methods
from posthocdir.evaluation import expected_calibration_error


@pytest.fixture(scope="module")
def model():
    """Overconfident, on 20 classes."""
    torch.manual_seed(0)
    model = trained(mlp(12, 20), *draw(2000), steps=300)
    model[-1].weight.data *= 2.5
    model[-1].bias.data *= 2.5
    return model


def draw(rows):
    x, y = blobs(20 * rows, 20, 12)
    chosen = torch.randperm(len(y))[:rows]
    return x[chosen], y[chosen]


@pytest.mark.parametrize(
    "make", [lambda: DirichletDistiller(student=HeadStudent(epochs=3)), methods.KNN, methods.Mahalanobis]
)
def test_the_stated_false_alarms_hold_though_every_row_is_fitted_on(model, make):
    new = draw(1000)[0]
    fits = [make().set_params(random_state=seed).fit(model, validation=draw(250)) for seed in range(3)]
    assert 0.01 < np.mean([uq.predict_uncertainty(new).is_ood.mean() for uq in fits]) < 0.075


def test_a_pool_is_calibrated_and_ships_like_any_other_fit(model, tmp_path):
    (x, y), uq = draw(3000), DirichletDistiller(random_state=0).fit(model, validation=draw(250))
    own = expected_calibration_error(model(x).softmax(1).detach(), y)
    assert expected_calibration_error(uq.predict_proba(x), y) < 0.05 < 0.1 < own
    uq.save(tmp_path / "uq")
    assert_same(posthocdir.load(tmp_path / "uq", model).predict_uncertainty(x), uq.predict_uncertainty(x), 0, 0)
    assert (
        not uq.monitor().observe(x[:500]).drifted
        and "accuracy" in str(uq.report((x[:300], y[:300]), n_resamples=0)).lower()
    )


@pytest.mark.filterwarnings("error")
def test_rows_with_ordinary_errors_are_pointed_to_validation(model):
    with pytest.warns(UserWarning, match=r"fit\(model, validation=data\)"):
        fit(model, draw(250))
    Laplace().fit(model, validation=draw(250))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_once_a_call_is_slow_and_never_in_a_log(model, terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    for patience, shown in ((1e9, False), (0, terminal)):
        monkeypatch.setattr("posthocdir.runtime.progress.QUIET_SECONDS", patience)
        monkeypatch.setattr(sys, "stderr", Stream())
        methods.KNN().fit(model, validation=draw(60))
        assert ("Cross-fitting" in sys.stderr.getvalue()) == shown == bool(sys.stderr.getvalue())
