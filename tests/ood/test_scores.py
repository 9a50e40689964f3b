"""Each score, and each part of `explain`, against its formula, worked out directly in float64."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import blobs, fit, mlp, trained
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from posthocdir.ood import constants
from posthocdir.ood.scores import _bounds
from posthocdir.ood.space import _mean_estimator


@pytest.fixture(scope="module")
def rows(default, digits):
    x = torch.cat([digits.unseen[:40], 20 * digits.unseen[:10]])
    seen, head = default.predictor_.network({"0": x}), default.predictor_.head
    return x, seen, dict(zip(head.cause_names, head.scored(seen).columns.double().T, strict=True))


def test_the_prototype_scores_are_distances_in_the_joint_space(default, rows):
    (_, seen, scores), space = rows, default.predictor_.head.scores.space
    depths = [F.normalize(x.double()) for x in (*seen.layers, seen.features)]  # the digits' pixels are sparse
    centres = space.centre.split([x.shape[1] for x in depths])
    joint = torch.cat(
        [(c - x) @ d.matrix[:, : d.joint].double() for x, c, d in zip(depths, centres, space.depths, strict=True)], 1
    )
    (filled,) = (space.squared_lengths[:, 0] < 1e9).nonzero().T
    squares = torch.cdist(joint, space.prototypes[filled].double() / -2) ** 2
    mine = filled % 7 == seen.logits.argmax(1)[:, None]
    own, rival = (squares.masked_fill(~mask, torch.inf).amin(1).log() for mask in (mine, ~mine))
    torch.testing.assert_close(scores["prototypes"], own, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores["rival_class"], own - rival, atol=1e-4, rtol=0)


def test_a_layers_score_is_a_mahalanobis_distance(default, rows, digits):
    (x, y), (_, seen, scores) = digits.train, rows
    layer, new = (F.normalize(part.layers[1].double()) for part in (default.predictor_.network({"0": x}), seen))
    means = torch.stack([layer[y == k].mean(0) for k in range(7)])
    covariance = (layer - means[y]).T.cov(correction=0)
    ridge = constants.RIDGE * (1 + 10 * 64 / len(x)) * covariance.diag().mean()
    offsets = new - means[seen.logits.argmax(1)]
    expected = (offsets @ (covariance + ridge * torch.eye(64)).inverse() * offsets).sum(1).log()
    torch.testing.assert_close(scores["layers:1"], expected, atol=0.03, rtol=0)  # the means are shrunk a little


def test_only_an_extreme_that_many_rows_reach_is_a_bound():
    normal = torch.randn(300)
    bounds = _bounds(torch.stack([normal, normal.clamp_max(1), torch.arange(300) % 3, torch.ones(300)], 1))
    assert [end if abs(end) < 1e30 else None for end in bounds["low"].tolist()] == [None, None, 0, None]
    assert [end if abs(end) < 1e30 else None for end in bounds["high"].tolist()] == [None, 1, 2, None]
    assert not _bounds(torch.randn(300, 4))


def test_the_logit_scores_ignore_a_shift_of_all_logits(rows):
    x, seen, scores = rows
    logits, length = seen.logits.double(), seen.features.double().norm(dim=1)
    margin = (logits.amax(1, keepdim=True) - logits).mean(1)
    expected = {"logit_size": -margin, "alignment": -margin / length, "feature_scale": length.log()}
    for name, values in (expected | {"input_scale": x.double().norm(dim=1).log()}).items():
        torch.testing.assert_close(scores[name], values, atol=1e-4, rtol=1e-5)


def test_each_part_of_an_explanation_is_its_own_scores_term(default, rows, digits):
    (x, _, scores), head = rows, default.predictor_.head
    held = head.scored(default.predictor_.network({"0": digits.validation[0]})).columns.double()
    held, parts = dict(zip(head.cause_names, held.T, strict=True)), default.explain(x).parts
    weights = dict(zip(head.weighing.names, head.gain * head.weighing.weights[:, 0], strict=True))

    def beyond(name):
        return head.gain * constants.Recipe().out_of_range * (scores[name] - head.scores.limits[name]).relu()

    for name in ("teacher", "alignment", "logit_size", "prototypes", "layers:1"):
        z = ((scores[name] - held[name].mean()) / held[name].std(correction=0)).clamp_min(-4)
        expected = weights[name.partition(":")[0]] * z
        np.testing.assert_allclose(parts[name], expected, rtol=0.03, atol=0.03, err_msg=name)
    for name in ("input_scale", "feature_scale"):
        np.testing.assert_allclose(parts[name], beyond(name), atol=1e-3)
    assert parts["input_scale"][40:].min() > 0 == parts["input_scale"][:40].max()
    assert not parts["rival_class"].any() and not parts["features"].any() and "features" not in parts


@given(st.integers(0, 10_000))
def test_class_means_are_a_gaussian_process_posterior(seed):
    generator = torch.Generator().manual_seed(seed)
    weights, y = torch.randn(6, 4, generator=generator), torch.tensor([0] * 9 + [1] * 3 + [2] * 2 + [3, 4])
    x = 2 * torch.randn(6, 3, generator=generator)[y] + torch.randn(len(y), 3, generator=generator)
    x, member = x - x.mean(0), F.one_hot(y, 6).float()
    within = (x - (member.T @ x / member.sum(0)[:, None].clamp_min(1))[y]).square().mean() * 16 / 11
    between = (x.square().mean() - within).clamp_min(1e-3 * x.square().mean())
    unit = F.normalize(weights - weights.mean(0))
    prior = between * (unit @ unit.T + torch.eye(6)) / 2
    expected = prior @ member.T @ torch.linalg.solve(member @ prior @ member.T + within * torch.eye(16), x)
    torch.testing.assert_close(_mean_estimator(weights, y)(x, False), expected, atol=2e-3, rtol=0)


def test_a_class_with_no_row_leans_on_the_last_layer():
    train, validation, (x, y) = (blobs(rows, 40, 6, spread=5) for rows in (2000, 400, 2000))
    model = trained(mlp(6, 40), *train)
    uq = fit(model, tuple(part[train[1] >= 4] for part in train), validation)
    absent = x[y < 4]
    space, seen = uq.predictor_.head.scores.space, uq.predictor_.network({"0": absent})
    points, own = space.coordinates((*seen.layers, seen.features)), space.prototypes[y[y < 4]] / -2
    assert (points - own).square().sum() < 0.7 * points.square().sum()  # the overall mean is 0
    assert uq.predict_uncertainty(absent).is_ood.mean() < 0.15


@pytest.mark.parametrize("updated", [False, True])
def test_a_prediction_takes_few_operations(default, digits, updated):
    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.operations += not function.is_view
            return function(*args, **(kwargs or {}))

    uq = copy.copy(default).update(outliers=digits.unseen[:100]) if updated else default
    with torch.no_grad(), Count() as own:
        digits.model(digits.test[0][:1])
    with Count() as ours:
        uq.predict_uncertainty(digits.test[0][:1])
    assert ours.operations - own.operations <= (145 if updated else 120)
