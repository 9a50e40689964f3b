import copy

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, mlp, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import posthocdir
from posthocdir import Ensemble
from posthocdir.data.batch import Batch
from posthocdir.inference.sampling import posterior_logits


@pytest.fixture
def data():
    return blobs(240, spread=1.2)


def test_given_members_are_used_exactly_whatever_their_architecture(data, tmp_path):
    x, members = data[0], [mlp(8, 3), nn.Linear(8, 3).double(), nn.Sequential(mlp(8, 3, 200), nn.Softmax(1))]
    with torch.no_grad():
        expected = torch.stack([members[0](x).softmax(1), members[1](x.double()).softmax(1).float(), members[2](x)], 1)
    teacher = Ensemble(members).fit(members[0], x)
    torch.testing.assert_close(torch.tensor(teacher.sample_logits(x)).softmax(2), expected)
    assert all(p.requires_grad for member in members for p in member.parameters())

    teacher.save(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size < 20_000  # the third member alone is 170 kB
    assert_same(posthocdir.load(tmp_path / "file", members).predict_uncertainty(x), teacher.predict_uncertainty(x))
    with pytest.raises(ValueError, match="every member"):
        posthocdir.load(tmp_path / "file", members[0])


def test_the_model_is_not_run_again_for_a_member_equal_to_it(data):
    model, calls = mlp(8, 3), []
    teacher = Ensemble([mlp(8, 3), copy.deepcopy(model)]).fit(model, data)
    batch = Batch({"0": data[0]})
    seen, expected = teacher.predictor_.network.observe([batch]), posterior_logits(teacher.predictor_, batch)
    teacher.predictor_.network.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(posterior_logits(teacher.predictor_, batch, seen), expected)
    assert not calls


def test_a_member_that_works_in_place_does_not_spoil_the_next(data):
    x, members = data[0], [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 3)), nn.Linear(8, 3)]
    logits = Ensemble(members).fit(members[1], x).sample_logits(x)
    np.testing.assert_allclose(logits[:, 1], members[1](x).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ([mlp(8, 3), mlp(8, 4)], ValueError, r"members\[1\] has 4 classes"),
        ([mlp(8, 3), mlp(9, 3)], ValueError, r"members\[1\] cannot be used"),
        ([mlp(8, 3)], ValueError, "at least two"),
        (5, TypeError, "n_members="),
    ],
)
def test_bad_members_are_refused(data, members, error, message):
    with pytest.raises(error, match=message):
        Ensemble(members).fit(mlp(8, 3), data)


def test_members_trained_here_start_afresh_and_stop_early():
    (x, y), test = blobs(120, spread=1.0), blobs(600, spread=1.0)
    model = trained(mlp(8, 3), x, y)  # memorises its rows
    teacher = Ensemble(n_members=3, random_state=0).fit(model, (x, y), validation=blobs(200, spread=1.0))
    logits = torch.tensor(teacher.sample_logits(test[0]))
    torch.testing.assert_close(logits[:, 0], model(test[0]))
    own, *others = (nn.functional.cross_entropy(member, test[1]) for member in logits.unbind(1))
    assert max(others) < min(own / 2, np.log(3))
    first_layers = torch.stack([network.model[0].weight.flatten() for network in teacher.predictor_.method.networks])
    assert first_layers.corrcoef().triu(1).abs().max() < 0.3


def test_train_gets_a_new_copy_and_its_own_shuffle_each_time(data):
    model, starts, orders = mlp(8, 3).requires_grad_(False), [], []
    loader = DataLoader(TensorDataset(*data), 240, shuffle=True, generator=torch.Generator().manual_seed(0))

    def train(member, batches):
        assert not any(module._forward_hooks for module in member.modules())
        ((x, y),) = batches
        starts.append(member[0].weight[0, 0].item())
        orders.append(tuple(y.tolist()))
        return trained(member, x, y, steps=60)

    teacher = Ensemble(n_members=3, train=train).fit(model, loader)
    assert len({*starts, model[0].weight[0, 0].item()}) == 3 and len(set(orders)) == 2
    assert (teacher.sample_logits(data[0]).argmax(2) == data[1][:, None].numpy()).mean(0)[1:].min() > 0.7


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda model, data: model, "left the weights"),
        (lambda model, data: mlp(8, 3, 5), "another architecture"),
        (lambda model, data: model[0].bias.data.fill_(torch.nan), "train gave weights that are NaN"),
    ],
)
def test_a_faulty_train_is_refused(data, train, message):
    with pytest.raises(ValueError, match=message):
        Ensemble(train=train).fit(mlp(8, 3), data)


def test_a_generator_serves_built_in_training_only(data):
    with pytest.raises(ValueError, match="generator"):
        Ensemble(train=lambda model, data: model).fit(mlp(8, 3), iter([data]))
    assert Ensemble(n_members=2, epochs=1).fit(mlp(8, 3), iter([data])).sample_logits(data[0]).shape == (240, 2, 3)
