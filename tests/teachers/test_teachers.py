"""The contract that every teacher keeps."""

import copy
import pickle
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, digits_teacher, mlp, trained
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.base import clone
from torch import nn

import posthocdir
from posthocdir import SGHMC, SGLD, SWAG, Ensemble, Laplace, MCDropout

SHORT = {"n_samples": 4, "n_chains": 2, "thinning": 2}
TEACHERS = {
    "kronecker": Laplace(),
    "full": Laplace(curvature="full"),
    "diagonal": Laplace(curvature="diag"),
    "whole": Laplace(weights="all", n_samples=4),
    "subnetwork": Laplace(weights="subnetwork", subnetwork=30, n_samples=4),
    "ensemble": Ensemble(n_members=3, epochs=3),
    "sgld": SGLD(**SHORT),
    "sghmc": SGHMC(**SHORT),
    "sgld-last": SGLD(weights="last_layer", **SHORT),
    "swag": SWAG(n_samples=3, epochs=3),
    "dropout": MCDropout(n_samples=3, rate=0.2),
}
every_teacher = pytest.mark.parametrize("name", TEACHERS)


def fresh(name, seed=0):
    return clone(TEACHERS[name]).set_params(random_state=seed)


@cache
def problem():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(12, 3)]
        data = blobs(200, spread=1.2)
        return trained(nn.Sequential(*layers), *data, steps=150), data, blobs(90, spread=1.2)[0]


@cache
def fitted(name):
    model, data, _ = problem()
    return fresh(name).fit(model, data)


def global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.distributions.Distribution._validate_args,
        list(warnings.filters),
    )


@every_teacher
def test_uncertainty_is_that_of_the_samples(name):
    x = problem()[2]
    u, probs = fitted(name).predict_uncertainty(x), softmax(fitted(name).sample_logits(x).astype(float), 2)
    assert (len(probs), probs.shape[2]) == (len(x), 3)
    np.testing.assert_allclose(u.probs, probs.mean(1), atol=1e-5)
    np.testing.assert_allclose(u.epistemic, entropy(probs.mean(1), axis=1) - entropy(probs, axis=2).mean(1), atol=1e-5)
    assert (u.epistemic > 0).all()


@every_teacher
def test_samples_depend_on_the_row_alone(name):
    teacher, x = fitted(name), problem()[2]
    before, logits = global_state(), teacher.sample_logits(x)
    np.testing.assert_array_equal(teacher.sample_logits(x), logits)
    with ThreadPoolExecutor(4) as pool:
        pieces = list(pool.map(teacher.sample_logits, x.tensor_split([1, 2, *range(5, 90, 5)])))
    np.testing.assert_allclose(np.concatenate(pieces), logits, atol=2e-3)
    assert global_state() == before


@pytest.mark.parametrize("name", ["whole", "ensemble"])
def test_autocast_does_not_pass_for_disagreement(name):
    teacher, x = fitted(name), problem()[2]
    with torch.autocast("cpu"):
        found = teacher.predict_uncertainty(x)
    assert_same(found, teacher.predict_uncertainty(x))


@every_teacher
def test_the_seed_decides_and_nothing_else_changes(name):
    model, data, x = problem()
    expected, mine = fitted(name).sample_logits(x), copy.deepcopy(model).train()
    mine[0].requires_grad_(False)
    before = global_state()
    with torch.inference_mode():
        again = fresh(name).set_params(copy_model=False).fit(mine, data)
    assert global_state() == before
    np.testing.assert_allclose(again.sample_logits(x), expected, atol=1e-5)
    assert not np.allclose(fresh(name, seed=1).fit(model, data).sample_logits(x), expected, atol=1e-3)
    torch.testing.assert_close(mine.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert all(module.training and not module._forward_hooks for module in mine.modules())
    assert [p.requires_grad for p in mine.parameters()] == [False] * 2 + [True] * 4
    assert all(p.grad is None for p in mine.parameters())


@every_teacher
def test_copies_answer_alike(name, tmp_path):
    teacher, (model, _, x) = fitted(name), problem()
    expected = teacher.predict_uncertainty(x)
    teacher.save(tmp_path / "teacher")
    loaded = posthocdir.load(tmp_path / "teacher", model)
    assert loaded.get_params() == teacher.get_params()
    for other in (loaded, pickle.loads(pickle.dumps(teacher))):
        assert_same(other.predict_uncertainty(x), expected)
    np.testing.assert_allclose(teacher.to_module()(x)["epistemic"], expected.epistemic, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["diagonal", "whole", "dropout"])  # one for each way of sampling
def test_onnx_matches(name, tmp_path):
    runtime, x = pytest.importorskip("onnxruntime"), problem()[2]
    fitted(name).export_onnx(tmp_path / "teacher.onnx", x[:4])
    (score,) = runtime.InferenceSession(tmp_path / "teacher.onnx").run(["score"], {"input": x.numpy()})
    np.testing.assert_allclose(score, fitted(name).predict_uncertainty(x).score, rtol=1e-2, atol=1e-5)


@every_teacher
def test_nan_is_refused(name):
    for call in (fitted(name).sample_logits, fitted(name).predict_uncertainty):
        with pytest.raises(ValueError, match="NaN"):
            call(torch.full((2, 8), torch.nan))


class Tokens(nn.Module):
    """Keyword inputs, a padding mask, attention, a layer that never runs, and one logit in a dict."""

    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8)  # rows on its second axis
        self.head, self.unused = nn.Linear(8, 1), nn.Linear(2, 2)

    def forward(self, ids, mask):
        states = self.block(self.embed(ids).transpose(0, 1), src_key_padding_mask=mask == 0).transpose(0, 1)
        return {"logits": self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))}


@every_teacher
def test_padding_does_not_change_a_row(name):
    ids = torch.randint(9, (40, 6))
    mask = (torch.arange(6) < torch.randint(2, 5, (40, 1))).long()
    long = {"ids": ids, "mask": mask, "labels": ids[:, 0] % 2}
    short = {**long, "ids": ids[:, :4], "mask": mask[:, :4]}
    teacher = fresh(name).fit(Tokens(), [long, short])
    logits = teacher.sample_logits(long)
    assert logits.std(1).min() > 0
    np.testing.assert_allclose(teacher.sample_logits({k: v[5:8] for k, v in short.items()}), logits[5:8], atol=5e-3)


@every_teacher
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_types_and_a_softmax_output(name, dtype, tmp_path):
    layers = [nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 6, 2), nn.Flatten(), nn.Tanh(), nn.Linear(6, 3, bias=False)]
    model, (_, data, x) = nn.Sequential(*layers, nn.Softmax(1)).to(dtype), problem()
    teacher = fresh(name).fit(model, data)
    assert (teacher.predict_uncertainty(x).epistemic > 0).all()
    teacher.save(tmp_path / "teacher")
    assert_same(posthocdir.load(tmp_path / "teacher", model).predict_uncertainty(x), teacher.predict_uncertainty(x))


@pytest.mark.parametrize("name", ["whole", "ensemble", "sghmc", "swag", "dropout"])
def test_the_built_in_network_is_saved_with_its_samples(name, tmp_path):
    x, y = blobs(30, spread=0.5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model looks to have memorised")
        teacher = fresh(name).fit(x.numpy(), np.array(["a", "b", "c"])[y])
    teacher.save(tmp_path / "teacher")
    assert_same(posthocdir.load(tmp_path / "teacher").predict_uncertainty(x), teacher.predict_uncertainty(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:The model is TorchScript")
@pytest.mark.parametrize("name", ["whole", "ensemble", "sgld", "swag", "dropout"])
def test_torchscript_is_refused_where_inner_layers_are_needed(name):
    with pytest.raises(ValueError, match="TorchScript.*Laplace"):
        fresh(name).fit(torch.jit.script(mlp(8, 3).requires_grad_(False)), problem()[1])


@pytest.mark.parametrize("name", ["ensemble", "sgld", "sghmc", "swag"])
def test_training_needs_labels(name):
    model, (x, _), _ = problem()
    with pytest.raises(ValueError, match="needs labels"):
        fresh(name).fit(model, x)


@pytest.mark.parametrize(
    "teacher",
    [Ensemble(n_members=10**5), SGLD(n_samples=10**5), SWAG(rank=10**5), Laplace(weights="all", n_samples=10**6)],
    ids=lambda teacher: type(teacher).__name__,
)
def test_too_many_copies_are_refused(teacher):
    with pytest.raises(ValueError, match="limit is 4 GiB"):
        teacher.fit(mlp(8, 3, width=128), problem()[1])


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (Laplace, "weights", "first"),
        (Laplace, "curvature", "exact"),
        (Laplace, "prior_precision", 0),
        (Laplace, "subnetwork", ["0"]),
        (Ensemble, "n_members", 1),
        (Ensemble, "n_jobs", 0),
        (SGLD, "step_size", float("nan")),
        (SGLD, "burn_in", -1),
        (SGLD, "n_chains", 11),
        (SGHMC, "friction", 0),
        (SWAG, "rank", 1),
        (MCDropout, "rate", 1.0),
    ],
)
def test_a_bad_setting_is_named(kind, setting, value):
    with pytest.raises(ValueError, match=setting):
        kind(**{setting: value}).fit(*problem()[:2])


@pytest.mark.parametrize("kind", [Laplace, Ensemble, SGLD, SGHMC, SWAG, MCDropout])
def test_defaults_catch_unseen_digits(kind, digits):
    teacher = digits_teacher(kind, rate=0.1) if kind is MCDropout else digits_teacher(kind)
    assert teacher.score_ood(digits.test[0], digits.unseen).auroc >= 0.88
    own = (digits.model(digits.test[0]).argmax(1) == digits.test[1]).float().mean()
    assert teacher.score(*digits.test) >= own - 0.01
