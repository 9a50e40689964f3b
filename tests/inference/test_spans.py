"""Entities from a tagger's tags."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import posthocdir
from posthocdir.inference.spans import _decoded, _scheme

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def by_hand(tags):
    found = []
    for position, tag in enumerate(tags):
        if tag.startswith("I") and found and found[-1][1:] == [position, tag[2:]]:
            found[-1][1] += 1
        elif tag != "O":
            found.append([position, position + 1, tag[2:]])
    return [tuple(span) for span in found]


@given(st.lists(st.lists(st.integers(0, 4), min_size=6, max_size=6), min_size=1, max_size=3))
def test_decoding_agrees_with_a_plain_loop(rows):
    tags = np.array(rows)
    found = _decoded(tags, tags >= 0, _scheme(np.array(TAGS)))[0]
    expected = [(row, *span) for row, own in enumerate(rows) for span in by_hand([TAGS[tag] for tag in own])]
    assert list(zip(found["row"], found["first"], found["last"] + 1, found["label"], strict=True)) == expected


def tagged(rows):
    """Two entities of two words in each row. A tag's logits are those of a Gaussian measurement, so exact."""
    y = torch.zeros(rows, 30, dtype=torch.long)
    for start in (torch.randint(12, (rows,)), 15 + torch.randint(12, (rows,))):
        y[torch.arange(rows), start] = (first := 1 + 2 * torch.randint(2, (rows,)))
        y[torch.arange(rows), start + 1] = first + 1
    x = 3.5 * torch.nn.functional.one_hot(y, 5) + torch.randn(rows, 30, 5)
    return {"logits": 3.5 * x + torch.tensor([26.0, 1, 1, 1, 1]).log(), "features": x, "labels": y}


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    uq = posthocdir.DirichletDistiller(task="tokens", classes=TAGS, random_state=0)
    return uq.fit("precomputed", tagged(200), validation=tagged(1200))


def judged(uq, data):
    frame = uq.predict_spans(data)
    true = {(row, *span) for row, y in enumerate(data["labels"]) for span in by_hand([TAGS[tag] for tag in y])}
    return frame.assign(right=[tuple(span) in true for span in frame[["row", "start", "end", "label"]].values])


def test_a_spans_risk_is_calibrated_and_survives_a_file(tagger, tmp_path):
    frame = judged(tagger, data := tagged(1500))
    assert list(frame)[:7] == ["row", "start", "end", "label", "risk", "is_ood", "abstains"]
    for part in (frame[frame.risk < 0.2], frame[frame.risk >= 0.2]):
        assert part.risk.mean() == pytest.approx(1 - part.right.mean(), abs=0.05)
    tagger.save(tmp_path / "uq")
    assert judged(posthocdir.load(tmp_path / "uq"), data).equals(frame)


def test_abstention_certifies_the_spans_precision(tagger):
    uq = copy.copy(tagger).calibrate_abstention(tagged(1000), error_rate=0.05, confidence=0.9)
    frame = judged(uq, tagged(3000))
    assert frame.right.mean() < 0.9 and 0.95 < frame.right[~frame.abstains].mean() < 0.99


def test_false_alarms_hold_for_each_predicted_class(tagger):
    result = tagger.predict_uncertainty(tagged(1500))
    rates = [result.position_is_ood[result.label == tag].mean() for tag in TAGS]
    assert min(rates) > 0.02 and max(rates) < 0.085


def test_a_background_that_hides_the_entities_is_warned_of(tagger):
    uq, held, new = copy.copy(tagger), tagged(300), tagged(500)
    with pytest.warns(UserWarning, match="'O' has 87% of the labels, and hides the others"):
        uq.conformalize(held)
    sets, y = uq.conformalize(held, class_conditional=True).predict_set(new), new["labels"].numpy()
    assert min(sets[y == tag, tag].mean() for tag in range(5)) > 0.85


def test_other_classes_have_no_spans(default, digits):
    with pytest.raises(ValueError, match="BIO scheme"):
        default.predict_spans(digits.test)
