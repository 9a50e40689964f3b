"""Real models from timm, torchvision, transformers, Lightning and skorch."""

import importlib
import itertools
import threading

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, mlp, unavailable
from sklearn.base import clone
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import posthocdir
from posthocdir import DirichletDistiller, HeadStudent

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


class Lazy:
    """A library that loads on first use, so that only the process which runs these tests pays for it."""

    def __init__(self, name):
        self.name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # collection probes every global
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self.name), attribute)


lightning, skorch, timm, torchvision, transformers = map(
    Lazy, ["lightning", "skorch", "timm", "torchvision", "transformers"]
)


def fit(model, data, validation=None):
    return DirichletDistiller(student=HeadStudent(epochs=3, max_rows=64), random_state=0).fit(
        model, data, validation=validation
    )


def found(uq):
    info = uq.model_info_
    return info.head, info.linear_head, info.n_features, info.support_layers


def small_vit():
    return timm.models.VisionTransformer(img_size=32, patch_size=8, embed_dim=24, depth=3, num_heads=2, num_classes=5)


VISION = {
    "timm cnn": (
        lambda: timm.create_model("mobilenetv3_small_050", num_classes=5),
        ("classifier", True, 1024, ("<input>", "blocks.1", "blocks.3", "global_pool")),
    ),
    "timm vit": (small_vit, ("head", True, 24, ("<input>", "blocks.0", "blocks.1", "norm"))),
    "torchvision resnet": (
        lambda: torchvision.models.resnet18(num_classes=5),
        ("fc", True, 512, ("<input>", "layer1", "layer2", "layer3")),
    ),
    "torchvision squeezenet": (
        lambda: torchvision.models.squeezenet1_1(num_classes=5),
        ("classifier.1", False, 512, ("<input>", "features.5", "features.9", "features.11")),
    ),
}


@pytest.mark.parametrize("name", VISION)
def test_vision_models(name):
    build, expected = VISION[name]
    model, x = build(), torch.rand(48, 3, 32, 32)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0  # so that one pass sets the statistics, as training would have
        model(x)
        uq = fit(model, DataLoader(TensorDataset(x, torch.arange(48) % 5), 16))
        labels = model.eval()(x).argmax(1)
    result = uq.predict_uncertainty(x)
    np.testing.assert_array_equal(result.label, labels)
    np.testing.assert_allclose(uq.predict_uncertainty(x[:1]).alpha, result.alpha[:1], rtol=2e-3)
    stripes = (torch.arange(32) // 4 % 2 * torch.rand(16, 3, 1, 1)).expand(-1, -1, 32, -1)
    assert uq.score_ood(torch.rand(16, 3, 32, 32), stripes).auroc > 0.95
    assert found(uq) == expected


PAD, START, END, WORDS = 0, 1, 2, 40
SIZES = {"vocab_size": WORDS, "num_labels": 3, "pad_token_id": PAD, "initializer_range": 0.2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {
    "bert": (
        lambda: transformers.BertConfig(**SIZES, **LAYERS),
        ("classifier", True, 16, ("bert.embeddings", "bert.encoder.layer.1", "bert.encoder")),
    ),
    "roberta": (
        lambda: transformers.RobertaConfig(**SIZES, **LAYERS),
        ("classifier.out_proj", True, 16, ("roberta.embeddings", "roberta.encoder.layer.1", "roberta")),
    ),
    "gpt2": (
        lambda: transformers.GPT2Config(**SIZES, n_embd=16, n_layer=3, n_head=2, bos_token_id=START, eos_token_id=END),
        ("score", True, 16, ("transformer.drop", "transformer.h.1", "transformer")),
    ),
}


def sentences(length, rows=24):
    ends, positions = torch.randint(3, length, (rows, 1)), torch.arange(length)
    ids = torch.where(positions == ends, END, torch.randint(3, WORDS, (rows, length))) * (positions <= ends)
    ids[:, 0] = START
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": torch.randint(3, (rows,))}


def padded(batch, extra=5):
    return {key: F.pad(value, (0, extra)) if value.ndim == 2 else value for key, value in batch.items()}


@pytest.mark.parametrize("name", TEXT)
def test_transformers(name, tmp_path):
    config, expected = TEXT[name]
    model = transformers.AutoModelForSequenceClassification.from_config(config()).eval()
    uq, batch = fit(model, [sentences(length) for length in (6, 12, 9)]), sentences(8)
    result = uq.predict_uncertainty(transformers.BatchEncoding(batch))
    np.testing.assert_array_equal(result.label, model(**batch).logits.argmax(1))
    assert_same(uq.predict_uncertainty(padded(batch)), result)
    uq.save(tmp_path / "uq")
    assert_same(posthocdir.load(tmp_path / "uq", model).predict_uncertainty(batch), result, 0, 0)
    assert uq.model_info_.mask == "attention_mask" and found(uq) == expected


def test_a_decoder_without_a_mask_has_the_features_that_gave_its_logits():
    model = transformers.AutoModelForSequenceClassification.from_config(TEXT["gpt2"][0]()).eval()
    network, ids = fit(model, torch.randint(3, WORDS, (24, 6))).predictor_.network, sentences(9)["input_ids"]
    torch.testing.assert_close(model.score(network({"0": ids}).features), model(ids).logits)


def test_a_model_that_cannot_be_copied_is_refused():
    model = mlp(8, 3)
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be copied.*lock"):
        fit(model, blobs(20))


def test_the_order_of_keys_does_not_matter():
    model = transformers.AutoModelForSequenceClassification.from_config(TEXT["bert"][0]())
    batch = sentences(8, rows=48)
    backward = {"idx": torch.arange(48), **dict(reversed(batch.items()))}
    uq = fit(model, backward)
    assert uq.model_info_.mask == "attention_mask"
    assert_same(uq.predict_uncertainty(batch), fit(model, batch).predict_uncertainty(backward))


def test_perturbed_tokens_stay_valid():
    model = transformers.AutoModelForSequenceClassification.from_config(TEXT["bert"][0]())
    batch, asked = sentences(10, rows=64), []

    class Listener:
        def sample_logits(self, x):
            asked.append(x)
            return torch.randn(len(x["input_ids"]), 4, 3)

    DirichletDistiller(Listener(), student=HeadStudent(epochs=1), random_state=0).fit(model, batch)
    ids, mask = (torch.cat([x[key] for x in asked]) for key in ("input_ids", "attention_mask"))
    assert (ids[:, None] != batch["input_ids"]).any(2).all(1).float().mean() > 0.25  # new sentences
    assert ids.dtype == torch.long and torch.isin(ids, batch["input_ids"]).all()
    assert torch.equal(ids != PAD, mask == 1)
    assert torch.equal(ids == START, (torch.arange(10) == 0).expand_as(ids))
    assert torch.equal(ids == END, torch.arange(10) == mask.sum(1, keepdim=True) - 1)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning(tmp_path):
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(8, 3)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, index):
            self.last = {"logits": self(batch[0])}  # outputs kept for an epoch's metrics are still part of a graph
            return F.cross_entropy(self.last["logits"], batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    (x, y), model = blobs(200), Lit()
    loader = DataLoader(TensorDataset(x, y), 50, shuffle=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", enable_model_summary=False, **quiet)
    trainer.fit(model, loader)
    uq = fit(model, loader)
    assert found(uq) == ("net.4", True, 64, ("<input>", "net.1")) and model.trainer is trainer
    np.testing.assert_array_equal(uq.predict(x), model(x).argmax(1))
    uq.save(tmp_path / "uq")
    assert_same(posthocdir.load(tmp_path / "uq", model).predict_uncertainty(x), uq.predict_uncertainty(x), 0, 0)


@pytest.mark.parametrize("binary", [False, True])
def test_skorch(binary, tmp_path):
    x, y = (part.numpy() for part in blobs(200, classes=2 if binary else 3))
    options = {"max_epochs": 5, "lr": 0.2, "verbose": 0}
    if binary:
        net = skorch.NeuralNetBinaryClassifier(mlp(8, 1), **options).fit(x, y.astype(np.float32))
    else:
        net = skorch.NeuralNetClassifier(mlp(8, 3).append(nn.Softmax(1)), **options).fit(x, y)
    uq = fit(net, (x, y))
    assert uq.model_info_.output == ("logits" if binary else "probs") and uq.model_info_.linear_head
    np.testing.assert_array_equal(uq.predict(x), net.predict(x))
    assert_same(clone(uq).set_params(model=net).fit(x, y).predict_uncertainty(x), uq.predict_uncertainty(x))
    uq.save(tmp_path / "uq")
    assert_same(posthocdir.load(tmp_path / "uq", net).predict_uncertainty(x), uq.predict_uncertainty(x), 0, 0)
    with pytest.raises(TypeError, match="fitted skorch net"):
        fit(clone(net), (x, y))


def downloaded(fetch, name, **options):
    try:
        return fetch(name, **options)
    except Exception as error:  # each client has its own errors
        unavailable(f"{name} could not be downloaded: {error}")


def test_pretrained_resnet():
    model = downloaded(timm.create_model, "hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    photo = torch.tensor(load_sample_images().images[1]).permute(2, 0, 1) / 64 - 2
    corners = zip(torch.randint(100, 250, (64,)), torch.randint(200, 380, (64,)), strict=True)
    x = torch.stack([photo[:, top : top + 64, left : left + 64] for top, left in corners])
    uq = fit(model, x[:48])
    assert uq.model_info_.n_classes == 1000
    with torch.no_grad():
        np.testing.assert_array_equal(uq.predict(x[48:]), model(x[48:]).argmax(1))
    assert uq.score_ood(x[48:], torch.randn(8, 3, 64, 64)).auroc > 0.95
    assert found(uq) == ("fc", True, 512, ("<input>", "layer1", "layer2", "layer3"))


def test_pretrained_distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = downloaded(transformers.AutoTokenizer.from_pretrained, name)
    model = downloaded(transformers.AutoModelForSequenceClassification.from_pretrained, name)
    subjects = ["the film", "the acting", "this story", "the last hour of it", "her script", "the ending"]
    verdicts = ["wonderful", "very dull", "a joy", "a mess", "quite moving", "awful", "clever", "far too slow"]
    reviews = [f"{subject} is {verdict}" for subject, verdict in itertools.product(subjects, verdicts)]
    others = ["set an alarm for six", "what is my bank balance", "add milk to the list", "how far is the airport"]

    def encode(texts, **options):
        return tokenizer(texts, return_tensors="pt", **(options or {"padding": True}))

    uq = fit(model, [encode(reviews[:24]), encode(reviews[24:40])])
    result = uq.predict_uncertainty(encode(reviews[40:]))
    assert result.label.tolist() == [1, 0] * 4
    assert_same(uq.predict_uncertainty(encode(reviews[40:], padding="max_length", max_length=16)), result)
    assert uq.score_ood(encode(reviews[40:]), encode(others)).auroc > 0.9
    layers = ("distilbert.transformer.layer.0", "distilbert.transformer.layer.3", "distilbert")
    assert uq.model_info_.mask == "attention_mask" and found(uq) == ("classifier", True, 768, layers)
