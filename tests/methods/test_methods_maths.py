"""Each method's maths against an independent answer."""

import math

import numpy as np
import pytest
import torch
from problems import blobs, mlp, trained
from scipy.special import logsumexp
from scipy.stats import entropy, multivariate_normal
from sklearn.metrics.pairwise import rbf_kernel
from torch import nn
from torch.distributions import Dirichlet, kl_divergence
from torch.nn import functional as F

from posthocdir import Laplace
from posthocdir.fitting.temperature import softmax_temperature
from posthocdir.methods import (
    DDU,
    DUE,
    DUQ,
    KNN,
    SNGP,
    BeliefMatching,
    Evidential,
    KnowledgeDistiller,
    Mahalanobis,
    PostNet,
    PriorNet,
    RefinedLaplace,
    Softmax,
)
from posthocdir.methods.belief_matching import negative_elbo
from posthocdir.methods.due import inducing_head, variational_process
from posthocdir.methods.duq import KernelHead, gradient_penalty, kernel_loss
from posthocdir.methods.evidential import evidential_loss
from posthocdir.methods.refined_laplace import RefinedPosterior
from posthocdir.methods.shared.heads import LOGIT_PRIOR_SCALE, FeatureScale
from posthocdir.models.activations import Activations

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


def features(problem, x):
    return problem.model[:-1](x).detach()


def two_points(share=0.8):
    """A model, and two inputs whose labels are 0 with probability `share` and 1 − `share`."""
    x = torch.eye(2).repeat_interleave(50, 0)
    y = (torch.arange(50) >= 50 * share).long()
    y = torch.cat([y, 1 - y])
    return trained(mlp(2, 2, width=8), x, y, steps=50), (x, y)


CONVERGED = {"epochs": 250, "head_steps": 150, "batch_size": 100, "learning_rate": 1e-2, "random_state": 0}


def test_softmax_is_the_models_own(digits):
    result = digits.fit(Softmax()).predict_uncertainty(digits.unseen)
    probs = digits.model(digits.unseen).softmax(1).detach().numpy()
    np.testing.assert_allclose(result.probs, probs, atol=1e-6)
    np.testing.assert_allclose(result.score, entropy(probs, axis=1), atol=1e-5)
    assert result.alpha is None and result.epistemic is None


@pytest.mark.parametrize("method", [Softmax(temperature="fit"), Softmax(temperature=3), DDU()], ids=repr)
def test_a_known_temperature_is_recovered_and_used(method):
    model, x = nn.Linear(8, 4), 10 * torch.randn(6000, 8)
    y = torch.multinomial((model(x) / 3).softmax(1), 1)[:, 0]
    assert method.fit(model, x, validation=(x, y)).temperature_ == pytest.approx(3, rel=0.06)
    expected = (model(x[:50]).detach() / method.temperature_).softmax(1)
    np.testing.assert_allclose(method.predict_proba(x[:50]), expected, atol=1e-5)


def test_a_few_errors_sharpen_the_softmax_only_part_of_the_way():
    # 5 errors in 100 rows with a logit gap of 1: the likelihood is greatest at T = 1 / ln 19, and 7 are expected
    logits, labels = torch.tensor([[1.0, 0.0]]).expand(100, 2), (torch.arange(100) < 5).long()
    assert softmax_temperature(logits, labels) == pytest.approx(1 / math.log(93 / 7), rel=0.01)
    assert softmax_temperature(logits, 0 * labels) == pytest.approx(1 / math.log(98 / 2), rel=0.01)
    assert softmax_temperature(logits[:49], 0 * labels[:49]) == 1


@pytest.mark.parametrize("normalize", [False, True])
def test_mahalanobis_matches_pytorch_ood(normalize):
    peer = pytest.importorskip("pytorch_ood.detector").Mahalanobis(None)
    (x, y), other = blobs(300), 3 * torch.randn(50, 8)
    model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
    inside, outside = ((F.normalize if normalize else torch.clone)(model[:-1](v).detach()) for v in (x, other))
    expected = peer.fit_features(inside, y).predict_features(outside)
    uq = Mahalanobis(normalize=normalize).fit(model, (x, y), validation=x)
    # the peer halves the distance, and does not divide its covariance by the number of rows
    np.testing.assert_allclose(uq.predict_uncertainty(other).score, 2 * len(x) * expected, rtol=2e-3)


@pytest.mark.parametrize("k", [1, 50])
def test_knn_matches_pytorch_ood(digits, k):
    peer = pytest.importorskip("pytorch_ood.detector").KNN(None, k=k)
    peer.fit_features(features(digits, digits.train[0]), digits.train[1])
    scores = digits.fit(KNN(k=k)).predict_uncertainty(digits.unseen).score
    np.testing.assert_allclose(scores, peer.predict_features(features(digits, digits.unseen)), atol=1e-4)


def test_knn_bank_is_bounded(digits):
    assert digits.fit(KNN(bank_size=100)).predictor_.method.head.bank.shape == (100, 64)


def test_knn_takes_one_neighbour_per_thousand_rows():
    x = torch.randn(2500, 4)
    assert KNN().fit(nn.Linear(4, 2), x, validation=x[:30]).k_ == 3


def test_ddu_is_a_mixture_weighted_by_class_frequency(digits):
    x, y = digits.train
    keep = (y > 1) | ((y == 1) & (torch.arange(len(y)) < 30))  # one class is absent, and one has a handful of rows
    x, y = x[keep], y[keep]
    result = DDU().fit(digits.model, (x, y), validation=digits.validation[0]).predict_uncertainty(digits.unseen)
    groups = [features(digits, x[y == label]).double().numpy() for label in y.unique()]
    scatters = [len(rows) * np.cov(rows.T, bias=True) for rows in groups]
    pooled = sum(scatters) / len(y)
    assert np.linalg.matrix_rank(scatters[0]) < 10
    ridge = 1e-3 * pooled.diagonal().mean() * np.eye(64)
    terms = [
        math.log(len(rows) / len(y))
        + multivariate_normal(rows.mean(0), (scatter + pooled) / (len(rows) + 1) + ridge).logpdf(
            features(digits, digits.unseen)
        )
        for rows, scatter in zip(groups, scatters, strict=True)
    ]
    np.testing.assert_allclose(result.score, -logsumexp(terms, axis=0), rtol=1e-3, atol=1e-2)
    np.testing.assert_allclose(
        result.aleatoric, entropy(digits.model(digits.unseen).softmax(1).detach(), axis=1), atol=1e-5
    )


def test_belief_matching_loss_matches_monte_carlo():
    alpha = torch.tensor([[6.0, 2.0, 1.5]])
    posterior, prior = Dirichlet(alpha[0]), Dirichlet(torch.full((3,), 2.0))
    draws = posterior.sample((200_000,))
    expected = (-draws[:, 1].log() + 0.5 * (posterior.log_prob(draws) - prior.log_prob(draws))).mean()
    assert negative_elbo(alpha, torch.tensor([1]), 2.0, 0.5).item() == pytest.approx(expected.item(), abs=0.01)


def test_belief_matching_reaches_the_conjugate_posterior():
    model, data = two_points()
    uq = BeliefMatching(kl_weight=0.1, measure="differential_entropy", **CONVERGED).fit(model, data, validation=data)
    result = uq.predict_uncertainty(torch.eye(2))
    np.testing.assert_allclose(result.alpha, [[9, 3], [3, 9]], rtol=0.03)
    np.testing.assert_allclose(result.score, Dirichlet(torch.tensor(result.alpha)).entropy(), atol=1e-4)


def test_evidential_loss_matches_monte_carlo():
    alpha = torch.tensor([[6.0, 2.0, 1.5]])
    risk = (Dirichlet(alpha[0]).sample((200_000,)) - torch.tensor([0, 1, 0])).square().sum(1).mean()
    divergence = kl_divergence(Dirichlet(torch.tensor([6.0, 1.0, 1.5])), Dirichlet(torch.ones(3)))
    assert evidential_loss(alpha, torch.tensor([1]), 0.3).item() == pytest.approx(
        float(risk + 0.3 * divergence), abs=0.005
    )


def test_evidentials_kl_term_takes_evidence_from_rows_whose_labels_disagree():
    model, data = two_points()
    settings = {**CONVERGED, "epochs": 100, "head_steps": 50}
    free, held = (Evidential(kl_weight=weight, **settings).fit(model, data, validation=data[0]) for weight in (0, 1))
    free, held = (uq.predict_uncertainty(torch.eye(2)).alpha.sum(1) - 2 for uq in (free, held))
    assert (held < free / 2).all()


def test_prior_net_reverse_kl_averages_the_targets_and_flattens_outliers():
    model, data = two_points()
    outlier = -torch.ones(1, 2)
    uq = PriorNet(concentration=10, outliers=outlier, **CONVERGED).fit(model, data, validation=data[0])
    alpha = uq.predict_uncertainty(torch.cat([torch.eye(2), outlier])).alpha
    np.testing.assert_allclose(alpha, [[9, 3], [3, 9], [1, 1]], rtol=0.05)


def test_prior_net_forward_kl_matches_the_targets_mean_log():
    model, data = two_points()
    uq = PriorNet(divergence="forward", concentration=10, outlier_weight=0, **CONVERGED)
    alpha = torch.tensor(uq.fit(model, data, validation=data[0]).predict_uncertainty(torch.eye(2)).alpha[0])
    targets = torch.tensor([[11.0, 1.0]] * 4 + [[1.0, 11.0]])
    expected = Dirichlet(targets).sample((40_000,)).log().mean((0, 1))
    np.testing.assert_allclose(alpha.digamma() - alpha.sum().digamma(), expected, atol=0.02)


def test_post_net_evidence_integrates_to_the_class_counts():
    x, y = blobs(240)
    y = y.clamp_max(1)
    uq = PostNet(latent_dim=2, epochs=1, random_state=0).fit(trained(mlp(8, 2), x, y, steps=30), (x, y), validation=x)
    head = uq.predictor_.method.head
    for parameter in head.flow.parameters():  # far from the identity, so that the Jacobian matters
        parameter.add_(0.5 * torch.randn_like(parameter))
    for label, count in enumerate([80, 160]):
        spread, axis = head.log_spreads[label].exp(), torch.linspace(-15, 15, 301)
        grid = head.means[label] + spread * torch.cartesian_prod(axis, axis)
        evidence = (head.log_density(grid) + head.log_counts)[:, label].exp()
        assert evidence.sum() * 0.01 * spread.prod() == pytest.approx(count, rel=0.01)
    result = uq.predict_uncertainty(x)
    np.testing.assert_allclose(result.alpha.sum(1), 2 + np.exp(-result.score), rtol=1e-4)


def test_post_nets_entropy_weight_flattens_the_dirichlet():
    model, data = two_points(share=1)
    settings = {**CONVERGED, "epochs": 1, "head_steps": 40, "flow_length": 1}
    sharp, flat = (PostNet(entropy_weight=w, **settings).fit(model, data, validation=data[0]) for w in (0, 1))
    sharp, flat = (uq.predict_uncertainty(torch.eye(2)).alpha.sum(1) for uq in (sharp, flat))
    assert (flat < sharp / 4).all()


def test_duq_kernels_and_loss():
    phi, labels = torch.randn(9, 5), torch.arange(9) % 3
    weight, centroids = torch.randn(3, 5, 4) / 2, torch.randn(3, 5)
    unit = FeatureScale(mean=torch.zeros(5), radius=torch.ones(()))
    head = KernelHead(scale=unit, weight=nn.Parameter(weight), centroids=centroids.clone(), offsets=torch.zeros(3))
    seen = Activations(torch.zeros(9, 3), phi, (), torch.ones(9))
    kernels = np.hstack(
        [rbf_kernel(phi @ w, (m @ w)[None], gamma=1 / 8) for w, m in zip(weight, centroids, strict=True)]
    )
    np.testing.assert_allclose(head(seen)["score"].detach(), -np.log(kernels.max(1)), rtol=1e-4)
    expected = F.binary_cross_entropy(torch.tensor(kernels).float(), F.one_hot(labels).float())
    assert kernel_loss(head.distances(seen), labels).item() == pytest.approx(expected.item(), rel=1e-4)
    head.follow(seen.take(labels == 1), labels[labels == 1], 0.75)
    centroids[1] = 0.75 * centroids[1] + 0.25 * phi[labels == 1].mean(0)
    torch.testing.assert_close(head.centroids, centroids)


def test_duq_penalty_is_two_sided_and_ignores_units():
    standard = torch.randn(50, 2)
    units = torch.tensor([1000.0, 0.01])
    x = (units * standard / standard.std(0, correction=0)).requires_grad_()
    for slope in (0.0, 0.25, 1.0, 3.0):
        values = slope * (x / units) @ torch.tensor([0.6, 0.8])
        assert gradient_penalty(values, [x]).item() == pytest.approx((slope - 1) ** 2, abs=1e-4)


def test_duq_training_moves_the_gradients_norm_toward_one():
    x, y = blobs(64, spread=4)
    model, penalties = trained(mlp(8, 3, 16), x, y, steps=20), []
    for weight in (0, 5):
        uq = DUQ(gradient_penalty=weight, **{**CONVERGED, "epochs": 80, "head_steps": 0})
        method, inputs = uq.fit(model, (x, y), validation=x).predictor_.method, x.clone().requires_grad_()
        kernels = (-method.head.distances(method.network({"0": inputs}))).exp().sum(1)
        penalties.append(gradient_penalty(kernels, [inputs]).item())
    assert penalties[1] < penalties[0] / 2


def test_due_stays_near_its_prior_where_the_rows_are_few():
    x, y = torch.eye(2).repeat(2, 1), torch.arange(4) % 2
    uq = DUE(n_inducing=2, spectral_norm=None, n_samples=16, **{**CONVERGED, "epochs": 1, "head_steps": 80})
    head = uq.fit(nn.Linear(2, 2), (x, y), validation=x).predictor_.method.head
    # in whitened coordinates the prior is N(0, I), which the likelihood alone would leave far behind
    assert head.means.abs().max() < 1.5 and head.roots.diagonal(dim1=1, dim2=2).abs().min() > 0.5


def test_due_head_matches_gpytorch():
    pytest.importorskip("gpytorch")
    phi = 3 * torch.randn(40, 5) + 1
    scale, process = FeatureScale.of(phi), variational_process(torch.randn(7, 5) / 2, 3, length_scale=1.0)
    process(scale(phi))
    with torch.no_grad():
        for parameter in process.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        expected = process.eval()(scale(phi))
    mean, variance = inducing_head(process, scale, torch.zeros(2, 3)).moments(phi)
    torch.testing.assert_close(mean, expected.mean.T, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(variance, expected.variance.T, rtol=1e-3, atol=1e-4)


def test_sngp_has_an_rbf_prior_and_the_laplace_posterior():
    x, y = blobs(100, classes=2, spread=1)
    uq = SNGP(epochs=1, head_steps=20, length_scale=1, random_state=0)
    uq.fit(nn.Linear(8, 2), (x, y), validation=x)
    head = uq.predictor_.method.head
    basis = head.basis(x).double()
    kernel = basis @ basis.T
    assert np.abs(kernel.numpy() / LOGIT_PRIOR_SCALE**2 - rbf_kernel(head.scale(x), gamma=0.5)).mean() < 0.04
    # the same posterior in function space: Rasmussen and Williams's Eq. 3.24
    raw = basis @ head.weight.double()
    variance = (
        kernel - kernel @ torch.linalg.solve(kernel + raw.softmax(1).prod(1).reciprocal().diag(), kernel)
    ).diag()
    logits = raw / (1 + math.pi / 8 * variance[:, None]).sqrt()
    result = uq.predict_uncertainty(x)
    np.testing.assert_allclose(result.probs, logits.softmax(1), atol=1e-3)
    np.testing.assert_allclose(result.score, 2 / (2 + logits.exp().sum(1)), atol=1e-3)


def test_sngp_finds_the_mode_under_its_prior_and_uses_its_temperature():
    x, y = blobs(60, classes=2, spread=1)
    uq = SNGP(epochs=1, head_steps=150, learning_rate=1e-9, n_random_features=16, length_scale=1, random_state=0)
    head = uq.fit(nn.Linear(8, 2), (x, y), validation=(x, y.where(torch.arange(60) > 14, 1 - y))).predictor_.method.head
    basis = head.basis(x)
    # at the mode of Σ cross-entropy + ‖β‖² / 2, β = Φᵀ (y − p)
    mode = basis.T @ (F.one_hot(y) - (basis @ head.weight).softmax(1))
    assert (head.weight - mode).norm() < 0.1 * mode.norm()
    assert head.temperature > 1.5
    np.testing.assert_allclose(uq.predict_proba(x), (head.logits(x) / head.temperature).softmax(1), atol=1e-5)


class Undecided:
    """A teacher whose two samples give class 0 the probabilities 0.99 and 0.41 at the first point."""

    def sample_logits(self, x):
        first = torch.tensor([[0.99, 0.01], [0.41, 0.59]]).log()
        return torch.where(x[:, :1, None] > 0, first, first.flip(1))


def test_knowledge_distiller_learns_the_mean_probability_on_data_and_transfer():
    model, (x, _) = two_points()
    uq = KnowledgeDistiller(teacher=Undecided(), **CONVERGED).fit(model, x[:50], validation=x, transfer=x[50:])
    np.testing.assert_allclose(uq.predict_proba(torch.eye(2)), [[0.7, 0.3], [0.3, 0.7]], atol=0.01)


def test_knowledge_distillers_temperature_softens_both_sides():
    model, (x, _) = two_points()
    uq = KnowledgeDistiller(teacher=Undecided(), temperature=2, **CONVERGED)
    softened = (Undecided().sample_logits(torch.eye(2)) / 2).softmax(2).mean(1)
    probs = uq.fit(model, x, validation=x).predict_proba(torch.eye(2))
    np.testing.assert_allclose(probs, (2 * softened.log()).softmax(1), atol=0.01)


def test_refined_laplace_moves_toward_the_exact_posterior():
    # Separable rows give a skewed posterior. Only the two weights' difference matters, with prior N(0, 2/δ).
    x = torch.cat([torch.linspace(-2, -0.5, 10), torch.linspace(0.5, 2, 10)])[:, None]
    y, precision, grid = (x[:, 0] > 0).long(), 0.05, torch.linspace(-10, 40, 5001)
    density = (F.logsigmoid(grid * x.abs()).sum(0) - precision * grid**2 / 4).softmax(0)
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = grid[density.argmax()] * torch.tensor([[-0.5], [0.5]])
    exact = float(density @ (0.5 * grid).sigmoid())
    settings = {"prior_precision": precision, "n_samples": 4000, "random_state": 0}
    plain, refined = (
        method.fit(model, (x, y), validation=x).predict_proba(torch.tensor([[0.5]]))[0, 1]
        for method in (Laplace(**settings), RefinedLaplace(epochs=400, learning_rate=3e-2, **settings))
    )
    assert abs(refined - exact) < abs(plain - exact) / 3


def test_refined_laplaces_divergence_matches_autograd():
    model, x = nn.Linear(2, 2), torch.randn(30, 2)
    weights = torch.column_stack([model.weight, model.bias]).detach()
    laplace = Laplace(prior_precision=2.0).fit(model, x, validation=x).predictor_.method.head
    posterior, noise = RefinedPosterior(laplace, weights, 2.0, flow_length=3), []
    for parameter in posterior.flow.parameters():
        parameter.data += torch.randn_like(parameter)
    with posterior.flow.register_forward_pre_hook(lambda _, inputs: noise.extend(inputs[0])):
        change, divergence = posterior.draw(2)
    jacobians = [torch.autograd.functional.jacobian(lambda e: posterior.flow(e[None])[0][0], e) for e in noise]
    energy = (posterior.mode + change).square().sum((1, 2))
    torch.testing.assert_close(divergence, (energy - torch.stack(jacobians).slogdet().logabsdet).mean())
