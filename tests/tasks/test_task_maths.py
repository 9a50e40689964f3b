"""The maths of the tasks, against independent answers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from task_problems import WORDS, default_for, problem, scenes, sentences
from torch.nn import functional as F

from posthocdir import DirichletDistiller, Laplace
from posthocdir.dirichlet.measures import summarise
from posthocdir.evaluation.conformal import conformal_quantile, thinned
from posthocdir.fitting.row_score import fit_row_score
from posthocdir.fitting.temperature import label_scaling
from posthocdir.tasks.layouts import at_centres
from posthocdir.tasks.likelihoods import Categorical

seeds = st.integers(0, 10_000)


@given(seeds, st.integers(2, 40), st.floats(0, 25))
def test_a_map_has_the_textbook_mutual_information(seed, classes, log_evidence):
    logits = torch.tensor(np.random.default_rng(seed).normal(0, 4, (2, classes, 9))).float()
    alpha = np.exp(log_evidence) * logits.softmax(1) + 0.3 / classes
    wide = alpha.double().clamp_max(1e7)  # where float64's digamma still resolves it
    h = [x * ((x + 1).digamma() - x.log()) for x in (wide, wide.sum(1))]
    np.testing.assert_allclose(summarise(alpha, has_prior=True)["epistemic"], (h[0].sum(1) - h[1]) / alpha.sum(1), 1e-3)


@given(seeds, st.integers(2, 300))
def test_the_quick_label_is_argmax_with_its_ties(seed, classes):
    logits = torch.tensor(np.random.default_rng(seed).integers(-3, 3, (2, classes, 4, 5))).float()
    assert torch.equal(Categorical().label(logits), logits.argmax(1))


@given(st.lists(st.sampled_from([1, 2, 4, 8, 16]), min_size=4, max_size=4))
def test_coarse_positions_are_the_nearest_centres(sizes):
    x = torch.randn(2, 3, *sizes[:2])
    assert torch.equal(at_centres(x, sizes[2:]), F.interpolate(x, sizes[2:], mode="nearest-exact"))


@given(seeds, st.floats(0.5, 0.94))
def test_the_risk_threshold_is_the_least_that_meets_the_bound(seed, coverage):
    rng = np.random.default_rng(seed)
    rows = [rng.random(size) for size in rng.integers(1, 9, 20)]

    def bound(level):
        return (sum((row > level).mean() for row in rows) + 1) / (len(rows) + 1)

    owners = np.repeat(np.arange(20), [*map(len, rows)])
    found = conformal_quantile(np.concatenate(rows), coverage, owners)
    assert found == min(s for s in np.concatenate(rows) if bound(s) <= 1 - coverage + 1e-9)
    singles = rng.random(30)
    assert conformal_quantile(singles, coverage) == np.sort(singles)[int(np.ceil(31 * coverage - 1e-7)) - 1]
    scores = rng.random(3000)
    assert 0 <= (scores[thinned(scores, np.zeros(3000))] > coverage).mean() - (scores > coverage).mean() + 1e-12 < 2e-3


def test_frequent_labels_get_their_own_scaling_and_rare_ones_the_common_one():
    truth = torch.randn(4000, 8) * 2 - torch.tensor([0.0] * 7 + [10.0])
    y = torch.bernoulli(truth.sigmoid()).long()
    logits = truth * torch.tensor([1.5, 2, 2.5, 3, 2, 2, 1.5, 2]) + 1
    slopes, offsets = label_scaling(logits, y)
    for label in range(7):
        own = LogisticRegression(C=1e6).fit(logits[:, label, None], y[:, label])
        np.testing.assert_allclose([slopes[label], offsets[label]], [own.coef_[0, 0], own.intercept_[0]], atol=0.1)
    assert y[:, 7].sum() < 5 and abs(slopes[7] - 0.5) < 0.12 and abs(offsets[7] + 0.5) < 0.3
    slopes, offsets = label_scaling(truth, y)
    assert not offsets.any() and (slopes - 1).abs().max() < 0.1


def test_a_laplace_over_labels_has_each_logistic_regression_s_variance():
    model, x = torch.nn.Linear(4, 3, bias=False), torch.randn(500, 4)
    torch.nn.init.normal_(model.weight, std=0.2)  # near 0 the Kronecker factors are exact
    uq = Laplace(task="multilabel", prior_precision=2.0).fit(model, x, validation=torch.randn(30, 4))
    p, new = model(x).sigmoid().detach(), torch.randn(20, 4)
    precisions = torch.einsum("nl,ni,nj->lij", p * (1 - p), x, x) + 2 * torch.eye(4)
    variance, q = torch.einsum("ni,lij,nj->nl", new, precisions.inverse(), new), model(new).sigmoid().detach()
    np.testing.assert_allclose(uq.predict_uncertainty(new).epistemic, variance * q * (1 - q) / 2, 0.15)


@pytest.mark.parametrize("shared, tail", [(0.0, "normal"), (1.0, "normal"), (0.3, "exponential")])
def test_false_alarms_hold_at_sizes_within_and_beyond_those_held_out(shared, tail):
    rng = np.random.default_rng(0)

    def rows(lengths):
        scores = getattr(rng, tail)(size=(len(lengths), max(lengths))) + shared * rng.normal(size=(len(lengths), 1))
        return torch.tensor(scores).float(), torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]

    held = rows(np.geomspace(8, 128, 4000).astype(int))
    score = fit_row_score([held], held[0][held[1]], logarithm=False)
    threshold = score(*held).quantile(0.95)
    rates = {n: float((score(*rows([n] * 1000)) > threshold).float().mean()) for n in (2, 10, 30, 100, 1000)}
    assert max(rates.values()) < 0.085 and min(rates[n] for n in (10, 30, 100)) > 0.025, rates


def test_a_small_unfamiliar_part_is_noticed_in_a_row_of_any_size():
    uq, long = default_for("tokens"), sentences(200, (60, 60))
    assert uq.predict_uncertainty(long).is_ood.mean() < 0.1
    long["ids"][:, 20] = WORDS + torch.arange(200) % 10
    result = uq.predict_uncertainty(long)
    assert result.is_ood.mean() > 0.5 and result.position_is_ood[:, 20].mean() > 0.7


def test_images_nine_times_as_large_as_those_held_out_keep_their_false_alarms():
    assert default_for("pixels").predict_uncertainty(scenes(60, (48, 60))[0]).is_ood.mean() < 0.12


def test_a_patch_of_one_pixel_in_eighty_flags_its_image():
    uq, x = default_for("pixels"), scenes(60, (48, 60))[0]
    x[:, :, 20:26, 20:26] = problem("pixels").unfamiliar(60)[0][:, :, :6, :6]
    result = uq.predict_uncertainty(x)
    assert result.is_ood.mean() > 0.8 and result.position_is_ood[:, 21:25, 21:25].mean() > 0.8


def test_validation_frames_of_one_video_do_not_flag_most_other_images():
    (x, y), new = scenes(20), scenes(200)[0]
    plainest = default_for("pixels").predict_uncertainty(x).score.argmin()
    x, y = x[plainest] + 0.01 * torch.randn(40, *x.shape[1:]), y[plainest]
    uq = DirichletDistiller(task="pixels", random_state=0)
    with pytest.warns(UserWarning, match="frames of one video"):
        uq.fit(problem("pixels").model, scenes(100), validation=(x, y.expand(40, -1, -1)))
    assert uq.predict_uncertainty(new).is_ood.mean() < 0.12
