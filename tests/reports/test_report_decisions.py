"""Groups, subgroups, two classes, costs, targets, and the gate for a new model."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from sklearn.preprocessing import FunctionTransformer
from torch import nn

import posthocdir
from posthocdir.methods import Softmax
from posthocdir.reports.paired import chance_of_loss


def drawn(rows, classes=2, scale=2.0):
    """Logits, and labels for which they are calibrated."""
    x = scale * torch.randn(rows, classes)
    return x, torch.multinomial(x.softmax(1), 1)[:, 0]


def identity(names=("well", "sick"), bias=0.0, table=False):
    model, (x, y) = nn.Linear(len(names), len(names)), drawn(100, len(names))
    model.weight.data, model.bias.data = torch.eye(len(names)), torch.zeros(len(names)) + torch.tensor(bias)
    x = pd.DataFrame(x.numpy(), columns=["a", "b"]) if table else x
    return Softmax(classes=list(names)).fit(model, (x, y))


def block(report):
    return next(iter(report.to_dict()["estimators"].values()))


def verdict(report, topic):
    found = next(entry for entry in report.to_dict()["verdicts"] if entry["topic"] == topic)
    return f"{found['verdict']} {found['detail']}", found["passed"]


def test_two_classes_get_a_diagnosis_and_a_domains_auroc_is_named_apart():
    x, y = drawn(300)
    report, said = identity().report((x, y), {"far": x / 9}, domains={"there": (x, y)}, n_resamples=20), x.argmax(1)
    expected = {
        "sensitivity": recall_score(y, said),
        "specificity": recall_score(y, said, pos_label=0),
        "ppv": precision_score(y, said),
        "npv": precision_score(y, said, pos_label=0),
        "diagnostic_auroc": roc_auc_score(y, x[:, 1] - x[:, 0]),
    }
    for figures in (block(report)["test"], block(report)["domains"]["there"]):
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert expected.keys() <= block(report)["test"]["intervals"].keys()
    assert "The positive class is sick." in verdict(report, "Diagnosis")[0]
    assert "far: OOD AUROC" in str(report) and '"row">Shift detection AUROC' in report.to_html()


def test_copies_within_groups_count_once():
    uq, (x, y) = identity().conformalize(drawn(100), 0.8), drawn(60)
    alone, copies = uq.report((x, y), {"far": x / 9}, n_resamples=40), (x.repeat(16, 1), y.repeat(16))
    grouped, naive = (uq.report(copies, {"far": x / 9}, groups=g, n_resamples=40) for g in (np.arange(960) % 60, None))
    for name in ("accuracy", "nll", "ece", "error_auroc"):
        ends = [block(report)["test"]["intervals"][name] for report in (alone, grouped, naive)]
        assert ends[1] == pytest.approx(ends[0], abs=1e-5) and np.ptp(ends[2]) < np.ptp(ends[0]) / 2
    worth = [block(report)["test"]["effective_rows"]["set_coverage"] for report in (alone, grouped, naive)]
    assert worth == pytest.approx([60, 60, 960])
    for name, ends in block(alone)["ood"]["far"]["intervals"].items():
        assert block(grouped)["ood"]["far"]["intervals"][name] == pytest.approx(ends)
    assert block(grouped)["test"]["ece_by_chance"] == pytest.approx(block(alone)["test"]["ece_by_chance"], rel=1e-4)


def test_each_group_weighs_the_same_in_a_rules_figures():
    uq, (x, y) = identity().conformalize(drawn(100), 0.7).calibrate_abstention(drawn(100), coverage=0.8), drawn(300)
    u, patient = uq.predict_uncertainty(x), np.sqrt(np.arange(300)).astype(int)
    rows = {
        "covered": u.in_set[range(300), y],
        "answered": ~u.abstains,
        "wrong": ~u.abstains & (x.argmax(1) != y).numpy(),
    }
    means = pd.DataFrame(rows).groupby(patient).mean().mean()
    test = block(uq.report((x, y), groups=patient, n_resamples=0))["test"]
    found = test["set_coverage"], test["answered"], test["answer_error"]
    assert found == pytest.approx((means.covered, means.answered, means.wrong / means.answered))


def test_costs_are_shown_against_the_share_handed_over():
    costs, (x, y) = np.array([[0, 1], [10, 0]]), drawn(1000)
    uq = identity().calibrate_abstention(drawn(300), coverage=0.9, costs=costs)
    report, expected = uq.report((x, y), n_resamples=20), uq.predict_proba(x) @ costs
    paid, test = costs[y, expected.argmin(1)], json.loads(json.dumps(block(report), allow_nan=False))["test"]
    ordered = paid[expected.min(1).argsort()]
    for share, cost in test["cost_at_handover"].items():
        assert cost == pytest.approx(ordered[: round(1000 * (1 - float(share)))].sum() / 1000)
    assert (test["cost"], test["answer_cost"]) == pytest.approx((paid.mean(), (paid * ~uq.abstains(x)).mean()))
    assert report.to_dict()["softmax"]["test"]["cost"] == pytest.approx(costs[y, x.argmax(1)].mean())
    assert f"A row costs {paid.mean():.3g}" in verdict(report, "Costs")[0] and "<h2>Costs" in report.to_html()


def test_a_target_for_each_class_is_judged_in_that_class():
    uq, (x, y) = identity().conformalize(drawn(2000), {"sick": 0.95, "well": 0.7}), drawn(2000)
    uq.calibrate_abstention(drawn(2000), error_rate=0.1, class_conditional=True)
    uq.report((x, y), n_resamples=0).check(["Prediction sets", "Abstention rule"])
    missed = torch.where(torch.rand(2000) < 0.15, 1, y)  # some sick rows now look well
    report = uq.report((x, y), domains={"clinic": (x, missed)}, n_resamples=0)
    for topic, where in {"Prediction sets": "for sick on clinic.", "Abstention rule": "for well on clinic."}.items():
        assert where in verdict(report, topic)[0] and verdict(report, topic)[1] is False


def test_a_pipeline_fitted_with_groups_reports_without_them():
    x, y = drawn(200)
    table = pd.DataFrame(x.numpy(), columns=["a", "b"]).assign(patient=np.arange(200) // 2)
    pipeline = posthocdir.make_pipeline(
        FunctionTransformer(np.asarray), Softmax(model=identity().predictor_.network.bare_model())
    )
    pipeline.fit(table, y.numpy(), groups="patient")
    assert block(pipeline.report((table, y.numpy()), n_resamples=0))["test"]["accuracy"] == pipeline.score(table, y)


@pytest.mark.parametrize("form", ["values", "column", "pipeline"])
def test_a_subgroup_has_the_figures_of_its_rows_alone(form):
    uq, (x, y), calibration = identity(table=True), drawn(910), drawn(900)
    site = np.repeat(["usual", "hard", "<tiny>"], [600, 300, 10])
    y[site == "hard"] = torch.randint(2, (300,))
    table, held = (pd.DataFrame(values.numpy(), columns=["a", "b"]) for values in (x, calibration[0]))
    uq.conformalize((held, calibration[1])).calibrate_abstention((held, calibration[1]), error_rate=0.1)
    subject = posthocdir.make_pipeline(FunctionTransformer().fit(table), uq) if form == "pipeline" else uq
    wide = table.assign(site=site, patient=np.arange(910) // 2)
    data, options = (wide, y), {"by": "site", "groups": "patient", "domains": {"same": (wide, y)}}
    if form == "values":
        data, options = (table, y), {"by": site, "groups": wide.patient}
    report = subject.report(data, n_resamples=0, **options)
    for name, found in block(report)["by"].items():
        alone = block(uq.report((table[site == name], y[site == name]), n_resamples=0))["test"]
        for figure in ("rows", "accuracy", "ece", "set_coverage", "answered", "answer_error", "sensitivity"):
            assert found[figure] == pytest.approx(alone[figure], abs=1e-6)
        assert (found["groups"], found["too_few"]) == (found["rows"] // 2, name == "<tiny>")
    text, passed = verdict(report, "Subgroups")
    assert "sets miss their target in hard." in text and "rule misses its target in hard." in text and passed is False
    assert "Too few groups to judge: <tiny> (5)." in text
    with pytest.raises(AssertionError, match=r"accuracy is \S+ in hard, under min_subgroup_accuracy"):
        report.check(min_subgroup_accuracy=0.7)


def test_a_figure_that_passes_only_within_its_tolerance_says_so():
    uq = identity().conformalize(drawn(300), 0.9).calibrate_abstention(drawn(300), error_rate=0.1)
    x = torch.tensor([[0.0, 9], [9, 0]]).repeat(100, 1)
    for wrong, passed, sets, rule in [
        (18, True, "1.00.", "It meets its target of 10.0% wrong."),
        (
            24,
            True,
            "by no more than chance explains.",
            "It is over its target of 10.0% wrong, by no more than chance explains.",
        ),
        (60, False, "They miss that target.", "It misses its target of 10.0% wrong."),
    ]:
        report = uq.report((x, x.argmax(1) ^ (torch.arange(200) < wrong)), n_resamples=0)
        for topic, ending in {"Prediction sets": sets, "Abstention rule": rule}.items():
            assert verdict(report, topic)[0].endswith(ending) and verdict(report, topic)[1] is passed


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 9))
def test_the_paired_test_is_mcnemars_and_counts_units(lost, gained, copies):
    expected = stats.binomtest(lost, lost + gained, alternative="greater").pvalue if lost else 1
    assert chance_of_loss(copies * np.repeat([1.0, -1, 0], [lost, gained, 5])) == pytest.approx(expected)


def test_the_paired_test_keeps_its_level_on_uneven_units():
    rng = np.random.default_rng(0)
    nets = rng.choice([-1, 1], (3000, 40)) * rng.geometric(0.2, (3000, 40))
    assert 0.005 < np.mean([chance_of_loss(net) < 0.025 for net in nets]) <= 0.03


def test_a_class_whose_recall_falls_is_named_and_fails_the_gate():
    names, (x, y) = ("a", "b", "c"), drawn(1500, 3, 3.0)
    estimators = {"old": (old := identity(names, [0, 0, 0.4])), "new": identity(names, [0, 0, -0.4]), "same": old}
    report = posthocdir.compare(estimators, (x, y), n_resamples=0)
    was, now = (estimators[name].predict(x) == np.array(names)[y] for name in ("old", "new"))
    changes, y = json.loads(json.dumps(report.to_dict()))["against"]["old"]["new"], y.numpy()
    for entry, rows in [
        (changes, y >= 0),
        *((entry, y == names.index(entry["class"])) for entry in changes["per_class"]),
    ]:
        assert (entry["newly_wrong"], entry["newly_right"]) == ((was & ~now)[rows].sum(), (now & ~was)[rows].sum())
    fall = f"c falls from {was[y == 2].mean():.1%} to {now[y == 2].mean():.1%}"
    assert verdict(report, "new against old")[0].startswith(f"The recall of {fall}.") and not changes["worse"]
    assert verdict(report, "same against old")[1] and "c (beyond chance)" in report.to_html()
    for options in ({}, {"max_class_drop": 0.02}):
        with pytest.raises(AssertionError, match=f"1 check:\n- new: The recall of {fall}"):
            report.check(baseline="old", **options)
    report.check(baseline="old", max_class_drop=changes["per_class"][0]["drop"])
    for options in ({"baseline": "older"}, {"max_class_drop": 0.1}, {"baseline": "old", "max_class_drop": 5}):
        with pytest.raises(ValueError, match="baseline|not a share"):
            report.check(**options)


def test_a_model_that_is_worse_overall_fails_whatever_its_classes_may_drop():
    report = posthocdir.compare({"new": identity(bias=[0, 3.0]), "old": identity()}, drawn(800), n_resamples=0)
    assert verdict(report, "Accuracy")[0].startswith("old leads.")
    with pytest.raises(AssertionError, match="new: It is less accurate than old"):
        report.check(baseline="old", max_class_drop=1)
    report.check(baseline="new", max_class_drop=1, min_accuracy=0.78)
