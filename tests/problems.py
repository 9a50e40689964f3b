"""Small trained classifiers for the tests."""

import os
from dataclasses import dataclass, fields
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from posthocdir import DirichletDistiller, HeadStudent


@dataclass
class Problem:
    model: nn.Module
    train: tuple
    validation: tuple
    test: tuple
    unseen: torch.Tensor

    def fit(self, estimator):
        return estimator.fit(self.model, self.train, validation=self.validation)


def mlp(inputs, classes, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)
    )


def trained(model, x, y, steps=400, rate=3e-3):
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    model.train()
    for _ in range(steps):
        rows = torch.randperm(len(y))[:64]
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
    model.zero_grad()
    return model.eval()


@cache
def digits_problem(held_out=(7, 8, 9), seed=0):
    """An MLP on scikit-learn's digits, which never saw the classes `held_out`. Do not change what this returns."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        pixels, target = load_digits(return_X_y=True)
        x, known = torch.tensor(pixels / 16).float(), torch.tensor(~np.isin(target, held_out))
        y = torch.tensor(target)[known].unique(return_inverse=True)[1]
        order = torch.randperm(len(y)).tensor_split([int(0.55 * len(y)), int(0.75 * len(y))])
        train, validation, test = [(x[known][rows], y[rows]) for rows in order]
        return Problem(trained(mlp(64, 10 - len(held_out)), *train), train, validation, test, x[~known])


@cache
def digits_teacher(kind, **settings):
    """A teacher fitted on the digits, which tests share. Do not change what this returns."""
    return digits_problem().fit(kind(random_state=0, **settings))


def blobs(rows, classes=3, features=8, spread=2.0):
    """Gaussian classes, whose centres are the same on every call."""
    centres = spread * torch.randn(classes, features, generator=torch.Generator().manual_seed(1)) / 2
    y = torch.arange(rows) % classes
    return centres[y] + torch.randn(rows, features), y


def assert_same(a, b, rtol=1e-3, atol=1e-5):
    """Two `Uncertainty` results agree in every number."""
    np.testing.assert_array_equal(a.label, b.label)
    for field in fields(a):
        left, right = getattr(a, field.name), getattr(b, field.name)
        assert (left is None) == (right is None)
        if left is not None and field.name not in ("label", "is_ood"):
            np.testing.assert_allclose(left, right, rtol=rtol, atol=atol, err_msg=field.name)


def unavailable(reason):
    """Skip a test that lacks a browser or a download, except in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def fit(model, data, validation=None, **settings):
    settings = {"student": HeadStudent(epochs=5), "random_state": 0, **settings}
    return DirichletDistiller(**settings).fit(model, data, validation=validation)


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result
