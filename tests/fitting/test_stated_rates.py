"""The stated rates and the probabilities hold with few, lopsided, extreme or far-off rows."""

import numpy as np
import pytest
import torch
from problems import blobs, mlp, trained
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F

from posthocdir import DirichletDistiller, HeadStudent
from posthocdir.methods import DDU, Softmax

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


def quick(seed=0):
    return DirichletDistiller(student=HeadStudent(epochs=4, max_rows=512), random_state=seed)


def test_long_tailed_classes_with_a_hundred_validation_rows():
    centres = 1.5 * torch.randn(10, 16)

    def rows(count):
        y = torch.multinomial(0.6 ** torch.arange(10.0), count, replacement=True)
        return centres[y] + torch.randn(count, 16), y

    train, (x, y) = rows(2000), rows(4000)
    model = trained(mlp(16, 10), *train, steps=300)
    fits = (quick(seed).fit(model, train, validation=rows(100)) for seed in range(8))
    flagged = np.mean([uq.predict_uncertainty(x).is_ood for uq in fits], 0)
    assert flagged.mean() < 0.065 and flagged[y == 6].mean() < 0.15 and flagged[y >= 5].mean() < 0.15


def test_three_validation_rows_get_a_warning(digits):
    with pytest.warns(UserWarning, match="Only 3 held-out rows.*needs 19"):
        quick().fit(digits.model, digits.train, validation=tuple(part[:3] for part in digits.validation))


def test_fifty_rows_and_no_validation(brief):
    x, y = load_wine(return_X_y=True)
    orders = (np.random.default_rng(seed).permutation(len(y)) for seed in range(8))
    rates = [quick().fit(x[o[:50]], y[o[:50]]).predict_uncertainty(x[o[50:]]).is_ood.mean() for o in orders]
    assert np.mean(rates) < 0.1


def test_one_extreme_validation_cell_moves_no_clean_row(digits, default):
    x, y = digits.validation[0].clone(), digits.validation[1]
    x[7, 20] = 99999
    with pytest.warns(UserWarning, match="1 of 253 validation rows looked extreme"):
        uq = DirichletDistiller(random_state=0).fit(digits.model, digits.train, validation=(x, y))
    found, expected = uq.predict_uncertainty(digits.test), default.predict_uncertainty(digits.test)
    assert 0.6 < np.median(found.epistemic) / np.median(expected.epistemic) < 1.6
    assert log_loss(digits.test[1], found.probs) < log_loss(digits.test[1], expected.probs) + 0.01
    assert abs(found.is_ood.mean() - expected.is_ood.mean()) < 0.025 and uq.predict_uncertainty(x).is_ood[7]


def test_columns_far_from_zero_score_alike_in_any_batch():
    x, y = (part.numpy() for part in blobs(700))
    uq = quick().fit(x[:600] + 1e5, y[:600])
    new = x[600:] + 1e5
    alone = np.concatenate([uq.predict_uncertainty(row[None]).score for row in new])
    np.testing.assert_allclose(alone, uq.predict_uncertainty(new).score, rtol=1e-2)


class Cosines(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.body, self.centres, self.scale = mlp(8, 16), nn.Parameter(torch.randn(5, 16)), scale

    def forward(self, x):
        return self.scale * F.normalize(self.body(x)) @ F.normalize(self.centres).T


@pytest.mark.filterwarnings("ignore:No linear")
@pytest.mark.parametrize("build", [quick, lambda: Softmax(temperature="fit"), DDU])
def test_unscaled_cosine_logits_are_calibrated_as_their_scaled_twin(build):
    train, validation, (x, y) = (blobs(rows, 5, spread=3) for rows in (600, 300, 2000))
    model, losses = trained(Cosines(16.0), *train, steps=100), []
    for model.scale in (16.0, 1.0):
        losses.append(log_loss(y, build().fit(model, train, validation=validation).predict_proba(x)))
    assert losses[1] < losses[0] + 0.02 < 0.3
