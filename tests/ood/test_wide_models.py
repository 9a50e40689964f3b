"""Past 1,024 features or classes the square matrices give way to leading axes and diagonals."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

from posthocdir import DirichletDistiller, HeadStudent, Laplace, load

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


def nearest_centre(classes, features):
    """The Bayes classifier of Gaussian classes, and a source of its rows."""
    centres, model = 6 * torch.randn(classes, features) / features**0.5, nn.Linear(features, classes)
    model.load_state_dict({"weight": centres, "bias": -centres.square().sum(1) / 2})

    def rows(count):
        y = torch.arange(count) % classes
        return centres[y] + torch.randn(count, features), y

    return model.eval(), rows


@pytest.mark.parametrize(("classes", "features"), [(40, 12), (4, 40)])
def test_approximate_factors_give_about_the_whole_factors_information(classes, features, monkeypatch):
    monkeypatch.setattr("posthocdir.fitting.read.CHEAP_SQUARE", 16)
    monkeypatch.setattr("posthocdir.teachers.laplace.kronecker.RANK", 8)
    model, rows = nearest_centre(classes, features)
    model.weight.data /= 3
    model.bias.data /= 3
    train, x = rows(4000), rows(200)[0]
    cheap, whole = (Laplace(curvature=kind, random_state=0).fit(model, train) for kind in ("auto", "kron"))
    head = cheap.predictor_.method.head
    assert max(min(head.class_basis.shape), head.feature_basis.shape[1]) <= 16
    assert cheap.prior_precision_ == pytest.approx(whole.prior_precision_, rel=0.1)
    ours, theirs = (uq.predict_uncertainty(x).epistemic for uq in (cheap, whole))
    assert spearmanr(ours, theirs).statistic > 0.9 and 0.6 < np.median(ours / theirs) < 1.4


@pytest.mark.parametrize(("classes", "features", "count"), [(9000, 24, 300), (3, 9000, 300), (300, 32, 3000)])
def test_the_default_keeps_no_square_and_finds_outliers(classes, features, count, tmp_path):
    model, rows = nearest_centre(classes, features)
    uq = DirichletDistiller(student=HeadStudent(epochs=2, max_rows=64), random_state=0)
    uq.fit(model, rows(count), validation=rows(100)).save(tmp_path / "wide")
    x = rows(100)[0]
    assert (tmp_path / "wide").stat().st_size < 4 * 1200 * max(classes, features)
    assert uq.score_ood(x, 5 * torch.randn(100, features)).auroc > 0.9
    np.testing.assert_array_equal(load(tmp_path / "wide", model).predict_proba(x), uq.predict_proba(x))
