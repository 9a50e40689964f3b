"""The numbers of a report, and how it reads its data."""

import copy
import json
import pickle
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from problems import blobs
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import posthocdir
from posthocdir import evaluation as ev
from posthocdir.methods import Mahalanobis, Softmax


@pytest.fixture(scope="module")
def fitted(digits):
    return digits.fit(posthocdir.Laplace(n_samples=8, random_state=0))


def numbers(estimator, *data, **options):
    (block,) = estimator.report(*data, n_resamples=0, **options).to_dict()["estimators"].values()
    return block


def test_the_numbers_are_those_of_the_public_metrics(fitted, digits):
    x, y = digits.test
    found = fitted.report(digits.test, ood={"new": digits.unseen}, n_resamples=20).to_dict()
    ours, u = found["estimators"]["Laplace"], fitted.predict_uncertainty(x)
    with torch.no_grad():
        softmax = digits.model(x).double().softmax(1).numpy()
    for block, probs, risk in (
        (ours["test"], u.probs, u.risk),
        (found["softmax"]["test"], softmax, 1 - softmax.max(1)),
    ):
        ranked = risk, probs.argmax(1) == y.numpy()
        expected = {
            "accuracy": ev.accuracy(probs, y),
            "nll": ev.nll(probs, y),
            "brier": ev.brier_score(probs, y),
            "ece": ev.expected_calibration_error(probs, y),
            "ece_equal_mass": ev.expected_calibration_error(probs, y, binning="mass"),
            "mean_entropy": ev.mean_entropy(probs),
            "mean_recall": balanced_accuracy_score(y, probs.argmax(1)),
            "macro_f1": f1_score(y, probs.argmax(1), average="macro"),
            **{metric.__name__: metric(*ranked) for metric in (ev.error_auroc, ev.error_auprc, ev.aurc, ev.alc)},
        }
        assert {name: block[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        wrong = ~ranked[1][ranked[0].argsort()]
        assert block["error_at_coverage"] == pytest.approx(
            {str(share): wrong[: round(share * len(y))].mean() for share in (0.5, 0.8, 0.9, 0.95)}
        )
        assert len(block["intervals"]) == 6
        assert all(low <= block[name] <= high and low < high for name, (low, high) in block["intervals"].items())
    new, outside = ours["ood"]["new"], digits.model(digits.unseen).detach().double().softmax(1).numpy()
    plain = ev.ood_score(stats.entropy(softmax, axis=1), stats.entropy(outside, axis=1))
    assert found["softmax"]["ood"]["new"]["auroc"] == pytest.approx(plain.auroc, abs=1e-4)
    for measure, score in new["by_measure"].items():
        assert score == pytest.approx(asdict(fitted.score_ood(x, digits.unseen, measure)))
    assert new["auroc"] == new["by_measure"]["score"]["auroc"] > new["intervals"]["auroc"][0]
    assert new["flagged"] == fitted.predict_uncertainty(digits.unseen).is_ood.mean()
    assert [entry["accuracy"] for entry in ours["per_class"]] == [np.mean(u.label[y == k] == k) for k in range(7)]


def test_an_undefined_metric_is_null_with_a_reason(fitted, digits, tmp_path):
    x = digits.test[0][:3]
    report = fitted.report((x, fitted.predict(x)), shifts="missing_features", n_resamples=20)
    found = json.loads(report.save(tmp_path / "report.json").read_text("utf-8"))
    assert found == report.to_dict()
    ours = found["estimators"]["Laplace"]
    assert ours["test"]["alc"] is None and "Every prediction is right" in ours["test"]["undefined"]["alc"]
    assert "n/a: Every prediction is right" in str(report) and "Cannot be judged" in str(report)
    blocks = [ours["test"], found["softmax"]["test"], *ours["per_class"], *ours["shifts"]["missing_features"]]
    assert all({name for name in block if block[name] is None} == set(block["undefined"]) for block in blocks)


def test_each_set_is_read_and_predicted_once(digits):
    rows, model = [], copy.deepcopy(digits.model)
    model.register_forward_pre_hook(lambda module, inputs: rows.append(len(inputs[0])))
    estimators = {
        kind.__name__: kind().fit(model, digits.train, validation=digits.validation) for kind in (Softmax, Mahalanobis)
    }
    test, unseen = (iter(DataLoader(TensorDataset(*data), 100)) for data in (digits.test, [digits.unseen]))
    rows.clear()
    report = posthocdir.compare(
        estimators, test, {"new": unseen}, ev.make_shift("feature_noise", [0, 1]), shift_rows=50, n_resamples=0
    )
    assert sum(rows) == 2 * (len(digits.test[0]) + len(digits.unseen) + 50)
    for name, estimator in estimators.items():
        found = report.to_dict()["estimators"][name]["ood"]["new"]["auroc"]
        assert found == pytest.approx(estimator.score_ood(digits.test, digits.unseen).auroc, abs=1e-4)
    assert "Accuracy: No clear leader" in str(report)


def test_a_shuffling_loader_keeps_shifted_rows_with_their_labels(fitted, digits):
    loader, state = DataLoader(TensorDataset(*digits.test), 32, shuffle=True), torch.get_rng_state()
    options = {"shifts": {"same": lambda x: x, "blank": torch.zeros_like, "noise": "feature_noise"}, "shift_rows": 100}
    found = numbers(fitted, loader, **options)
    (clean, same), blank = found["shifts"]["same"], found["shifts"]["blank"][1]
    assert clean["rows"] == 100 and same["nll"] == pytest.approx(clean["nll"], rel=1e-4)
    assert same["auroc"] == pytest.approx(0.5, abs=0.01) and blank["accuracy"] < 0.3 < clean["accuracy"]
    assert torch.equal(torch.get_rng_state(), state)
    assert found == numbers(fitted, loader, **options) != numbers(fitted, loader, **options, random_state=1)


def test_a_model_that_works_in_place_sees_the_same_rows_each_time(digits):
    class Halve(nn.Module):
        def forward(self, x):
            return x.mul_(0.5)

    x, y = digits.test
    estimator = Softmax().fit(nn.Sequential(Halve(), digits.model), digits.train[0].clone(), validation=(x.clone(), y))
    given = x.clone()
    found = posthocdir.compare(
        {"a": estimator, "b": estimator}, (given, y), shifts=lambda x: x, n_resamples=0
    ).to_dict()
    assert found["estimators"]["a"] == found["estimators"]["b"] and torch.equal(given, x)


def test_domains_and_decisions_are_reported(fitted, digits):
    (x, y), (other_x, other_y) = digits.test, digits.validation
    estimator = copy.copy(fitted).conformalize(digits.validation).calibrate_abstention(other_x, coverage=0.8)
    found = numbers(estimator, (x, y), domains={"rolled": (other_x.roll(1, 1), other_y)})
    rolled, sets = found["domains"]["rolled"], estimator.predict_set(x)
    assert rolled["accuracy"] == estimator.score(other_x.roll(1, 1), other_y)
    assert rolled["auroc"] == pytest.approx(estimator.score_ood(x, other_x.roll(1, 1)).auroc)
    assert (found["test"]["set_coverage"], found["test"]["set_size"]) == (
        sets[range(len(y)), y].mean(),
        sets.sum(1).mean(),
    )
    assert found["test"]["answered"] == pytest.approx(1 - estimator.abstains(x).mean())
    assert found["test"]["answer_error"] == (estimator.predict(x) != y.numpy())[~estimator.abstains(x)].mean()
    assert found["conformal"]["coverage"] == 0.9 and found["abstention"]["coverage"] == 0.8


def test_a_teacher_is_asked_about_a_bounded_sample(fitted, digits):
    class Mine:
        rows = 0

        def sample_logits(self, x):
            self.rows += len(x)
            return fitted.sample_logits(x)

    student, (x, y) = copy.copy(fitted), digits.test
    for student.teacher_ in (fitted, Mine()):
        found = numbers(student, (x.repeat(3, 1), y.repeat(3)))["teacher"]
        assert (found["rows"], found["agreement"]) == (500, 1) and found["epistemic_rank_correlation"] > 0.999
    assert student.teacher_.rows == 500


def test_a_distiller_is_scored_by_its_dirichlet_and_against_its_teacher(default, digits):
    student, x = default, digits.test[0]
    found = numbers(student, digits.test, {"new": digits.unseen}, measure="precision")
    assert found["ood"]["new"]["auroc"] == pytest.approx(student.score_ood(x, digits.unseen, "precision").auroc)
    assert "differential_entropy" in found["ood"]["new"]["by_measure"]
    ours, theirs = (estimator.predict_uncertainty(x).epistemic for estimator in (student, student.teacher_))
    assert found["teacher"]["epistemic_rank_correlation"] == pytest.approx(stats.spearmanr(ours, theirs)[0], abs=1e-3)


def test_the_softmax_beside_an_ensemble_is_the_users_model(fitted, digits):
    other = copy.deepcopy(digits.model)
    other[-1].weight.data *= 0.2
    ensemble = digits.fit(posthocdir.Ensemble(members=[other, digits.model]))
    ours, theirs = (e.report(digits.test, n_resamples=0).to_dict() for e in (ensemble, fitted))
    assert ours["softmax"] == theirs["softmax"]
    assert ours["estimators"]["Ensemble"]["test"]["nll"] != ours["softmax"]["test"]["nll"]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "Well calibrated"), (8, "Overconfident"), (0.3, "Underconfident")])
def test_the_verdict_on_calibration_follows_the_truth(factor, verdict):
    x, model = 1.5 * torch.randn(6000, 3), nn.Linear(3, 3, bias=False)
    model.weight.data = factor * torch.eye(3)
    y = torch.multinomial(x.softmax(1), 1)[:, 0]
    report = Softmax().fit(model, x[:500], validation=x[:500]).report((x, y), n_resamples=0)
    assert f"Calibration: {verdict}." in report.summary() and "Abstaining: Helps" in report.summary()


def test_the_verdicts_on_abstaining_and_on_the_leader_follow_the_truth():
    x, model = 1.5 * torch.randn(3000, 3), nn.Linear(3, 3, bias=False)
    model.weight.data = torch.eye(3)
    plain, sharp = (Softmax(temperature=t).fit(model, x[:99], validation=x[:99]) for t in (1, 0.2))
    assert "Abstaining: Does not help." in plain.report((x, torch.randint(3, (3000,))), n_resamples=0).summary()
    test = x, torch.multinomial(x.softmax(1), 1)[:, 0]
    assert "Calibration: plain leads." in str(posthocdir.compare({"sharp": sharp, "plain": plain}, test, n_resamples=0))


def test_the_verdicts_on_unfamiliar_and_shifted_rows_follow_the_truth(digits):
    estimator, (x, y) = digits.fit(Mahalanobis()), digits.test
    far = estimator.report((x, y), {"far": 30 * torch.randn(50, 64)}, lambda x: 9 * x.flip(1), n_resamples=0)
    assert "Notices them." in str(far) and "Accuracy falls, and it warns." in str(far)
    blind = estimator.report((x, y), {"same": x}, domains={"relabelled": (x, y.roll(1))}, n_resamples=0)
    assert "Mostly misses them." in str(blind) and "little warning" in str(blind)
    mixed = estimator.report((x, y), {"far": 30 * torch.randn(50, 64), "same": x}, n_resamples=0)
    assert "Notices some of them." in str(mixed)
    assert pickle.loads(pickle.dumps(far)).to_dict() == far.to_dict()


def test_a_pipeline_shifts_raw_rows_and_then_transforms_them():
    x, y = blobs(600)
    frame = pd.DataFrame(1000 + 50 * x.numpy()).add_prefix("f").assign(town=np.array(["p", "q"])[np.arange(600) % 2])
    y, numeric = np.array(list("abc"))[y], [f"f{i}" for i in range(8)]
    front = make_column_transformer((OneHotEncoder(), ["town"]), remainder=StandardScaler())
    pipeline = posthocdir.make_pipeline(front, Mahalanobis(random_state=0)).fit(frame[:300], y[:300])
    test, moved = (frame[300:], y[300:]), frame[300:].assign(f0=frame.f0[300:] + 400)
    shifts = ["auto", ev.Shift("moved", lambda rows, s: rows.assign(f0=rows.f0 + s), [400])]
    found = numbers(pipeline, test, ood={"moved": moved}, shifts=shifts, domains={"moved": (moved, y[300:])})
    assert found["test"]["accuracy"] == pipeline.score(*test)
    assert found["ood"]["moved"]["auroc"] == pytest.approx(pipeline.score_ood(test, moved).auroc)
    assert (
        found["shifts"]["moved"][1]["accuracy"]
        == found["domains"]["moved"]["accuracy"]
        == pipeline.score(moved, y[300:])
    )
    assert found["shifts"]["feature_noise"][-1]["accuracy"] < found["test"]["accuracy"] - 0.1
    bare = Softmax(random_state=0).fit(frame[numeric][:300], y[:300])
    scaled = posthocdir.make_pipeline(StandardScaler(), Softmax(random_state=0)).fit(frame[numeric][:300], y[:300])
    both = {"bare": bare, "scaled": scaled}
    compared = posthocdir.compare(both, (frame[numeric][300:], y[300:]), n_resamples=0).to_dict()["estimators"]
    assert all(compared[k]["test"]["accuracy"] == both[k].score(frame[numeric][300:], y[300:]) for k in both)


def test_a_text_pipeline_takes_lists_and_a_shift_of_text():
    texts, y = ["good fine day", "bad poor day", "fine nice", "poor awful"] * 20, ["+", "-"] * 40
    pipeline = posthocdir.make_pipeline(TfidfVectorizer(), Softmax(random_state=0)).fit(texts, y)
    found = numbers(pipeline, (texts, y), shifts={"mute": lambda rows: ["day"] * len(rows)})
    assert [step["accuracy"] for step in found["shifts"]["mute"]] == [1, 0.5]
    with pytest.raises(ValueError, match="own callable"):
        pipeline.report((texts, y), shifts="auto")


def test_built_in_shifts_refuse_tokens():
    tokens, y = torch.randint(20, (200, 6)), torch.randint(2, (200,))
    estimator = Softmax().fit(nn.Sequential(nn.EmbeddingBag(20, 4), nn.Linear(4, 2)), (tokens, y))
    assert numbers(estimator, (tokens, y), shifts={"flip": lambda x: x.flip(1)})["shifts"]["flip"][1]["rows"] == 200
    with pytest.raises(ValueError, match="takes integers"):
        estimator.report((tokens, y), shifts="auto")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ood": torch.zeros(2, 64)}, "needs a name"),
        ({"ood": dict.fromkeys(range(9))}, "a report holds 8"),
        ({"ood": {"bad": torch.full((2, 64), torch.nan)}}, "NaN"),
        ({"domains": {"bare": torch.zeros(2, 64)}}, r"domains\['bare'\] has no labels"),
        ({"shifts": "rotation"}, "For a table"),
        ({"shifts": "blur"}, "is not known"),
        ({"shifts": {"data": torch.zeros(2, 64)}}, "domains="),
        ({"shifts": ["auto", "feature_noise"]}, "Two shifts are named"),
        ({"shifts": dict.fromkeys(range(25), abs)}, "a report holds 24"),
        ({"shifts": {"short": lambda x: x[:1]}}, "Return the same rows"),
        ({"shifts": {"nan": lambda x: x / 0}}, "Under the shift 'nan'"),
        ({"measure": "precision"}, "does not define"),
        ({"n_resamples": 3}, "n_resamples"),
        ({"groups": [1, 2]}, "groups= has 2 values"),
        ({"by": "sex"}, "no such key or column"),
        ({"by": range(1000)}, "over 100 subgroups"),
    ],
)
def test_bad_arguments_are_refused(fitted, digits, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fitted.report(digits.test, **options)


def test_bad_estimators_and_unlabelled_rows_are_refused(fitted, digits):
    with pytest.raises(ValueError, match="test_data has no labels"):
        fitted.report(digits.test[0])
    with pytest.raises(NotFittedError):
        Softmax().report(digits.test)
    with pytest.raises(TypeError, match="'model' is a Sequential"):
        posthocdir.compare({"model": digits.model}, digits.test)
    with pytest.raises(ValueError, match="different classes_"):
        posthocdir.compare({"a": fitted, "b": digits.fit(Softmax(classes=list("abcdefg")))}, digits.test)
