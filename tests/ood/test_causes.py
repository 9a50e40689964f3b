"""Each cause against its formula, worked out directly in float64."""

import pytest
import torch

from posthocdir import DirichletDistiller, HeadStudent


@pytest.fixture(scope="module")
def fitted(digits):
    return digits.fit(DirichletDistiller(student=HeadStudent(epochs=3), random_state=0))


@pytest.fixture(scope="module")
def reading(fitted, digits):
    head, seen = fitted.predictor_.method.head, fitted.predictor_.network({"0": digits.unseen[:50]})
    return head.support.read(seen, seen.logits.argmax(1), head.measures(seen)[:, 0])


def measured(fitted, reading, name):
    (cause,) = (cause for cause in fitted.predictor_.method.head.support.causes if cause.name == name)
    return cause.measure(reading).double()


def test_the_prototype_causes_are_power_means_of_distances(fitted, reading):
    support = fitted.predictor_.method.head.support
    joint = torch.cat([depth.coordinates(x) for depth, x in zip(support.depths, reading.depths, strict=True)], 1)
    (filled,) = (support.prototypes.squared_lengths < 1e9).nonzero().T
    powers = torch.cdist(joint.double(), support.prototypes.points[filled].double()) ** -32
    mine = filled % 8 == reading.label[:, None]  # seven classes and the empty group take turns
    own, rival = (-(powers * mask).sum(1).log() / 16 for mask in (mine, ~mine))
    torch.testing.assert_close(measured(fitted, reading, "prototypes"), own, atol=1e-4, rtol=0)
    torch.testing.assert_close(measured(fitted, reading, "rival_class"), own - rival, atol=1e-4, rtol=0)


def test_the_features_cause_is_a_mahalanobis_distance(fitted, reading, digits):
    x, y = digits.train
    features = fitted.predictor_.network({"0": x}).features.double()
    means = torch.stack([features[y == k].mean(0) for k in range(7)])
    covariance = (features - means[y]).T.cov(correction=0)
    precision = (covariance + 1e-3 * covariance.diag().mean() * torch.eye(64)).inverse()
    offsets = reading.seen.features - means[reading.label]
    expected = (offsets @ precision * offsets).sum(1).log()
    torch.testing.assert_close(measured(fitted, reading, "features"), expected, atol=1e-3, rtol=0)


def test_the_logit_causes_ignore_a_shift_of_all_logits(fitted, reading):
    logits, length = reading.seen.logits.double(), reading.seen.features.double().norm(dim=1)
    margin = (logits.amax(1, keepdim=True) - logits).mean(1)
    for name, expected in {"logit_size": -margin, "alignment": -margin / length, "faintness": -length.log()}.items():
        torch.testing.assert_close(measured(fitted, reading, name), expected, atol=1e-4, rtol=0)
