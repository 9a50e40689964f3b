"""The models that users bring."""

import copy
import sys
import warnings

import numpy as np
import pytest
import torch
from problems import LargestTensor, assert_same, blobs, fit, mlp, trained
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F

from posthocdir import DirichletDistiller, HeadStudent

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


class Then(nn.Module):
    def __init__(self, model, finish):
        super().__init__()
        self.model, self.finish = model, finish

    def forward(self, x):
        return self.finish(self.model(x))


@pytest.fixture(scope="module")
def twin(digits):
    return fit(digits.model, digits.train, digits.validation).predict_uncertainty(digits.unseen)


@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        (nn.Softmax(1), "probs"),
        (nn.LogSoftmax(1), "log_probs"),
        (lambda z: z.softmax(-1), "probs"),
        (lambda z: F.log_softmax(z, -1), "log_probs"),
        (lambda z: {"hidden": z[:, :2], "logits": z}, "logits"),
        (lambda z: (z, z.sum(1)), "logits"),
        (lambda z: (z.mean(), z), "logits"),
        (lambda z: z[..., None, None], "logits"),
    ],
)
def test_output_conventions_give_the_same_uncertainty(digits, twin, finish, kind):
    uq = fit(Then(digits.model, finish), digits.train, digits.validation)
    assert uq.model_info_.output == kind and uq.model_info_.linear_head
    assert_same(uq.predict_uncertainty(digits.unseen), twin)


def test_overrides(digits):
    model = Then(digits.model, nn.Softmax(1))
    uq = fit(model, digits.train, digits.validation, output="logits", head="model.2", support_layers=["model.0"])
    info = uq.model_info_
    assert (info.output, info.head, info.linear_head, info.support_layers) == ("logits", "model.2", False, ("model.0",))
    for argument in ({"head": "nope"}, {"support_layers": ["nope"]}):
        with pytest.raises(ValueError, match="'nope', which is not a module that ran.*'model.4'"):
            fit(model, digits.train, **argument)


@pytest.mark.parametrize("finish", [nn.Identity(), torch.sigmoid, lambda z: z[:, 0]])
def test_one_logit(finish):
    x, y = blobs(400, classes=2, spread=1)
    two = trained(mlp(8, 2), x, y, steps=50)
    one = nn.Sequential(*two[:-1], nn.Linear(64, 1))
    one[-1].load_state_dict({name: value.diff(dim=0) for name, value in two[-1].state_dict().items()})
    uq = fit(Then(one, finish), (x, y.float()[:, None]))
    assert uq.classes_.tolist() == [0, 1] and uq.model_info_.linear_head
    p = one(x).sigmoid().detach().numpy()[:, 0]
    torch.testing.assert_close(uq.predictor_.network({"0": x}).logits.softmax(1)[:, 1], torch.tensor(p))
    np.testing.assert_array_equal(uq.predict(x), p > 0.5)
    assert np.abs(uq.predict_proba(x)[:, 1] - p).mean() < 0.01


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(7, 32))

    def forward(self, x):
        return 12 * F.normalize(x) @ F.normalize(self.weight).T


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(32, 7), nn.Linear(32, 7)

    def forward(self, x):
        return self.used(x)


class BareWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.table = nn.Sequential(nn.Linear(64, 32), nn.ReLU()), nn.Parameter(torch.randn(32, 7) / 6)

    def forward(self, x):
        return self.body(x) @ self.table


def on_body(head):
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, 32), nn.ReLU(inplace=True), head)


def convolutional():
    body = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()]
    return nn.Sequential(*body, nn.Conv2d(32, 7, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def legacy_weight_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return on_body(nn.utils.weight_norm(nn.Linear(32, 7)))


HEADS = {
    "convolution": (convolutional, "5", True),
    "cosine": (lambda: on_body(Cosine()), "4", False),
    "no bias": (lambda: on_body(nn.Linear(32, 7, bias=False)), "4", True),
    "scaled": (lambda: Then(on_body(nn.Linear(32, 7)), lambda z: z / 0.4), "model.4", True),
    "unused layer": (lambda: on_body(Spare()), "4.used", True),
    "bare weights": (BareWeights, "body", False),
    "weight norm": (legacy_weight_norm, "4", True),
    "one layer": (lambda: nn.Linear(64, 7), "", True),
    "layer norm": (lambda: nn.Sequential(nn.LayerNorm(64), *mlp(64, 7)), "5", True),
}


@pytest.fixture(scope="module", params=HEADS)
def headed(request, digits):
    torch.manual_seed(0)
    build, head, linear = HEADS[request.param]
    return trained(build(), *digits.train, steps=300, rate=1e-2), head, linear


@pytest.mark.parametrize("validated", [True, False])
def test_heads(digits, headed, validated):
    model, head, linear = headed
    uq = fit(model, digits.train, digits.validation if validated else None)
    assert (uq.model_info_.head, uq.model_info_.linear_head) == (head, linear)
    x, y = digits.test
    with torch.no_grad():
        logits, seen = model(x), uq.predictor_.network({"0": x})
    if linear:
        weight, bias = uq.predictor_.network.head_weights()
        torch.testing.assert_close(F.linear(seen.features, weight, bias), logits, atol=1e-3, rtol=1e-3)
    np.testing.assert_array_equal(uq.predict(x), logits.argmax(1))
    assert log_loss(y, uq.predict_proba(x)) <= F.cross_entropy(logits, y).item() + 0.02
    assert uq.score_ood(x, digits.unseen).auroc > 0.85
    for factor in (255, 1e6):
        result = uq.predict_uncertainty(factor * x)
        assert np.isfinite(result.alpha).all() and np.isfinite(result.score).all() and result.is_ood.all()


def test_logit_gaps_over_a_hundred(digits):
    for finish in (lambda z: 30 * z, lambda z: (30 * z).softmax(1)):
        uq = fit(Then(digits.model, finish), digits.train)
        result = uq.predict_uncertainty(digits.test)
        assert np.isfinite(result.alpha).all() and (result.probs > 0).all()
        assert uq.score_ood(digits.test, digits.unseen).auroc > 0.9


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_wrappers(digits, twin, wrap):
    assert_same(fit(wrap(digits.model), digits.train, digits.validation).predict_uncertainty(digits.unseen), twin)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_works_from_its_logits(digits):
    with pytest.warns(UserWarning, match="TorchScript.*features are lost"):
        uq = fit(torch.jit.script(digits.model), digits.train, digits.validation)
    assert uq.model_info_.head is None and uq.score_ood(digits.test, digits.unseen).auroc > 0.85


def snapshot(model):
    tensors = {name: (value.tolist(), value.dtype, value.device) for name, value in model.state_dict().items()}
    gradients = [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()]
    modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    return tensors, gradients, modules


@pytest.mark.parametrize("settings", [{}, {"copy_model": False}, {"student": "network", "copy_model": False}])
def test_a_model_left_in_train_mode_is_untouched(settings):
    x, y = blobs(200)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 3))
    F.cross_entropy(trained(model, x, y, 50).train()(x), y).backward()
    model[0].bias.requires_grad_(False)
    before = snapshot(model)
    uq = fit(model, (x, y), **settings)
    np.testing.assert_array_equal(uq.predict_uncertainty(x).alpha, uq.predict_uncertainty(x).alpha)
    uq.to_module()
    with pytest.raises(ValueError, match="out of range"):
        fit(model, [(x, y), (x, y + 5)], **settings)
    assert snapshot(model) == before
    assert (uq.predictor_.network.model[0].weight is model[0].weight) == ("copy_model" in settings)


def test_later_training_changes_no_answer(digits):
    model = copy.deepcopy(digits.model)
    uq = fit(model, digits.train)
    before = uq.predict_uncertainty(digits.unseen)
    trained(model, *digits.validation, steps=20)
    np.testing.assert_array_equal(uq.predict_uncertainty(digits.unseen).alpha, before.alpha)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_types_and_gradient_modes(digits, dtype, context):
    with context():
        model = copy.deepcopy(digits.model).to(dtype).requires_grad_(False)
        uq = fit(model, tuple(part.clone() for part in digits.train), digits.validation)
        assert uq.model_info_.linear_head and uq.score_ood(digits.test, digits.unseen).auroc > 0.94


@pytest.mark.parametrize("classes", [1000, 3000])
def test_many_classes_need_no_cubic_tensor(classes):
    x, model = torch.randn(200, 16), mlp(16, classes, width=32)
    with LargestTensor() as watch:
        uq = fit(model, x, student=HeadStudent(epochs=1, max_rows=64))
        result = uq.predict_uncertainty(x)
    assert watch.largest <= max(classes**2, 64 * 256 * classes // 8)
    np.testing.assert_array_equal(result.label, model(x).argmax(1))
    assert np.isfinite(result.score).all() and result.is_ood.mean() < 0.15


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (nn.Conv2d(1, 3, 1), torch.rand(8, 1, 4, 4), "task='pixels'"),
        (nn.Linear(4, 3), torch.rand(8, 5, 4), "task='tokens'"),
        (Then(nn.Linear(4, 3), lambda z: z.flatten(0, 1)), torch.rand(8, 5, 4), "task='tokens'"),
        (nn.Linear(4, 3), (torch.rand(8, 4), torch.tensor([[1, 1, 0]] * 8)), "multi-label"),
        (Then(nn.Linear(4, 3), torch.sigmoid), torch.rand(8, 4), "multi-label"),
        (Then(nn.Linear(4, 3), lambda z: z / 0), torch.rand(8, 4), "logits contain infinity"),
        (nn.Linear(4, 3), torch.rand(8, 5), "failed on inputs shaped"),
    ],
)
def test_refusals(model, data, message):
    with pytest.raises(ValueError, match=message):
        fit(model, data)


class Tokens(nn.Module):
    """Attends over the real tokens, which it is told of in one of four ways."""

    def __init__(self, real):
        super().__init__()
        self.real, self.embed, self.out = real, nn.Embedding(30, 16), nn.Linear(16, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)

    def forward(self, ids, extra=None):
        real = self.real(ids, extra)
        states = self.encoder(self.embed(ids), src_key_padding_mask=~real)
        return self.out((states * real[..., None]).sum(1) / real.sum(1, keepdim=True))


PADDINGS = {
    "ones are real": (lambda ids, mask: mask == 1, lambda ids: (ids > 0).long()),
    "true is padding": (lambda ids, mask: ~mask, lambda ids: ids == 0),
    "lengths": (lambda ids, n: torch.arange(ids.shape[1]) < n[:, None], lambda ids: (ids > 0).sum(1)),
    "inside the model": (lambda ids, _: ids > 0, lambda ids: None),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", PADDINGS)
def test_padding_changes_no_result(name):
    real, extra = PADDINGS[name]

    def batch(length):
        ids = torch.randint(1, 30, (32, length)) * (torch.arange(length) < torch.randint(3, length + 1, (32, 1)))
        return {"ids": ids, "extra": extra(ids), "labels": torch.randint(2, (32,))}

    uq = fit(Tokens(real), [batch(length) for length in (6, 9, 12, 7)])
    assert (uq.model_info_.mask == "extra") == (name in ("ones are real", "true is padding", "lengths"))
    short = batch(8)
    longer = F.pad(short["ids"], (0, 9))
    assert_same(uq.predict_uncertainty({"ids": longer, "extra": extra(longer)}), uq.predict_uncertainty(short))


def test_a_default_type_of_float64(digits):
    class MakesTensors(Then):
        def forward(self, x):
            return self.model(x @ torch.eye(64))

    torch.set_default_dtype(torch.float64)
    try:
        uq = fit(MakesTensors(copy.deepcopy(digits.model).double(), None), digits.train, digits.validation)
        assert torch.get_default_dtype() is torch.float64
        assert uq.score_ood(digits.test, digits.unseen).auroc > 0.94
        assert_same(
            uq.predict_uncertainty(list(digits.unseen[:20].split(1))), uq.predict_uncertainty(digits.unseen[:20])
        )
    finally:
        torch.set_default_dtype(torch.float32)


def test_slips_in_the_call_are_named(digits):
    loader = torch.utils.data.DataLoader(digits.train[0])
    with pytest.raises(TypeError, match="model must come first"):
        DirichletDistiller().fit(loader, digits.model)
    with pytest.raises(TypeError, match="OrderedDict cannot be wrapped"):
        DirichletDistiller().fit(digits.model.state_dict(), loader)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_an_annotation_that_only_a_type_checker_can_resolve(digits):
    class Annotated(nn.Sequential):
        def forward(self, x: OnlyForCheckers) -> OnlyForCheckers:  # noqa: F821
            return super().forward(x)

    uq = DirichletDistiller(student=HeadStudent(epochs=1)).fit(Annotated(*digits.model), digits.train)
    np.testing.assert_array_equal(uq.predict(digits.test), digits.model(digits.test[0]).argmax(1))
