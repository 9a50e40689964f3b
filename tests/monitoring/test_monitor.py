"""The monitor: its guarantee by simulation, its power, its accuracy estimate, and its life in a service."""

import copy
import dataclasses
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from problems import blobs
from scipy import stats
from sklearn.preprocessing import StandardScaler
from torch import nn

import posthocdir
from posthocdir.methods import Softmax
from posthocdir.monitoring import detector, ranks, stream, wealth


def run(state, signals, predicted, rate):
    for start in range(0, len(signals), wealth.MOST_ROWS):
        rows = slice(start, start + wealth.MOST_ROWS)
        state = detector.advance(state, signals[rows], predicted[rows], rate)[0]
    return state


def test_every_bet_is_a_density_and_the_stakes_sum_to_one():
    p = (np.arange(40_000)[:, None] + 0.5) / 40_000
    np.testing.assert_allclose(wealth.signal_returns(p).mean(0), 1, atol=1e-5)
    for classes in (2, 5):
        returns = wealth.class_returns(p.repeat(classes, 1))
        np.testing.assert_allclose(returns.mean(0), 1, atol=1e-5)
        assert returns.min() > 0 and wealth.stakes(4, classes).sum() == pytest.approx(1)


def test_the_wealth_is_the_sum_over_every_start():
    returns = np.random.default_rng(0).uniform(0.5, 1.6, (30, 1, 1, 1))
    bets = wealth.Bets(*np.zeros((3, 1, 1, 1)))
    bets = wealth.play(wealth.play(bets, returns[:12], 0).bets(), returns[12:], 12).bets()
    from_each = np.array([returns[start:].prod() for start in range(30)])
    assert bets.wealth.item() == pytest.approx(from_each @ -np.diff(wealth.waiting(np.arange(31))))
    assert (bets.best.item(), bets.start.item()) == (pytest.approx(from_each.max()), from_each.argmax())


def test_p_values_are_uniform_and_independent_however_small_the_reference():
    rng, found = np.random.default_rng(0), []
    for _ in range(400):
        values, predicted = rng.exponential(size=(105, 1)), (rng.random(105) < 0.2).astype(int)
        edges, gaps = ranks.open_urns(values[:5])
        signal = ranks.upper_p_values(ranks.bins_of(values[5:], edges), gaps[None], rng.random((100, 1)))
        mix = ranks.class_p_values(predicted[5:], np.bincount(predicted[:5], minlength=2), rng.random((100, 1)))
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
    assert state["moves"][:, :2].tolist() == [[1, wealth.DIRECTIONS.index("down")]]


def draw(rows, noise=0.0):
    """Logits that are calibrated, until `noise` is added to them."""
    x = 2 * torch.randn(rows, 3)
    return x + noise * torch.randn(rows, 3), torch.multinomial(x.softmax(1), 1)[:, 0]


@pytest.fixture(scope="module")
def plain():
    torch.manual_seed(0)
    model = nn.Linear(3, 3, bias=False)
    model.weight.data = torch.eye(3)
    return Softmax(classes=["ant", "bee", "<b>cat"]).fit(model, draw(100), validation=draw(2000))


def test_it_says_what_moved_which_way_and_since_when(plain):
    for change, cause, way in [
        (lambda x: x / 2, "score", "up"),
        (lambda x: 2 * x, "score", "down"),
        (lambda x: torch.where(x.argmax(1, keepdim=True) == 1, x[:, [1, 0, 2]], x), "class bee", "down"),
    ]:
        monitor = plain.monitor()
        quiet = monitor.observe(draw(1500)[0])
        assert (quiet.drifted, quiet.since, quiet.causes) == (False, None, []) and "no drift" in repr(quiet)
        status = monitor.observe(change(draw(600)[0]))
        assert status.drifted and abs(status.since - 1500) < 60 and status.moves[cause][0] == way
        assert cause.startswith("class") == all(name.startswith("class") for name in status.causes)  # the same scores
        assert monitor.observe(draw(2000)[0]).since == status.since  # the alarm stays


def test_a_change_that_moves_no_prediction_and_no_score_is_seen_in_the_probabilities(plain):
    x = draw(1500)[0]
    swapped = (x.argmax(1) == 0) & (x[:, 1] < x[:, 2])  # where ant leads, bee now always comes second
    status = plain.monitor().observe(torch.where(swapped[:, None], x[:, [0, 2, 1]], x))
    assert status.drifted and set(status.causes) <= {"class bee probability", "class <b>cat probability"}


def test_the_default_is_watched_through_its_causes_with_no_second_pass(default, digits):
    (x, _), monitors = digits.test, [default.monitor(), default.monitor()]
    for rows, drifted in ((x, False), (0.6 * x, True)):
        by_rows, by_result = monitors[0].observe(rows), monitors[1].observe(default.predict_uncertainty(rows))
        assert by_rows.drifted == drifted and by_rows.moves == by_result.moves
    means = monitors[1].history().filter(like="rank:")
    assert means.notna().all(axis=None) and "rank:faintness" in means and by_rows.moves["faintness"][0] == "up"
    assert by_rows.moves["input_scale"][0] == "down"  # far under the floor that the score puts on a cause
    with pytest.warns(UserWarning, match="built by hand"):
        assert default.monitor().observe(dataclasses.replace(default.predict_uncertainty(digits.unseen))).drifted


def test_batch_sizes_and_threads_do_not_matter(plain):
    x = torch.cat([draw(330)[0], draw(320)[0] / 3])
    whole, pieces, threaded = plain.monitor(), plain.monitor(), plain.monitor()
    whole.observe(x)
    for part in x.tensor_split([1, 2, 99, 100, 101, 345, 346, 500]):
        pieces.observe(part)
    assert whole.status.drifted and whole.status.moves == pieces.status.moves
    pd.testing.assert_frame_equal(whole.history(), pieces.history())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(threaded.observe, x.split(25)))
    assert threaded.status.rows == len(x)


def test_accuracy_is_estimated_and_labels_tighten_its_interval(plain):
    monitor, (x, y) = plain.monitor(), draw(1000)
    truth, statuses = plain.score(x, plain.classes_[y]), [monitor.observe(x)]
    statuses += [monitor.observe(x[rows], y[rows]) for rows in (slice(200), slice(200, None))]
    assert [(status.rows, status.labelled) for status in statuses] == [(1000, 0), (1000, 200), (1000, 1000)]
    lows, highs = np.transpose([status.accuracy_interval for status in statuses])
    assert (lows < truth).all() and (truth < highs).all() and (np.diff(highs - lows) < 0).all()
    assert statuses[0].flagged == pytest.approx(plain.predict_uncertainty(x).is_ood.mean())
    fresh = draw(50)
    assert monitor.observe(*fresh).rows == 1050
    with pytest.warns(UserWarning, match="50 of these rows"):
        assert monitor.observe(*fresh, seen_before=True).rows == 1050


def test_inputs_that_only_fade_lower_the_estimate_less_than_the_confidence(default, digits):
    x, y = 0.3 * digits.test[0], digits.test[1]
    truth, result = default.score(x, y), default.predict_uncertainty(x)
    assert abs(default.monitor().observe(result).accuracy - truth) < 0.7 * (truth - result.probs.max(1).mean())


def test_labels_from_before_the_window_tighten_it_too(plain):
    monitor, (x, y) = plain.monitor(reference=draw(100)[0]), draw(3000)
    wide, narrow = (np.ptp(s.accuracy_interval) for s in (monitor.observe(x), monitor.observe(x[:1500], y[:1500])))
    assert narrow < wide / 2 and (monitor.status.rows, monitor.status.labelled) == (3000, 0)


def test_a_change_in_the_labels_alone_is_invisible_until_labels_come(plain):
    monitor, (x, y) = plain.monitor(), draw(1000)
    blind, seeing = monitor.observe(x), monitor.observe(x[:150], y.roll(1)[:150])
    assert (
        not seeing.drifted
        and blind.accuracy > 0.7
        and seeing.accuracy_interval[0] < 1 / 3 < seeing.accuracy_interval[1]
    )


def test_memory_is_bounded(plain, monkeypatch):
    monkeypatch.setattr(stream, "MOST_ENTRIES", 8)
    monitor, sizes = plain.monitor(window=50), []
    for _ in range(4):
        monitor.observe(draw(1250)[0])
        sizes.append(len(pickle.dumps(monitor)))
    assert np.ptp(sizes) < 1000 and monitor.history().rows.tolist() == [*range(800, 5000, 800), 5000]


def test_it_carries_on_after_a_restart_with_or_without_the_model(default, digits, tmp_path):
    monitor, x = default.monitor(0.05, window=300), digits.test[0]
    monitor.observe(x)
    monitor.save(tmp_path / "monitor")
    loaded, bare = (posthocdir.load(tmp_path / "monitor", model) for model in (digits.model, None))
    with pytest.raises(ValueError, match="without its model"):
        bare.observe(x)
    with pytest.raises(ValueError, match="wrong model"):
        posthocdir.load(tmp_path / "monitor", nn.Linear(64, 7))
    twin = pickle.loads(pickle.dumps(monitor))
    assert monitor.observe(digits.unseen).drifted
    for other, rows in (
        (loaded, digits.unseen),
        (twin, digits.unseen),
        (bare, default.predict_uncertainty(digits.unseen)),
    ):
        assert other.observe(rows) == monitor.status
        pd.testing.assert_frame_equal(other.history(), monitor.history())


def test_a_pipeline_is_watched_on_raw_rows_and_keeps_its_transformers(brief, tmp_path):
    x, y = blobs(900)
    frame = pd.DataFrame(1000 + 50 * x.numpy()).add_prefix("f")
    pipeline = posthocdir.make_pipeline(StandardScaler(), Softmax(random_state=0)).fit(frame[:300], y[:300])
    monitor = pipeline.monitor(reference=(frame[300:600], y[300:600]))
    pipeline[0].fit(frame + 500)
    assert not monitor.observe(frame[600:], y[600:]).drifted
    monitor.save(tmp_path / "monitor")
    assert posthocdir.load(tmp_path / "monitor").observe(frame[600:] + 500).drifted


def test_refusals_change_nothing(plain):
    monitor, (x, y) = plain.monitor(), draw(600)
    empty = monitor.status
    assert (empty.rows, empty.accuracy, len(monitor.history())) == (
        0,
        None,
        0,
    ) and "None found" in monitor.report().to_html()
    other = copy.copy(plain).fit(nn.Linear(3, 3), x, validation=x)
    for arguments, message in [
        ((torch.cat([x, x[:1] * torch.nan]),), "NaN"),
        ((x, y[:5]), "600 rows but y has 5"),
        ((x, y + 7), "out of range"),
        ((other.predict_uncertainty(x),), "another estimator"),
        ((dataclasses.replace(plain.predict_uncertainty(x), score=np.full(600, np.nan)),), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            monitor.observe(*arguments)
    assert monitor.status == empty
    for options in ({"false_alarm_rate": 1}, {"window": 0}, {"window": 10**6}):
        with pytest.raises(ValueError, match=next(iter(options))):
            plain.monitor(**options)


def test_a_reference_that_is_missing_or_was_trained_on_is_named(default, digits):
    with pytest.raises(ValueError, match=r"monitor\(reference=rows\)"):
        default.teacher_.monitor()
    assert not default.teacher_.monitor(reference=digits.validation).observe(digits.test).drifted
    with pytest.warns(UserWarning, match="share of the data given to fit"):
        Softmax().fit(nn.Linear(3, 3), draw(200)[0]).monitor()


def test_the_report_as_text_and_json(plain, tmp_path):
    monitor = plain.monitor()
    status = monitor.observe(draw(500)[0] / 3)
    found = json.loads(monitor.report().save(tmp_path / "report.json").read_text("utf-8"))
    assert found["status"]["causes"] == status.causes and found["history"]["rows"] == [100, 200, 300, 400, 500]
    assert found["verdicts"][0]["passed"] is False and f"after {status.detected_at} rows" in str(monitor.report())
