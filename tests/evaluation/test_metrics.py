import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

from posthocdir import Uncertainty
from posthocdir import evaluation as ev
from posthocdir.evaluation.metrics import confidence_bins

tied_scores = st.lists(st.integers(0, 5), min_size=1, max_size=25)
judged_rows = st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=2, max_size=6)


def calibrated(rows, classes=4, seed=0):
    rng = np.random.default_rng(seed)
    probs = rng.dirichlet(np.full(classes, 0.5), rows)
    return probs, (rng.random((rows, 1)) > probs.cumsum(1)).sum(1)


def average_precision(positive, negative):
    """The mean, over positive rows, of the precision at that row's score."""
    positive, negative = np.array(positive), np.array(negative)
    return np.mean([(positive >= s).sum() / ((positive >= s).sum() + (negative >= s).sum()) for s in positive])


def test_scores_of_probabilities_match_their_definitions():
    probs, y = calibrated(500)
    assert ev.accuracy(probs, y) == np.mean(probs.argmax(1) == y)
    assert ev.nll(torch.tensor(probs), torch.tensor(y)) == pytest.approx(log_loss(y, probs))
    assert ev.brier_score(probs, y) == pytest.approx(((probs - np.eye(4)[y]) ** 2).sum(1).mean())
    assert ev.mean_entropy(probs) == pytest.approx(stats.entropy(probs, axis=1).mean())


def test_a_certain_mistake_is_finite():
    assert ev.nll([[1, 0]], [1]) == pytest.approx(87.3, abs=0.1)
    assert (ev.brier_score([[1, 0]], [1]), ev.expected_calibration_error([[1, 0]], [1])) == (2, 1)
    assert ev.mean_entropy([[1, 0]]) == 0


def test_ece_matches_scikit_learns_bins():
    probs, y = calibrated(1500)
    confidence, correct = probs.max(1), probs.argmax(1) == y
    gaps = abs(np.subtract(*calibration_curve(correct, confidence, n_bins=15, strategy="quantile")))
    assert ev.expected_calibration_error(probs, y, binning="mass") == pytest.approx(gaps.mean())
    gaps = abs(np.subtract(*calibration_curve(correct, confidence, n_bins=15)))
    counts = np.histogram(confidence, 15, (0, 1))[0]
    assert ev.expected_calibration_error(probs, y) == pytest.approx(np.average(gaps, weights=counts[counts > 0]))


def test_equal_confidences_share_a_bin():
    y = np.repeat([0, 1], [80, 20])
    assert ev.expected_calibration_error([[0.8, 0.2]] * 100, y, binning="mass") == pytest.approx(0)


def test_a_bin_holds_its_upper_edge():
    assert confidence_bins(np.array([0.7, 0.75, 0.8]), np.ones(3), bins=4).rows.tolist() == [2, 1]


def test_a_calibrated_model_seldom_passes_the_chance_error():
    samples = (calibrated(300, seed=seed) for seed in range(400))
    bins = [confidence_bins(probs.max(1), probs.argmax(1) == y) for probs, y in samples]
    assert 0.02 < np.mean([b.error > b.chance_error for b in bins]) < 0.1


@given(tied_scores, tied_scores)
def test_ood_score_matches_counting(inside, outside):
    score, a, b = ev.ood_score(inside, outside), np.array(inside), np.array(outside)
    assert score.auroc == pytest.approx(np.mean((b[:, None] > a) + (b[:, None] == a) / 2))
    assert score.aupr == pytest.approx(average_precision(outside, inside))
    assert score.fpr95 == pytest.approx(min((a >= t).mean() for t in b if (b >= t).mean() >= 0.95))


def test_fpr95_is_read_where_95_in_100_are_caught():
    assert ev.ood_score(np.arange(100), np.arange(100) + 0.5).fpr95 == pytest.approx(0.94)


def test_error_detection_takes_wrong_rows_as_positive():
    rng = np.random.default_rng(0)
    correct = rng.random(200) < 0.8
    u = rng.normal(size=200) + ~correct
    pairs = correct.sum() * (~correct).sum()
    assert ev.error_auroc(u, correct) == pytest.approx(stats.mannwhitneyu(u[~correct], u[correct]).statistic / pairs)
    assert ev.error_auprc(u, correct) == pytest.approx(average_precision(u[~correct], u[correct]))
    assert ev.error_auprc(u, correct, "correct") == pytest.approx(average_precision(-u[correct], -u[~correct]))


@given(judged_rows)
def test_risk_and_alc_average_over_the_orders_of_ties(rows):
    u, correct = map(np.array, zip(*rows, strict=True))
    counts = np.arange(1, len(u) + 1)
    orders = [
        list(p) for p in itertools.permutations(range(len(u))) if all(u[a] <= u[b] for a, b in itertools.pairwise(p))
    ]
    accuracies = np.mean([correct[order].cumsum() / counts for order in orders], 0)
    coverage, risk = ev.risk_coverage_curve(u, correct)
    np.testing.assert_allclose([coverage, risk], [counts / len(u), 1 - accuracies], atol=1e-12)
    assert ev.aurc(u, correct) == pytest.approx(1 - accuracies.mean())
    if 0 < correct.mean() < 1:
        perfect = np.sort(correct)[::-1].cumsum() / counts
        lift = (accuracies.mean() / correct.mean() - 1) / (perfect.mean() / correct.mean() - 1)
        assert ev.alc(u, correct) == pytest.approx(lift, abs=1e-9)


@pytest.mark.parametrize("metric", [ev.error_auroc, ev.error_auprc, ev.alc])
@pytest.mark.parametrize(("value", "word"), [(True, "right"), (False, "wrong")])
def test_an_undefined_metric_says_why(metric, value, word):
    with pytest.raises(ev.UndefinedMetricError, match=f"Every prediction is {word}"):
        metric([1, 2, 3], [value] * 3)


def test_every_measure_is_signed_so_that_higher_is_more_uncertain():
    alpha = np.array([[90.0, 5, 5], [1.0, 1.2, 0.9]])
    probs, low_high = alpha / alpha.sum(1, keepdims=True), np.array([0.1, 0.9])
    result = Uncertainty(np.zeros(2), probs, alpha, low_high, None, low_high, low_high, np.zeros(2, bool))
    np.testing.assert_allclose(ev.measure_of(result, "differential_entropy"), [*map(stats.dirichlet.entropy, alpha)])
    for name in (None, "total", "epistemic", "max_probability", "differential_entropy", "precision"):
        assert np.diff(ev.measure_of(result, name)) > 0
    with pytest.raises(ValueError, match="does not define 'aleatoric'"):
        ev.measure_of(result, "aleatoric")


@pytest.mark.parametrize("rows", [400, 160_000])
def test_the_interval_of_a_mean_is_the_normal_one(rows):
    x = np.random.default_rng(0).normal(size=rows)
    ends = ev.bootstrap_interval(np.mean, x, n_resamples=1000)
    np.testing.assert_allclose(ends - x.mean(), np.array([-1.96, 1.96]) * stats.sem(x), rtol=0.12)


def test_unpaired_sets_are_resampled_apart():
    a, b = np.random.default_rng(0).normal(size=(2, 800))
    low, high = ev.bootstrap_interval(lambda a, b: a.mean() - b.mean(), a, b[:200], paired=False, n_resamples=1000)
    assert high - low == pytest.approx(2 * 1.96 * np.hypot(stats.sem(a), stats.sem(b[:200])), rel=0.1)


def test_the_interval_of_ece_holds_its_estimate():
    probs, y = calibrated(300)
    low, high = ev.bootstrap_interval(ev.expected_calibration_error, probs, y)
    assert 0 <= low < ev.expected_calibration_error(probs, y) < high


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ev.nll([[2.0, -1.0]], [0]), "softmax"),
        (lambda: ev.nll([[np.nan, 0.5]], [0]), "NaN"),
        (lambda: ev.nll([0.5, 0.5], [0, 1]), r"\(rows, classes\)"),
        (lambda: ev.accuracy([[0.5, 0.5]], [2]), "indices from 0 to 1"),
        (lambda: ev.accuracy([[0.5, 0.5]], ["cat"]), "position"),
        (lambda: ev.brier_score([[0.5, 0.5]], [0, 1]), "one class index per row"),
        (lambda: ev.expected_calibration_error([[0.5, 0.5]], [0], binning="log"), "'width', 'mass'"),
        (lambda: ev.ood_score([], [1]), "at least one"),
        (lambda: ev.ood_score([0], [np.nan]), "outside contains NaN"),
        (lambda: ev.aurc([1, 2], [3, 4]), "predicted == y"),
        (lambda: ev.bootstrap_interval(ev.aurc, [1, 2], [True]), "paired=False"),
    ],
)
def test_bad_arrays_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
