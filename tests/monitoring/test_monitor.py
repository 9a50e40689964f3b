"""The monitor: its power, its estimates, its labels, and its life in a service."""

import copy
import dataclasses
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from problems import blobs
from sklearn.preprocessing import StandardScaler
from task_problems import default_for, labels_of, problem, scenes, segmenter
from torch import nn

import posthocdir
from posthocdir.methods import Softmax
from posthocdir.monitoring import matching, recent, tracker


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


def test_rows_results_and_exported_outputs_raise_the_same_alarm(default, digits):
    (x, _), module = digits.test, default.to_module()
    forms = [
        lambda rows: rows,
        default.predict_uncertainty,
        lambda rows: {k: v.tolist() for k, v in module(rows).items()},
    ]
    monitors = [default.monitor() for _ in forms]
    for rows, drifted in ((x, False), (0.6 * x, True)):
        first, *others = (monitor.observe(form(rows)) for monitor, form in zip(monitors, forms, strict=True))
        assert first.drifted == drifted
        assert all(other.moves == first.moves and other.accuracy == pytest.approx(first.accuracy) for other in others)
    means, causes = monitors[2].history().filter(like="rank:"), default.predictor_.head.cause_names
    assert means.notna().all(axis=None) and all(f"rank:{name}" in means for name in causes) and causes
    with pytest.warns(UserWarning, match="built by hand"):
        assert default.monitor().observe(dataclasses.replace(default.predict_uncertainty(digits.unseen))).drifted


def test_saved_logits_are_an_input_and_an_exports_outputs_are_not():
    (x, y), (new, _) = draw(300), draw(50)
    uq = Softmax().fit("precomputed", {"logits": x}, validation={"logits": x, "labels": y})
    assert uq.monitor().observe({"logits": new}) == uq.monitor().observe(uq.to_module()({"logits": new}))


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


def test_late_labels_are_recognised_and_tighten_the_interval(plain):
    monitor, (x, y) = plain.monitor(), draw(1000)
    truth, statuses = plain.score(x, plain.classes_[y]), [monitor.observe(x)]
    statuses += [monitor.observe(x[rows], y[rows]) for rows in (slice(None, None, 5), slice(None))]
    assert [(status.rows, status.labelled) for status in statuses] == [(1000, 0), (1000, 200), (1000, 1000)]
    lows, highs = np.transpose([status.accuracy_interval for status in statuses])
    assert (lows < truth).all() and (truth < highs).all() and highs[2] - lows[2] < 0.6 * (highs[1] - lows[1])
    assert statuses[0].flagged == pytest.approx(plain.predict_uncertainty(x).is_ood.mean())
    assert "roughly" in repr(statuses[0]) and "roughly" not in repr(statuses[1])
    fresh = draw(50)
    assert monitor.observe(*fresh).rows == 1050
    with pytest.warns(UserWarning, match="50 of these rows"):
        assert monitor.observe(*fresh, seen_before=True).rows == 1050


@pytest.mark.parametrize("size", [1, 50])
def test_no_copy_of_a_common_input_is_dropped(plain, size):
    monitor, (x, y) = plain.monitor(), draw(200)
    x[10::4], y[10::4] = x[10], y[10]
    y[torch.arange(200) % 3 > 0] = -100
    for rows in zip(x.split(size), y.split(size), strict=True):
        status = monitor.observe(*rows)
    assert (status.rows, status.labelled) == (200, 67)


def test_labels_come_by_id_in_any_order_and_after_a_restart(plain, tmp_path):
    (x, y), ids = draw(600), np.array([f"row {number}" for number in range(600)])
    x[::2] = x[0]  # which only their ids tell apart
    monitor, at_once = plain.monitor(window=50), plain.monitor(window=50)
    monitor.observe(x, ids=ids)
    monitor.save(tmp_path / "monitor")
    monitor, order = posthocdir.load(tmp_path / "monitor"), np.random.default_rng(0).permutation(600)
    assert monitor.add_labels(ids[-1], "bee").labelled == 1  # corrected below
    with pytest.warns(UserWarning, match="100 of these rows"):
        assert monitor.add_labels(ids[order], y[order]) == at_once.observe(x, y)
    result = plain.predict_uncertainty(x[-5:])
    assert monitor.observe(result, y[-5:], ids[-5:]).rows == 600
    assert monitor.observe(result, y[-5:], range(5)).rows == 605
    for repeated in (ids[-5:], [7, 7, 8, 9, 10]):
        with pytest.raises(ValueError, match="belong to another row"):
            monitor.observe(result, ids=repeated)


def test_late_labels_after_an_update_are_not_new_rows(default, digits):
    monitor, (x, y) = default.monitor(), digits.test
    updated = copy.copy(default).update(outliers=digits.unseen)
    assert not np.allclose((result := updated.predict_uncertainty(x)).score, default.predict_uncertainty(x).score)
    monitor.observe(result)
    status = monitor.observe(x, y)
    assert (status.rows, status.labelled, status.drifted) == (len(x), len(x), False)


@pytest.mark.parametrize("change", ["prior", "costs"])
def test_a_prior_or_costs_move_no_signal_and_the_served_labels_are_judged(plain, change):
    uq, (x, y) = copy.copy(plain), draw(1000)
    before, after, exported = (plain.monitor() for _ in range(3))
    if change == "prior":
        with pytest.warns(UserWarning, match=r"from before update\(prior"):
            uq.update(prior=[0.9, 0.05, 0.05]).monitor()
    else:
        uq.calibrate_abstention(draw(200), coverage=0.9, costs=[[0, 9, 9], [1, 0, 1], [1, 1, 0]])
    before.observe(x)
    after.observe(result := uq.predict_uncertainty(x))
    exported.observe(uq.to_module()(x))
    right = (result.label == uq.classes_[y]).mean()
    assert right < plain.score(x, uq.classes_[y]) - 0.05
    for monitor in (after, exported):
        columns = [m.history().filter(regex="rank:|evidence|class_mix") for m in (monitor, before)]
        pd.testing.assert_frame_equal(*columns, rtol=1e-3)
        assert monitor.status.prior == pytest.approx(before.status.prior, abs=1e-5)
        status = monitor.observe(x, y)
        assert (status.rows, status.drifted) == (1000, False) and status.accuracy == pytest.approx(right, abs=0.02)


def test_one_row_touches_as_few_others_in_a_large_window_as_in_a_small_one(plain, monkeypatch):
    monitor, (x, y), touched = plain.monitor(window=300), draw(3500), []
    monitor.observe(x[2:])
    for cls, name in ((recent.RecentRows, "__getitem__"), (matching.KeyIndex, "_cells_of")):
        real = getattr(cls, name)
        monkeypatch.setattr(
            cls, name, lambda self, rows, *rest, f=real: touched.append(len(rows)) or f(self, rows, *rest)
        )
    monitor.observe(x[:1], y[:1])
    assert monitor.observe(x[-1:], y[-1:]).labelled == 2 and max(touched) <= 2


def test_labels_of_the_older_rows_alone_are_not_taken_for_a_random_sample(plain):
    monitor, (x, y) = plain.monitor(), draw(300)
    monitor.observe(x, y)
    assert "95% interval" in str(monitor.report())
    alone, later = monitor.status.accuracy_interval, monitor.observe(draw(700)[0] / 4).accuracy_interval
    assert later[0] < alone[0] - 0.1 and "95%" not in str(monitor.report())


def test_labels_are_audited_once_and_the_ignored_one_is_none(plain):
    monitor, (x, y) = copy.copy(plain).set_params(ignore_index=9).monitor(), draw(900)
    assert monitor.observe(x[:20], y[:20].masked_fill(torch.arange(20) < 5, 9)).labelled == 15
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in torch.arange(20, 900).split(200):
            monitor.observe(x[rows], (y[rows] + 1) % 3)
    assert [("renumbered" in str(found.message), found.filename) for found in caught] == [(True, __file__)]


def test_the_shares_of_the_classes_are_estimated_without_labels(plain):
    x, y = draw(9000)
    kept = torch.rand(9000) < torch.tensor([1, 0.1, 0.4])[y]
    status = plain.monitor(window=9000).observe(x[kept])
    assert status.prior == pytest.approx((y[kept].bincount() / kept.sum()).tolist(), abs=0.04)
    assert plain.monitor(reference=x[:100]).observe(x[:9]).prior is None


@pytest.mark.parametrize("task", ["pixels", "tokens", "multilabel"])
def test_every_task_is_counted_by_rows_and_takes_labels_in_every_way(task, tmp_path):
    p, uq = problem(task), default_for(task)
    monitor, by_id, data = uq.monitor(window=200), uq.monitor(window=200), p.draw(200)
    status, result, y = monitor.observe(data), uq.predict_uncertainty(data), labels_of(data)
    accuracy = np.mean([(a == b)[b >= 0].mean() for a, b in zip(result.label, y.numpy(), strict=True)])
    assert status.rows == 200 and not status.drifted and abs(status.accuracy - accuracy) < 0.03
    status = monitor.observe(result, y, seen_before=True)
    assert (status.rows, status.labelled) == (200, 200) and abs(status.accuracy - accuracy) < 0.01
    by_id.observe(uq.to_module()(data if task == "tokens" else data[0]), ids=range(200))
    by_id.save(tmp_path / "monitor")
    ragged = [row[:length] for row, length in zip(y, data["mask"].sum(1), strict=True)] if task == "tokens" else y
    loaded = posthocdir.load(tmp_path / "monitor", p.model)
    assert loaded.add_labels(range(200), ragged).accuracy == pytest.approx(status.accuracy)
    status = loaded.observe(strange := p.unfamiliar(100), labels_of(strange))
    assert status.drifted and 180 <= status.since <= 220
    assert not uq.monitor(reference=p.draw(100)).observe(data).drifted
    with pytest.raises(ValueError, match="200 rows but y has 5"):
        monitor.observe(result, y[:5])


@pytest.mark.filterwarnings("ignore:.*(at chance|memorised|held-out)")
def test_raw_texts_are_watched_with_a_tag_for_each_word():
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef", "##s"]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})

    class Lookup(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    def preprocess(texts):
        return tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt")

    rng, model = np.random.default_rng(0), Lookup(len(words), 2).eval()
    rows = [rng.integers(6, size=rng.integers(2, 6)) for _ in range(90)]
    texts = [" ".join("abcdef"[word] + "s" * (word % 2) for word in row) for row in rows]
    tags = [(row % 2).tolist() for row in rows]
    uq = Softmax(task="tokens", preprocess=preprocess).fit(model, texts[:30], validation=(texts[30:60], tags[30:60]))
    monitor, answers = uq.monitor(), model.weight[5:11].argmax(1).numpy()
    monitor.observe(texts[60:], ids=range(30))
    with pytest.raises(ValueError, match="a label for each position"):
        monitor.add_labels(range(30), tags[60:])
    assert monitor.observe(texts[60:], tags[60:], range(30)).rows == 30
    right = np.mean([(answers[row] == row % 2).mean() for row in rows[60:]])
    assert monitor.state_.recent.sums()[1].right == pytest.approx(right)


def test_rows_of_padding_alone_have_no_accuracy():
    uq, data = default_for("tokens"), problem("tokens").draw(100)
    empty = {"ids": 0 * data["ids"], "mask": 0 * data["mask"], "labels": torch.full_like(data["ids"], -100)}
    mixed = {key: torch.cat([data[key], empty[key]]) for key in data}
    assert uq.monitor().observe(empty).accuracy is None
    plain, padded = uq.monitor(reference=data).observe(data), uq.monitor(reference=mixed).observe(mixed)
    assert padded.accuracy == pytest.approx(plain.accuracy, abs=1e-4) and padded.rows == 200


@pytest.mark.filterwarnings("ignore:.*(at chance|never|renumbered)")
@pytest.mark.parametrize("kind", ["one axis", "regions", "coarse"])
def test_a_segmenter_is_judged_on_the_masks_that_it_is_given(kind):
    (x, y), model = scenes(60), segmenter()[:-1] if kind == "coarse" else segmenter()
    if kind == "one axis":
        x, y, model = x[:, :, 0], y[:, 0].where(y[:, 0] >= 0, 255), nn.Conv1d(3, 3, 3, padding=1)
    y = (x > 0.5).long() if kind == "regions" else y
    uq = Softmax(task="pixels").fit(model.eval(), (x[:30], y[:30]), validation=(x[:30], y[:30]))
    label, truth = torch.tensor(uq.predict(x)).long(), y.movedim(1, -1) if kind == "regions" else y
    label = label.repeat_interleave(2, 1).repeat_interleave(2, 2) if kind == "coarse" else label
    at_once, late = uq.monitor(), uq.monitor()
    at_once.observe(x, y)
    late.observe(x, ids=range(60))
    late.add_labels(range(60), y)
    for monitor in (at_once, late):
        right = monitor.state_.recent.sums()[1].right
        assert right == pytest.approx((label == truth)[(truth >= 0) & (truth < 255)].float().mean().item())


def test_inputs_that_only_fade_lower_the_estimate_less_than_the_confidence(default, digits):
    x, y = 0.3 * digits.test[0], digits.test[1]
    truth, result = default.score(x, y), default.predict_uncertainty(x)
    assert abs(default.monitor().observe(result).accuracy - truth) < 0.7 * (truth - result.probs.max(1).mean())


def test_labels_from_before_the_window_tighten_it_too(plain):
    monitor, (x, y) = plain.monitor(reference=draw(100)[0]), draw(3000)
    wide, narrow = (np.ptp(s.accuracy_interval) for s in (monitor.observe(x), monitor.observe(x[:1500], y[:1500])))
    assert narrow < wide / 2 and (monitor.status.rows, monitor.status.labelled) == (3000, 0)


@pytest.mark.filterwarnings("ignore:.*at chance")
def test_a_change_in_the_labels_alone_is_invisible_until_labels_come(plain):
    monitor, (x, y) = plain.monitor(), draw(1000)
    blind, seeing = monitor.observe(x), monitor.observe(x[::6], y.roll(1)[::6])
    assert (
        not seeing.drifted
        and blind.accuracy > 0.7
        and seeing.accuracy_interval[0] < 1 / 3 < seeing.accuracy_interval[1]
    )


def test_memory_is_bounded(plain, monkeypatch):
    monkeypatch.setattr(tracker, "MOST_ENTRIES", 8)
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
    twin, shallow = pickle.loads(pickle.dumps(monitor)), copy.copy(monitor)
    assert monitor.observe(digits.unseen).drifted
    for other, rows in (
        (loaded, digits.unseen),
        (twin, digits.unseen),
        (shallow, digits.unseen),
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
        ((x, None, [1]), "ids has 1"),
        ((x[:2], None, [1, None]), "ids are missing"),
        ((x, None, None, 1.7e12), "no date"),
        ((x, None, None, "noon"), "cannot be read"),
        (({"score": x[:, 0], "probs": x},), "lack 'label', 'total', 'is_ood'"),
        (({name: values[0] for name, values in plain.to_module()(x).items()},), "whole batch"),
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


def test_the_page_keeps_the_clock_and_what_raised_the_alarm(plain):
    monitor, times = plain.monitor(), pd.date_range("2030-01-01 01:00", periods=2000, freq="min", tz="Europe/Paris")
    x = torch.cat([draw(300)[0], draw(60)[0] / 9, draw(1640)[0]])
    monitor.observe(x[:1000], times=times[:1000])
    status, history = monitor.observe(x[1000:], times=[time.timestamp() for time in times[1000:]]), monitor.history()
    assert history.time.tolist() == times.tz_convert(None)[99::100].tolist()
    assert history.evidence.is_monotonic_increasing and (history.drifted == (history.evidence >= 100)).all()
    found = json.loads(json.dumps(monitor.report().to_dict(), allow_nan=False))
    assert max(found["alarm"], key=found["alarm"].get) == status.causes[0] and len(found["history"]["time"]) == 20
    page = monitor.report().to_html()
    assert all(
        f"{times.tz_convert(None)[row]:%Y-%m-%d %H:%M}" in page for row in (status.since, status.detected_at - 1)
    )
    assert "<b>cat" not in page and "95%" not in str(monitor.report())
