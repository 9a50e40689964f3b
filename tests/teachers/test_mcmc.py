"""The samplers against posteriors that are known."""

import math
from itertools import repeat

import numpy as np
import pytest
import torch
from problems import blobs, mlp, trained
from torch import nn

from posthocdir import SGHMC, SGLD, SWAG
from posthocdir.data.batch import Batch
from posthocdir.data.rows import Rows
from posthocdir.runtime.imports import require
from posthocdir.teachers.mcmc.chains import Plan, diagnose
from posthocdir.teachers.objective import CURVATURE_FLOOR, Objective

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed")
both = pytest.mark.parametrize("kind", [SGLD, SGHMC])


@pytest.mark.parametrize("temperature", [1.0, 0.25])
@pytest.mark.parametrize("friction", [None, 0.3])
def test_kernels_recover_a_conjugate_gaussian_from_minibatches(friction, temperature):
    # 400 independent copies of: y ~ N(θ, 1) on 50 rows, and θ ~ N(0, 1 / 10)
    y, kernels = 2 + torch.randn(50), require("posthocdir.teachers.mcmc.kernels")
    mean, variance = y.sum() / 60, temperature / 60

    def gradient(theta):
        return 50 * (theta - y[torch.randint(50, (400, 50))].mean(1)) + 10 * theta

    scale = torch.linspace(0.7, 1.3, 400)
    if friction is None:
        kernel = kernels.LangevinKernel(gradient, torch.zeros(400), scale, repeat([2e-4] * 100), temperature)
    else:
        steps = repeat([2e-4 * friction] * 100)
        kernel = kernels.HamiltonianKernel(gradient, torch.zeros(400), scale, steps, temperature, friction=friction)
    draws = kernel.run(25)[10:]
    assert abs(draws.mean() - mean) < 0.1 * variance**0.5
    assert draws.var() == pytest.approx(variance, rel=0.08)


@pytest.mark.parametrize(
    "teacher",
    [SGLD(), SGHMC(friction=0.3, weights="last_layer"), SGLD(step_size=0.5, cyclical=False, temperature=0.5)],
    ids=["sgld", "sghmc", "plain"],
)
def test_logistic_regression_matches_quadrature(teacher):
    x = torch.randn(40, 1)
    y, grid = torch.bernoulli(x[:, 0].sigmoid()), torch.linspace(-4, 6, 2001)
    energy = nn.functional.softplus((1 - 2 * y) * x[:, 0] * grid[:, None]).sum(1) + 2 * grid**2 / 2
    weights = (-energy / teacher.temperature).softmax(0)
    mean = float(weights @ grid)
    deviation = float(weights @ (grid - mean) ** 2) ** 0.5
    teacher.set_params(prior_precision=2.0, n_samples=300, n_chains=2, burn_in=40, thinning=12, random_state=0)
    logits = teacher.fit(nn.Linear(1, 1, bias=False), (x, y), validation=x).sample_logits(torch.ones(1, 1))[0]
    slopes = logits[:, 1] - logits[:, 0]
    assert abs(slopes.mean() - mean) < 0.25 * deviation
    assert slopes.std() == pytest.approx(deviation, rel=0.2)
    assert teacher.r_hat_ < 1.05 and 100 < teacher.ess_ <= 300


def test_weights_that_the_data_never_touches_follow_the_prior():
    x, y = blobs(100)
    model, x = nn.Linear(208, 3), torch.cat([x, torch.zeros(100, 200)], 1)
    teacher = SGLD(prior_width=0.5, n_samples=4, random_state=0).fit(model, (x, y))
    shifts = torch.stack([network.model.weight - model.weight for network in teacher.predictor_.method.networks])[
        ..., 8:
    ]
    assert shifts.std().item() == pytest.approx(0.5 * model.weight.square().mean().sqrt().item(), rel=0.05)


def test_curvature_measurements_match_the_exact_matrix():
    x, y = blobs(64, features=3)
    x, layer = x + 1, nn.Linear(3, 3, bias=False)
    layer.register_forward_pre_hook(lambda _, arguments: arguments[0]["features"])
    p, scale = (x @ layer.weight.detach().T).softmax(1), torch.rand(9) + 0.5
    hessians = p.diag_embed() - p[:, :, None] * p[:, None]

    def gauss_newton(hessians):
        return torch.einsum("nab,ni,nj->aibj", hessians, x, x).reshape(9, 9)

    objective = Objective(layer, Rows([Batch({"features": x}, y)]), 64)
    raised = scale[:, None] * gauss_newton(hessians + CURVATURE_FLOOR * (torch.eye(3) - 1 / 3)) * scale / 64
    assert objective.top_curvature(scale) == pytest.approx(torch.linalg.eigvalsh(raised)[-1].item(), rel=0.1)
    estimate = torch.stack([objective.fisher_diagonal() for _ in range(20)]).mean(0)
    torch.testing.assert_close(estimate, gauss_newton(hessians).diagonal(), rtol=0.2, atol=0)


def test_the_plan_burns_in_thins_and_cycles():
    first, second = Plan(burn_in=2, thinning=3, count=2, cyclical=True).intervals(4.0)
    assert first == pytest.approx([4, 4, 4, 3, 1]) and second == pytest.approx([4, 3, 1])
    assert list(Plan(0, 2, 2, cyclical=False).intervals(4.0)) == [[4, 4], [4, 4]]
    assert Plan(10, 5, 4, True).traced_steps() == {15, 20, 25, 30}
    assert Plan(10, 8, 1, False).traced_steps() == {12, 14, 16, 18}
    times = np.array(sorted(Plan(0, 1000, 1, True).traced_steps())) / 1000
    assert times + np.sin(np.pi * times) / np.pi == pytest.approx([0.25, 0.5, 0.75, 1], abs=0.003)


def test_diagnostics_of_chains_whose_correlation_is_known():
    traces = torch.randn(4, 500, 30, 2)
    for step in range(1, 500):
        traces[:, step] = 0.6 * traces[:, step - 1] + 0.8 * traces[:, step]
    traces /= 4  # so that the softmax is nearly linear
    size, r_hat = diagnose(traces + 100 * torch.randn(4, 1, 1, 1), 2000)  # a shift of all logits is no change
    assert size == pytest.approx(2000 * (1 - 0.6) / (1 + 0.6), rel=0.15) and r_hat < 1.02
    traces[0, :, :, 0] += 8
    assert diagnose(traces, 2000)[1] > 1.5
    assert math.isnan(diagnose(traces[:, :3], 12)[1]) and math.isnan(diagnose(0 * traces, 12)[1])


def test_mixing_is_judged_on_predictions():
    traces = torch.randn(4, 40, 9, 2)
    values = traces[:, :, :1].double().softmax(3)[..., 0, 0]
    expected = require("pyro.ops.stats").split_gelman_rubin(values)
    traces[:, :, 1:, 0] += 20 + 10 * torch.arange(4.0)[:, None, None]  # logits far apart, and every chain sure
    assert diagnose(traces, 160)[1] == pytest.approx(float(expected), rel=1e-4)


def test_chains_that_have_not_mixed_name_the_setting_to_raise(digits):
    with pytest.warns(UserWarning, match="have not mixed.*Raise thinning, which is now 1 epochs, or use SGHMC"):
        assert digits.fit(SGLD(n_samples=3, thinning=1, random_state=0)).r_hat_ > 1.2


@both
@pytest.mark.parametrize("weights", ["all", "last_layer"])
def test_divergence_names_the_step_size(kind, weights):
    with pytest.raises(ValueError, match="diverged with a step size of 300.*smaller step_size"):
        kind(step_size=300, weights=weights).fit(mlp(8, 3), blobs(100))


def test_samples_that_lose_the_models_accuracy_are_warned_of(digits):
    with pytest.warns(UserWarning, match="samples get .* right"):
        digits.fit(SGLD(prior_precision=1e5, n_samples=2, random_state=0))


@pytest.mark.parametrize(
    "teacher", [SGLD(n_samples=3, thinning=3), SGHMC(n_samples=3, thinning=3), SWAG(n_samples=3, epochs=5)]
)
def test_each_sample_has_its_own_batchnorm_statistics(teacher):
    x, y = blobs(512, spread=1.0)
    order = y.argsort()
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    teacher.set_params(random_state=0).fit(trained(model, x, y, steps=50), (x[order], y[order]), validation=x[:50])
    for network in teacher.predictor_.method.networks:
        hidden, norm = network.model[1](x), network.model[2]
        torch.testing.assert_close(norm.running_mean, hidden.mean(0), atol=1e-4, rtol=0)
        torch.testing.assert_close(norm.running_var, hidden.var(0), atol=0, rtol=0.03)


@both
def test_the_papers_recipe_is_reachable(kind):
    data = blobs(64, spread=1.0)
    teacher = kind(n_samples=50, burn_in=50, thinning=1, step_size=0.01, cyclical=False, prior_precision=1.0)
    teacher.set_params(random_state=0).fit(trained(mlp(8, 3, 8), *data), data, validation=blobs(30))
    assert teacher.sample_logits(data[0]).shape == (64, 50, 3) and teacher.step_size_ == 0.01


@both
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_defaults_do_not_depend_on_the_scale_of_the_inputs(kind, factor):
    x, y = blobs(200, spread=1.2)
    model, results = trained(mlp(8, 3, 16), x, y, steps=100), []
    for scale in (1, factor):
        model[0].weight.data /= scale
        teacher = kind(n_samples=2, thinning=5, random_state=0).fit(model, (x * scale, y), validation=x[:30] * scale)
        results.append(teacher.predict_proba(x * scale))
    assert np.abs(results[0] - results[1]).mean() < 0.01
