import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Dirichlet

from posthocdir import dirichlet
from posthocdir.dirichlet.bounds import error_bounds, estimate_divergence
from posthocdir.dirichlet.losses import gaussian_expected_log_probs, proxy_concentration
from posthocdir.dirichlet.measures import summarise, summarise_samples

mpmath.mp.dps = 60
log_shares = st.lists(st.floats(-12, 0), min_size=2, max_size=12)


def exact_information(alpha):
    alpha = [mpmath.mpf(a) for a in alpha.tolist()]
    total = sum(alpha)
    return float(
        sum(a / total * (mpmath.digamma(a + 1) - mpmath.digamma(total + 1) - mpmath.log(a / total)) for a in alpha)
    )


def scaled(shares, log10_total):
    return (torch.tensor(shares).double().softmax(0) * 10.0**log10_total).float()


@pytest.mark.parametrize("log10_total", [-2, -1, 0, 0.7, 0.8, 1, 2, 3, 5, 8, 12])
@given(shares=log_shares)
def test_mutual_information_matches_mpmath_in_float32(shares, log10_total):
    alpha = scaled(shares, log10_total)
    assert dirichlet.epistemic_uncertainty(alpha).item() == pytest.approx(exact_information(alpha), rel=1e-4, abs=0)


@pytest.mark.parametrize("alpha", [[1e12, 1e-3], [1e6, 1e-20, 1e-20], [0.01, 1e-12], [3.0] * 1000, [1e-5] * 1000])
def test_mutual_information_at_the_corners(alpha):
    alpha = torch.tensor(alpha)
    assert dirichlet.epistemic_uncertainty(alpha).item() == pytest.approx(exact_information(alpha), rel=1e-4, abs=0)


@given(shares=log_shares, log10_total=st.floats(-2, 12))
def test_the_short_form_matches_mpmath_when_there_is_a_prior(shares, log10_total):
    alpha = scaled(shares, log10_total) + 0.3 / len(shares)
    assert summarise(alpha[None], has_prior=True)["epistemic"].item() == pytest.approx(
        exact_information(alpha), rel=1e-4, abs=0
    )


@given(shares=st.lists(st.floats(-80, 0), min_size=2, max_size=12), log10_total=st.floats(-2, 12))
def test_the_parts_are_not_negative_and_add_up(shares, log10_total):
    out = summarise(scaled(shares, log10_total)[None])
    assert out["epistemic"] >= 0 and out["aleatoric"] >= 0
    assert out["total"] <= math.log(len(shares)) + 1e-5
    assert (out["aleatoric"] + out["epistemic"]).item() == pytest.approx(out["total"].item(), rel=1e-5)


def test_measures_match_monte_carlo():
    alpha = torch.tensor([4.0, 1.5, 0.7])
    samples = Dirichlet(alpha).sample((400_000,))
    aleatoric, total = torch.special.entr(samples).sum(1).mean(), torch.special.entr(samples.mean(0)).sum()
    assert dirichlet.aleatoric_uncertainty(alpha).item() == pytest.approx(aleatoric.item(), abs=2e-3)
    assert dirichlet.total_uncertainty(alpha).item() == pytest.approx(total.item(), abs=2e-3)
    sampled = summarise_samples(samples.log()[None])["epistemic"].item()
    assert sampled == pytest.approx(dirichlet.epistemic_uncertainty(alpha).item(), abs=2e-3)


def test_sampled_information_keeps_its_precision_on_confident_rows():
    logits = torch.tensor([[[30.0, 0.0], [31.0, 0.0], [29.5, 0.0]]])
    p = [1 / (1 + mpmath.exp(z)) for z in (30, 31, 29.5)]

    def entropy(q):
        return -q * mpmath.log(q) - (1 - q) * mpmath.log(1 - q)

    exact = entropy(sum(p) / 3) - sum(map(entropy, p)) / 3
    assert summarise_samples(logits)["epistemic"].item() == pytest.approx(float(exact), rel=0.05, abs=0)


@given(shares=log_shares, log10_total=st.floats(0, 12))
def test_differential_entropy_matches_mpmath(shares, log10_total):
    alpha = scaled(shares, log10_total) + 0.01
    a = [mpmath.mpf(value) for value in alpha.tolist()]
    exact = sum(map(mpmath.loggamma, a)) - mpmath.loggamma(sum(a)) + (sum(a) - len(a)) * mpmath.digamma(sum(a))
    exact -= sum((value - 1) * mpmath.digamma(value) for value in a)
    assert dirichlet.differential_entropy(alpha).item() == pytest.approx(float(exact), rel=1e-5, abs=1e-5)


def test_likelihood_and_kl_match_torch():
    alpha, beta = torch.rand(2, 20, 5) * 10 + 0.1
    probs = Dirichlet(beta).sample()
    torch.testing.assert_close(dirichlet.negative_log_likelihood(alpha, probs.log()), -Dirichlet(alpha).log_prob(probs))
    expected = torch.distributions.kl_divergence(Dirichlet(alpha.double()), Dirichlet(beta.double()))
    torch.testing.assert_close(dirichlet.kl_divergence(alpha, beta), expected.float())


def test_the_likelihood_and_the_proxy_recover_a_dirichlet_from_its_samples():
    truth = torch.tensor([8.0, 3.0, 1.5])
    log_probs = Dirichlet(truth).sample((50_000,)).log()
    log_alpha = torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.Adam([log_alpha], 0.1)
    for _ in range(400):
        optimiser.zero_grad()
        dirichlet.negative_log_likelihood(log_alpha.exp(), log_probs.mean(0)).backward()
        optimiser.step()
    torch.testing.assert_close(log_alpha.exp(), truth, rtol=0.03, atol=0)
    torch.testing.assert_close(proxy_concentration(log_probs), truth, rtol=0.1, atol=0)


@pytest.mark.parametrize(("gap", "spread"), [(1.0, 0.1), (2.0, 0.3), (10.0, 3.0)])
def test_the_gaussian_expectation_matches_monte_carlo_where_the_expansion_holds_and_where_not(gap, spread):
    mean = torch.zeros(1, 10).double()
    mean[0, 0] = gap
    truth = (mean + spread * torch.randn(400_000, 10)).log_softmax(1).mean(0)
    p = mean.softmax(1)
    trace = spread**2 * (p - p * p).sum(1)
    few = 64 if spread < 1 else 20_000  # with so few samples, only the closed form is this accurate
    samples = mean[:, None] + spread * torch.randn(1, few, 10)
    result = gaussian_expected_log_probs(samples, mean, trace)[0]
    torch.testing.assert_close(result, truth, atol=0.004 if spread < 1 else 0.07, rtol=0)
    assert result[0].item() == pytest.approx(truth[0].item(), abs=0.015)


def test_the_divergence_estimate_and_the_bounds_on_two_dirichlets():
    teacher, student = torch.tensor([[60.0, 30.0, 20.0]]), torch.tensor([[55.0, 30.0, 20.0]])
    divergence = estimate_divergence(Dirichlet(teacher[0]).sample((1, 50_000)).log(), student)
    assert divergence.item() == pytest.approx(dirichlet.kl_divergence(teacher, student).item(), abs=0.02)
    ours, theirs = summarise(student), summarise(teacher)
    bounds, holds = error_bounds(divergence, ours["probs"], theirs["probs"])
    assert holds.item()
    assert bounds["aleatoric"].item() == pytest.approx(math.log(3) * math.sqrt(2 * divergence.item()))
    distance = math.sqrt(2 * divergence.item())
    assert bounds["total"].item() == pytest.approx(-distance * math.log(distance / 3))
    assert bounds["epistemic"].item() == pytest.approx(distance * (2 * math.log(3) - math.log(distance)))
    assert not error_bounds(divergence, ours["probs"], ours["probs"].flip(1))[1].item()  # 0.67 apart, over 1/2
    assert all((ours[name] - theirs[name]).abs() <= bound for name, bound in bounds.items())
    assert not error_bounds(torch.tensor([2.0]), ours["probs"], theirs["probs"])[1].item()
