import numpy as np
import pytest
import torch
from problems import blobs, mlp, trained
from torch import nn
from torch.nn import functional as F

from posthocdir import SWAG, MCDropout
from posthocdir.teachers.dropout import uniform_field
from posthocdir.teachers.swag import swag_draws


def test_swag_draws_have_the_papers_covariance():
    snapshots = torch.randn(6, 4) @ torch.randn(4, 4) + 3
    draws, covariance = torch.stack(list(swag_draws(snapshots, 10_000, 0.5))), snapshots.T.cov()
    expected = (covariance + covariance.diag().diag()) / 2
    assert (draws.T.cov() - expected).norm() < 0.05 * expected.norm()
    assert ((draws.mean(0) - snapshots.mean(0)).abs() < 0.04 * expected.diag().sqrt()).all()


def test_swag_is_centred_on_the_path_of_sgd():
    x, y = blobs(30)
    model = nn.Linear(8, 3)
    teacher = SWAG(epochs=6, rank=3, learning_rate=0.1, weight_decay=0, scale=1e-12).fit(model, (x, y), validation=x)
    optimiser, path = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for _ in range(6):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
        path.append(model(x).detach())
    np.testing.assert_allclose(teacher.sample_logits(x)[:, 0], torch.stack(path[1::2]).mean(0), atol=1e-4)


def test_swag_names_a_learning_rate_that_diverges():
    with pytest.raises(ValueError, match="learning_rate=1000"):
        SWAG(learning_rate=1000).fit(mlp(8, 3), blobs(100))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.last(F.dropout(self.first(F.dropout(x, 0.2, self.training)).relu(), 0.4, self.training))


def channels():
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 4)), nn.Conv2d(1, 6, 1), nn.Dropout2d(0.3), nn.Flatten(), nn.Dropout(), nn.Linear(48, 3)
    )


@pytest.mark.parametrize("make", [Functional, channels])
def test_dropout_samples_are_distributed_as_torchs_own(make):
    model, x = make(), blobs(30)[0]
    logits = torch.tensor(MCDropout(n_samples=1500, random_state=0).fit(model, x).sample_logits(x[:3]))
    expected = model.train()(x[:3].repeat_interleave(20_000, 0)).detach().view(3, -1, 3)
    assert ((logits.mean(1) - expected.mean(1)).abs() < 0.1 * expected.std(1)).all()
    torch.testing.assert_close(logits.std(1), expected.std(1), rtol=0.08, atol=0)


def test_masks_are_uniform_and_uncorrelated():
    fields = torch.stack([uniform_field(torch.empty(1, 100, 100), [1, 2], key)[0] for key in range(20)])
    assert (fields.histc(10, 0, 1) / 20_000 - 1).abs().max() < 0.03
    for axis in range(3):
        assert torch.stack([fields.flatten(), fields.roll(1, axis).flatten()]).corrcoef()[0, 1].abs() < 0.01


def test_a_model_without_dropout_needs_a_rate():
    x, y = blobs(100, spread=1.0)
    model = trained(mlp(8, 3), x, y, steps=20)
    with pytest.raises(ValueError, match="no dropout.*rate="):
        MCDropout().fit(model, x)
    light, heavy = (MCDropout(rate=rate, random_state=0).fit(model, x).sample_logits(x).std(1) for rate in (0.1, 0.5))
    assert 2 < heavy.mean() / light.mean() < 4.5  # √(p / (1 − p)) triples


def test_inserted_dropout_spares_the_inputs():
    model, x = nn.Sequential(nn.Linear(8, 1), nn.Linear(1, 2)), torch.randn(30, 8)
    logits = MCDropout(rate=0.5, random_state=0).fit(model, x).sample_logits(x[:1])
    assert len(np.unique(logits[0, :, 0].round(5))) == 2  # the one hidden unit is kept or dropped
