import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import blobs, mlp, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from posthocdir import SGLD, Ensemble
from posthocdir.teachers.parallel import runner

KINDS = {"members": partial(Ensemble, n_members=5, epochs=2), "chains": partial(SGLD, n_samples=4, thinning=3)}
both = pytest.mark.parametrize("kind", KINDS)


def problem():
    torch.manual_seed(0)
    return mlp(8, 3, 16), blobs(100)


def fit(kind, folder, model=None, data=None, **settings):
    own, rows = problem()
    teacher = KINDS[kind](**{"random_state": 0, "checkpoint_dir": folder, **settings})
    return teacher.fit(own if model is None else model, rows if data is None else data).sample_logits(rows[0])


def stall_each_kind_at_its_third_task(folder):
    """The second fit runs inside the stall of the first, so that one process and one kill serve both."""
    run, kinds = runner._run, list(KINDS)

    def stalling(task, index, seed, verbose):
        if index == 2 and kinds:
            fit(kinds.pop(), folder)
        if index == 2:
            print("stalled", flush=True)
            sys.stdin.read()
        return run(task, index, seed, verbose)

    runner._run = stalling
    fit(kinds.pop(), folder)


@pytest.fixture
def runs(monkeypatch):
    """The indices of the members and chains that were worked on."""
    run, indices = runner._run, []

    def counting(task, index, seed, verbose):
        result = run(task, index, seed, verbose)
        if "scale" not in result[1]:  # the chains' shared setup
            indices.append(index)
        return result

    monkeypatch.setattr(runner, "_run", counting)
    return indices


def test_a_killed_fit_resumes(tmp_path, runs):
    code = f"from test_checkpoints import *; stall_each_kind_at_its_third_task({str(tmp_path)!r})"
    folders = os.pathsep.join(map(str, Path(__file__).parents[:3]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": folders}, **pipes) as process:
        line = process.stdout.readline()
        process.kill()
    assert line.strip() == b"stalled" and process.returncode != 0
    for kind in KINDS:
        runs.clear()
        resumed = fit(kind, tmp_path)
        assert runs == [2, 3], kind
        np.testing.assert_allclose(resumed, fit(kind, None), atol=1e-5, err_msg=kind)


@both
def test_other_settings_models_and_data_start_again(kind, tmp_path, runs):
    (model, (x, y)), expected = problem(), fit(kind, tmp_path)
    twin = nn.Sequential(*(nn.Tanh() if isinstance(layer, nn.ReLU) else layer for layer in model))
    changes = [{"batch_size": 32}, {"random_state": 1}, {"model": mlp(8, 3, 16)}, {"model": twin}]
    for change in [*changes, {"data": (x + 1, y)}, {"data": (x, y.roll(1))}]:
        runs.clear()
        fit(kind, tmp_path, **change)
        assert runs == [0, 1, 2, 3], change
    runs.clear()
    np.testing.assert_array_equal(fit(kind, tmp_path, n_jobs=1, verbose=False), expected)
    assert not runs


@both
def test_an_unseeded_fit_resumes_from_a_shuffling_loader(kind, tmp_path, runs):
    loader = DataLoader(TensorDataset(*problem()[1]), 16, shuffle=True)
    first, second = (fit(kind, tmp_path, data=loader, random_state=None) for _ in range(2))
    assert runs == [0, 1, 2, 3]
    np.testing.assert_array_equal(first, second)


def test_a_larger_ensemble_adds_to_a_smaller_one(tmp_path, runs):
    small, large = fit("members", tmp_path, n_members=3), fit("members", tmp_path)
    assert runs == [0, 1, 2, 3]
    np.testing.assert_array_equal(large[:, :3], small)


def test_train_is_told_apart_by_its_code_and_its_values(tmp_path, runs):
    def closure(steps):
        return lambda model, data: trained(model, *data, steps=steps)

    def keyword(model, data, steps):
        return trained(model, *data, steps=steps)

    literals = [lambda model, data: trained(model, *data, steps=1), lambda model, data: trained(model, *data, steps=2)]
    for train in [closure(1), closure(2), partial(keyword, steps=1), partial(keyword, steps=2), *literals, closure(1)]:
        fit("members", tmp_path, n_members=2, train=train)
    assert len(runs) == 6


def test_a_damaged_checkpoint_is_made_again(tmp_path, runs):
    expected = fit("members", tmp_path)
    (path,) = tmp_path.glob("*-1.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="damaged"):
        np.testing.assert_array_equal(fit("members", tmp_path), expected)
    assert runs == [0, 1, 2, 3, 1]


def test_a_folder_that_cannot_be_made_is_refused_before_training(tmp_path, runs):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="checkpoint_dir"):
        fit("members", tmp_path / "file")
    assert not runs
