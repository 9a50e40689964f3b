import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError

import posthocdir
from posthocdir import evaluation as ev
from posthocdir.methods import Softmax


def overconfident(rng, rows, prior=(1, 1, 1, 1)):
    """Probabilities that are too sharp, so that only the conformal step can give the coverage."""
    truth = rng.dirichlet(prior, rows)
    return truth**2 / (truth**2).sum(1, keepdims=True), (rng.random((rows, 1)) > truth.cumsum(1)).sum(1)


@pytest.fixture
def fitted(digits):
    return digits.fit(Softmax(classes=list("abcdefg"), random_state=0))


@pytest.mark.parametrize("score", ["plain", "adaptive"])
@pytest.mark.parametrize("rows", [9, 25])
def test_coverage_over_many_splits_is_the_finite_sample_value(score, rows):
    rng, covered = np.random.default_rng(0), []
    for _ in range(800):
        probs, y = overconfident(rng, rows + 100)
        thresholds = ev.conformal_thresholds(probs[:rows], y[:rows], 0.9, score=score)
        covered.append(ev.prediction_sets(probs[rows:], thresholds, score=score)[np.arange(100), y[rows:]].mean())
    assert np.mean(covered) == pytest.approx(math.ceil(0.9 * (rows + 1)) / (rows + 1), abs=0.01)


def test_class_conditional_sets_cover_a_rare_class():
    rng, covered = np.random.default_rng(0), {False: [], True: []}
    for _ in range(150):
        probs, y = overconfident(rng, 1000, prior=(4, 4, 0.7))
        for conditional, found in covered.items():
            thresholds = ev.conformal_thresholds(probs[:500], y[:500], class_conditional=conditional)
            sets = ev.prediction_sets(probs[500:], thresholds)
            found.append([sets[y[500:] == k, k].mean() for k in range(3)])
    assert np.mean(covered[False], 0)[2] < 0.6
    np.testing.assert_allclose(np.mean(covered[True], 0), 0.91, atol=0.02)


def test_adaptive_sets_take_classes_until_their_mass_passes_the_level():
    sets = ev.prediction_sets([[0.2, 0.5, 0.3], [0.9, 0.05, 0.05], [0.3, 0.35, 0.35]], [0.75] * 3, score="adaptive")
    assert sets.tolist() == [[False, True, True], [True, False, False], [True, True, True]]


@given(st.integers(0, 1000), st.floats(0.05, 0.9), st.sampled_from(["plain", "adaptive"]))
def test_sets_grow_with_coverage_and_cover_their_own_rows(seed, coverage, score):
    probs, y = overconfident(np.random.default_rng(seed), 40)
    small, large = (
        ev.prediction_sets(probs, ev.conformal_thresholds(probs, y, level, score=score), score=score)
        for level in (coverage, 0.95)
    )
    assert (small <= large).all() and small[np.arange(40), y].mean() >= coverage
    assert score == "plain" or small.any(1).all()


@pytest.mark.parametrize(("coverage", "needed"), [(0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99)])
def test_too_few_rows_are_refused_with_the_number_needed(coverage, needed):
    probs, y = overconfident(np.random.default_rng(0), needed)
    assert ev.conformal_thresholds(probs, y, coverage)[0] == (1 - probs[np.arange(needed), y]).max()
    with pytest.raises(ValueError, match=f"at least {needed} held-out rows or groups, and there are {needed - 1}"):
        ev.conformal_thresholds(probs[1:], y[1:], coverage)


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=1, max_size=30), st.floats(0.01, 0.9))
def test_the_abstention_threshold_is_the_highest_that_meets_the_error_rate(rows, rate):
    u, correct = map(np.array, zip(*rows, strict=True))
    if allowed := [t for t in u if (~correct[u <= t]).mean() <= rate]:
        assert ev.abstention_threshold(u, correct, error_rate=rate) == max(allowed)
    else:
        with pytest.raises(ValueError, match="No threshold meets"):
            ev.abstention_threshold(u, correct, error_rate=rate)


@pytest.mark.parametrize("rows", [200, 400, 1000])
def test_a_confident_threshold_is_the_last_that_passes_an_exact_binomial_test(rows):
    rng, ends = np.random.default_rng(0), np.arange(1, 21) * rows // 20
    for _ in range(10):
        u = np.arange(rows) / rows
        correct = rng.random(rows) > u**3
        passes = stats.binom.cdf((~correct).cumsum()[ends - 1], ends, 0.2) <= 0.1 / 20
        assert ev.abstention_threshold(u, correct, error_rate=0.2, confidence=0.9) == u[ends[passes][-1] - 1]


def test_abstention_targets_hold_on_new_rows():
    # a row of uncertainty u is wrong with probability u², so a threshold t answers t of the rows and errs on t² / 3
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        u = rng.random(1000)
        correct = rng.random(1000) > u**2
        sure, plain = (ev.abstention_threshold(u, correct, error_rate=0.1, confidence=c) for c in (0.9, None))
        found.append([sure**2 / 3, plain**2 / 3, ev.abstention_threshold(u[:19], coverage=0.8)])
    sure, plain, answered = np.transpose(found)
    assert (sure <= 0.1).mean() >= 0.9 and sure.mean() > 0.04
    assert plain.mean() == pytest.approx(0.1, abs=0.005) and answered.mean() == pytest.approx(0.8, abs=0.015)


@pytest.mark.parametrize("options", [{}, {"score": "adaptive"}, {"class_conditional": True}])
def test_an_estimator_gives_the_sets_of_its_probabilities(fitted, digits, options):
    x, y = digits.test
    assert fitted.conformalize((x, fitted.classes_[y]), 0.95, **options) is fitted
    thresholds = ev.conformal_thresholds(fitted.predict_proba(x), y, 0.95, **options)
    expected = ev.prediction_sets(fitted.predict_proba(digits.unseen), thresholds, score=options.get("score", "plain"))
    np.testing.assert_array_equal(fitted.predict_set(digits.unseen), expected, strict=True)


def test_an_estimator_abstains_to_meet_its_target(fitted, digits):
    x, y = digits.test
    wrong = fitted.predict(x) != fitted.classes_[y]
    declined = fitted.calibrate_abstention((x, y), error_rate=0.008, measure="max_probability").abstains(x)
    assert wrong[~declined].mean() <= 0.008 < wrong.mean()
    assert fitted.calibrate_abstention(x, coverage=0.8).abstains(x).mean() == pytest.approx(0.2, abs=0.01)
    assert (~fitted.abstains(x)).sum() == math.ceil(0.8 * (len(x) + 1))  # the row on the threshold is answered
    assert fitted.abstains(digits.unseen).mean() > 0.7


def test_decisions_are_saved_and_a_new_fit_clears_them(fitted, digits, tmp_path):
    fitted.conformalize(digits.test, 0.99).calibrate_abstention(digits.test, coverage=0.9).save(tmp_path / "uq")
    loaded = posthocdir.load(tmp_path / "uq", digits.model)
    np.testing.assert_array_equal(loaded.predict_set(digits.unseen), fitted.predict_set(digits.unseen))
    np.testing.assert_array_equal(loaded.abstains(digits.unseen), fitted.abstains(digits.unseen))
    digits.fit(fitted)
    with pytest.raises(NotFittedError, match="Call conformalize"):
        fitted.predict_set(digits.unseen)
    with pytest.raises(NotFittedError, match="Call calibrate_abstention"):
        fitted.abstains(digits.unseen)


def test_refusals_leave_the_earlier_rule(fitted, digits):
    x, y = digits.test
    before = fitted.conformalize((x, y)).predict_set(x)
    for call, message in [
        (lambda: fitted.conformalize(x), "needs labels"),
        (lambda: fitted.conformalize((x, y), 90), "coverage"),
        (lambda: fitted.conformalize((x, y), score="aps"), "'plain', 'adaptive'"),
        (lambda: fitted.calibrate_abstention(x, error_rate=0.1), "needs labels"),
        (lambda: fitted.calibrate_abstention((x, y)), "exactly one target"),
        (lambda: fitted.calibrate_abstention(x, coverage=0.9, confidence=0.9), "with error_rate="),
        (lambda: fitted.calibrate_abstention((x, y), error_rate=1e-4, confidence=0.9), "No threshold meets"),
        (lambda: fitted.calibrate_abstention(x, coverage=0.9, measure="precision"), "does not define"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_array_equal(fitted.predict_set(x), before)


def test_a_pipeline_sends_decisions_through_its_transformers(digits):
    (x, y), (held_x, held_y) = ([part.numpy() for part in pair] for pair in (digits.train, digits.test))
    pipeline = posthocdir.make_pipeline(PCA(10), Softmax(random_state=0)).fit(x, y)
    assert pipeline.conformalize((held_x, held_y)).calibrate_abstention(data=held_x, coverage=0.7) is pipeline
    assert pipeline.predict_set(held_x)[np.arange(len(held_y)), held_y].mean() == pytest.approx(0.9, abs=0.01)
    assert pipeline.abstains(x=held_x).mean() == pytest.approx(0.3, abs=0.01)
