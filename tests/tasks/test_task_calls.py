"""The calls that follow a fit work with every task."""

import copy

import numpy as np
import pytest
import torch
from problems import assert_same
from task_problems import PARTS, default_for, inputs_of, labels_of, problem

from posthocdir import DirichletDistiller, HeadStudent, load
from posthocdir.methods import Softmax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
every_task = pytest.mark.parametrize("task", PARTS)


def mean_by_row(values, counted):
    sums, counts = (x.reshape(len(x), -1).sum(1) for x in (values * counted, counted))
    return (sums / counts).mean()


def rows_of(data, index):
    return {k: v[index] for k, v in data.items()} if isinstance(data, dict) else tuple(x[index] for x in data)


def together(first, second):
    if isinstance(first, dict):
        return {key: torch.cat([first[key], second[key]]) for key in first}
    return tuple(map(torch.cat, zip(first, second, strict=True)))


@every_task
def test_the_risk_is_each_prediction_s_chance_of_being_wrong(task):
    data = problem(task).draw(400)
    result, y = default_for(task).predict_uncertainty(data), labels_of(data).numpy()
    risk, wrong = result.risk[y >= 0], (result.label != y)[y >= 0]
    for half in (risk <= np.median(risk), risk > np.median(risk)):
        assert abs(risk[half].mean() - wrong[half].mean()) < 0.025


@every_task
def test_abstention_meets_its_target_on_the_predictions_of_new_rows(task):
    p, uq = problem(task), copy.copy(default_for(task))
    held, data = (p.draw(1000) for _ in range(2))
    y, known = labels_of(data).numpy(), labels_of(data).numpy() >= 0
    result = uq.calibrate_abstention(held, coverage=0.8).predict_uncertainty(data)
    real = known if result.mask is None else result.mask
    assert result.abstains.shape == y.shape and 0.78 < mean_by_row(~result.abstains, known) < 0.82
    assert result.abstains[~real].all() and np.array_equal(uq.abstains(data), result.abstains)
    if task != "tokens":  # whose errors are noise that nothing predicts
        wrong = result.label != y
        target = mean_by_row(wrong, known) / 2
        answered = ~uq.calibrate_abstention(held, error_rate=target, confidence=0.9).abstains(data)
        assert 0.3 * target < mean_by_row(answered & wrong, known) / mean_by_row(answered, known) < target
    uq.calibrate_abstention(held, coverage=0.7, outliers=p.unfamiliar(50), outlier_share=0.2)
    assert uq.abstains(p.unfamiliar(50)).mean() > 0.8 > 0.3 > uq.abstains(data)[known].mean()


@every_task
def test_adaptive_sets_hold_the_stated_share(task):
    p = problem(task)
    uq, data = copy.copy(default_for(task)).conformalize(p.draw(300), 0.95, score="adaptive"), p.draw(300)
    y = labels_of(data).long().numpy()
    truth = y == 1 if task == "multilabel" else y[..., None] == np.arange(3)
    some = truth.reshape(300, -1).any(1)
    assert mean_by_row(uq.predict_set(data)[some], truth[some]) > 0.925


def test_sets_on_memorised_rows_get_a_warning():
    p, uq = problem("multilabel"), copy.copy(default_for("multilabel"))
    x = p.draw(300)[0]
    with pytest.warns(UserWarning, match="memorised the calibration rows"):
        uq.conformalize((x, uq.predict(x)))


@every_task
def test_explain_blames_what_raised_the_score(task):
    p, uq = problem(task), default_for(task)
    data = together(p.draw(20), p.unfamiliar(20))
    explanation, result = uq.explain(data), uq.predict_uncertainty(data)
    np.testing.assert_array_equal(explanation.score, result.score)
    assert all(part.shape == (40,) for part in explanation.parts.values()) and len(explanation.main_cause) == 40
    assert np.corrcoef(sum(explanation.parts.values()), result.score)[0, 1] > 0.95


@every_task
def test_a_row_is_its_own_nearest_and_strange_rows_are_picked(task):
    p, uq = problem(task), default_for(task)
    data = together(p.draw(57), p.unfamiliar(3))
    found = uq.neighbours(rows_of(data, slice(5, 9)), data, k=2)
    assert found.indices[:, 0].tolist() == [5, 6, 7, 8] and found.labels is None
    picks = uq.select(inputs_of(data), 12)
    assert len(set(picks.tolist())) == 12 and picks.max() >= 57


@every_task
def test_an_approved_source_is_no_longer_flagged(task, tmp_path):
    p, uq = problem(task), copy.copy(default_for(task))
    usual, strange = p.draw(200), p.unfamiliar(100)
    before = uq.predict_uncertainty(usual)
    after = uq.update(familiar=p.unfamiliar(200)).predict_uncertainty(strange)
    assert after.is_ood.mean() < 0.2 and uq.predict_uncertainty(usual).is_ood.mean() <= before.is_ood.mean()
    uq.save(tmp_path / "file")
    assert_same(load(tmp_path / "file", p.model).predict_uncertainty(strange), after)
    assert uq.explain(strange).parts["update"].mean() < 0


@every_task
def test_new_validation_rows_set_both_rates_again(task):
    p, uq = problem(task), copy.copy(default_for(task)).set_params(false_alarm_rate=0.3)
    result = uq.update(validation=p.draw(200)).predict_uncertainty(data := p.draw(300))
    assert 0.2 < result.is_ood.mean() < 0.4
    assert task == "multilabel" or 0.25 < result.position_is_ood[labels_of(data) >= 0].mean() < 0.35


@pytest.mark.parametrize("task", ["pixels", "multilabel"])
def test_one_huge_value_flags_its_row_and_spares_the_others(task):
    uq, x = default_for(task), problem(task).draw(5)[0]
    before = uq.predict_uncertainty(x)
    x[(2, *[0] * (x.ndim - 1))] = -3e30
    after, others = uq.predict_uncertainty(x), np.arange(5) != 2
    assert after.is_ood[2] and np.isfinite(after.alpha).all()
    np.testing.assert_allclose(after.score[others], before.score[others], 1e-4, 1e-4)


def test_a_rate_over_one_half_raises_no_warning():
    p = problem("tokens")
    assert 0.5 < p.fit(Softmax(false_alarm_rate=0.7)).predict_uncertainty(p.draw(200)).is_ood.mean() < 0.85


def test_narrow_validation_rows_raise_the_threshold_of_a_distiller_s_teacher_too():
    p = problem("pixels")
    x, y = p.draw(1)
    video = x + 0.001 * torch.randn(40, *x.shape[1:]), y.expand(40, -1, -1)
    varied = p.draw(60)[0] * torch.linspace(1, 3, 60)[:, None, None, None]
    with pytest.warns(UserWarning, match="less varied"):
        uq = DirichletDistiller(task="pixels", student=HeadStudent(epochs=1), random_state=0)
        uq.fit(p.model, varied, validation=video)
    assert uq.teacher_.predict_uncertainty(varied).is_ood.mean() < 0.15
    assert uq.predict_uncertainty(varied).position_is_ood.mean() < 0.08
