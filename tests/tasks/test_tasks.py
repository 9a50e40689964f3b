"""What holds for pixels, tokens and several labels alike."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, mlp
from sklearn.frozen import FrozenEstimator
from task_problems import PARTS, default_for, inputs_of, labels_of, problem
from torch import nn

import posthocdir
from posthocdir import SGLD, SWAG, DirichletDistiller, Ensemble, HeadStudent, Laplace, MCDropout, load, methods
from posthocdir.dirichlet import epistemic_uncertainty, total_uncertainty
from posthocdir.methods import KNN, Mahalanobis, Softmax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
every_task = pytest.mark.parametrize("task", PARTS)
ESTIMATORS = {
    "laplace": lambda p: Laplace(n_samples=16),
    "ensemble": lambda p: Ensemble([p.model, p.trained(30)]),
    "trained-ensemble": lambda p: Ensemble(n_members=2, epochs=2),
    "dropout": lambda p: MCDropout(n_samples=3),
    "distilled-ensemble": lambda p: DirichletDistiller(
        Ensemble([p.model, p.trained(30)]), student=HeadStudent(epochs=1)
    ),
    "distilled-dropout": lambda p: DirichletDistiller(
        MCDropout(n_samples=3), student=HeadStudent(epochs=1), support=False
    ),
    "softmax": lambda p: Softmax(temperature="fit"),
    "mahalanobis": lambda p: Mahalanobis(),
    "knn": lambda p: KNN(),
}


def real(result):
    return np.ones(result.label.shape, bool) if result.mask is None else result.mask


def nll(task, probs, y):
    y = y.long().numpy()
    probs = np.stack([1 - probs, probs], -1) if task == "multilabel" else probs
    return -np.log(probs[y >= 0][np.arange((y >= 0).sum()), y[y >= 0]]).mean()


def own_probs(p, data):
    return (p.logits(data).sigmoid() if p.task == "multilabel" else p.logits(data).softmax(-1)).numpy()


def assert_shapes(p, result, data):
    shape, several = tuple(labels_of(data).shape), p.task == "multilabel"
    assert (
        result.label.shape == result.total.shape == result.risk.shape == shape
        and (result.label.dtype == bool) == several
    )
    assert result.probs.shape == (shape if several else (*shape, 3))
    assert result.score.shape == result.is_ood.shape == shape[:1] and len(result.to_frame()) == shape[0]
    for values in (result.position_score, result.position_is_ood, result.mask):
        assert values is None if several else values.shape == shape
    assert all(np.isfinite(values).all() for values in vars(result).values() if isinstance(values, np.ndarray))
    assert several or np.allclose(result.probs.sum(-1), 1, atol=1e-5)


@every_task
def test_the_default_keeps_the_labels_and_gives_a_dirichlet_at_each_place(task):
    p, uq = problem(task), default_for(task)
    result, logits = uq.predict_uncertainty(data := p.draw(400)), p.logits(data).numpy()
    assert_shapes(p, result, data)
    assert (result.label == (logits > 0 if task == "multilabel" else logits.argmax(-1)))[real(result)].all()
    assert nll(task, result.probs, labels_of(data)) < nll(task, own_probs(p, data), labels_of(data)) + 0.002
    alpha = torch.tensor(result.alpha[real(result)]).double()
    mean = (alpha / alpha.sum(1, keepdim=True)).numpy()
    np.testing.assert_allclose(result.probs[real(result)], mean[:, 1] if task == "multilabel" else mean, 1e-4)
    np.testing.assert_allclose(result.epistemic[real(result)], epistemic_uncertainty(alpha), 2e-3)
    np.testing.assert_allclose(result.total[real(result)], total_uncertainty(alpha), 1e-3, 1e-6)
    np.testing.assert_allclose(result.aleatoric + result.epistemic, result.total, atol=1e-6)
    np.testing.assert_array_equal(uq.predict(data), result.label)
    np.testing.assert_array_equal(uq.predict_proba(data), result.probs)
    assert 0.01 < result.is_ood.mean() < 0.1 and uq.predict_uncertainty(p.unfamiliar(50)).is_ood.mean() > 0.8
    assert task == "multilabel" or 0.035 < result.position_is_ood[labels_of(data) >= 0].mean() < 0.065
    assert uq.model_info_.linear_head and f"{len(result)} rows" in repr(result)


@every_task
@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_teacher_and_method_answers_row_by_row_and_is_saved(task, name, tmp_path):
    p = problem(task)
    uq = p.fit(ESTIMATORS[name](p), (24, 24))
    result = uq.predict_uncertainty(data := p.draw(40))
    assert_shapes(p, result, data)
    y = labels_of(data).numpy()
    assert (result.label == y)[y >= 0].mean() > 0.75 and result.is_ood.mean() < 0.3
    assert result.epistemic is None or result.epistemic[real(result)].mean() > 1e-5
    if name in ("laplace", "mahalanobis", "knn") and task != "multilabel":
        assert uq.score_ood(data, p.unfamiliar(40)).auroc > 0.8
    alone = uq.predict_uncertainty(tuple(x[:1] for x in inputs_of(data)))
    np.testing.assert_allclose(alone.score, result.score[:1], 1e-3, 1e-3)
    with pytest.warns(UserWarning, match="KNN's bank") if name == "knn" else nullcontext():
        uq.save(tmp_path / "file")
    given = getattr(uq, "members", None) or p.model
    assert_same(load(tmp_path / "file", given).predict_uncertainty(data), result)


@every_task
def test_an_ensemble_has_the_mutual_information_of_its_members(task):
    p = problem(task)
    members, data = [p.model, p.trained(30)], p.draw(5)
    result = p.fit(Ensemble(members), (10, 20)).predict_uncertainty(data)
    logits = torch.stack([p.logits(data, member) for member in members]).double()
    probs = torch.stack([(-logits).sigmoid(), logits.sigmoid()], -1) if task == "multilabel" else logits.softmax(-1)
    information = torch.special.entr(probs.mean(0)).sum(-1) - torch.special.entr(probs).sum(-1).mean(0)
    np.testing.assert_allclose(result.epistemic[real(result)], information[real(result)], 1e-2, 1e-6)


@every_task
def test_pure_distillation_follows_the_teacher(task):
    p = problem(task)
    uq, data = p.fit(DirichletDistiller(Laplace(n_samples=32), support=False), (20, 20)), p.draw(40)
    ours, theirs = uq.predict_uncertainty(data), uq.teacher_.predict_uncertainty(data)
    pair = [r.epistemic.mean(1) if task == "multilabel" else r.epistemic[r.mask] for r in (ours, theirs)]
    assert np.corrcoef(np.log(pair))[0, 1] > 0.7 and 0.5 < np.median(pair[0] / pair[1]) < 2


@every_task
def test_files_pickles_and_onnx_give_the_same_answers_at_other_sizes(task, tmp_path):
    runtime, p = pytest.importorskip("onnxruntime"), problem(task)
    uq = copy.copy(default_for(task)).conformalize(p.draw(50)).calibrate_abstention(p.draw(50), coverage=0.8)
    data = p.draw(5, *{"pixels": [(24, 12)], "tokens": [(3, 21)], "multilabel": []}[task])
    result = uq.predict_uncertainty(data)
    uq.save(tmp_path / "file")
    for twin in (load(tmp_path / "file", p.model), pickle.loads(pickle.dumps(uq))):
        assert twin.task == task
        assert_same(twin.predict_uncertainty(data), result, rtol=0, atol=0)
    with pytest.raises(ValueError, match="wrong model"):
        load(tmp_path / "file", p.build())
    uq.export_onnx(tmp_path / "file.onnx", p.draw(3))
    session = runtime.InferenceSession(tmp_path / "file.onnx")
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs_of(data), strict=True)}
    exported = dict(zip([spec.name for spec in session.get_outputs()], session.run(None, feed), strict=True))
    for outputs in (exported, uq.to_module()(*inputs_of(data))):
        assert outputs.keys() - {"causes"} == {
            name for name, value in vars(result).items() if isinstance(value, np.ndarray)
        }
        for name in outputs.keys() - {"causes"}:
            np.testing.assert_allclose(
                outputs[name], getattr(result, name), 3e-3, 1e-3 if name == "position_score" else 1e-4, err_msg=name
            )


@every_task
@pytest.mark.parametrize("by_class", [False, True])
def test_sets_miss_the_stated_share_of_each_row(task, by_class):
    p = problem(task)
    rows = 300 if task == "pixels" else 2000
    uq = copy.copy(default_for(task)).conformalize(p.draw(rows), 0.95, class_conditional=by_class)
    sets, y = uq.predict_set(data := p.draw(rows)), labels_of(data).long().numpy()
    assert sets.shape == uq.predict_proba(data).shape
    truth = y == 1 if task == "multilabel" else y[..., None] == np.arange(3)
    for which in range(3) if by_class else [slice(None)]:
        found, wanted = (x[..., which].reshape(rows, -1).sum(1) for x in (sets & truth, truth))
        assert 0.925 < (found[wanted > 0] / wanted[wanted > 0]).mean() < 0.975
    with pytest.raises(ValueError, match="at least 19 held-out rows"):
        uq.conformalize(p.draw(10), 0.95, class_conditional=by_class)
    with pytest.raises(ValueError, match="needs labels"):
        uq.conformalize(inputs_of(data))


@every_task
def test_bad_values_are_refused_and_huge_ones_flagged(task):
    p, uq = problem(task), default_for(task)
    data = p.draw(6)
    if task != "tokens":
        for factor in (255, 1e6):
            result = uq.predict_uncertainty(factor * data[0])
            assert result.is_ood.all() and np.isfinite(result.alpha).all() and np.isfinite(result.epistemic).all()
        data[0][4, 0] = torch.nan
        with pytest.raises(ValueError, match="NaN in row 4"):
            uq.predict_uncertainty(data[0])
        assert uq.to_module()(data[0])["is_ood"][4]
    data = p.draw(6)
    labels_of(data).view(-1)[9] = 7
    with pytest.raises(ValueError, match="7"):
        Softmax(task=task).fit(p.model, data)
    with pytest.raises(ValueError, match="Regression"):
        Softmax(task=task).fit(p.model, (*inputs_of(data), torch.rand(labels_of(data).shape)))


@every_task
def test_it_fits_without_labels_or_validation_rows(task, brief):
    p = problem(task)
    data = inputs_of(p.draw(200))
    once = (tuple(x[i : i + 50] for x in data) for i in range(0, 200, 50))
    uq = DirichletDistiller(task=task, random_state=0).fit(p.model, once)
    assert (
        uq.predict_uncertainty(p.draw(200)).is_ood.mean()
        < 0.15
        < uq.predict_uncertainty(p.unfamiliar(30)).is_ood.mean()
    )


def test_everything_else_refuses_by_name():
    p, uq = problem("multilabel"), default_for("multilabel")
    data = p.draw(30)
    others = [
        SGLD,
        SWAG,
        *(getattr(methods, name) for name in set(methods.__all__) - {"Softmax", "Mahalanobis", "KNN"}),
    ]
    refused = {kind.__name__: kind() for kind in others} | {
        "SWAG ": DirichletDistiller(SWAG()),
        "FrozenEstimator": DirichletDistiller(FrozenEstimator(uq.teacher_)),
        "NetworkStudent": DirichletDistiller(student="network"),
        "flow=True": DirichletDistiller(flow=True),
        "reverse_kl": DirichletDistiller(student=HeadStudent(loss="reverse_kl")),
        "weights='all'": Laplace(weights="all"),
    }
    for name, estimator in refused.items():
        with pytest.raises(ValueError, match=f"{name}.*not offered for task='multilabel'"):
            p.fit(estimator)
    for name, arguments in {"fidelity": (data,), "sample_probs": (data,), "refine_with_flow": ()}.items():
        with pytest.raises(ValueError, match=f"{name} .*task='multilabel'"):
            getattr(uq, name)(*arguments)
    with pytest.raises(ValueError, match="task='pixel'"):
        DirichletDistiller(task="pixel").fit(p.model, data)
    with pytest.raises(ValueError, match="trains none"):
        DirichletDistiller(task="multilabel").fit(*data)


@every_task
def test_without_task_the_refusal_names_the_value(task):
    with pytest.raises(ValueError, match=f"task='{task}'"):
        posthocdir.DirichletDistiller().fit(problem(task).model, problem(task).draw(20))


def test_without_labels_other_outputs_get_a_warning(digits):
    p, x = problem("multilabel"), torch.randn(300, 8)
    with pytest.warns(UserWarning, match="multi-label model or a regressor.*task='multilabel'"):
        Softmax().fit(p.model, x, validation=x + 0.01)
    regressor = nn.Linear(8, 1)
    for bias in (0.0, 6.0):
        nn.init.constant_(regressor.bias, bias), nn.init.constant_(regressor.weight, 0.4)
        with pytest.warns(UserWarning, match="looks like a regressor"):
            Softmax().fit(regressor, x, validation=x + 0.01)
    Softmax(output="logits").fit(p.model, x, validation=x + 0.01)
    Softmax().fit(digits.model, digits.train[0], validation=digits.unseen)


@pytest.mark.parametrize("outputs", [1, 3])
def test_real_targets_are_told_that_regression_is_not_offered(outputs):
    x, y = blobs(40)[0], torch.randn(40, outputs)
    with pytest.raises(ValueError, match="Regression is not offered"):
        DirichletDistiller().fit(mlp(8, outputs), (x, y))
    with pytest.raises(ValueError, match="Regression is not offered"):
        DirichletDistiller().fit(x.numpy(), y[:, 0].numpy())
