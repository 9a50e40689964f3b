"""Every estimator on an accelerator, against the CPU. `--device` names it; without one a simulated card stands in."""

import copy
import pickle
import subprocess
import sys
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, mlp, trained
from task_problems import problem
from torch import nn

import posthocdir as p
from posthocdir import methods as m
from posthocdir.runtime import generators

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def device(request, brief):
    if (name := request.config.getoption("--device")) == "cpu":
        pytest.skip("run by test_on_a_simulated_card, or with --device")
    if name != "card":
        yield torch.device(name)
        return
    from simulated_card import plugged_in

    with plugged_in() as card:
        yield card


def test_on_a_simulated_card(request):
    if request.config.getoption("--device") != "cpu":
        pytest.skip("a device is in use")
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device from Python")
    command = [sys.executable, "-m", "pytest", __file__, "--device", "card", "-q", "--tb=short", "-k", "on_the_device"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@cache
def table():
    torch.manual_seed(0)
    train, validation, test = blobs(96), blobs(48), blobs(24)
    return trained(mlp(8, 3, 16), *train, steps=100), train, validation, test


def distiller(teacher=None, **settings):
    return p.DirichletDistiller(teacher, **{"student": p.HeadStudent(epochs=2), **settings})


ESTIMATORS = {
    "default": distiller,
    "flow": lambda: distiller(flow=True),
    **{
        f"{loss} student": lambda loss=loss: distiller(student=p.NetworkStudent(loss=loss, epochs=1))
        for loss in ("mutual_information", "likelihood", "reverse_kl")
    },
    "ensemble": lambda: distiller(p.Ensemble(n_members=2, epochs=1)),
    "full last layer": lambda: p.Laplace(curvature="full"),
    "all weights": lambda: p.Laplace(weights="all", n_samples=2, max_rows=16),
    "subnetwork": lambda: p.Laplace(weights="subnetwork", subnetwork=10, n_samples=2, max_rows=16),
    "SGLD": lambda: p.SGLD(n_samples=2, n_chains=1, thinning=2),
    "SGHMC": lambda: p.SGHMC(n_samples=2, n_chains=1, thinning=2),
    "SWAG": lambda: p.SWAG(epochs=2, n_samples=2),
    "MCDropout": lambda: p.MCDropout(rate=0.1, n_samples=2),
    **{name: getattr(m, name) for name in ("Softmax", "KNN", "Mahalanobis", "DDU")},
    **{
        name: lambda name=name: getattr(m, name)(epochs=1, head_steps=3)
        for name in ("BeliefMatching", "Evidential", "PriorNet", "PostNet", "DUQ", "DUE", "SNGP")
    },
    "RefinedLaplace": lambda: m.RefinedLaplace(epochs=1),
    "KnowledgeDistiller": lambda: m.KnowledgeDistiller(teacher=p.Laplace(), epochs=1),
}
DETERMINISTIC = ("default", "full last layer", "Softmax", "KNN", "Mahalanobis", "DDU")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_fit_on_the_device_answers_as_its_file_does_on_the_cpu(name, device, tmp_path, monkeypatch):
    if name == "all weights" and device.type == "card":
        pytest.xfail("laplace-torch tells weights apart by their addresses, which the simulated card lacks")
    monkeypatch.setitem(p.DirichletDistiller.refine_with_flow.__kwdefaults__, "steps", 2)
    model, train, validation, (x, _) = table()
    uq = (
        ESTIMATORS[name]().set_params(random_state=0).fit(copy.deepcopy(model).to(device), train, validation=validation)
    )
    result = uq.predict_uncertainty(x.to(device))
    assert uq.predictor_.network.device.type == device.type and np.isfinite(result.score).all()
    uq.save(tmp_path / "file")
    assert_same(p.load(tmp_path / "file", model).predict_uncertainty(x), result, 2e-2, 1e-4)
    moved = p.load(tmp_path / "file", model, device=device)
    assert moved.predictor_.network.device.type == device.type and next(model.parameters()).is_cpu
    assert_same(moved.predict_uncertainty(x), result)
    if name in DETERMINISTIC:
        twin = ESTIMATORS[name]().set_params(random_state=0).fit(model, train, validation=validation)
        np.testing.assert_allclose(result.probs, twin.predict_proba(x), atol=0.02)


def test_what_follows_a_fit_on_the_device(device):
    model, train, validation, (x, y) = table()
    uq = distiller(device=device, random_state=0).fit(model, train, validation=validation)
    uq.update(outliers=9 * torch.randn(20, 8), validation=validation)
    uq.conformalize((x, y), 0.8).calibrate_abstention((x, y), error_rate=0.4)
    result, outputs = uq.predict_uncertainty(x), uq.to_module()(x.to(device))
    np.testing.assert_array_equal(outputs["in_set"].cpu(), result.in_set)
    assert uq.explain(50 * x).is_ood.all() and uq.fidelity(x).total.mean_error < 0.2
    assert uq.neighbours(x[:3], x, k=1).indices[:, 0].tolist() == [0, 1, 2] and len(set(uq.select(x, 4))) == 4
    assert not uq.monitor().observe(x).drifted and uq.report((x, y), n_resamples=0).to_dict()
    assert_same(pickle.loads(pickle.dumps(uq)).predict_uncertainty(x), result)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(2, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.out(self.rnn(x.view(-1, 4, 2))[0][:, -1])


@pytest.mark.parametrize("name", ["likelihood student", "SGLD", "DUQ"])
def test_recurrent_layers_train_on_the_device(name, device):
    _, train, validation, (x, _) = table()
    uq = ESTIMATORS[name]().fit(Recurrent().to(device), train, validation=validation)
    assert np.isfinite(uq.predict_uncertainty(x).score).all() and torch.backends.cudnn.enabled


def test_the_simulated_card_fails_where_code_would_on_the_device(device):
    if device.type != "card":
        pytest.skip("a real device needs no check")
    x = torch.ones(2, device=device)
    for error, mistake in [
        ("two devices", lambda: x + torch.ones(2)),
        ("two devices", lambda: torch.cat([torch.ones(2), x])),
        ("two devices", lambda: torch.ones(3)[torch.arange(2, device=device)]),
        ("no float64", x.double),
        ("no float64", lambda: torch.ones(2).double().to(device)),
        ("cannot become an array", x.numpy),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=error):
            mistake()


def test_a_batch_waits_once_on_the_device(device):
    if device.type != "card":
        pytest.skip("only the simulated card counts waits")
    from simulated_card import waits

    model, train, validation, (x, _) = table()
    uq = distiller(device=device).fit(model, train, validation=validation)
    for call in (uq.predict_uncertainty, lambda x: uq.predictor_.network.observe([p.data.batch.Batch({"0": x})])):
        waits.clear()
        call(x)
        assert len(waits) == 1, waits


@pytest.mark.parametrize("backend", ["cuda", "mps"])
def test_an_accelerators_generator_is_seeded_and_put_back_even_if_it_starts_during_a_fit(backend):
    card = mock.Mock(state="the user's")
    reading = {"cuda": ("get_rng_state_all", "set_rng_state_all", "manual_seed_all")}
    get, put, seed = reading.get(backend, ("get_rng_state", "set_rng_state", "manual_seed"))
    fakes = {get: lambda: card.state, put: lambda state: setattr(card, "state", state)}
    started = "torch.cuda.is_initialized" if backend == "cuda" else "torch.backends.mps.is_available"
    with mock.patch.multiple(getattr(torch, backend), **fakes, **{seed: fakes[put]}), generators.isolated(7):
        with generators.borrowed():
            pass
        with mock.patch(started, lambda: True):
            with generators.borrowed():
                assert card.state == 7
                card.state = "drawn from"
            assert card.state == "the user's"
            with generators.borrowed():
                assert card.state == "drawn from"


@pytest.mark.parametrize("task", ["pixels", "tokens", "multilabel"])
def test_a_task_on_the_device_answers_as_its_file_does_on_the_cpu(task, device, tmp_path):
    case = problem(task)
    uq, new = case.fit(distiller(device=device), (20, 30)), case.draw(6)
    result = uq.conformalize(case.draw(40), 0.8).predict_uncertainty(new)
    uq.save(tmp_path / "file")
    expected = p.load(tmp_path / "file", case.model).predict_uncertainty(new)
    assert uq.predictor_.network.device.type == device.type and (result.label == expected.label).all()
    for name in ("probs", "epistemic", "score"):
        np.testing.assert_allclose(getattr(result, name), getattr(expected, name), 2e-2, 1e-4)
