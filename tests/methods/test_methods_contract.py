"""What every method promises, whatever its maths."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, digits_problem, mlp, trained
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.distributions import Dirichlet

import posthocdir
from posthocdir import methods
from posthocdir.evaluation import measure_of
from posthocdir.models.fingerprint import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")
every_method = pytest.mark.parametrize("name", methods.__all__)


def quick(name, **settings):
    method = getattr(methods, name)(random_state=0)
    short = {"epochs": 1, "head_steps": 15, "n_random_features": 128}
    return method.set_params(**{**{k: v for k, v in short.items() if k in method.get_params()}, **settings})


@cache
def small():
    """A model with BatchNorm and dropout, its rows, validation rows and test inputs."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))
        data = blobs(200)
        return trained(model, *data, steps=100, rate=1e-2), data, blobs(60), blobs(30)[0]


@cache
def fitted(name):
    model, data, validation, _ = small()
    return quick(name).fit(model, data, validation=validation)


def global_state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    flags = torch.distributions.Distribution._validate_args, torch.backends.cuda.flash_sdp_enabled()
    return generators, flags, torch.is_grad_enabled()


@every_method
def test_fit_repeats_and_leaves_no_trace(name):
    model, data, validation, x = small()
    model = copy.deepcopy(model).train()
    weights, state = fingerprint(model), global_state()
    with torch.no_grad():
        result = clone(fitted(name)).fit(model, data, validation=validation).predict_uncertainty(x)
    assert global_state() == state
    assert fingerprint(model) == weights
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert_same(result, fitted(name).predict_uncertainty(x), rtol=0, atol=0)


@every_method
def test_predictions_are_consistent_and_independent_of_the_batch(name):
    uq, x = fitted(name), small()[3]
    result = uq.predict_uncertainty(x)
    np.testing.assert_allclose(result.probs.sum(1), 1, atol=1e-5)
    np.testing.assert_array_equal(result.label, result.probs.argmax(1))
    np.testing.assert_array_equal(result.is_ood, result.score > uq.threshold_)
    if result.epistemic is not None:
        np.testing.assert_allclose(result.aleatoric + result.epistemic, result.total, atol=1e-5)
    assert_same(uq.predict_uncertainty([row[None] for row in x]), result)
    with ThreadPoolExecutor(3) as pool:
        scores = [part.score for part in pool.map(uq.predict_uncertainty, x.split(5))]
    np.testing.assert_allclose(np.concatenate(scores), result.score, rtol=1e-3, atol=1e-5)


@every_method
def test_extreme_inputs_are_finite_and_nan_is_refused(name):
    uq, x = fitted(name), small()[3]
    result = uq.predict_uncertainty(torch.cat([x * 1e6, x * 0]))
    assert np.isfinite(result.score).all() and np.isfinite(result.probs).all()
    with pytest.raises(ValueError, match="NaN"):
        uq.predict_uncertainty(x * torch.nan)


@every_method
def test_copies_predict_alike(name, tmp_path):
    uq, (model, _, _, x) = fitted(name), small()
    expected = uq.predict_uncertainty(x)
    uq.save(tmp_path / "method.uq")
    for other in (posthocdir.load(tmp_path / "method.uq", model), pickle.loads(pickle.dumps(uq))):
        assert other.get_params() == uq.get_params()
        assert_same(other.predict_uncertainty(x), expected, rtol=1e-5)
    for field, values in uq.to_module()(x).items():
        np.testing.assert_allclose(values, getattr(expected, field), rtol=1e-5)


# the three left out have the head of one that is here
@pytest.mark.parametrize("name", sorted(set(methods.__all__) - {"BeliefMatching", "PriorNet", "KnowledgeDistiller"}))
def test_onnx_matches(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    uq, x = fitted(name), small()[3]
    uq.export_onnx(tmp_path / "method.onnx", x[:4])
    session, expected = runtime.InferenceSession(tmp_path / "method.onnx"), uq.predict_uncertainty(x)
    for output, values in zip(session.get_outputs(), session.run(None, {"input": x.numpy()}), strict=True):
        np.testing.assert_allclose(values, getattr(expected, output.name), rtol=1e-3, atol=1e-5, err_msg=output.name)


@every_method
def test_a_report_holds_the_methods_own_numbers(name):
    uq, (_, _, (inputs, y), x) = fitted(name), small()
    found = uq.report((inputs, y), ood={"far": x + 5}, n_resamples=0).to_dict()["estimators"][name]
    inside, outside = uq.predict_uncertainty(inputs), uq.predict_uncertainty(x + 5)
    auroc = roc_auc_score([0] * len(inside) + [1] * len(outside), np.concatenate([inside.score, outside.score]))
    assert found["test"]["accuracy"] == (inside.label == y.numpy()).mean()
    assert found["test"]["nll"] == pytest.approx(-np.log(inside.probs[range(len(y)), y]).mean(), rel=1e-4)
    assert found["ood"]["far"]["auroc"] == pytest.approx(auroc)
    assert found["ood"]["far"]["flagged"] == outside.is_ood.mean()


@every_method
def test_scikit_learn_form(name):
    x, y = blobs(150, spread=4)
    names = np.array(["ash", "elm", "oak"])[y]
    uq = quick(name, model=lambda features, classes: mlp(features, classes, width=16)).fit(x.numpy(), names)
    assert uq.classes_.tolist() == ["ash", "elm", "oak"]
    assert uq.score(x.numpy(), names) > 0.9


class Tagger(nn.Module):
    """Tokens and a padding mask in, one probability out."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.out = nn.Linear(8, 1)

    def forward(self, tokens, mask):
        hidden = self.encoder(self.embedding(tokens), src_key_padding_mask=mask == 0)
        return self.out((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).sigmoid()


class Cosine(nn.Module):
    """Changes its input in place, and ends in a softmax with no linear layer."""

    def __init__(self):
        super().__init__()
        self.body, self.centres = nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Parameter(torch.randn(4, 16))

    def forward(self, x):
        return (8 * torch.cosine_similarity(self.body(x.div_(2))[:, None], self.centres, dim=2)).softmax(1)


@cache
def unusual(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "tokens":
            model, y = Tagger(), torch.arange(120) % 2
            mask = (torch.arange(6) < torch.randint(3, 7, (120, 1))).long()
            inputs = ((torch.randint(1, 6, (120, 6)) + 6 * y[:, None]) * mask, mask)
        else:  # float64, and the last class has no rows
            model, (x, y) = Cosine().double(), blobs(120, spread=4)
            inputs = (x.double(),)
        optimiser = torch.optim.Adam(model.parameters(), 2e-2)
        for _ in range(30):
            p = model(*(x.clone() for x in inputs))
            optimiser.zero_grad()
            nn.functional.nll_loss((torch.cat([1 - p, p], 1) if kind == "tokens" else p).log(), y).backward()
            optimiser.step()
    return model.eval(), inputs, y


@every_method
@pytest.mark.parametrize("kind", ["tokens", "cosine"])
def test_unusual_models(name, kind):
    model, inputs, y = unusual(kind)
    uq = quick(name).fit(model, [(*(x.clone() for x in inputs), y)])
    assert (uq.predict([(*(x.clone() for x in inputs), y)]) == y.numpy()).mean() > 0.9


@every_method
def test_defaults_keep_accuracy_and_find_unseen_digits(name):
    digits = digits_problem()
    uq = digits.fit(getattr(methods, name)(random_state=0))
    assert uq.score(*digits.test) > 0.93
    assert uq.score_ood(digits.test[0], digits.unseen).auroc > 0.8


@pytest.mark.parametrize("name", ["BeliefMatching", "Evidential", "PostNet", "PriorNet"])
def test_dirichlet_methods_score_by_any_dirichlet_measure(name):
    uq, x = fitted(name), small()[3]
    result = uq.predict_uncertainty(x)
    np.testing.assert_allclose(result.probs, result.alpha / result.alpha.sum(1, keepdims=True), rtol=1e-5)
    other = uq.predict_uncertainty(x.flip(1))
    alpha, truth = torch.tensor(np.concatenate([result.alpha, other.alpha])).double(), [0] * len(x) + [1] * len(x)
    precision, mean = alpha.sum(1), Dirichlet(alpha).mean
    aleatoric = (precision + 1).digamma() - (mean * (alpha + 1).digamma()).sum(1)
    total = torch.special.entr(mean).sum(1)
    measures = {"total": total, "aleatoric": aleatoric, "epistemic": total - aleatoric, "precision": -precision}
    measures |= {"max_probability": -mean.amax(1), "differential_entropy": Dirichlet(alpha).entropy()}
    for measure, values in measures.items():
        np.testing.assert_allclose(measure_of(result, measure), values[: len(x)], rtol=1e-3, atol=1e-5, err_msg=measure)
        assert uq.score_ood(x, x.flip(1), measure).auroc == pytest.approx(roc_auc_score(truth, values), abs=0.005)
