"""The seed alone decides the result, wherever members and chains run."""

import os
import warnings

import joblib
import numpy as np
import pytest
import torch
from problems import blobs, mlp
from torch.utils.data import DataLoader, TensorDataset

from posthocdir import SGHMC, Ensemble


def results(n_jobs, workers=0):
    def train(model, data):  # local, so that it travels by value
        assert n_jobs == 1 or data.num_workers == 0
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in data:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimiser.step()
        return model

    torch.manual_seed(0)
    model, data, logits = mlp(8, 3, 16), blobs(120), []
    for teacher in (
        Ensemble(n_members=4, epochs=2),
        Ensemble(n_members=4, train=train),
        SGHMC(n_samples=3, thinning=4),
    ):
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(TensorDataset(*data), 32, shuffle=True, generator=generator, num_workers=workers)
        logits.append(teacher.set_params(n_jobs=n_jobs, random_state=0).fit(model, loader).sample_logits(data[0]))
    return np.concatenate(logits, 1)


@pytest.fixture(scope="module")
def expected():
    logits = results(n_jobs=1)
    assert len(np.unique(logits[0, :, 0])) == 10  # all differ, but for the model in two ensembles
    return logits


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_local_backends(backend, expected):
    with joblib.parallel_config(backend), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        np.testing.assert_allclose(results(n_jobs=2, workers=int(backend == "loky")), expected, atol=1e-4)


def test_a_dask_cluster(expected, tmp_path):
    distributed = pytest.importorskip("distributed")

    def train(model, data):
        model[-1].bias.data.fill_(os.getpid())
        return model

    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config("dask"),
    ):
        np.testing.assert_allclose(results(n_jobs=None), expected, atol=1e-4)
        teacher = Ensemble(n_members=2, train=train).fit(mlp(8, 3), blobs(60))
    assert teacher.predictor_.method.networks[1].model[-1].bias[0] != os.getpid()


def test_an_error_in_a_worker_reaches_the_caller():
    with pytest.raises(ValueError, match="step size of 300"):
        SGHMC(step_size=300, n_jobs=2).fit(mlp(8, 3), blobs(100))
