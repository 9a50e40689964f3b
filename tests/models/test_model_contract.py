"""`fit` checks what it assumes about the model, and does not lose its layers in silence."""

import copy
import functools
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from problems import assert_same, blobs, mlp, trained
from torch import nn
from torch.nn import functional as F

from posthocdir import DirichletDistiller, HeadStudent, Laplace, NetworkStudent, load
from posthocdir.methods import Mahalanobis, Softmax

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:posthocdir", "ignore:The model looks to have memorised", "ignore::DeprecationWarning"
)


def quick(*teacher, **settings):
    return DirichletDistiller(*teacher, **{"student": HeadStudent(epochs=3), "random_state": 0, **settings})


@pytest.fixture(scope="module")
def table():
    torch.manual_seed(0)
    x, y = blobs(240, classes=4)
    body = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 12), nn.ReLU()]
    return trained(nn.Sequential(*body, nn.Linear(12, 4)), x, y, steps=80, rate=1e-2), x, y


class Wrapper(nn.Module):
    """A model whose forward is `function(model, ...)`."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


def compile_child(model):
    model[3] = torch.compile(model[3], backend="eager")


def close_over(model):
    original = model.forward
    model.forward = lambda input: original(input)


def by_default(model):
    model[1].forward = lambda input, original=model[1].forward: original(input)


def by_partial(model):
    model.forward = functools.partial(lambda original, input: original(input), model.forward)


def by_hook(model):
    model[0].register_forward_hook(lambda _, inputs, output: setattr(model, "kept", output.detach()))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("patch", [compile_forward, compile_child, close_over, by_default, by_partial, by_hook])
def test_the_copy_is_private(table, patch, shared, tmp_path):
    plain, x, y = table
    model, twin = copy.deepcopy(plain).train(), quick().fit(plain, (x, y))
    state = copy.deepcopy(model.state_dict())
    patch(model)
    uq = quick(copy_model=not shared).fit(model, (x, y))
    assert all(torch.equal(a, b) for a, b in zip(state.values(), model.state_dict().values(), strict=True))
    assert uq.model_info_ == twin.model_info_ and not hasattr(model, "kept")
    for parameter in () if shared else model.parameters():
        parameter.data.normal_()
    assert_same(uq.predict_uncertainty(x), twin.predict_uncertainty(x))
    uq.save(tmp_path / "uq")
    assert_same(load(tmp_path / "uq", plain).predict_uncertainty(x), twin.predict_uncertainty(x))


@pytest.mark.parametrize("shared", [False, True])
def test_a_copy_that_cannot_be_made_private_is_refused_before_it_does_harm(table, shared):
    model = copy.deepcopy(table[0]).train()
    hidden, before = {"forward": model.forward}, model[1].running_mean.clone()
    model.forward = lambda input: hidden["forward"](input)
    with pytest.raises(ValueError, match="still calls the original"):
        quick(copy_model=not shared).fit(model, table[1])
    assert torch.equal(model[1].running_mean, before) and not nn.modules.module._global_forward_pre_hooks


class StaysOn(nn.Dropout):
    def train(self, mode=True):
        return self


class StaysInTraining(nn.BatchNorm1d):
    def train(self, mode=True):
        return self


def test_a_model_that_does_not_repeat_its_answers_is_refused(table):
    model, x, _ = table
    for random, message in [
        (nn.Sequential(StaysOn(0.2), model), "different answers.*'0' stays in train mode"),
        (Wrapper(model, lambda m, x: m(F.dropout(x, 0.2))), "different answers.*training=self.training"),
        (Wrapper(model, lambda m, x: m(x + 0.1 * torch.randn_like(x))), "different answers"),
        (nn.Sequential(StaysInTraining(8), model), "BatchNorm layer '0' stays in train mode"),
    ]:
        state = torch.get_rng_state()
        with pytest.raises(ValueError, match=message):
            Softmax().fit(random, x)
        assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "function", [lambda m, x: m(x - x.mean(0)), lambda m, x: m(x / x.abs().max() * 4), lambda m, x: m(x + x.roll(1, 0))]
)
@pytest.mark.filterwarnings("ignore:The model's accuracy is at chance")
def test_rows_that_depend_on_their_batch_stay_in_it(table, function):
    plain, x, y = table
    sizes, batches = set(), list(zip(x.split(40), y.split(40), strict=True))
    model = Wrapper(plain, lambda m, x: function(m, x) if not sizes.add(len(x)) else None)
    with pytest.warns(UserWarning, match="depends on the other rows of its batch"):
        uq = quick().fit(model, batches)
    assert {size for size in sizes if size > 7} == {40}
    large = torch.cat([x, 3 + x])
    assert uq.predict(batches).tolist() == torch.cat([model(part).argmax(1) for part, _ in batches]).tolist()
    assert uq.predict(large).tolist() == model(large).argmax(1).tolist()


@pytest.mark.filterwarnings("ignore:The flow did not improve")
@pytest.mark.parametrize("settings", [{"student": NetworkStudent(epochs=1)}, {"teacher": Laplace(n_samples=8)}])
def test_a_model_that_writes_to_its_input_changes_no_row(table, settings):
    model, x, y = table
    data, held = (2 * x, y), (2 * blobs(60, classes=4)[0], y[:60])
    with pytest.warns(UserWarning, match="writes to its input"):
        uq = quick(**settings).fit(Wrapper(model, lambda m, x: m(x.div_(2))), data, validation=held)
    twin = quick(**settings).fit(Wrapper(model, lambda m, x: m(x / 2)), data, validation=held)
    for estimator in (uq, twin) if "teacher" in settings else ():
        estimator.refine_with_flow(n_couplings=1, steps=5)
    assert_same(uq.predict_uncertainty(data[0]), twin.predict_uncertainty(data[0]))
    assert uq.threshold_ == pytest.approx(twin.threshold_, rel=1e-4) and torch.equal(data[0], 2 * x)


class TwoHeads(nn.Module):
    def __init__(self, model, pack, width=4):
        super().__init__()
        self.body, self.other, self.head, self.pack = model[:-1], nn.Linear(12, width), model[-1], pack

    def forward(self, x):
        features = self.body(x)
        return self.pack(features, self.other(features), self.head(features))


@pytest.mark.parametrize(
    ("pack", "labels_needed"),
    [
        (lambda features, other, logits: (features, logits), False),
        (lambda features, other, logits: (logits, features), False),
        (lambda features, other, logits: (F.normalize(features), logits.softmax(1), logits), False),
        (lambda features, other, logits: {"embedding": features, "classes": logits}, False),
        (lambda features, other, logits: (logits.sum(), [features[:, None].expand(-1, 3, -1)], logits), False),
        (lambda features, other, logits: (other, logits), True),
        (lambda features, other, logits: {"age": other, "kind": logits}, True),
    ],
)
def test_the_logits_are_found_among_several_outputs(table, pack, labels_needed):
    plain, x, y = table
    model, expected = TwoHeads(plain, pack), plain(x).softmax(1).detach().numpy()
    for uq in (Softmax().fit(model, (x, y) if labels_needed else x), Softmax(head="head").fit(model, x)):
        np.testing.assert_allclose(uq.predict_proba(x), expected, atol=1e-5)
        assert uq.model_info_.head == "head"


def test_several_heads_need_labels_or_a_name(table):
    plain, x, _ = table
    model = TwoHeads(plain, lambda features, other, logits: (logits, other), width=6)
    with pytest.warns(UserWarning, match="several outputs.*head="):
        assert Softmax().fit(model, x).model_info_.n_classes == 4
    assert Softmax(head="other").fit(model, x).model_info_.n_classes == 6


@pytest.mark.parametrize("where", ["training", "validation"])
def test_accuracy_at_chance_gets_a_warning(table, where):
    model, x, y = table
    shuffled = x, y[torch.randperm(len(y))]
    with pytest.warns(UserWarning, match="accuracy is at chance"):
        Softmax().fit(model, shuffled if where == "training" else x, validation=x if where == "training" else shuffled)


class Margin(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, label):
        return self.model(x) - F.one_hot(label, 4)


class UnnamedMargin(Margin):
    def forward(self, x, who):
        return super().forward(x, who)


class Embedded(Margin):
    def forward(self, x, target):
        return self.model(x + target[:, None])


class Domain(Margin):
    def forward(self, x, site):
        return self.model(x + 0.1 * site[:, None])


class OptionalMargin(Margin):
    def forward(self, x, label=None):
        return self.model(x) if label is None else super().forward(x, label)


def test_no_label_reaches_the_model(table):
    model, x, y = table
    for wrap, data in [(Margin, (x, y)), (Margin, {"x": x, "label": y}), (UnnamedMargin, (x, y)), (Embedded, (x, y))]:
        with pytest.raises(ValueError, match="takes the label"):
            Softmax().fit(wrap(model), data)
    with pytest.raises(ValueError, match="takes the label"):
        Softmax(unpack=lambda batch: (batch, batch[1])).fit(Margin(model), (x, y))
    with pytest.raises(ValueError, match="Labels are never passed"):
        Softmax().fit(Margin(model), x)
    for data in ((x, y), {"x": x, "label": y}):
        probs = Softmax().fit(OptionalMargin(model), data).predict_proba(data)
        np.testing.assert_allclose(probs, model(x).softmax(1).detach(), atol=1e-6)
    assert len(Softmax().fit(Domain(model), (x, y.flip(0) % 2, y)).predict((x, y % 2))) == len(x)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        widths = ((1, 6), (6, 8), (8, 12))
        self.blocks = nn.Sequential(*[nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.ReLU()) for i, o in widths])
        self.mix, self.act, self.fc = nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 7)

    def forward(self, x):
        return self.fc(self.act(self.mix(F.adaptive_avg_pool2d(self.blocks(x), 2).flatten(1))))


@pytest.fixture(scope="module")
def images(digits):
    torch.manual_seed(0)
    train, held, test = ((x.view(-1, 1, 8, 8), y) for x, y in (digits.train, digits.validation, digits.test))
    return trained(Convolutional(), *train, steps=150, rate=1e-2), train, held, test[0], digits.unseen.view(-1, 1, 8, 8)


class HandWrittenLora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(24, 2, bias=False), nn.Linear(2, 7, bias=False)

    def forward(self, x):
        return self.base(x) + 0.2 * self.up(self.down(x))


def with_peft(model, **options):
    config = peft.LoraConfig(r=2, lora_alpha=0.2, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, config).eval()
    return adapted, copy.deepcopy(adapted).merge_and_unload()


def with_own_lora(model):
    merged = copy.deepcopy(model)
    model.fc = HandWrittenLora(model.fc)
    merged.fc.weight.data += 0.2 * model.fc.up.weight @ model.fc.down.weight
    return model, merged


def statically_quantised(model, x):
    class Stubs(Convolutional):
        def forward(self, x):
            return self.leave(super().forward(self.enter(x)))

    twin, model.__class__, quantization = copy.deepcopy(model), Stubs, torch.ao.quantization
    model.enter, model.leave = quantization.QuantStub(), quantization.DeQuantStub()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    (observed := quantization.prepare(model))(x)
    return quantization.convert(observed), twin


def autocast_forward(model):
    twin, model.forward = copy.deepcopy(model), torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model, twin


def autocast_softmax(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).softmax(1).float()


TWINS = {
    "LoRA on the head": lambda m, x: with_peft(m, target_modules=["fc", "mix", "blocks.1.0"]),
    "a head that peft saves": lambda m, x: with_peft(m, target_modules=["mix"], modules_to_save=["fc"]),
    "hand-written LoRA": lambda m, x: with_own_lora(m),
    "dynamic int8": lambda m, x: (torch.ao.quantization.quantize_dynamic(m, {nn.Linear}), m),
    "static int8": statically_quantised,
    "autocast from a wrapper": lambda m, x: autocast_forward(m),
    "softmax under autocast": lambda m, x: (Wrapper(m, autocast_softmax), m),
}


@pytest.mark.filterwarnings("ignore:.*(quantiz|observer|Storage)")
@pytest.mark.parametrize("name", TWINS)
def test_adapted_quantised_and_autocast_models_match_their_twins(images, name):
    model, train, held, test, unseen = images
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        models = TWINS[name](copy.deepcopy(model), train[0])
    uq, twin = (quick().fit(one, train, validation=held) for one in models)

    def layers(info):
        return [layer.rpartition("model.")[2] for layer in (*info.support_layers, info.head)]

    assert layers(uq.model_info_) == layers(twin.model_info_) and len(layers(twin.model_info_)) == 5
    assert uq.model_info_.linear_head and uq.model_info_.n_features == 24
    assert uq.model_info_.output == ("probs" if "softmax" in name else "logits")
    ours, theirs = (Laplace(n_samples=2).fit(one, train).prior_precision_ for one in models)
    assert ours == pytest.approx(theirs, rel=0.1)
    assert uq.score_ood(test, unseen).auroc == pytest.approx(twin.score_ood(test, unseen).auroc, abs=0.015)
    assert np.abs(uq.predict_proba(test) - twin.predict_proba(test)).mean() < 0.01


IDS = [8999, 17, 4321]


class LabelTokens(nn.Module):
    def __init__(self, language_model, read):
        super().__init__()
        self.lm, self.read = language_model, read

    def forward(self, input_ids, attention_mask):
        return self.read(self.lm(input_ids, attention_mask=attention_mask).logits, attention_mask.sum(1) - 1)


@pytest.fixture(scope="module")
def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=9000, n_positions=8, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(
    "read",
    [
        lambda logits, last: logits[:, -1, IDS],
        lambda logits, last: logits[torch.arange(len(last)), last][:, IDS],
        lambda logits, last: (logits[:, -1][:, IDS] / 0.1).softmax(1),
        lambda logits, last: torch.stack([logits[torch.arange(len(last)), last, i] for i in IDS], 1).log_softmax(1),
    ],
)
def test_label_tokens_of_a_language_model(language_model, read):
    mask = (torch.arange(6) < torch.randint(3, 7, (40, 1))).long()
    data, model = {"input_ids": torch.randint(9000, (40, 6)), "attention_mask": mask}, LabelTokens(language_model, read)
    uq = quick().fit(model, data)
    info, network = uq.model_info_, uq.predictor_.network
    assert (info.head, info.linear_head, info.n_features, info.n_classes) == ("lm.lm_head", True, 16, 3)
    seen, (weight, _) = network(data), network.head_weights()
    np.testing.assert_allclose((seen.features @ weight.T).softmax(1), seen.logits.softmax(1), atol=1e-4)
    assert uq.predict(data).tolist() == model(**data).argmax(1).tolist() and len(info.support_layers) > 1


@pytest.mark.parametrize("finish", [lambda z: z, lambda z: z.softmax(1)])
def test_some_columns_of_a_wide_head_equal_a_narrow_one(table, finish):
    narrow, x, y = table
    wide, columns = copy.deepcopy(narrow), [9100, 3, 500, 77]
    wide[-1] = nn.Linear(12, 9200)
    wide[-1].weight.data[columns], wide[-1].bias.data[columns] = narrow[-1].weight, narrow[-1].bias
    uq, twin = (quick().fit(m, (x, y)) for m in (Wrapper(wide, lambda m, x: finish(m(x)[:, columns])), narrow))
    assert_same(uq.predict_uncertainty(3 * x), twin.predict_uncertainty(3 * x), rtol=1e-2)


def test_every_fallback_warns(table):
    model, x, _ = table
    bent = Wrapper(model, lambda m, x: m(x).detach().sinh())  # with no flow of values to follow
    with pytest.warns(UserWarning, match="No linear head.*'features'.*head="):
        Mahalanobis().fit(bent, x)
    assert Mahalanobis(head="model.5").fit(bent, x).model_info_.n_features == 12

    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Parameter(torch.randn(8, 9)), nn.Parameter(torch.randn(9, 9))
            self.out = nn.Linear(9, 4)

        def forward(self, x):
            return self.out(((x @ self.first).relu() @ self.second).relu())

    with pytest.warns(UserWarning, match="No inner layer.*support_layers="):
        Mahalanobis().fit(Bare(), x)
    assert Mahalanobis(support_layers=[]).fit(Bare(), x).model_info_.head == "out"
    assert Mahalanobis().fit(mlp(8, 4)[2:].requires_grad_(False), torch.randn(50, 64)).model_info_.linear_head


def test_a_teachers_own_reading_settings_are_not_ignored_in_silence(table):
    model, x, _ = table
    for settings in ({"head": "3"}, {"device": "cpu"}, {"classes": list("abcd")}):
        with pytest.warns(UserWarning, match=f"teacher's {next(iter(settings))}= is ignored"):
            quick(Laplace(**settings)).fit(model, x)
    assert quick(Laplace(head="5"), head="5").fit(model, x).model_info_.head == "5"
