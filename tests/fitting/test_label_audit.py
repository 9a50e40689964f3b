"""Labels that do not mean the model's classes, wherever labels come in."""

import copy

import numpy as np
import pytest
import torch
from problems import fit
from task_problems import problem, scenes, segmenter
from torch import nn

from posthocdir.methods import Softmax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CALLS = {
    "fit": lambda uq, model, data: Softmax().fit(model, validation=data),
    "conformalize": lambda uq, model, data: uq.conformalize(data),
    "abstention": lambda uq, model, data: uq.calibrate_abstention(data, error_rate=0.9),
    "update": lambda uq, model, data: uq.update(validation=data),
    "report": lambda uq, model, data: uq.report(data, n_resamples=0),
    "monitor": lambda uq, model, data: uq.monitor().observe(*data),
}


@pytest.fixture(scope="module")
def plain(digits):
    return digits.fit(Softmax())


@pytest.mark.parametrize("call", CALLS)
def test_a_folder_that_lacks_a_class_is_seen_by_every_call(plain, digits, call):
    x, y = digits.test
    CALLS[call](copy.copy(plain), digits.model, (x, y))
    with pytest.warns(UserWarning, match="renumbered: it predicts . as ."):
        CALLS[call](copy.copy(plain), digits.model, (x[y != 2], y[y != 2] - (y[y != 2] > 2).long()))


def test_a_class_that_training_ignored_is_named_and_can_be_ignored(digits):
    model, (x, y) = copy.deepcopy(digits.model), digits.test
    model[-1].bias.data[0] = -50
    with pytest.warns(UserWarning, match="ignore_index=0"):
        Softmax().fit(model, validation=digits.validation)
    uq = Softmax(ignore_index=0).fit(model, digits.train, validation=digits.validation).conformalize((x, y))
    assert uq.conformal_["rows"] == (y != 0).sum() and uq.predict_set(x[y != 0]).sum(1).mean() < 1.05


def test_a_class_that_is_predicted_and_never_labelled_is_named(digits):
    x, y = digits.test
    with pytest.warns(UserWarning, match="predicts the class 3 .* never labelled"):
        Softmax().fit(digits.model, validation=(x, torch.where(y == 3, torch.arange(len(y)) % 3, y)))


def test_another_item_of_the_batch_that_fits_far_better_is_named(digits):
    x, y = digits.test
    with pytest.warns(UserWarning, match="with item 2 of each batch 9.%.*unpack="):
        Softmax().fit(digits.model, validation=[(x, torch.randint(7, y.shape), y)])


def test_masks_of_0_and_255_keep_their_foreground_or_say_so():
    model, x = problem("pixels").model, scenes(40)[0]
    two = segmenter(2)
    two[:-2].load_state_dict(model[:-2].state_dict())
    two[-2].load_state_dict({name: value[:2] for name, value in model[-2].state_dict().items()})
    with torch.no_grad():
        masks = two.eval()(x).argmax(1)
    with pytest.warns(UserWarning, match="pass masks // 255"):
        Softmax(task="pixels").fit(two, x, validation=(x + 0.01, 255 * masks))


@pytest.mark.filterwarnings("ignore:The model looks")
def test_targets_as_index_lists_and_with_unknowns_are_the_same_targets():
    p = problem("multilabel")
    train, (x, y), new = p.draw(200), p.draw(300), p.draw(50)[0]
    unknown = torch.rand(y.shape) < 0.3

    def probs(targets):
        return fit(p.model, train, (x, targets), task="multilabel").predict_proba(new)

    np.testing.assert_array_equal(probs([row.nonzero()[:, 0].tolist() for row in y]), probs(y))
    np.testing.assert_array_equal(probs(y.masked_fill(unknown, torch.nan)), probs(y.masked_fill(unknown, -100)))
    assert not np.array_equal(probs(y.masked_fill(unknown, torch.nan)), probs(y.masked_fill(unknown, 0)))


def test_a_mask_key_that_the_model_does_not_take_is_the_labels():
    p, (x, y) = problem("pixels"), scenes(40)
    uq = Softmax(task="pixels").fit(p.model, validation=[{"image": x, "mask": y}])
    assert uq.conformalize([{"image": x, "mask": y}]).conformal_["rows"] == 40


def test_labels_match_class_names_in_another_case(digits):
    (x, y), names = digits.test, np.array(list("ABCDEFG"))
    model = nn.Sequential(digits.model)
    upper, lower = (
        Softmax(classes=names, temperature="fit").fit(model, digits.train[0], validation=(x, spelt[y]))
        for spelt in (names, np.char.lower(names))
    )
    assert upper.temperature_ == lower.temperature_ != 1
