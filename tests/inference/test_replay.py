"""A head that is replayed in NumPy gives what it gives in torch."""

import copy

import numpy as np
import pytest
import torch
from problems import blobs, mlp, trained

from posthocdir import DirichletDistiller, HeadStudent, Laplace
from posthocdir.inference.replay import replayed
from posthocdir.methods import DDU, KNN, Mahalanobis, Softmax

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


@pytest.fixture(scope="module")
def table():
    torch.manual_seed(0)
    data = blobs(200, classes=6)
    model = trained(mlp(8, 6, width=16), *data, steps=60)
    return model, data, DirichletDistiller(student=HeadStudent(epochs=2)).fit(model, data, validation=blobs(90, 6))


@pytest.fixture(scope="module")
def refined(table):
    uq = copy.copy(table[2]).refine_with_flow(table[1], steps=20, learning_rate=1e-2, veto=False)
    assert uq.flow_gain_ > 0
    return uq


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_the_default_is_replayed_on_rows_that_were_not_recorded(table, refined, rows, flow):
    method = (refined if flow else table[2]).predictor_.method
    for scale in (1, 0.1, 3, 100):
        with torch.no_grad():
            seen = method.network({"0": scale * torch.randn(rows, 8)})
            found, expected = replayed(method, seen), method.read(seen)
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            assert found[name].dtype == values.numpy().dtype
            np.testing.assert_allclose(found[name], values, rtol=2e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("build", [Softmax, Mahalanobis, KNN, DDU, Laplace])
def test_other_heads_agree_with_a_large_batch(table, build):
    model, (x, y), _ = table
    uq, new = build().fit(model, (x, y)), 2 * torch.randn(20, 8)
    few, many = uq.predict_uncertainty(list(new.split(2))), uq.predict_uncertainty(new)
    np.testing.assert_allclose(few.score, many.score, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(few.probs, many.probs, atol=1e-5)


@pytest.mark.parametrize("change", ["field", "in place", "buffer", "cast and back"])
def test_a_recording_never_outlives_its_head(table, change):
    model, (x, y), _ = table
    uq = (Softmax(temperature=2.0) if change == "field" else Mahalanobis()).fit(model, (x, y))
    before, head = uq.predict_uncertainty(x[:1]).score, uq.predictor_.method.head
    if change == "field":
        head.temperature = 5.0
    elif change == "in place":
        head.centres.mul_(2)
    elif change == "buffer":
        head.centres = 2 * head.centres
    else:
        head.bfloat16().float()
    after = uq.predict_uncertainty(x[:1]).score
    assert after != before and after == pytest.approx(uq.predict_uncertainty(x).score[0], rel=1e-4)
