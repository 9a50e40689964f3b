import numpy as np
import pytest
import torch
from problems import blobs, digits_teacher, mlp, trained
from sklearn.metrics import log_loss
from torch import nn
from torch.utils.data import DataLoader, Dataset

from posthocdir import DirichletDistiller, Ensemble, Laplace, NetworkStudent, load
from posthocdir.data.batch import Batch
from posthocdir.data.rows import Rows
from posthocdir.fitting.optimisers import Muon, inner_matrices, orthogonalised
from posthocdir.fitting.training import Schedule, train
from posthocdir.inference.reading import read_batches
from posthocdir.methods import Softmax
from posthocdir.students.loader import Augmentation, harmless_augmentation
from posthocdir.students.network import channels_last
from posthocdir.students.targets import lesson

pytestmark = pytest.mark.filterwarnings("ignore:The model looks")


def test_one_pass_gains_on_the_model_with_many_classes(brief):
    data, held, (x, y) = (blobs(rows, 40, 12, spread=2.2) for rows in (1200, 400, 2000))
    members = [trained(mlp(12, 40), *data, steps=150, rate=1e-2) for _ in range(3)]
    alone = log_loss(y, Softmax(temperature="fit").fit(members[0], data, validation=held).predict_proba(x))
    for loss, share in [("auto", 0.6), ("reverse_kl", 0)]:
        student = NetworkStudent(loss=loss, epochs=6, learning_rate=3e-3)
        uq = DirichletDistiller(Ensemble(members), student=student, support=False, random_state=0)
        ours = log_loss(y, uq.fit(members[0], data, validation=held).predict_proba(x))
        together = log_loss(y, uq.teacher_.predict_proba(x))
        assert together < alone and alone - ours > share * (alone - together)


def test_the_papers_settings_are_reachable(digits):
    paper = NetworkStudent(loss="likelihood", link="exp", perturb=False, expectation="closed_form", epochs=5)
    with pytest.raises(ValueError, match="support=False"):
        digits.fit(DirichletDistiller(student=paper))
    uq = digits.fit(DirichletDistiller(student=paper, support=False, random_state=0))
    logits = uq.predictor_.method.network({"0": digits.test[0]}).logits
    gaps = np.diff(np.log(uq.predict_uncertainty(digits.test).alpha))
    np.testing.assert_allclose(gaps, uq.predictor_.method.head.scale * logits.diff(), atol=1e-3)
    assert uq.score(*digits.test) > 0.95
    with pytest.raises(ValueError, match="would ignore expectation"):
        digits.fit(DirichletDistiller(student=NetworkStudent(expectation="sampled")))


def test_the_plain_link_is_the_exponential_of_the_logits_and_survives_a_file(digits, tmp_path):
    student = NetworkStudent(link="plain_exp", perturb=False, epochs=2)
    with pytest.raises(ValueError, match="link='plain_exp'.*support=False"):
        digits.fit(DirichletDistiller(student=student))
    uq = digits.fit(DirichletDistiller(student=student, support=False, random_state=0))
    logits = uq.predictor_.method.network({"0": digits.test[0]}).logits.detach()
    uq.save(tmp_path / "file")
    for estimator in (uq, load(tmp_path / "file", digits.model)):
        np.testing.assert_allclose(estimator.predict_uncertainty(digits.test).alpha, logits.exp(), 1e-4, 2e-8)


@pytest.mark.parametrize("settings", [{}, {"link": "plain_exp"}], ids=["default", "plain link"])
def test_a_random_start_forgets_the_weights_and_learns_its_own_batch_statistics(settings, brief):
    (x, y), validation = blobs(300, spread=4), blobs(90, spread=4)
    model = trained(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)), x, y, steps=40)
    student = NetworkStudent(start="random", epochs=6, learning_rate=1e-2, batch_size=32, perturb=False, **settings)
    state = torch.get_rng_state()
    uq = DirichletDistiller(student=student, support=False, random_state=0).fit(model, (x, y), validation=validation)
    first, norm = uq.predictor_.method.network.model[:2]
    assert torch.equal(state, torch.get_rng_state()) and uq.score(*validation) > 0.95
    assert torch.cosine_similarity(first.weight.flatten(), model[0].weight.flatten(), 0) < 0.4
    torch.testing.assert_close(norm.running_var, first(x).var(0), rtol=0.4, atol=0)


def test_the_expectation_is_the_one_asked_for(digits):
    teacher = digits_teacher(Laplace)
    (batch,), network = read_batches(teacher, digits.unseen[:5]), teacher.predictor_.network
    samples = torch.tensor(teacher.sample_logits(digits.unseen[:5])).double()
    mean, hessian = samples.mean(1), torch.func.hessian(lambda logits: logits.logsumexp(0))
    traces = torch.stack([(hessian(m) @ s.T.cov(correction=0)).trace() for m, s in zip(mean, samples, strict=True)])
    closed, sampled = mean.log_softmax(1) - traces[:, None] / 2, samples.log_softmax(2).mean(1)
    assert (closed - sampled).abs().max() > 0.1

    def target(network, expectation):
        return lesson(teacher, network, batch, None, "likelihood", expectation)["target"].double()

    torch.testing.assert_close(target(network, "sampled"), sampled, atol=1e-4, rtol=0)
    torch.testing.assert_close(target(network, "closed_form"), closed, atol=0.1, rtol=0)  # the exact covariance
    torch.testing.assert_close(target(network.trainable_copy(), "closed_form"), closed, atol=1e-4, rtol=0)


def test_a_diverging_student_names_its_learning_rate(digits):
    student = NetworkStudent(optimizer="sgd", learning_rate=1e30, epochs=2)
    with pytest.raises(ValueError, match="diverged with learning_rate=1e"):
        digits.fit(DirichletDistiller(student=student, support=False))


class Spy(nn.Module):
    """Its copies note every row that they train on, and it is its own teacher."""

    trained_on, asked = [], []

    def __init__(self):
        super().__init__()
        self.layers = trained(mlp(8, 3, 8), *blobs(90), steps=30, rate=2e-2)
        Spy.trained_on, Spy.asked = [], []

    def forward(self, x):
        if torch.is_grad_enabled() and self.layers[0].weight.requires_grad:
            Spy.trained_on += map(tuple, x.tolist())
        return self.layers(x)

    def sample_logits(self, x):
        Spy.asked += map(tuple, x.tolist())
        return self.layers(x)[:, None] + torch.randn(len(x), 2, 3)

    def fit(self, data, epochs=2, perturb=False, **given):
        student = NetworkStudent(epochs=epochs, perturb=perturb)
        uq = DirichletDistiller(self, student=student, support=False, random_state=0)
        return uq.fit(self.requires_grad_(False), data, **given)


def rows_of(x):
    return set(map(tuple, x.tolist()))


def test_views_are_fresh_and_the_teacher_sees_each_one(brief):
    (x, y), extra = blobs(200), torch.randn(30, 8)
    Spy().fit((x, y), 3, perturb=True, validation=blobs(30), transfer=extra)
    views = set(Spy.trained_on) - rows_of(x) - rows_of(extra)
    assert 270 < len(views) <= 300 and views <= set(Spy.asked)
    assert [Spy.trained_on.count(tuple(row.tolist())) for row in extra] == [3] * 30


def test_rows_past_the_limit_are_streamed_without_the_held_out_ones(brief, monkeypatch):
    monkeypatch.setattr("posthocdir.data.stream.BLOCK_BYTES", 4000)
    monkeypatch.setattr("posthocdir.fitting.read.MAX_TRAINING_BYTES", 8000)
    monkeypatch.setattr("posthocdir.fitting.read.SAMPLE_ROWS", 300)
    x, y = blobs(600)
    batches = list(zip(x.split(50), y.split(50), strict=True))
    rows, held = Spy().fit(batches)._memory
    left = rows_of(x) - rows_of(held.groups[0].inputs["0"])
    assert len(rows) < 300 and len(left) == 510 and sorted(Spy.trained_on) == sorted([*left] * 2)
    with pytest.raises(ValueError, match="A generator can be read once only"):
        Spy().fit(iter(batches))
    with pytest.warns(UserWarning, match="sorted by class.*shuffle=True"):
        Spy().fit(list(zip(x[y.argsort()].split(50), y.sort().values.split(50), strict=True)), 1)


def test_a_generator_within_the_limit_serves_every_epoch(brief):
    x, y = blobs(100)
    Spy().fit(zip(x.split(50), y.split(50), strict=True), validation=blobs(30))
    assert sorted(Spy.trained_on) == sorted([*rows_of(x)] * 2)


def test_an_augmenting_loader_is_read_in_every_epoch(brief):
    x, y = blobs(60)

    class Jittered(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, index):
            return x[index] + 0.1 * torch.randn(8), y[index]

    loader, runs = DataLoader(Jittered(), 20, shuffle=True), []
    for _ in range(2):
        torch.manual_seed(0)
        spy, held = Spy(), blobs(30)
        state = torch.get_rng_state()
        spy.fit(loader, 3, validation=held)
        runs.append(Spy.trained_on)
        assert torch.equal(state, torch.get_rng_state())
    assert len(set(runs[0])) == 180 and set(runs[1]) <= set(Spy.asked) and runs[0] == runs[1]


def test_tokens_of_many_lengths_stay_valid(brief):
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.last = nn.Embedding(9, 6), nn.Linear(6, 3)
            self.last.bias.data[0] = 5  # so all that it gets right is learnt here
            self.last.weight.data /= 100

        def forward(self, input_ids, attention_mask):
            assert not self.last.weight.requires_grad or torch.equal(input_ids > 0, attention_mask > 0)
            return self.last((self.words(input_ids) * attention_mask[..., None]).sum(1))

    def batch(length):
        y, mask = torch.arange(30) % 3, (torch.arange(length) < torch.randint(3, length + 1, (30, 1))).long()
        ids = torch.where(torch.rand(30, length) < 0.7, 1 + y[:, None], torch.randint(4, 9, (30, length)))
        return {"input_ids": ids * mask, "attention_mask": mask, "labels": y}

    uq = DirichletDistiller(student=NetworkStudent(epochs=8, learning_rate=0.1, rho=1), support=False, random_state=0)
    with pytest.warns(UserWarning, match="at chance"):
        uq.fit(Bag(), [*map(batch, (5, 7, 9))], validation=[batch(8)])
    test = batch(11)
    assert (uq.predict([test]) == test["labels"].numpy()).mean() > 0.8


def wrapped(model, x):
    return Softmax().fit(model.eval(), x, validation=x).predictor_.network


class Sums(nn.Module):
    """Weighs each pixel of one channel by a map for each class."""

    def __init__(self, maps):
        super().__init__()
        self.last = nn.Linear(maps[0].numel(), len(maps), bias=False)
        self.last.weight.data = maps.flatten(1)

    def forward(self, x):
        return self.last(x.reshape(len(x), -1))


@pytest.mark.parametrize("shape", [(1, 16, 16), (16, 16), (16, 16, 1)])
def test_only_augmentations_that_the_model_ignores_are_made(shape):
    position = torch.linspace(-1, 1, 16).expand(16, 16)
    stripes = (-1.0) ** torch.arange(16)[:, None].expand(16, 16)
    for pattern, expected in [
        (position.T, Augmentation(2, True)),
        (position, Augmentation(2, False)),
        (stripes, Augmentation(0, True)),
    ]:
        x = (torch.randn(100, 1, 1).sign() * pattern + 0.1 * torch.randn(100, 16, 16)).view(100, *shape)
        network = wrapped(Sums(torch.stack([pattern, -pattern])), x)
        assert harmless_augmentation(network, Rows([Batch({"0": x})])) == expected


def test_a_flip_that_turns_one_rare_class_is_not_made():
    position = torch.linspace(-1, 1, 16).expand(16, 16)
    maps = torch.stack([position.T, -position.T, position, -position])
    x = maps[torch.tensor([0] * 46 + [1] * 46 + [2] * 8)][:, None]
    assert not harmless_augmentation(wrapped(Sums(maps), x), Rows([Batch({"0": x})])).flip


def test_a_shift_is_a_crop_of_the_image_with_its_edges_repeated():
    x = torch.rand(60, 3, 6, 7)
    padded, moved = nn.functional.pad(x, (1, 1, 1, 1), "replicate"), Augmentation(1)(Batch({"0": x}), 1.0).inputs["0"]
    found = torch.stack([(padded[..., i : i + 6, j : j + 7] == moved).all((1, 2, 3)) for i, j in np.ndindex(3, 3)])
    assert found.any(0).all() and found.any(1).all()


@pytest.mark.parametrize("flatten", [lambda x: x.flatten(1), lambda x: x.view(len(x), -1)], ids=["flatten", "view"])
def test_channels_go_last_only_where_the_model_allows(flatten, brief, request):
    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.last = nn.Conv2d(3, 4, 3), nn.Linear(64, 2)

        def forward(self, x):
            return self.last(flatten(self.convolution(x).relu()))

    x, members = torch.rand(40, 3, 6, 6), [Small(), Small()]
    changed = channels_last(wrapped(members[0], x), Batch({"0": x[:4]}))
    assert (changed is None) == ("view" in request.node.name)
    uq = DirichletDistiller(Ensemble(members), student="network", support=False, random_state=0).fit(members[0], x)
    weights = [*uq.predictor_.parameters(), *uq.teacher_.predictor_.parameters()]
    assert all(weight.is_contiguous() for weight in weights)
    assert not torch.equal(uq.predictor_.method.network.model.last.weight, members[0].last.weight)


def test_the_average_of_the_weights_is_what_training_leaves():
    layer, path = nn.Linear(1, 1, bias=False), []
    expected, rows = layer.weight.item(), Rows([Batch({"0": torch.randn(40, 1)})])
    schedule = Schedule(5, 0.05, 1, optimizer="sgd", averaged=True)

    def loss(batch):
        return (layer.weight - batch.inputs["0"]).square().mean()

    train(layer, loss, rows, schedule, after_step=lambda _: path.append(layer.weight.item()))
    for weight in path:
        expected += (weight - expected) / 10  # a twentieth of the 200 steps
    assert layer.weight.item() == pytest.approx(expected, abs=1e-5) != path[-1]


def test_a_model_with_its_own_autocast_trains_on_its_current_weights():
    class Half(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu"):
                return super().forward(x).float()

    data, student = blobs(300, spread=4), NetworkStudent(epochs=6, learning_rate=2e-2, rho=0, perturb=False)
    with pytest.warns(UserWarning, match="at chance"):
        uq = DirichletDistiller(student=student, support=False, random_state=0)
        model = Half(*mlp(8, 3, 8))
        model[-1].bias.data[0] = 1
        uq.fit(model, data, validation=blobs(90, spread=4))
    assert uq.score(*data) > 0.95


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_sets_singular_values_near_one_and_keeps_the_directions(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    inner = left.T @ orthogonalised(1e3 * left * torch.logspace(0, -2, 6) @ right) @ right.T
    assert ((inner.diagonal() - 1).abs() < 0.35).all()
    torch.testing.assert_close(inner, inner.diagonal().diag(), atol=1e-3, rtol=0)


def test_muon_leaves_the_last_layer_and_tied_frozen_or_zero_weights_to_adam():
    model = nn.Sequential(nn.Embedding(4, 4), *(nn.Linear(4, 4) for _ in range(5)))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    nn.init.zeros_(model[3].weight)
    assert [*map(id, inner_matrices(model))] == [id(model[4].weight)]


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_step_of_muon_is_a_set_share_of_the_weights(scale):
    weight = nn.Parameter(scale * torch.randn(5, 2, 3, 3))
    before, weight.grad = weight.detach().clone(), torch.randn(5, 2, 3, 3) / scale
    Muon([weight], 1e-3, 0.0).step()
    change = weight.detach() - before
    assert float(change.norm() / before.norm()) == pytest.approx(1e-2, rel=1e-3) and (change * weight.grad).sum() < 0
