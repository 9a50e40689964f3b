import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, mlp, trained
from sklearn.exceptions import NotFittedError
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score
from torch import nn

from posthocdir import DirichletDistiller, HeadStudent, Laplace
from posthocdir.data.batch import Batch
from posthocdir.data.rows import Reservoir
from posthocdir.fitting import read, summary
from posthocdir.fitting.threshold import alarm_threshold


@pytest.fixture(scope="module")
def fitted(default):
    return default


def test_it_beats_softmax_entropy_and_keeps_labels_and_nll(fitted, digits):
    x, y = digits.test
    with torch.no_grad():
        inside, outside = digits.model(x).softmax(1), digits.model(digits.unseen).softmax(1)
    truth = np.repeat([0, 1], [len(inside), len(outside)])
    plain = roc_auc_score(truth, torch.special.entr(torch.cat([inside, outside])).sum(1))
    result, score = fitted.predict_uncertainty(x), fitted.score_ood(x, digits.unseen)
    scores = np.concatenate([result.score, fitted.predict_uncertainty(digits.unseen).score])
    assert score.auroc == pytest.approx(roc_auc_score(truth, scores)) and score.auroc > max(plain, 0.94)
    assert score.aupr == pytest.approx(average_precision_score(truth, scores))
    assert score.fpr95 == pytest.approx((result.score >= np.quantile(scores[truth == 1], 0.05)).mean(), abs=0.02)
    np.testing.assert_array_equal(result.label, inside.argmax(1))
    np.testing.assert_array_equal(result.label, result.probs.argmax(1))
    assert log_loss(y, result.probs) <= log_loss(y, inside.numpy()) + 0.01
    assert 0.01 < result.is_ood.mean() < 0.1
    np.testing.assert_allclose(result.total, result.aleatoric + result.epistemic, rtol=1e-5)
    assert "316 rows" in repr(result) and "auroc=0.9" in repr(score)


def test_a_prediction_runs_the_model_once_and_needs_no_teacher(digits, brief):
    calls = []
    model = nn.Sequential(*digits.model)
    model.register_forward_hook(lambda *_: calls.append(1))
    uq = DirichletDistiller(flow=True, random_state=0).fit(model, digits.train, validation=digits.validation)
    assert uq.flow_gain_ > 0
    uq.teacher_ = None
    calls.clear()
    uq.predict_uncertainty(digits.test[0][:100])
    assert len(calls) == 1


def test_the_seed_decides_the_result(digits, brief):
    fitted, again, other = (digits.fit(DirichletDistiller(random_state=seed)) for seed in (0, 0, 1))
    scores = [uq.predict_uncertainty(digits.unseen).score for uq in (fitted, again, other)]
    np.testing.assert_array_equal(scores[0], scores[1])
    assert not np.array_equal(scores[0], scores[2])


def test_global_state_is_as_before(digits, brief):
    def state():
        flags = torch.is_grad_enabled(), torch.get_num_threads(), torch.distributions.Distribution._validate_args
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(), flags

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*digits.train), 64, shuffle=True)
    before, filters = state(), list(warnings.filters)
    uq = DirichletDistiller(flow=True).fit(digits.model, loader, validation=digits.validation)
    uq.predict_uncertainty(torch.utils.data.DataLoader(loader.dataset, 64))
    with pytest.raises(ValueError, match="out of range"):
        DirichletDistiller().fit(digits.model, (digits.train[0], digits.train[1] + 1))
    assert state() == before and warnings.filters == filters
    with torch.random.fork_rng():  # the user's shuffle draws as it would anywhere, and predicting adds no draw
        list(loader.sampler)
        after_one_shuffle = state()
    uq.predict_uncertainty(loader)
    assert state() == after_one_shuffle


def test_importing_fitting_and_predicting_load_nothing_heavy():
    code = """
import sys, torch, posthocdir, posthocdir.methods
model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.ReLU(), torch.nn.Linear(9, 3))
posthocdir.DirichletDistiller().fit(model, torch.randn(200, 4)).predict(torch.randn(1, 4))
heavy = {"laplace", "pyro", "matplotlib", "gpytorch", "torchvision", "jinja2", "onnx", "torch._dynamo"}
print(sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_threads_agree_with_serial_calls(fitted, digits):
    chunks = list(digits.unseen.split(7))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(fitted.predict_uncertainty, chunks * 3))
    for chunk, result in zip(chunks * 3, results, strict=True):
        np.testing.assert_array_equal(result.alpha, fitted.predict_uncertainty(chunk).alpha)


def test_use_before_fit_and_a_failed_refit(digits, brief):
    uq = DirichletDistiller(random_state=0)
    for call in (uq.predict, uq.predict_proba, uq.predict_uncertainty, uq.explain, uq.save, uq.fidelity):
        with pytest.raises(NotFittedError, match="Call fit"):
            call(digits.unseen)
    before = digits.fit(uq).predict_uncertainty(digits.unseen)
    with pytest.raises(ValueError, match="NaN"):
        uq.fit(digits.model, torch.cat([digits.train[0], torch.full((1, 64), torch.nan)]))
    assert_same(uq.predict_uncertainty(digits.unseen), before)


@pytest.mark.parametrize(
    "settings",
    [{"student": "tail"}, {"false_alarm_rate": 0}, {"output": "odds"}, {"student": HeadStudent(loss="mse")}],
)
def test_bad_settings_are_named(digits, settings):
    with pytest.raises(ValueError, match="student|false_alarm_rate|output|loss"):
        digits.fit(DirichletDistiller(**settings))


def test_the_parts_of_a_score_add_up_to_its_evidence_and_name_the_cause(fitted, digits):
    explained, result = fitted.explain(digits.test), fitted.predict_uncertainty(digits.test)
    np.testing.assert_array_equal(explained.is_ood, result.is_ood)
    log_evidence = np.log(result.alpha.sum(1) - 0.3)
    free = log_evidence > 3.1  # above the compressed range
    assert np.ptp((log_evidence + sum(explained.parts.values()))[free]) < 1e-3
    assert set(fitted.explain(1e6 * digits.test[0]).main_cause) <= {"input_scale", "feature_scale", "teacher"}


def test_progress_bars(digits, brief, capsys):
    digits.fit(DirichletDistiller())
    assert capsys.readouterr().err == ""
    digits.fit(DirichletDistiller(verbose=True))
    assert "Reading data" in capsys.readouterr().err


def logistic_problem(rows, noise=0.0):
    """Labels from a known softmax, some of them then replaced at random."""
    x = torch.randn(rows, 4)
    y = torch.distributions.Categorical(logits=2 * x[:, :3]).sample()
    return x, torch.where(torch.rand(rows) < noise, torch.randint(3, (rows,)), y)


def on_logistic_problem(rows, noise=0.0, **settings):
    data = logistic_problem(rows, noise)
    model = trained(nn.Linear(4, 3), *data, steps=300, rate=0.03)
    uq = DirichletDistiller(random_state=0, **settings).fit(model, data, validation=logistic_problem(300, noise))
    return uq.predict_uncertainty(logistic_problem(1000)[0])


@pytest.mark.parametrize("support", [True, False])
def test_epistemic_uncertainty_falls_as_the_data_grows(support):
    medians = [np.median(on_logistic_problem(rows, support=support).epistemic) for rows in (100, 3000, 30_000)]
    assert medians[0] > 2 * medians[1] > 10 * medians[2]
    if not support:  # for a regular model it is about parameters / (2 rows)
        assert 0.2 < medians[2] / (10 / (2 * 30_000)) < 3


def test_label_noise_raises_the_aleatoric_part():
    clean, noisy = on_logistic_problem(3000), on_logistic_problem(3000, noise=0.5)
    assert noisy.aleatoric.mean() > clean.aleatoric.mean() + 0.3
    assert abs(noisy.epistemic.mean() - clean.epistemic.mean()) < 0.02


def test_fit_streams_and_keeps_bounded_samples(monkeypatch):
    monkeypatch.setattr(read, "SAMPLE_ROWS", 300)
    monkeypatch.setattr(summary, "SAMPLE_ROWS", 400)
    kept, add = [], Reservoir.add

    def watched(self, *arguments):
        add(self, *arguments)
        kept.append(sum(map(len, self.batches)))

    monkeypatch.setattr(Reservoir, "add", watched)
    model = trained(mlp(8, 3), *blobs(500))
    uq = DirichletDistiller(random_state=0).fit(model, (blobs(50) for _ in range(200)))
    assert max(kept) <= 1.25 * 400 + 50
    assert uq.predict_uncertainty(blobs(2000)).is_ood.mean() < 0.1


def test_the_reservoir_is_uniform_over_a_sorted_stream():
    reservoir = Reservoir(1000, 2**30)
    for rows in torch.arange(20_000.0).split(100):
        reservoir.add(Batch({"0": rows}))
    (kept,) = reservoir.rows().groups
    assert len(kept) == 1000
    assert (kept.inputs["0"].histc(4, 0, 20_000) - 250).abs().max() < 50


@pytest.mark.parametrize("rows", [8, 19, 200])
def test_the_threshold_holds_its_rate(rows):
    rng = np.random.default_rng(0)
    rates = [np.exp(-alarm_threshold(rng.exponential(size=rows), 0.05)) for _ in range(2000)]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.025 if rows < 19 else 0.004)


def test_the_row_that_sets_the_threshold_is_not_flagged_by_rounding():
    for score in (-3.0, 3.0):
        assert score + 1e-5 < alarm_threshold(np.full(40, score), 0.05) < score + 1e-3


def test_a_model_too_wide_is_refused_before_its_matrices_are_made():
    with pytest.raises(ValueError, match="limit for each is 32,768"):
        DirichletDistiller().fit(nn.Linear(33_000, 2), torch.randn(8, 33_000))
    with pytest.raises(ValueError, match="limit for each is 8,192.*defaults take 32,768"):
        Laplace(curvature="kron").fit(nn.Linear(9000, 2), torch.randn(8, 9000))


def test_the_head_makes_no_tensor_on_another_device_and_reads_no_value(fitted, digits):
    # The meta device has no values, so this also shows that nothing waits for an accelerator
    outputs = fitted.to_module().to("meta")(digits.unseen.to("meta"))
    assert {value.device.type for value in outputs.values()} == {"meta"}


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_device_and_autocast(fitted, digits, device, tmp_path):
    import posthocdir

    with torch.autocast(device, torch.bfloat16):
        uq = digits.fit(DirichletDistiller(device=device, random_state=0))
        rough = uq.predict_uncertainty(digits.unseen)
    exact = uq.predict_uncertainty(digits.unseen)
    assert rough.score.dtype == np.float32 and np.corrcoef(np.log(rough.score), np.log(exact.score))[0, 1] > 0.99
    assert uq.score_ood(digits.test, digits.unseen).auroc > 0.94
    uq.save(tmp_path / "uq")
    assert_same(posthocdir.load(tmp_path / "uq", digits.model).predict_uncertainty(digits.unseen), exact, rtol=1e-2)
