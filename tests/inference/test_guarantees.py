"""Each guarantee by simulation, on saved logits, so that a calibration costs next to nothing."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from problems import assert_same, blobs, fit, mlp, trained
from scipy.special import expit
from task_problems import default_for, labels_of, problem

import posthocdir
from posthocdir.evaluation.abstention import error_threshold
from posthocdir.evaluation.conformal import certified_quantile, class_thresholds, conformal_quantile, ratio_bound
from posthocdir.methods import Softmax

NAMES = ["well", "sick"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def clinic(rng, rows, prevalence=0.5, gap=2.0):
    """The exact logits at even prevalence, of one Gaussian measurement whose classes lie `gap` apart."""
    y = (rng.random(rows) < prevalence).astype(int)
    odds = gap * (rng.normal(size=rows) + gap * (y - 0.5))
    return {"logits": np.stack([0 * odds, odds], 1).astype(np.float32), "labels": y}


def patients(rng, count, rows=20):
    """A patient's rows share a class, and most of their measurement."""
    data = {key: values.repeat(rows, 0) for key, values in clinic(rng, count).items()}
    data["logits"][:, 1] += 0.1 * rng.normal(size=count * rows)
    return data, np.arange(count).repeat(rows)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def fitted():
    return Softmax(classes=NAMES).fit("precomputed", validation=clinic(np.random.default_rng(1), 2000))


@pytest.fixture
def uq(fitted):
    return copy.copy(fitted)


def covered(uq, data):
    return uq.predict_set(data)[np.arange(len(data["labels"])), data["labels"]]


def wrong_among_answers(uq, data):
    result = uq.predict_uncertainty(data)
    return (result.label != np.array(NAMES)[data["labels"]])[~result.abstains]


def test_a_certified_error_rate_counts_patients(rng):
    def flat(count):
        data, units = patients(rng, count)
        return expit(-np.abs(data["logits"][:, 1])), data["logits"].argmax(1) == data["labels"], units

    (risk, right, _), false = flat(5000), {"rows": 0, "patients": 0}
    for _ in range(100):
        *held, units = flat(40)
        for name, own in (("rows", np.arange(len(units))), ("patients", units)):
            threshold = error_threshold(*held, 0.1, 0.1, own, 0 * own, 1)[0]
            false[name] += threshold is not None and 1 - right[risk <= threshold].mean() > 0.1
    assert false["patients"] <= 10 < false["rows"]


def test_coverage_counts_patients(rng):
    """The scores are uniform, so a threshold is its own coverage."""
    units, found = np.arange(12).repeat(20), []
    for _ in range(1000):
        scores = rng.random(12).repeat(20)
        found.append([conformal_quantile(scores, 0.9), conformal_quantile(scores, 0.9, units)])
    assert np.mean(found, 0)[0] < 0.87 and np.mean(found, 0)[1] > 0.895


@pytest.mark.parametrize("size", [1, 5])
def test_a_certified_coverage_fails_no_oftener_than_stated(rng, size):
    units = np.arange(150).repeat(size)
    found = np.array(
        [certified_quantile(rng.random(150).repeat(size), 0.9, units, 0.1) for _ in range(100 * (1 + (size == 1)))]
    )
    assert (found < 0.9).mean() <= 0.13 and found.mean() < 0.96


def test_the_bound_on_a_ratio_holds_and_tightens(rng):
    def bound(rows):
        answered = rng.beta(2, 1, rows)
        return ratio_bound(answered, answered * (rng.random(rows) < 0.2) * rng.random(rows), 0.1)

    few, many = ([bound(rows) for _ in range(200)] for rows in (60, 600))
    assert np.mean(np.array(few + many) < 0.1) <= 0.1 and np.mean(many) < 0.14 < np.mean(few)


def test_near_copies_are_warned_of_and_groups_cure_it(default, digits):
    x, y = (part[:40].repeat_interleave(10, 0) for part in digits.test)
    x, uq = x + 0.01 * torch.randn(x.shape), copy.copy(default)
    with pytest.warns(UserWarning, match="near-copy.*groups="):
        uq.conformalize((x, y))
    assert uq.conformalize((x, y), groups=np.arange(400) // 10).conformal_["groups"] == 40
    with pytest.raises(ValueError, match="at least 9 held-out rows or groups, and there are 4"):
        uq.conformalize((x, y), groups=np.arange(400) // 100)
    with pytest.raises(ValueError, match="groups= has 399 values"):
        uq.conformalize((x, y), groups=np.arange(399))


@pytest.mark.parametrize("form", ["table", "model", "pool"])
def test_a_fit_keeps_each_unit_on_one_side(form):
    """Rows of a held-out unit would look familiar beside their near-copies, and new units would all be flagged."""
    x, y = blobs(150, features=30, spread=0.7)
    new = blobs(1000, features=30, spread=0.7)[0]
    units = np.arange(150).repeat(8)
    x, y = x[units] + 0.01 * torch.randn(1200, 30), y[units]
    uq = posthocdir.methods.KNN(k=1, random_state=0)
    if form == "table":
        frame = pd.DataFrame(x.numpy()).rename(columns=str).assign(patient=units)
        uq.fit(frame, y.numpy(), groups="patient")
        new = pd.DataFrame(new.numpy()).rename(columns=str)
    else:
        model = trained(mlp(30, 3), *blobs(600, features=30, spread=0.7), steps=50)
        with pytest.warns(UserWarning, match="validation=data") if form == "model" else nullcontext():
            uq.fit(model, groups=units, **{"data" if form == "model" else "validation": (x, y)})
    assert uq.predict_uncertainty(new).is_ood.mean() < 0.14


def two_sites(rng, rows):
    """The model is overconfident at the smaller site."""
    easy, hard = clinic(rng, 3 * rows), clinic(rng, rows, gap=1.0)
    hard["logits"] *= 3
    return {key: np.concatenate([easy[key], hard[key]]) for key in easy}, np.repeat(
        ["north", "south"], [3 * rows, rows]
    )


def test_sets_cover_every_subgroup_and_class_without_asking_for_it(uq, rng):
    (held, site), (new, new_site) = two_sites(rng, 2000), two_sites(rng, 4000)
    assert covered(uq.conformalize(held), new)[new_site == "south"].mean() < 0.82
    inside = covered(uq.conformalize(held, by=site, class_conditional=True), new)
    cells = pd.Series(inside).groupby([new_site, new["labels"]]).mean()
    assert cells.min() > 0.88 and cells["south"].max() < 0.94
    assert uq.conformal_["binding"] == dict.fromkeys(NAMES, "south")
    with pytest.warns(UserWarning, match="'east' has 3"):
        uq.conformalize(held, by=np.where(np.arange(len(site)) < 3, "east", site))
    assert uq.conformal_["too_few"] == ["'east' has 3"]


def test_abstention_holds_in_every_subgroup(uq, rng):
    (held, site), (new, new_site) = two_sites(rng, 3000), two_sites(rng, 4000)
    south = {key: values[new_site == "south"] for key, values in new.items()}
    assert wrong_among_answers(uq.calibrate_abstention(held, error_rate=0.18), south).mean() > 0.25
    uq.calibrate_abstention(held, error_rate=0.18, confidence=0.9, by=site)
    assert 0.08 < wrong_among_answers(uq, south).mean() < 0.18 and uq.abstention_["binding"] == "south"


def test_a_miss_rate_is_certified_for_one_class(uq, rng):
    new = clinic(rng, 20_000, 1.0)
    rates = [
        covered(uq.conformalize(clinic(rng, 400), {"sick": 0.95, "well": 0.8}, confidence=0.9), new).mean()
        for _ in range(40)
    ]
    assert np.mean(np.array(rates) < 0.95) <= 0.1 and np.mean(rates) < 0.985
    assert 0.78 < covered(uq, clinic(rng, 5000, 0.0)).mean() < 0.92
    with pytest.raises(ValueError, match="names the class 'ill'"):
        uq.conformalize(new, {"ill": 0.9})


def test_each_classes_precision_is_certified(uq, rng):
    held, new = (clinic(rng, rows, 0.2) for rows in (6000, 40_000))

    def wrong_sick():
        result = uq.predict_uncertainty(new)
        return 1 - new["labels"][(result.label == "sick") & ~result.abstains].mean()

    assert uq.calibrate_abstention(held, error_rate=0.1) and wrong_sick() > 0.25
    assert uq.calibrate_abstention(held, error_rate=0.1, confidence=0.9, class_conditional=True)
    assert 0.02 < wrong_sick() < 0.1


def test_an_absent_class_is_always_in_the_set(uq, rng):
    with pytest.warns(UserWarning) as caught:
        uq.conformalize(clinic(rng, 100, 0.0), class_conditional=True)
    assert any("'sick' has no held-out rows" in str(warning.message) for warning in caught)
    assert uq.predict_set(clinic(rng, 500))[:, 1].all()


def test_cells_agree_with_crepes_and_certified_levels_with_mapie(rng):
    from crepes import ConformalClassifier
    from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value

    scores, y, site = rng.random(600), rng.integers(2, size=600), rng.integers(3, size=600)
    ours = class_thresholds(scores, y, NAMES, 0.9, True, subgroups=site).values
    theirs, grid = ConformalClassifier().fit(scores, bins=3 * y + site), np.sort(scores)
    for label in (0, 1):
        sets = [
            theirs.predict_set(grid[:, None], np.full(600, 3 * label + s), confidence=0.9, smoothing=False)
            for s in range(3)
        ]
        np.testing.assert_array_equal(np.any(sets, 0)[:, 0], grid <= ours[label])
    # Their bound is the binomial one times e, or Hoeffding's, so it certifies a little less than the exact one
    values = compute_hoeffding_bentkus_p_value(np.arange(599, -1, -1) / 600, 600, 0.1, binary=True)
    assert (
        0
        <= (values[:, 0] <= 0.05).argmax() - grid.searchsorted(certified_quantile(scores, 0.9, np.arange(600), 0.05))
        <= 3
    )


def test_a_prior_gives_bayes_rule(uq, rng):
    new = clinic(rng, 5000, 0.05)
    before = uq.conformalize(clinic(rng, 100)).predict_uncertainty(new)
    with pytest.warns(UserWarning, match="cleared"):
        after = uq.update(prior={"sick": 0.05, "well": 0.95}).predict_uncertainty(new)
    exact = expit(new["logits"][:, 1] + np.log(0.05 / 0.95))
    np.testing.assert_allclose(after.probs[:, 1], exact, atol=0.04)
    np.testing.assert_array_equal(after.label == "sick", after.probs[:, 1] > 0.5)
    np.testing.assert_array_equal(after.score, before.score)
    np.testing.assert_allclose(after.risk, after.probs.min(1), atol=1e-6)
    assert_same(uq.update(prior=[0.5, 0.5]).update(prior=[0.95, 0.05]).predict_uncertainty(new), after)
    for bad in ([0.5, 0.6], {"sick": 1.0}, [1.0]):
        with pytest.raises(ValueError, match="prior="):
            uq.update(prior=bad)


def test_vector_scaling_mends_a_bias_and_does_no_harm(rng):
    def biased(rows):
        data = clinic(rng, rows, gap=4.0)
        return data | {"logits": data["logits"] + np.float32([0, 9])}

    def many(rows):
        logits = torch.tensor(3 * rng.normal(size=(rows, 50))).float()
        return {"logits": logits.numpy(), "labels": logits.softmax(1).multinomial(1)[:, 0].numpy()}

    for draw, rows, gain in ((biased, 60, 0.2), (many, 100, -0.01)):
        pool, new = draw(rows), draw(3000)
        plain, scaled = (
            fit("precomputed", None, pool, calibration=kind).predict_uncertainty(new)
            for kind in ("temperature", "vector")
        )
        np.testing.assert_array_equal(plain.label, new["logits"].argmax(1))
        np.testing.assert_array_equal(scaled.label, scaled.probs.argmax(1))
        losses = [-np.log(result.probs[np.arange(3000), new["labels"]]).mean() for result in (plain, scaled)]
        assert (
            losses[1] < losses[0] - gain
            and (scaled.label == new["labels"]).mean() > (plain.label == new["labels"]).mean() + gain / 2
        )


def test_costs_choose_the_cheapest_answer_and_hand_over_the_dearest(uq, rng):
    costs, held, new = np.array([[0, 1], [10, 0]]), clinic(rng, 2000), clinic(rng, 20_000)

    def cost(result):
        return (costs[new["labels"], (result.label == "sick").astype(int)] * ~result.abstains).mean()

    plain = uq.calibrate_abstention(held, coverage=0.9).predict_uncertainty(new)
    result = uq.calibrate_abstention(held, coverage=0.9, costs=costs).predict_uncertainty(new)
    expected = result.probs @ costs
    np.testing.assert_array_equal(result.label == "sick", expected.argmin(1))
    assert expected.min(1)[result.abstains].min() >= expected.min(1)[~result.abstains].max() - 1e-5
    assert 0.08 < result.abstains.mean() < 0.12 and cost(result) < 0.5 * cost(plain)
    np.testing.assert_array_equal(uq.calibrate_abstention(held, coverage=0.9).predict(new), plain.label)
    with pytest.raises(ValueError, match="2 × 2 finite"):
        uq.calibrate_abstention(held, coverage=0.9, costs=np.ones((3, 3)))


def test_every_rule_survives_a_file_a_pickle_a_module_and_onnx(tmp_path):
    train, validation, held, (x, _) = (blobs(rows, spread=1.2) for rows in (600, 300, 900, 200))
    model = trained(mlp(8, 3, 16), *train, steps=100)
    model[-1].bias.data[0] += 3
    uq = fit(model, train, validation, calibration="vector").update(prior=[0.2, 0.3, 0.5])
    options = {"by": np.arange(900) // 450, "groups": np.arange(900) // 2, "class_conditional": True}
    uq.conformalize(held, {0: 0.95}, confidence=0.8, **options)
    result = uq.calibrate_abstention(
        held, coverage=0.8, costs=1 - np.eye(3) + np.eye(3, k=1), **options
    ).predict_uncertainty(x)
    assert uq.predictor_.vector_scaling is not None and 0 < result.abstains.mean() < 1
    uq.save(tmp_path / "uq")
    for other in (posthocdir.load(tmp_path / "uq", model), pickle.loads(pickle.dumps(uq))):
        assert_same(other.predict_uncertainty(x), result, 0, 0)
    uq.export_onnx(tmp_path / "uq.onnx", x)
    session = onnxruntime.InferenceSession(tmp_path / "uq.onnx")
    served = dict(
        zip((out.name for out in session.get_outputs()), session.run(None, {"input": x.numpy()}), strict=True)
    )
    for outputs in (served, uq.to_module()(x)):
        for name in ("label", "probs", "alpha", "risk", "in_set", "abstains"):
            np.testing.assert_allclose(outputs[name], getattr(result, name), rtol=2e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("task", ["pixels", "tokens", "multilabel"])
def test_a_task_takes_groups_subgroups_costs_and_a_prior(task):
    p, uq, rows = problem(task), copy.copy(default_for(task)), np.arange(400)
    held, new = p.draw(400), p.draw(400)
    y, options = labels_of(new).numpy(), {"groups": rows // 2, "by": rows // 200}
    sets = uq.conformalize(held, 0.9, confidence=0.9, **options).predict_set(new)
    inside = sets[y == 1] if task == "multilabel" else sets[y >= 0][np.arange((y >= 0).sum()), y[y >= 0]]
    assert 0.9 < inside.mean() < 0.999 and uq.conformal_["groups"] == 200
    count = 2 if task == "multilabel" else 3
    plain, costs = uq.predict(new), (1 - np.eye(count)) * np.where(np.arange(count) == 1, 20, 1)[:, None]
    costed = uq.calibrate_abstention(held, coverage=0.9, costs=costs, **options).predict(new)
    assert (costed == 1).sum() > (plain == 1).sum() and (costed[plain == 1] == 1).all()
    with pytest.warns(UserWarning, match="cleared"):
        uq.update(prior=[0.9] * 5 if task == "multilabel" else [0.01, 0.98, 0.01])
    assert (uq.predict(new) == 1).sum() > (plain == 1).sum()
