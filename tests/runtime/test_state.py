"""Global generators, memory, and rows or arguments at the edge of what a float can hold."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from problems import LargestTensor, assert_same, blobs, mlp, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from posthocdir import SGLD, DirichletDistiller, Ensemble, HeadStudent, Laplace, load
from posthocdir.methods import DDU, KNN, Mahalanobis, Softmax
from posthocdir.runtime import generators

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised", "ignore:The flow did not")


def quick(*teacher, **settings):
    return DirichletDistiller(*teacher, **{"student": HeadStudent(epochs=3), "random_state": 0, **settings})


@pytest.fixture(scope="module")
def table():
    torch.manual_seed(0)
    x, y = blobs(300)
    model = trained(mlp(8, 3, width=16), x, y, steps=60)
    return model, x, y, quick().fit(model, (x, y), validation=blobs(100))


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn(8) + random.random() + np.random.rand()), y


@pytest.mark.parametrize("call", ["predict_proba", "sample_probs"])
def test_an_augmenting_loader_draws_as_it_would_alone(table, call):
    _, x, y, uq = table
    loader, predict = DataLoader(Augmented(x[:20], y[:20]), 8), getattr(uq, call)

    def passes():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        return [predict(loader).tobytes() for _ in range(5)]

    assert len(set(passes())) == 5 and passes() == passes()


def test_the_usual_calls_never_set_a_global_generator(table, monkeypatch, tmp_path):
    model, x, y, _ = table
    loader, before = DataLoader(TensorDataset(x, y), 64), torch.get_rng_state()
    quick().fit(model, loader).refine_with_flow(n_couplings=1, steps=1)  # so that all imports are done
    monkeypatch.setattr(generators, "set_global_states", lambda *_: pytest.fail("A generator was rewound"))
    uq = quick().fit(model, loader).refine_with_flow(n_couplings=1, steps=2)
    uq.predict_uncertainty(loader), uq.sample_probs(loader), uq.conformalize(loader).save(tmp_path / "uq")
    load(tmp_path / "uq", model).report(loader, shifts="auto", n_resamples=0)
    Softmax().fit(x.numpy(), y.numpy())
    assert torch.equal(before, torch.get_rng_state())


def test_another_threads_draws_are_its_own(table):
    _, x, y, uq = table
    loader, drawn, done = DataLoader(TensorDataset(x, y), 32), [], threading.Event()

    def draw():
        while not done.wait(1e-4):
            drawn.append(float(torch.rand((), dtype=torch.float64)))

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        while len(drawn) < 300:
            uq.sample_probs(loader, 2)
    finally:
        done.set()
        thread.join()
    assert drawn == torch.rand(len(drawn), 1, dtype=torch.float64, generator=torch.manual_seed(0))[:, 0].tolist()


@pytest.mark.parametrize("teacher", [None, Ensemble(n_members=2, epochs=1), SGLD(n_samples=2, thinning=1)])
def test_fits_in_threads_equal_fits_in_turn(table, teacher):
    model, x, y, _ = table
    model = nn.Sequential(nn.Dropout(0.1), model)

    def fit(seed):
        loader = DataLoader(Augmented(x[:120], y[:120]), 32, shuffle=True)
        return quick(teacher, random_state=seed).fit(model, loader).predict_uncertainty(x)

    in_turn, before = [fit(0), fit(1)], generators.global_states()
    with ThreadPoolExecutor(2) as pool:
        for threaded, alone in zip(pool.map(fit, (0, 1)), in_turn, strict=True):
            assert_same(threaded, alone)
    after = generators.global_states()
    assert before["python"] == after["python"] and np.array_equal(before["numpy"][1], after["numpy"][1])
    assert torch.equal(before["torch"], after["torch"])


@pytest.mark.parametrize("height", [1, 4])
def test_a_long_row_needs_memory_in_proportion(height):
    layers = [nn.Conv2d(1, 2, 1), nn.ReLU(), nn.Conv2d(2, 3, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    x = torch.rand(8, 1, height, 16_000)
    uq = quick().fit(nn.Sequential(*layers, nn.Linear(3, 2)), x)
    with LargestTensor() as largest:
        uq.predict(x[:1, :, :, 1:])
    assert 0 < largest.largest < 20 * x[0].numel()


@pytest.mark.parametrize("value", [1e19, -1e25, 1e35])
@pytest.mark.parametrize("build", [quick, Mahalanobis, KNN, DDU, Laplace])
def test_a_huge_cell_flags_its_row_and_no_other(table, build, value):
    model, x, y, _ = table
    uq, rows = build().fit(model, (x, y)), x[:20].clone()
    clean = uq.predict_uncertainty(rows)
    rows[7, 2] = value
    result, others = uq.predict_uncertainty(rows), np.arange(20) != 7
    assert result.is_ood[7] or (value == 1e19 and build is not quick)
    assert all(np.isfinite(getattr(result, name)).all() for name in ("probs", "total", "score"))
    assert result.label[7] == model(rows).argmax(1)[7] or build is Laplace
    np.testing.assert_allclose(result.score[others], clean.score[others], rtol=1e-4)
    if build is quick:
        assert uq.explain(rows).is_ood[7] and uq.to_module()(rows)["is_ood"][7]


def test_errors_about_nan_name_the_rows(table):
    model, x, y, uq = table
    bad = x.clone()
    bad[[280, 283], 1] = torch.nan
    for data in (bad, DataLoader(TensorDataset(bad, y), 20), bad.numpy()):
        for call in (uq.predict, lambda d: quick().fit(model, d), lambda d: quick().fit(model, x, validation=d)):
            with pytest.raises(ValueError, match="inputs contain NaN in rows 280, 283"):
                call(data)
    with pytest.raises(ValueError, match="NaN in rows 280, 283"):
        quick().fit(bad.numpy(), y.numpy())

    class Root(nn.Module):
        def forward(self, x):
            return (x + 100).sqrt() ** 2 - 100

    bad[[280, 283], 1] = -200
    rooted = nn.Sequential(Root(), model)
    for call in (Softmax().fit(rooted, x).predict, lambda d: quick().fit(rooted, x, validation=d)):
        with pytest.raises(ValueError, match="logits contain NaN in rows 280, 283"):
            call(bad)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 5e-2)])
def test_a_module_can_be_cast(table, dtype, tolerance):
    _, x, _, uq = table
    module, expected = uq.to_module().to(dtype), uq.predict_uncertainty(x)
    outputs = module(x.to(dtype))
    assert {weight.dtype for weight in module.predictor.network.model.parameters()} == {dtype}
    np.testing.assert_allclose(outputs["probs"], expected.probs, atol=tolerance)
    assert np.median(np.abs(outputs["score"].numpy() / expected.score - 1)) < tolerance


def test_a_linearised_posterior_refuses_half_precision(table):
    module = Laplace(weights="all", n_samples=2).fit(*table[:2]).to_module()
    assert module.double()(table[1])["score"].isfinite().all()
    with pytest.raises(ValueError, match="half precision"):
        module.half()


def test_nan_is_no_rate(table):
    model, x, y, uq = table
    for name in ("false_alarm_rate", "validation_fraction"):
        with pytest.raises(ValueError, match=f"{name} is NaN"):
            quick(**{name: float("nan")}).fit(model, x)
    with pytest.raises(ValueError, match="coverage is NaN"):
        uq.conformalize((x, y), float("nan"))


def test_the_fitted_rate_stays_with_the_fit(table):
    model, x, y, _ = table
    uq = quick().fit(model, (x, y), validation=blobs(2000)).set_params(false_alarm_rate=0.4)
    test = blobs(2000)[0]
    uq.refine_with_flow(n_couplings=1, steps=10)
    assert uq.false_alarm_rate_ == 0.05
    assert all(0.02 < uq.predict_uncertainty(test, refined).is_ood.mean() < 0.09 for refined in (True, False))
