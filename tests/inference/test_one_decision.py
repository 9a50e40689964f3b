"""One rule for mistakes and outliers, in one pass, in every form that ships, and in the report."""

import copy
import dataclasses
import json

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.decomposition import PCA
from torch import nn

import posthocdir
from posthocdir.evaluation.conformal import nonconformity
from posthocdir.evaluation.joint_rule import Traffic, joint_thresholds
from posthocdir.evaluation.measures import MEASURES
from posthocdir.methods import Mahalanobis, Softmax

SHARE = 0.25


def traffic(rng, rows, outliers):
    """Doubt u is uniform, and a row is wrong with probability u⁴ / 2. An outlier's score is 2.5 deviations up."""
    outlier = np.arange(rows + outliers) >= rows
    values = np.stack([rng.random(len(outlier)), rng.normal(2.5 * outlier)])
    return Traffic(values, outlier, outlier | (rng.random(len(outlier)) < values[0] ** 4 / 2), SHARE)


def truth(doubt, score):
    """The exact share of that traffic that a rule answers, and its error."""
    inside, outside = (1 - SHARE) * doubt * stats.norm.cdf(score), SHARE * doubt * stats.norm.cdf(score - 2.5)
    return inside + outside, (inside * doubt**4 / 10 + outside) / (inside + outside)


@pytest.mark.parametrize(("rows", "outliers"), [(300, 60), (800, 200)])
def test_the_bound_on_mixed_traffic_holds_over_many_draws(rows, outliers):
    rng, found = np.random.default_rng(0), []
    for _ in range(80):
        try:
            found.append(truth(*joint_thresholds(traffic(rng, rows, outliers), error_rate=0.1, confidence=0.8)))
        except ValueError:
            found.append((0, 0))
    answered, error = np.transpose(found)
    possible, risk = truth(*np.meshgrid(np.linspace(0.01, 1), np.linspace(-1, 4)))
    assert (error > 0.1).mean() <= 0.2 and answered.mean() > possible[risk <= 0.1].max() / 2


def test_the_plain_targets_hold_on_average():
    rng = np.random.default_rng(0)
    draws = [traffic(rng, 600, 150) for _ in range(60)]
    assert np.mean([truth(*joint_thresholds(d, error_rate=0.1))[1] for d in draws]) == pytest.approx(0.1, abs=0.006)
    assert 0.597 < np.mean([truth(*joint_thresholds(d, coverage=0.6))[0] for d in draws]) < 0.62


@given(st.integers(0, 1000), st.floats(0.05, 0.5))
def test_the_rule_meets_its_target_on_its_own_rows_ties_included(seed, rate):
    rows = traffic(np.random.default_rng(seed), 40, 10)
    rows = rows._replace(values=rows.values.round(1))
    try:
        answered = (rows.values <= np.array(joint_thresholds(rows, error_rate=rate))[:, None]).all(0)
    except ValueError as error:
        assert "No threshold meets" in str(error)
    else:
        assert np.average(rows.wrong[answered], weights=rows.weights[answered]) <= rate + 1e-12


@pytest.fixture(scope="module")
def decided(digits):
    uq = digits.fit(Mahalanobis(classes=list("abcdefg"), normalize=False)).conformalize(
        digits.validation, 0.99, score="adaptive"
    )
    return uq.calibrate_abstention(digits.validation, error_rate=0.05, outliers=digits.unseen[::2], outlier_share=SHARE)


def test_the_rule_declines_outliers_that_doubt_alone_would_answer(decided, digits):
    plain, (x, y) = copy.copy(decided).calibrate_abstention(digits.validation, error_rate=0.05), digits.test
    far = 40 * x[:50]  # the softmax is sure of these
    assert plain.abstains(far).mean() < 0.1 and decided.abstains(far).all()
    assert "score_threshold" not in plain.abstention_ and decided.abstention_["outlier_share"] == SHARE
    inside, outside = ~decided.abstains(x), SHARE * (~decided.abstains(digits.unseen[1::2])).mean()
    wrong = (1 - SHARE) * (inside & (decided.predict(x) != decided.classes_[y])).mean()
    assert (wrong + outside) / ((1 - SHARE) * inside.mean() + outside) < 0.08 and inside.mean() > 0.7


def test_bad_arguments_leave_the_rule(decided, digits):
    uq, rows = copy.copy(decided), digits.validation
    for options, message in [
        ({"error_rate": 0.1, "outlier_share": 0.2}, "Pass outliers= too"),
        ({"error_rate": 0.1, "outliers": digits.unseen, "outlier_share": 25}, "outlier_share"),
        ({"error_rate": 0.1, "outliers": digits.unseen[:0]}, "no rows"),
        ({"error_rate": 0.02, "outliers": digits.unseen[:5], "outlier_share": 0.5, "confidence": 0.9}, "5 outliers"),
        ({"coverage": 0.99, "outliers": digits.unseen[:5], "outlier_share": 0.5}, "can vouch for"),
    ]:
        with pytest.raises(ValueError, match=message):
            uq.calibrate_abstention(rows, **options)
    assert uq.abstention_ == decided.abstention_
    uq.calibrate_abstention(rows[0], coverage=0.5, outliers=digits.unseen[:100])
    assert uq.abstention_["outlier_share"] == pytest.approx(100 / (100 + len(rows[0])))


def test_one_pass_gives_the_decisions_and_a_frame(digits):
    calls, model, x = [], copy.deepcopy(digits.model), digits.unseen[:200]
    model.register_forward_pre_hook(lambda module, inputs: calls.append(len(inputs[0])))
    uq = Softmax(classes=list("abcdefg")).fit(model, digits.train, validation=digits.validation)
    before = uq.predict_uncertainty(x)
    assert before.abstains is None and before.in_set is None
    assert list(before.to_frame()) == ["label", "confidence", "total", "score", "is_ood", "risk"]
    uq.conformalize(digits.test, 0.99).calibrate_abstention(digits.test, coverage=0.9)
    calls.clear()
    frame = (result := uq.predict_uncertainty(x)).to_frame()
    assert calls == [200] and len(frame) == 200 and frame.abstains.tolist() == uq.abstains(x).tolist()
    np.testing.assert_array_equal(result.in_set, uq.predict_set(x))
    assert [sorted(names) for names in frame["set"]] == [uq.classes_[row].tolist() for row in result.in_set]
    assert frame.set_size.max() > 1 and all(s[0] == label for s, label in zip(frame["set"], frame.label, strict=True))
    assert dataclasses.replace(result).to_frame()["set"][0][0] == result.probs[0].argmax()  # it has lost the names


@pytest.mark.parametrize("measure", MEASURES)
def test_the_module_decides_as_the_estimator_does(default, digits, measure):
    uq, x = copy.copy(default).conformalize(digits.test, 0.97), torch.cat([digits.test[0], digits.unseen])
    uq.calibrate_abstention(digits.test, coverage=0.6, measure=measure, outliers=digits.unseen, outlier_share=0.2)
    module, result = uq.to_module(), uq.predict_uncertainty(x)
    outputs = module(x)
    assert list(outputs) == [
        *(f.name for f in dataclasses.fields(result) if getattr(result, f.name) is not None),
        "causes",
    ]
    assert 0.1 < result.abstains.mean() < 0.9
    np.testing.assert_array_equal(outputs["abstains"], result.abstains)
    np.testing.assert_array_equal(outputs["in_set"], result.in_set)
    broken = module(torch.full((1, 64), torch.nan))
    assert broken["abstains"].item() and broken["is_ood"].item()


def test_tied_classes_enter_a_set_in_the_same_order():
    probs = torch.randint(1, 4, (50, 40)).float()
    probs /= probs.sum(1, keepdim=True)
    before = [
        [sum(q for j, q in enumerate(row) if (q, -j) > (p, -i)) for i, p in enumerate(row)] for row in probs.tolist()
    ]
    np.testing.assert_allclose(nonconformity(probs, "adaptive"), before)


def test_onnx_gives_the_decisions_and_the_class_names(decided, digits, tmp_path):
    x = torch.cat([digits.test[0], digits.unseen, torch.full((1, 64), torch.nan)])
    decided.export_onnx(tmp_path / "uq.onnx", x[:2])
    session = onnxruntime.InferenceSession(tmp_path / "uq.onnx")
    label, abstains, in_set = session.run(["label", "abstains", "in_set"], {"input": x.numpy()})
    names = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    result = decided.predict_uncertainty(x[:-1])
    assert [names[index] for index in label[:-1]] == result.label.tolist()
    assert abstains.tolist() == [*result.abstains.tolist(), True] and in_set[:-1].tolist() == result.in_set.tolist()


def test_a_pipeline_transforms_the_outliers(digits):
    model, unseen = nn.Linear(10, 7), digits.unseen.numpy()
    x, y = (part.numpy() for part in digits.train)
    pipeline = posthocdir.make_pipeline(PCA(10), Mahalanobis(model=model))
    with pytest.warns(UserWarning, match="at chance"):
        pipeline.fit(x, y, validation=x)
    pipeline.calibrate_abstention(x, coverage=0.5, outliers=unseen, outlier_share=0.5)
    answered = [1 - pipeline.predict_uncertainty(rows).abstains.mean() for rows in (x, unseen)]
    assert np.mean(answered) == pytest.approx(0.5, abs=0.01)


@pytest.fixture(scope="module")
def report(decided, digits):
    shifts = {"swapped": lambda x: x.roll(1, 0), "same": lambda x: x}
    return decided.report(digits.test, {"new": digits.unseen[1::2]}, shifts, n_resamples=0)


def test_the_report_shows_what_the_rules_do_on_every_set(report, decided, digits):
    found = report.to_dict()
    ours, verdicts = found["estimators"]["Mahalanobis"], {entry["topic"]: entry for entry in found["verdicts"]}
    worst, new, test = ours["shifts"]["swapped"][1], ours["ood"]["new"], ours["test"]
    assert new["answered"] == pytest.approx(1 - decided.abstains(digits.unseen[1::2]).mean())
    answers = 3 * test["answered"], new["answered"]
    assert new["mixed_error"] == pytest.approx(np.average([test["answer_error"], 1], weights=answers))
    assert f"At worst {worst['answer_error']:.1%}" in verdicts["Abstention rule"]["verdict"]
    assert f"{worst['set_coverage']:.1%} at worst, under swapped" in verdicts["Prediction sets"]["verdict"]
    assert f"{new['answered']:.1%} of new" in verdicts["Abstention rule"]["detail"] and worst["answer_error"] > 0.7
    assert [verdicts[topic]["passed"] for topic in ("Accuracy", "Abstention rule", "Prediction sets")] == [
        None,
        False,
        False,
    ]
    clean = decided.report(digits.test, {"new": digits.unseen[1::2]}, n_resamples=0)
    clean.check(["Abstention rule", "prediction sets"])


def test_check_names_each_figure_that_misses(report):
    report.check(min_accuracy=0.9, max_answer_error=0.05, min_auroc=0.8, max_ood_answered=0.5)
    with pytest.raises(AssertionError) as caught:
        report.check(
            "Shift", min_accuracy=0.9999, max_ece=1, max_shifted_answer_error=0.1, max_ood_answered=0, min_agreement=0
        )
    lines = str(caught.value).splitlines()
    assert lines[0] == "The report misses 5 checks:" and "under min_accuracy=0.9999" in lines[1]
    assert "under swapped" in lines[2] and "on new" in lines[3] and "not measured" in lines[4] and "Shift" in lines[5]
    with pytest.raises(AssertionError, match="Abstention rule: .*misses its target"):
        report.check()
    for bounds in ({"accuracy": 0.9}, {"min_acuracy": 0.9}, {"min_accuracy": float("nan")}):
        with pytest.raises(TypeError, match="is not a"):
            report.check(**bounds)


def test_check_fails_on_what_was_not_tested(default, digits):
    report = default.report(digits.test, n_resamples=0)
    for arguments in ({"min_ood_auroc": 0.5}, {"min_shifted_accuracy": 0}, {"max_answer_error": 1}):
        with pytest.raises(AssertionError, match="was not measured"):
            report.check(**arguments)
    with pytest.raises(AssertionError, match="Shift: Not tested"):
        report.check("Shift")
