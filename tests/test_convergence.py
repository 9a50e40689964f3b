"""The benchmark of the papers' students at their own schedule, on tiny synthetic data."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import convergence
from benchmarks.data import Folder
from benchmarks.paper_cnn import trained_cnn
from benchmarks.paper_tasks import ood_task
from benchmarks.recipes import RECIPES
from benchmarks.store import Store
from posthocdir import DirichletDistiller, Ensemble, NetworkStudent

TINY = replace(RECIPES["paper"], grey_epochs=1, tuning_epochs=3)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def images(rng, rows=20):
    return {"x": rng.integers(0, 255, (rows, 1, 28, 28), dtype=np.uint8), "y": np.arange(rows) % 10}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name in ("fashion-mnist-train", "fashion-mnist-test", "mnist-test", "emnist-letters-test"):
        np.savez(path / f"{name}.npz", **images(rng))
    return Folder(path)


def test_a_resumed_network_is_the_unbroken_one(tmp_path):
    data = torch.rand(10, 1, 28, 28), torch.arange(10)
    for name, stages in {"unbroken": [3], "resumed": [1, 3]}.items():
        for epochs in stages:
            trained_cnn(tmp_path / name, data, data, epochs, 0)
    unbroken, resumed = (torch.load(tmp_path / name) for name in ("unbroken", "resumed"))
    assert len(resumed["history"]) == 3
    torch.testing.assert_close(resumed["weights"], unbroken["weights"], rtol=0, atol=0)


def test_a_stopped_student_keeps_its_curve_and_goes_on(folder, tmp_path, monkeypatch):
    store, name = Store(tmp_path / "convergence.json", TINY), "Dir-ESB, random start"

    def stop():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "_write", stop)
        convergence.run(folder, store, TINY, 0, name)
    (first,) = store.find(convergence.TASK, name, 0)["curve"]
    convergence.run(folder, store, TINY, 0, name)
    cell = store.find(convergence.TASK, name, 0)
    kept = min(reversed(cell["curve"]), key=lambda record: record["validation"])
    assert cell["curve"][0] == first and len(cell["curve"]) == 3
    assert kept["auroc"] == pytest.approx({other: found["auroc"] for other, found in cell["ood"].items()}, abs=0.01)


def test_the_watched_student_trains_as_the_librarys_does(folder, tmp_path):
    task = ood_task(convergence.TASK, folder, TINY, 0)
    settings = {"link": "plain_exp", "loss": "likelihood", "perturb": False, "epochs": 3, "learning_rate": 1e-4}
    watched = convergence.WatchedStudent(**settings, path=tmp_path / "run", task=task, seed=0, report=len)
    alphas = [
        DirichletDistiller(Ensemble([task.grow(0), task.grow(1)]), student=student, support=False, random_state=0)
        .fit(task.model, task.train, validation=task.validation)
        .predict_uncertainty(task.test)
        .alpha
        for student in (NetworkStudent(**settings), watched)
    ]
    assert np.abs(np.log(alphas[0]) - task.model(task.test[0]).detach().numpy()).mean() > 0.02  # it has moved
    np.testing.assert_allclose(*alphas, rtol=1e-3)
