"""Strings, paths and images; pipelines; and language models as classifiers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from problems import assert_same, fit, mlp, trained

import posthocdir
from posthocdir import LabelWords
from posthocdir.methods import Softmax

pytestmark = pytest.mark.filterwarnings("ignore:The model", "ignore:In the")
WORDS = ["[PAD]", "[UNK]", "</s>", "is", "it", "very", "good", "bad", "fine", ":", *(f"w{i}" for i in range(20))]


def texts(count):
    return [" ".join(WORDS[10 + i] for i in torch.randint(20, (int(size),))) for size in torch.randint(2, 9, (count,))]


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def tokenizer(hf):
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordPiece({word: i for i, word in enumerate([*WORDS, "##s"])}, unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", eos_token="</s>", model_max_length=32)


def bert(hf, kind, names):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = hf.BertConfig(vocab_size=31, initializer_range=0.5, id2label=dict(enumerate(names)), **sizes)
    return getattr(hf, f"BertFor{kind}Classification")(config).eval()


def counts(items):
    return torch.tensor([[text.split().count(word) for word in WORDS[10:]] for text in items]).float()


def test_every_call_takes_raw_items_and_a_file_asks_for_the_function(tmp_path):
    pool, new = texts(150), texts(60)
    y, new_y = ((counts(items)[:, :10].sum(1) > 2).long() for items in (pool, new))
    model, names = trained(mlp(20, 2), counts(pool), y, steps=5), np.array(["no", "yes"])
    raw = fit(model, None, (pool, names[y]), preprocess=counts, classes=names).conformalize((new, names[new_y]))
    result = raw.predict_uncertainty(new)
    np.testing.assert_array_equal(result.label, names[model(counts(new)).argmax(1)])
    frame = pd.DataFrame({"text": new, "label": names[new_y]})
    for form in (counts(new), np.array(new), iter(new), frame, list(zip(new, names[new_y], strict=True))):
        assert_same(raw.predict_uncertainty(form), result)
    assert raw.predict(new[0]) == result.label[:1] and len(raw.select(new, 3)) == 3
    assert raw.neighbours(new[:4], new, 1).distances.max() < 1e-2 and raw.monitor().observe(new).rows == 60
    raw.report(frame, n_resamples=0).save(tmp_path / "page.html")
    assert any(text in (tmp_path / "page.html").read_text("utf-8") for text in new if len(text) > 12)
    raw.save(tmp_path / "uq")
    loaded = posthocdir.load(tmp_path / "uq", model)
    with pytest.raises(ValueError, match=r"set_params\(preprocess="):
        loaded.predict(new)
    assert_same(loaded.set_params(preprocess=counts).predict_uncertainty(new), result, 0, 0)


def test_a_text_pipeline_brings_its_tokenizer_and_its_names(hf, tokenizer, tmp_path):
    pipeline = hf.pipeline("text-classification", bert(hf, "Sequence", ["BAD", "FINE", "GOOD"]), tokenizer=tokenizer)
    pool, new = texts(80), texts(20)
    uq = fit(pipeline, None, (pool, [answer["label"].lower() for answer in pipeline(pool)]))
    assert (result := uq.predict_uncertainty(new)).label.tolist() == [answer["label"] for answer in pipeline(new)]
    assert len(set(result.label)) > 1 and len(uq.predict([" ".join(new * 5)])) == 1  # too long a text is cut
    uq.save(tmp_path / "uq")
    for other in (posthocdir.load(tmp_path / "uq", pipeline), pickle.loads(pickle.dumps(uq))):
        assert_same(other.predict_uncertainty(new), result, 0, 0)


def test_a_token_pipeline_gives_its_own_entities_in_characters(hf, tokenizer):
    model = bert(hf, "Token", ["O", "B-PER", "I-PER"])
    pipeline = hf.pipeline("token-classification", model, tokenizer=tokenizer, aggregation_strategy="first")
    new = [text.replace("w3", "w3s") for text in texts(30)]
    spans = fit(pipeline, None, texts(60)).predict_spans(new)
    theirs = [(row, e["start"], e["end"], e["entity_group"]) for row, own in enumerate(pipeline(new)) for e in own]
    assert [tuple(span) for span in spans[["row", "start", "end", "label"]].values] == theirs != []


def test_an_image_pipeline_takes_paths_and_a_folder_with_some_of_its_classes(hf, tmp_path):
    from torchvision.datasets import ImageFolder

    names = ["ant", "bee, Apis", "cat", "dog", "eel"]
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], id2label=dict(enumerate(names)))
    model = hf.ResNetForImageClassification(config).eval()
    pipeline = hf.pipeline("image-classification", model, image_processor=hf.ViTImageProcessor(size=16))
    for i in range(40):
        (folder := tmp_path / ("dog", "bee")[i % 2]).mkdir(exist_ok=True)
        Image.fromarray(torch.randint(256, (12, 20, 3), dtype=torch.uint8).numpy()).save(folder / f"{i}.png")
    paths, model.classifier[1].bias.data[3] = sorted(tmp_path.glob("*/*.png")), 5.0
    uq = Softmax().fit(pipeline, validation=ImageFolder(tmp_path))
    theirs = [answers[0]["score"] for answers in pipeline([str(path) for path in paths])]
    for form in (paths, [Image.open(path) for path in paths]):
        np.testing.assert_allclose(uq.predict_proba(form).max(1), theirs, atol=1e-5)
    assert uq.predictor_.reference.outcomes.sum() == 20  # the dogs are right, as class 3 and not as folder 1


def test_an_audio_pipeline_takes_clips_of_any_length(hf):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    front = {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [10], "num_conv_pos_embedding_groups": 1}
    model = hf.Wav2Vec2ForSequenceClassification(hf.Wav2Vec2Config(initializer_range=0.5, **sizes, **front)).eval()
    pipeline = hf.pipeline("audio-classification", model, feature_extractor=hf.Wav2Vec2FeatureExtractor())
    clips = [torch.randn(100 + 50 * (i % 3)).numpy() for i in range(30)]
    theirs = [answers[0]["score"] for answers in pipeline(clips)]
    np.testing.assert_allclose(Softmax().fit(pipeline, validation=clips).predict_proba(clips).max(1), theirs, atol=1e-4)


def language_model(hf, causal):
    if causal:
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=31, n_positions=32, n_embd=16, n_layer=2, n_head=2)).eval()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=31, decoder_start_token_id=0, **sizes)).eval()


@pytest.mark.parametrize("causal", [True, False])
def test_label_words_are_scored_as_the_models_own_loss_scores_them(hf, tokenizer, causal, tmp_path):
    model, labels = language_model(hf, causal), {"yes": ["very good", "fine"], "no": "bad it is"}

    def log_probability(text, word):
        prompt, answer = (torch.tensor([tokenizer(part)["input_ids"]]) for part in (f"is it {text} :", word))
        if causal:
            prompt, answer = torch.cat([prompt, answer], 1), torch.cat([0 * prompt - 100, answer], 1)
        return -model(input_ids=prompt, labels=answer).loss * (answer >= 0).sum()

    classifier, new = LabelWords(model, tokenizer, "is it {} :", labels), texts(6)
    scores = torch.tensor(
        [[log_probability(text, word) for word in ("very good", "fine", "bad it is")] for text in new]
    )
    expected = torch.stack([scores[:, :2].logsumexp(1), scores[:, 2]], 1)
    torch.testing.assert_close(classifier(**classifier.prompts(new))["logits"], expected, atol=1e-4, rtol=1e-4)
    uq = fit(classifier, None, texts(60))
    result = uq.predict_uncertainty(new)
    assert uq.classes_.tolist() == ["yes", "no"] and uq.model_info_.n_features == 16 and uq.model_info_.support_layers
    np.testing.assert_allclose([uq.predict_uncertainty([text]).score[0] for text in new], result.score, rtol=1e-2)
    assert len(uq.predict([" ".join(texts(30))])) == 1
    uq.save(tmp_path / "uq")
    assert_same(posthocdir.load(tmp_path / "uq", classifier).predict_uncertainty(new), result, 0, 0)
    with pytest.raises(ValueError, match="weights"):
        posthocdir.load(tmp_path / "uq", LabelWords(model, tokenizer, "it is {} :", labels))


def test_what_cannot_be_label_words_is_refused_by_name(hf, tokenizer):
    model = language_model(hf, causal=False)
    with pytest.raises(ValueError, match="LabelWords"):
        fit(model, dict(tokenizer(texts(20), padding=True, return_tensors="pt", return_token_type_ids=False)))
    for template, labels, message in (
        ("is it", {0: "good", 1: "bad"}, "exactly one"),
        ("{}", {0: "very", 1: "very bad"}, "starts with"),
    ):
        with pytest.raises(ValueError, match=message):
            LabelWords(model, tokenizer, template, labels)
