"""One report for pixels, regions, tokens and several labels."""

import copy
import json
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score, precision_score, roc_auc_score
from task_problems import COLOURS, default_for, labels_of, problem, scenes
from torch import nn
from torch.nn import functional as F

from posthocdir import compare
from posthocdir import evaluation as ev
from posthocdir.evaluation.shifts.masks import check_masks_can_follow, moved_masks
from posthocdir.methods import Softmax

FIXTURES = Path(__file__).parent.parent / "fixtures"


def block(report):
    return next(iter(report.to_dict()["estimators"].values()))


def nearest_colour(stride=1):
    """A segmenter that looks at one pixel, or one cell, at a time. So it is as right on a rotated image."""
    head = nn.Conv2d(3, 3, 1)
    head.weight.data, head.bias.data = 20 * COLOURS[..., None, None], torch.zeros(3)
    return nn.Sequential(nn.AvgPool2d(stride), head)


def regions(rows):
    """The second region holds the first."""
    x, y = scenes(rows)
    return x, torch.stack([y == 0, (y == 0) | (y == 1)], 1).long()


@cache
def fitted(task):
    if task != "regions":
        return default_for(task), problem(task).draw, problem(task).unfamiliar
    model = nn.Conv2d(3, 2, 1)
    model.weight.data = torch.tensor([[10.0, -5, -5], [5, 5, -10]])[..., None, None]
    model.bias.data = torch.tensor([-1.0, 1])
    return Softmax(task="pixels").fit(model, regions(20), validation=regions(20)), regions, lambda n: 0 * regions(n)[0]


@pytest.mark.parametrize("task", ["pixels", "regions", "tokens", "multilabel"])
def test_the_figures_are_those_of_the_estimators_own_answers(task):
    (uq, draw, unfamiliar), several = fitted(task), task in ("regions", "multilabel")
    uq, data = copy.copy(uq).conformalize(draw(60)).calibrate_abstention(draw(60), coverage=0.8), draw(40)
    options = {"domains": {"again": data}, "n_resamples": 20, "token_names": lambda ids: [f"<{i}>" for i in ids]}
    report = compare({"ours": uq}, data, {"<strange>": unfamiliar(10)}, neighbours=draw(10), **options)
    ours, u = json.loads(json.dumps(block(report), allow_nan=False)), uq.predict_uncertainty(data)
    y = (labels_of(data).movedim(1, -1) if several else labels_of(data)).numpy()
    known, wrong, axes = y >= 0, u.label != y, tuple(range(1, y.ndim))
    pair = (values.reshape(-1, y.shape[-1]) if several else values[known] for values in (y, u.label))
    truth, said = pair
    answered = ~u.abstains & known
    held = u.in_set if several else np.take_along_axis(u.in_set, y.clip(0)[..., None], -1)[..., 0]
    wanted = y == 1 if several else known
    by_row = [(values.sum(axes) / known.sum(axes)).sum() for values in (answered, answered & wrong)]
    expected = {
        "rows": 40,
        "places": known.sum(),
        "accuracy": 1 - wrong[known].mean(),
        "macro_f1": f1_score(truth, said, average="macro", zero_division=np.nan),
        "mean_risk": u.risk[known].mean(),
        "error_auroc": roc_auc_score(wrong[known], u.risk[known]),
        "aurc": ev.aurc(u.risk[known], ~wrong[known]),
        "flagged": u.is_ood.mean(),
        "answered": by_row[0] / 40,
        "answer_error": by_row[1] / by_row[0],
        "set_coverage": np.mean([(a & b).sum() / b.sum() for a, b in zip(held, wanted, strict=True) if b.any()]),
        "set_size": u.in_set.sum(-1).mean() if several else u.in_set.sum(-1)[known].mean(),
    }
    expected |= {"mean_iou": jaccard_score(truth, said, average="macro")} if task in ("pixels", "regions") else {}
    for figures in (ours["test"], ours["domains"]["again"]):
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    precision = precision_score(truth, said, average=None, zero_division=np.nan)
    np.testing.assert_allclose(np.array([entry["precision"] for entry in ours["per_class"]], float), precision)
    lead = "Mean IoU" if "mean_iou" in expected else "Macro F1"
    assert str(report).startswith(f"Accuracy: {lead} is") and "Abstention rule: Answers" in str(report)
    page, shown = pickle.loads(pickle.dumps(report)).to_html(), {"tokens": "&lt;1&gt;", "multilabel": "By label"}
    assert shown.get(task, "predicted classes") in page and "Nearest familiar rows" in page
    assert "&lt;strange&gt;" in page and "<strange>" not in page


def test_a_tagger_is_judged_by_its_spans():
    """The second word of half of the entities is labelled as outside, where the model is sure of it."""
    model, ids = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3, bias=False)), torch.zeros(80, 40, dtype=torch.long)
    model[0].weight.data, model[1].weight.data, ids[:, 3], ids[:, 4] = torch.eye(3), 6 * torch.eye(3), 1, 2
    y = ids.clone()
    y[::2, 4], y[:20, 9] = 0, 1
    uq = Softmax(task="tokens", classes=["O", "B-x", "I-x"]).fit(model, ids).calibrate_abstention(ids, coverage=0.5)
    report = uq.report((ids, y), shifts={"blank": torch.zeros_like}, by=np.arange(80) % 2, n_resamples=20)
    ours, expected = block(report), {"spans": 80, "span_precision": 0.5, "span_recall": 0.4, "span_f1": 4 / 9}
    assert {name: ours["test"][name] for name in expected} == pytest.approx(expected)
    assert ours["test"]["span_confidence"] == pytest.approx(1 - uq.predict_spans(ids).risk.mean())
    assert [own["span_precision"] for own in ours["by"].values()] == [0, 1] and ours["test"]["ece"] < 0.03
    assert str(report).startswith("Accuracy: 50.0% of its 80 spans are exact") and "Overconfident" in str(report)
    assert "Span F1 goes from 44.4% to 0.0%" in " ".join(str(report).split()) and "whole spans" in report.to_html()


def test_more_pixels_in_the_same_rows_do_not_narrow_the_intervals():
    uq, data = Softmax(task="pixels").fit(nearest_colour(), scenes(10), validation=scenes(10)), scenes(20)
    narrow, wide = (block(uq.report(d, n_resamples=20))["test"] for d in (data, [p.tile(1, 1, 3) for p in data]))
    for name in ("nll", "mean_iou", "error_auroc"):
        assert wide["intervals"][name] == pytest.approx(narrow["intervals"][name], abs=1e-5)
    assert wide["ece_by_chance"] > 0.9 * narrow["ece_by_chance"] and wide["places"] == 3 * narrow["places"]


def test_a_rule_is_judged_by_how_much_its_rows_vary():
    """Twice the misses allowed would be chance on 40 single predictions, but is not on 40 images."""
    uq, (x, y) = Softmax(task="pixels").fit(nearest_colour(), scenes(10)), scenes(40)
    uq.conformalize(scenes(100), 0.95).report((x, y), n_resamples=0).check("Prediction sets")
    noisy = torch.where((torch.rand(y.shape) < 0.06) & (y >= 0), (y + 1) % 3, y)
    with pytest.raises(AssertionError, match="They miss that target"):
        uq.report((x, noisy), n_resamples=0).check("Prediction sets")


@pytest.mark.parametrize("name", ["default", "tokens-task"])
def test_every_released_key_is_still_given(name, default, digits):
    def paths(node):
        items = node.items() if isinstance(node, dict) else enumerate(node[:1]) if isinstance(node, list) else ()
        return {(key, *rest) for key, child in items if key != "undefined" for rest in {(), *paths(child)}}

    released = json.loads((FIXTURES / "release-2" / "expected.json").read_text("utf-8"))["reports"][name]
    uq, data = (default, digits.test) if name == "default" else (default_for("tokens"), problem("tokens").draw(30))
    uq = copy.copy(uq).conformalize(data, score="adaptive").calibrate_abstention(data, coverage=0.8)
    assert paths(released) <= paths(uq.report(data, {"far": data}, n_resamples=0).to_dict())


def test_coarse_logits_are_judged_on_the_masks_grid_in_bounded_memory(monkeypatch):
    model, (x, y) = nearest_colour(4), scenes(30, (32, 32))
    uq, sizes = Softmax(task="pixels").fit(model, (x, y)), []
    exact, judged = block(uq.report((x, y), n_resamples=0))["test"], uq.predictor_.judged
    monkeypatch.setattr("posthocdir.reports.tally.SAMPLE_SIZE", 3000)
    monkeypatch.setattr("posthocdir.reports.sources.CHUNK_VALUES", 4 * 32 * 32 * 3)
    monkeypatch.setattr(uq.predictor_, "judged", lambda batch: sizes.append(len(batch)) or judged(batch))
    report = uq.report((x, y), n_resamples=0)
    said, bounded = F.interpolate(model(x), scale_factor=4).argmax(1), block(report)["test"]
    assert max(sizes) == 4 and all(len(record["doubt"]) == 3000 for record in report._shown["records"])
    assert bounded["accuracy"] == exact["accuracy"] == pytest.approx((said == y)[y >= 0].float().mean())
    assert bounded["error_auroc"] == pytest.approx(exact["error_auroc"], abs=0.03)


def test_a_calibrated_background_does_not_hide_an_overconfident_class():
    on = torch.rand(60, 1, 16, 16) < 0.04
    x, y = torch.where(on, 5.0, -9.0), (on & (torch.rand(on.shape) < 0.5))[:, 0].long()
    model = nn.Conv2d(1, 2, 1, bias=False)
    model.weight.data = torch.tensor([0.0, 1]).view(2, 1, 1, 1)
    report = Softmax(task="pixels").fit(model, x).report((x, y), n_resamples=0)
    assert block(report)["test"]["ece"] < 0.03 and block(report)["test"]["class_ece"] == pytest.approx(0.25, abs=0.03)
    with pytest.raises(AssertionError, match="Calibration: Miscalibrated"):
        report.check("Calibration")


@pytest.mark.parametrize("shift", [ev.make_shift("rotation", [40, 90]), ev.make_shift("elastic", [5])])
def test_masks_follow_the_shifts_that_move_pixels(shift):
    y = F.interpolate(torch.randint(3, (20, 1, 4, 5)).float(), scale_factor=8)[:, 0].long()
    x = COLOURS[y].movedim(-1, 1)
    uq = Softmax(task="pixels").fit(nearest_colour(), (x, y))
    steps = block(uq.report((x, y), shifts=shift, n_resamples=0))["shifts"][shift.name]
    unmoved = (torch.tensor(uq.predict(shift(x, shift.severities[-1]))) == y).float().mean()
    assert min(step["accuracy"] for step in steps) > 0.97 > 0.9 > unmoved
    assert (steps[1]["places"] < steps[0]["places"]) == (shift.name == "rotation")


def test_masks_on_another_grid_turn_as_the_images_do():
    masks = torch.randint(2, (2, 3, 8, 8))
    turned = moved_masks(ev.make_shift("rotation"), torch.rand(2, 3, 32, 32), masks, 90, 0, -100)
    assert torch.equal(turned, masks.rot90(1, (2, 3)))


def test_a_users_shift_that_moves_pixels_is_refused_by_name():
    uq, data = default_for("pixels"), scenes(4)
    moving = {"mirror": lambda x: x.flip(3), "nudge": lambda x: x.roll(1, 2), "crop": lambda x: x[..., 2:]}
    for name, change in moving.items():
        with pytest.raises(ValueError, match=f"'{name}' moves pixels"):
            uq.report(data, shifts={name: change})
    for name in set(ev.CORRUPTIONS) - {"elastic", "glass_blur"}:
        check_masks_can_follow(ev.Shift(name, ev.make_shift(name, value_range=(0, 1)), [3]), data[0].clamp(0, 1))
    clean, dark = block(uq.report(data, shifts={"dark": torch.zeros_like}, n_resamples=0))["shifts"]["dark"]
    assert dark["places"] == clean["places"] and dark["mean_iou"] < clean["mean_iou"] - 0.3
