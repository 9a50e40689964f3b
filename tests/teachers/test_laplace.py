"""Laplace posteriors against laplace-torch's own predictions and against autograd."""

import copy

import numpy as np
import pytest
import torch
from problems import blobs, mlp, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from posthocdir import Laplace
from posthocdir.runtime.imports import require


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    data = blobs(96, features=3, spread=1.5)
    model = trained(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)), *data, steps=200, rate=1e-2)
    return model, data, 2 * torch.randn(4, 3)


def fit(small, **settings):
    model, data, x = small
    return Laplace(random_state=0, **settings).fit(model, data, validation=x)


def peer(small, weights, curvature, precision=1.0):
    model, data, _ = small
    posterior = require("laplace").Laplace(copy.deepcopy(model), "classification", weights, curvature)
    posterior.fit(DataLoader(TensorDataset(*data), 32))
    posterior.prior_precision = precision
    return posterior


def centred(covariance):
    centring = torch.eye(3) - 1 / 3
    return centring @ covariance @ centring


def sampled_covariance(teacher, x):
    logits = torch.tensor(teacher.sample_logits(x))
    return centred(torch.stack([rows.T.cov(correction=0) for rows in logits]))


def relative_error(found, expected):
    return float(((found - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max())


def test_the_closed_form_is_laplace_torchs_kronecker_covariance(small):
    teacher, x = fit(small, prior_precision=0.7), small[2]
    expected = centred(peer(small, "last_layer", "kron", 0.7)._glm_predictive_distribution(x)[1])
    head, seen = teacher.predictor_.method.head, teacher.predictor_.network({"0": x})
    found = head.class_basis.T @ head.variances(seen.features).diag_embed() @ head.class_basis
    assert relative_error(found, expected) < 1e-3
    assert relative_error(sampled_covariance(teacher, x), expected) < 0.03
    p = seen.logits.softmax(1)
    hessian = p.diag_embed() - p[:, :, None] * p[:, None]
    torch.testing.assert_close(head.softmax_trace(seen), (hessian * expected).sum((1, 2)), rtol=1e-3, atol=1e-6)


STRUCTURES = [(weights, curvature) for weights in ("last_layer", "all") for curvature in ("kron", "full", "diag")]


@pytest.mark.parametrize(("weights", "curvature"), STRUCTURES)
def test_samples_and_prior_agree_with_laplace_torch(small, weights, curvature):
    teacher, x = fit(small, weights=weights, curvature=curvature, n_samples=1200), small[2]
    best = teacher.prior_precision_
    posterior = peer(small, weights, curvature, best)
    mean, covariance = posterior._glm_predictive_distribution(x)
    np.testing.assert_allclose(teacher.sample_logits(x).mean(1), mean, atol=1e-3)
    assert relative_error(sampled_covariance(teacher, x), centred(covariance)) < 0.2  # 600 draws err by about 0.07
    below, at, above = (posterior.log_marginal_likelihood(torch.tensor(best * f)) for f in (0.95, 1.0, 1.05))
    assert at > max(below, above)


def exact_covariance(small, covered, precision):
    """J (H + δ I)⁻¹ Jᵀ over the weights `covered`, from autograd."""
    model, (rows, _), x = small

    def jacobian(inputs):
        parts = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, inputs))(
            dict(model.named_parameters())
        )
        return torch.cat([part.flatten(2) for part in parts.values()], 2)[..., covered].detach()

    p, seen, new = model(rows).softmax(1).detach(), jacobian(rows), jacobian(x)
    curvature = (seen.mT @ (p.diag_embed() - p[:, :, None] * p[:, None]) @ seen).sum(0)
    return centred(new @ torch.linalg.inv(curvature + precision * torch.eye(len(covered))) @ new.mT)


@pytest.mark.parametrize("subnetwork", [6, ["0"]])
def test_a_subnetwork_covers_the_weights_asked_for(small, subnetwork):
    sizes = nn.utils.parameters_to_vector(small[0].parameters()).abs()
    covered = sizes.topk(6).indices if subnetwork == 6 else torch.arange(20)
    settings = {"subnetwork": subnetwork, "curvature": "full", "prior_precision": 2.0, "n_samples": 1200}
    found = sampled_covariance(fit(small, weights="subnetwork", **settings), small[2])
    assert relative_error(found, exact_covariance(small, covered, 2.0)) < 0.2


@pytest.mark.parametrize(("weights", "curvature"), [("last_layer", "diag"), ("all", "kron")])
def test_curvature_from_some_rows_is_scaled_up_to_all(small, weights, curvature):
    model, _, x = small
    many = (model, blobs(3000, features=3, spread=1.5), x)
    settings = {"weights": weights, "curvature": curvature, "prior_precision": 1.0}
    few, most = (fit(many, max_rows=rows, n_samples=200, **settings) for rows in (300, 3000))
    assert 0.6 < sampled_covariance(few, x).norm() / sampled_covariance(most, x).norm() < 1.6  # unscaled, near 10


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (lambda: mlp(8, 3, 128), {"weights": "all", "curvature": "full"}, "limit is 8,192 weights.*'kron' or 'diag'"),
        (lambda: mlp(8, 1000, 256), {"curvature": "full"}, "limit is 8,192 weights"),
        (lambda: mlp(8, 1000, 256), {"curvature": "diag"}, "Jacobian.*curvature='kron'"),
        (lambda: mlp(8, 1000, 256), {"weights": "subnetwork"}, "Jacobian.*curvature='kron'"),
        (lambda: nn.Sequential(nn.Linear(8, 9000), mlp(9000, 3, 4)), {"weights": "all"}, "factor.*curvature='diag'"),
        (lambda: mlp(8, 3), {"weights": "subnetwork", "subnetwork": ["9"]}, "names '9'"),
        (lambda: mlp(8, 3), {"weights": "subnetwork", "curvature": "kron"}, "whole layers"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_data_is_read(model, settings, message):
    def data():
        yield blobs(64)
        raise AssertionError("read past the rows that are inspected")

    with pytest.raises(ValueError, match=message):
        Laplace(**settings).fit(model(), data())


def test_a_head_that_is_not_linear_gets_a_least_squares_stand_in():
    class Bare(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.body, self.table = layers[:-1], nn.Parameter(layers[-1].weight.T.detach().clone())

        def forward(self, x):
            return self.body(x) @ self.table

    model, x = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3, bias=False)), torch.randn(200, 8)
    model[-1].weight.data = 3 * (model[-1].weight.data - model[-1].weight.data.mean(0))
    exact, bare = (Laplace(random_state=0).fit(each, x, validation=x) for each in (model, Bare(model)))
    assert exact.model_info_.linear_head and not bare.model_info_.linear_head
    assert bare.prior_precision_ == pytest.approx(exact.prior_precision_, rel=0.3)  # the stand-in also has a bias


def test_a_thousand_classes_need_no_labels():
    x = torch.randn(200, 8)
    teacher = Laplace(random_state=0).fit(mlp(8, 1000), x)
    logits = teacher.sample_logits(x[:5])
    assert logits.shape == (5, 64, 1000) and np.isfinite(logits).all()
