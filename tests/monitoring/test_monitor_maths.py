"""The monitor's guarantees and estimates, against simulations and plain recomputation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax

from posthocdir.monitoring import accuracy, detector, martingales, recent


def run(state, signals, predicted, rate):
    for start in range(0, len(signals), martingales.MOST_ROWS):
        rows = slice(start, start + martingales.MOST_ROWS)
        state = detector.advance(state, signals[rows], predicted[rows], rate)[0]
    return state


def test_every_bet_is_a_density_and_the_stakes_sum_to_one():
    p = (np.arange(40_000)[:, None] + 0.5) / 40_000
    np.testing.assert_allclose(martingales.signal_returns(p).mean(0), 1, atol=1e-5)
    for classes in (2, 5):
        returns = martingales.class_returns(p.repeat(classes, 1))
        np.testing.assert_allclose(returns.mean(0), 1, atol=1e-5)
        assert returns.min() > 0 and martingales.stakes(4, classes).sum() == pytest.approx(1)


def test_the_wealth_is_the_sum_over_every_start():
    returns = np.random.default_rng(0).uniform(0.5, 1.6, (30, 1, 1, 1))
    bets = martingales.Bets(*np.zeros((3, 1, 1, 1)))
    bets = martingales.play(martingales.play(bets, returns[:12], 0).bets(), returns[12:], 12).bets()
    from_each = np.array([returns[start:].prod() for start in range(30)])
    assert bets.wealth.item() == pytest.approx(from_each @ -np.diff(martingales.waiting(np.arange(31))))
    assert (bets.best.item(), bets.start.item()) == (pytest.approx(from_each.max()), from_each.argmax())


def test_p_values_are_uniform_and_independent_however_small_the_reference():
    rng, found = np.random.default_rng(0), []
    for _ in range(400):
        values, predicted = rng.exponential(size=(105, 1)), (rng.random(105) < 0.2).astype(int)
        edges, gaps = martingales.open_urns(values[:5])
        signal = martingales.upper_p_values(martingales.bins_of(values[5:], edges), gaps[None], rng.random((100, 1)))
        mix = martingales.class_p_values(predicted[5:], np.bincount(predicted[:5], minlength=2), rng.random((100, 1)))
        found.append(np.c_[signal, mix])
    for p in np.transpose(found, (2, 0, 1)):
        assert stats.kstest(p.ravel(), "uniform").pvalue > 0.01
        # against a fixed sample of five, the mean of a stream would vary fifteen times as much
        assert p.mean(1).var() == pytest.approx(1 / 12 / 100, rel=0.2)


@pytest.mark.parametrize("reference", [3, 200])
def test_false_alarms_stay_under_the_rate_with_ties_and_a_small_reference(reference):
    rng, alarms = np.random.default_rng(reference), []
    for seed in range(40):
        signals = np.c_[rng.exponential(size=1200), rng.integers(3, size=1200), np.zeros(1200)]
        signals[reference:] += 1e-6  # another batch size rounds differently
        predicted = rng.choice(3, 1200, p=[0.8, 0.18, 0.02])
        state = detector.start(signals[:reference], predicted[:reference], 3, seed)
        alarms.append(run(state, signals[reference:], predicted[reference:], 0.25)["alarm"][0] >= 0)
    assert np.mean(alarms) <= 0.25


def test_a_change_after_a_hundred_thousand_quiet_rows_is_caught_and_dated():
    rng = np.random.default_rng(0)
    signals, predicted = rng.normal(size=(101_100, 2)), rng.integers(2, size=101_100)
    signals[100_100:, 1] -= 0.4
    state = run(detector.start(signals[:100], predicted[:100], 2, 0), signals[100:], predicted[100:], 0.01)
    assert state["alarm"][0] > 100_000 and abs(state["alarm"][1] - 100_000) < 100
    assert state["moves"][:, :2].tolist() == [[1, martingales.DIRECTIONS.index("down")]]


def test_a_sharp_change_is_dated_better_than_by_the_best_bet():
    rng, errors = np.random.default_rng(0), []
    for _ in range(300):
        ranks = np.r_[rng.random(94), 1 - 0.005 * rng.random(6)]
        fresh = martingales.Bets(*np.zeros((3, 1, 2, len(martingales.SHARES))))
        played = martingales.play(fresh, martingales.signal_returns(1 - ranks[:, None]), 200)
        errors.append([martingales.dated(ranks, 200) - 294, played.likeliest_start(99, 0, 0) - 294])
    ours, best_bet = np.abs(errors).mean(0)
    assert ours < min(best_bet, 1)


def sums(expected, outcomes, window=None):
    rows = recent.RecentRows(window or len(expected), 1, 2, 0)
    rows.append({"predicted": np.zeros(len(expected), int), "expected": expected, "outcomes": outcomes})
    return rows.sums()


@given(st.integers(1, 6), st.lists(st.tuples(st.booleans(), st.integers(1, 70)), min_size=1, max_size=8))
@settings(max_examples=30)
def test_running_sums_are_those_of_the_rows_whatever_the_order_of_calls(window, calls):
    rng, rows, expected, outcomes = np.random.default_rng(0), recent.RecentRows(window, 1, 2, 0), [], []
    for late, count in calls:
        if late and expected:
            numbers, right = rng.integers(rows.first, rows.end, count), rng.random(count)
            rows.label(numbers, right)
            for number, value in zip(numbers, right, strict=True):
                outcomes[number] = value
        else:
            new = {
                "expected": rng.random(count),
                "outcomes": rng.integers(-1, 2, count),
                "keys": rng.random((count, 3)),
            }
            rows.append(new | {"predicted": np.ones(count, int)})
            expected, outcomes = [*expected, *new["expected"]], [*outcomes, *new["outcomes"]]
    e, r = np.array([expected, outcomes])[:, -10 * window :]
    inside = np.arange(len(e)) >= len(e) - window
    whole, *labelled = rows.sums()
    assert (whole.rows, rows.counts.tolist()) == (inside.sum(), [0, inside.sum()])
    assert sorted(n for cell in rows.by_key.cells.values() for n in cell) == [*range(rows.first, rows.end)]
    for found, chosen in zip(labelled, (inside & (r >= 0), ~inside & (r >= 0)), strict=True):
        assert found.rows == chosen.sum()
        if chosen.any():
            wanted = r[chosen].mean(), (r - e)[chosen].var()
            assert (found.right, found.residual_variance(1)) == pytest.approx(wanted, abs=1e-6)


def test_where_confidence_tells_nothing_the_interval_is_clopper_and_pearsons():
    outcomes = np.r_[np.ones(18), np.zeros(2), -np.ones(80)]
    ends = accuracy.prediction_powered(*sums(np.full(100, 0.5), outcomes)[:2])
    assert ends == pytest.approx(tuple(stats.binomtest(18, 20).proportion_ci()))


@pytest.mark.parametrize("labels", [5, 30, 150])
@pytest.mark.parametrize("model", ["calibrated", "nearly perfect", "confidently wrong", "shares"])
def test_the_interval_holds_the_truth_however_wrong_the_confidence_is(model, labels):
    rng, held, widths = np.random.default_rng(labels), [], []
    for _ in range(1000):
        e = rng.beta(0.6, 0.25, 300)
        chance = {"nearly perfect": 0.9 + 0.1 * e, "confidently wrong": 0.8 - 0.5 * e}.get(model, e)
        r = rng.binomial(20, chance) / 20 if model == "shares" else (rng.random(300) < chance) * 1.0
        window, known = (
            recent.Sums(n, 0, e[:n].mean(), r[:n].mean(), *np.cov(e[:n], r[:n], bias=True).flat[[0, 3, 1]], None)
            for n in (300, labels)
        )
        low, high = accuracy.prediction_powered(window, known)
        held.append(low <= r.mean() <= high)
        widths.append(high - low)
    assert np.mean(held) >= 0.95
    if model == "calibrated" and labels > 5:  # narrower than from the labels alone
        assert np.mean(widths) < np.ptp(stats.binomtest(round(0.706 * labels), labels).proportion_ci())


@pytest.mark.parametrize("shares", [[0.95, 0.05], [0.1, 0.7, 0.2]])
def test_the_shares_of_classes_are_found_through_a_biased_and_overconfident_model(shares):
    rng, classes = np.random.default_rng(0), len(shares)

    def answers(y):
        probs = softmax(4 * (1.5 * np.eye(classes)[y] + rng.normal(size=(len(y), classes))) + np.arange(classes), 1)
        return probs.argmax(1), probs.max(1)

    y = rng.integers(classes, size=30_000)
    outcomes = ((reference := answers(y))[0] == y).astype(int)
    predicted, confidence = answers(rng.choice(classes, 30_000, p=shares))
    votes = np.bincount(predicted, accuracy.margins_of(confidence, classes)) / len(predicted)
    inverse = accuracy.unmixing(*reference, outcomes, y, classes)
    assert accuracy.prior_of(votes, inverse) == pytest.approx(shares, abs=0.015)
    assert np.abs(np.bincount(predicted) / len(predicted) - shares).max() > 0.1
    from_older_file = accuracy.unmixing(*reference, outcomes, None, classes)
    np.testing.assert_array_equal(from_older_file, inverse if classes == 2 else [])
