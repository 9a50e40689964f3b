"""Nearest rows, and rows to label."""

import numpy as np
import pytest
import torch
from problems import blobs
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import posthocdir
from posthocdir.inference import selection
from posthocdir.methods import KNN, Mahalanobis, Softmax


def test_neighbours_are_those_of_a_full_search_and_give_the_knn_score(digits):
    uq, (x, y), queries = digits.fit(KNN(k=3, classes=list("abcdefg"))), digits.train, digits.unseen[:40]
    found = uq.neighbours(queries, iter(DataLoader(TensorDataset(x, y), 37)), k=3)
    features = [nn.functional.normalize(digits.model[:-1](rows)).detach() for rows in (x, queries)]
    distances, indices = NearestNeighbors().fit(features[0]).kneighbors(features[1], 3)
    np.testing.assert_array_equal(found.indices, indices)
    np.testing.assert_allclose(found.distances, distances, atol=1e-5)
    np.testing.assert_allclose(found.distances[:, -1], uq.predict_uncertainty(queries).score, atol=1e-5)
    np.testing.assert_array_equal(found.labels, uq.classes_[y[indices]])


def test_every_kind_of_method_finds_a_row_itself(default, digits):
    x, y = digits.test
    others = Mahalanobis(), posthocdir.Ensemble([digits.model, nn.Linear(64, 7)])
    for uq in (default, *map(digits.fit, others)):
        found = uq.neighbours(x[:20], x, k=2)
        assert found.indices[:, 0].tolist() == list(range(20)) and found.labels is None
        assert found.distances[:, 0].max() < 1e-3 < found.distances[:, 1].min()
        assert len(set(uq.select(x, 10).tolist())) == 10
    partly = default.neighbours(x[:2], (x, torch.cat([torch.tensor([-100]), y[1:]])), k=1)
    assert partly.labels.tolist() == [[None], [y[1].item()]]


def test_a_loader_that_samples_gives_indices_into_its_data_set(default, digits):
    x = digits.test[0]
    shuffled = DataLoader(TensorDataset(*digits.test), 50, shuffle=True, drop_last=True)
    odd = DataLoader(shuffled.dataset, 50, sampler=SubsetRandomSampler(range(1, len(x), 2)))
    for loader in (shuffled, odd):
        assert default.neighbours(x[[1, 313]], loader, k=1).indices.tolist() == [[1], [313]]
    assert default.select(odd, 5).tolist() == (2 * default.select(x[1::2], 5) + 1).tolist()


@pytest.mark.parametrize("held_values", [selection.HELD_VALUES, 50_000])
def test_picks_are_uncertain_and_no_near_copies(default, digits, held_values, monkeypatch):
    monkeypatch.setattr(selection, "HELD_VALUES", held_values)
    x = torch.cat([digits.test[0], digits.unseen[:100]])
    worst = default.predict_uncertainty(x).total.argsort()[-3:]
    source = torch.cat([torch.tensor(worst).repeat(400), torch.arange(len(x))])
    pool = x[source] + 0.003 * torch.randn(len(source), 64)
    picks, total = source[default.select(pool, 30)], default.predict_uncertainty(x).total
    assert len(picks.unique()) == 30 and np.median(total[picks]) > np.quantile(total, 0.8)
    assert len(source[default.predict_uncertainty(pool).total.argsort()[-30:]].unique()) <= 3


def test_limits_and_degenerate_pools():
    x = blobs(30)[0]
    uq = Softmax().fit(nn.Linear(8, 3), x, validation=x)
    assert sorted(uq.select(x, 30)) == list(range(30)) and len(set(uq.select(x[:1].repeat(9, 1), 4))) == 4
    for call, message in [
        (lambda: uq.select(x, 31), "more than the 30 rows"),
        (lambda: uq.select(x, 5000), "over the limit"),
        (lambda: uq.select(x, 0), "n == 0"),
        (lambda: uq.select(x * torch.nan, 1), "NaN"),
        (lambda: uq.neighbours(x, x[:4]), "more than the 4 rows"),
        (lambda: uq.neighbours(x, x, k=10**8), "in parts"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
