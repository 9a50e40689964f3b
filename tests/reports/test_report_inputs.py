"""Reports on raw items, on saved outputs, and on labels that do not fit."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.preprocessing import FunctionTransformer
from task_problems import default_for, problem
from torch import nn

import posthocdir
from posthocdir.methods import Softmax

GOOD, BAD = ["fine", "nice", "<b>good</b>"], ["poor", "awful", "dull"]
TEXTS = [f"{a} {b}" for words in (GOOD, BAD) for a in words for b in words] * 3
LABELS = ([1] * 9 + [0] * 9) * 3


def block(report):
    return next(iter(report.to_dict()["estimators"].values()))


def sentiment(vocabulary):
    model = nn.Linear(6, 2, bias=False)
    model.weight.data = torch.tensor([[word in words for word in vocabulary] for words in (BAD, GOOD)]).float()

    def counts(texts):
        return torch.tensor([[text.split().count(word) for word in vocabulary] for text in texts]).float()

    return Softmax(preprocess=counts).fit(model, (TEXTS, LABELS))


def test_strings_are_shown_as_text_and_shifted_as_strings():
    shifts = {"sour": lambda texts: [text.replace("fine", "poor poor") for text in texts]}
    report = sentiment(GOOD + BAD).report((TEXTS, LABELS), {"odd": ["no known word"]}, shifts, n_resamples=0)
    assert [step["accuracy"] for step in block(report)["shifts"]["sour"]] == pytest.approx([1, 13 / 18])
    page = report.to_html()
    assert ">no known word</blockquote>" in page and "&lt;b&gt;good" in page and "<b>" not in page


def test_each_compared_estimator_prepares_the_items_for_itself():
    both = {"a": sentiment(GOOD + BAD), "b": sentiment(BAD + GOOD)}
    found = posthocdir.compare(both, (TEXTS, LABELS), n_resamples=0).to_dict()["estimators"]
    assert found["a"]["test"]["accuracy"] == found["b"]["test"]["accuracy"] == 1
    with pytest.raises(ValueError, match="'feature_noise' changes the model's inputs, and the estimators prepare"):
        posthocdir.compare(both, (TEXTS, LABELS), shifts="feature_noise")


@pytest.mark.parametrize("form", [str, lambda path: path, Image.open], ids=["string", "path", "image"])
def test_paths_and_images_are_shown_as_they_came(form, tmp_path):
    for i in range(30):
        Image.new("RGB", (20, 10), (8 * i, 0, 200)).save(tmp_path / f"{i}.png")

    def grey(items):
        images = (item if isinstance(item, Image.Image) else Image.open(item) for item in items)
        return torch.tensor(np.stack([image.convert("L").resize((6, 6)) for image in images]))[:, None] / 255

    items, head = [form(tmp_path / f"{i}.png") for i in range(30)], nn.Linear(36, 2)
    head.weight.data, head.bias.data = torch.tensor([[0.0], [1]]).repeat(1, 36), torch.tensor([8.0, 0])
    data = items, [0] * 15 + [1] * 15
    uq = Softmax(preprocess=grey).fit(nn.Sequential(nn.Flatten(), head), data)
    shown = uq.report(data, shifts=posthocdir.evaluation.make_shift("fog", [1]), n_resamples=0)._shown
    picture, worst = shown["extremes"]["most"][0][0], uq.predict_uncertainty(items).risk.argmax()
    assert picture.shape == (10, 20, 3) and picture[0, 0].tolist() == [8 * worst, 0, 200]


def test_a_taggers_tokens_are_cut_from_the_raw_text():
    def tokenise(texts):
        offsets = torch.tensor([[word.span() for word in re.finditer(r"\S+", text)] for text in texts])
        return {"input": offsets[..., 1] - offsets[..., 0], "offset_mapping": offsets}

    model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 2))
    data = TEXTS, model(tokenise(TEXTS)["input"]).argmax(-1).tolist()
    uq = Softmax(task="tokens", preprocess=tokenise).fit(model, data)
    for row in uq.report(data, n_resamples=0)._shown["maps"][0][1]:
        assert row["shown"] == TEXTS[row["row"]].split()


def test_saved_outputs_give_the_models_report_and_refuse_shifts(digits):
    def saved(x, y):
        return {"logits": digits.model(x).detach().numpy(), "labels": y.numpy()}

    uq = Softmax().fit("precomputed", saved(*digits.train), validation=saved(*digits.validation))
    ours = uq.report(saved(*digits.test), n_resamples=0)
    theirs = digits.fit(Softmax()).report(digits.test, n_resamples=0)
    assert ours.summary() == theirs.summary() and "Test rows" not in ours.to_html()
    with pytest.raises(ValueError, match="shifts= needs the network itself"):
        uq.report(saved(*digits.test), shifts="auto")


@pytest.mark.parametrize("piped", [False, True])
def test_labels_are_audited_and_ignore_index_is_honoured(digits, piped):
    uq, (x, y) = digits.fit(Softmax(ignore_index=99)), (part.numpy() for part in digits.test)
    uq = posthocdir.make_pipeline(FunctionTransformer(), uq) if piped else uq
    with pytest.warns(UserWarning, match="In the test rows, the labels seem to number the classes otherwise"):
        uq.report((x, (y + 1) % 7), n_resamples=0)
    with pytest.warns(UserWarning, match="In the domain 'other', the labels seem"):
        uq.report((x, y), domains={"other": (x, (y + 1) % 7)}, n_resamples=0)
    ignored, dropped = (x, np.where(np.arange(len(y)) < 50, 99, y)), (x[50:], y[50:])
    assert uq.report(ignored, n_resamples=0).summary() == uq.report(dropped, n_resamples=0).summary()
    with pytest.raises(ValueError, match="test_data has no labels. Every label is"):
        uq.report((x, np.full_like(y, 99)))


def test_a_pipeline_reports_on_a_task():
    uq, (x, y) = default_for("multilabel"), problem("multilabel").draw(50)
    pipeline = posthocdir.make_pipeline(FunctionTransformer(lambda x: x / 2), uq)
    piped = pipeline.report((2 * x.numpy(), y.numpy()), shifts="missing_features", n_resamples=0)
    assert block(piped)["test"] == block(uq.report((x, y), n_resamples=0))["test"]
