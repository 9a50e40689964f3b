"""The spectral bound, the papers' recipes, and what the methods refuse."""

import copy
import sys

import pytest
import torch
from problems import blobs, mlp, trained
from torch import nn

from posthocdir import methods
from posthocdir.data.batch import Batch
from posthocdir.methods import DDU, DUE, DUQ, KNN, SNGP, BeliefMatching, PriorNet, RefinedLaplace, Softmax
from posthocdir.methods.prior_net import noisy
from posthocdir.methods.shared.spectral import Operator, SpectralBound

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")


def dense_norm(layer, shape):
    jacobian = torch.autograd.functional.jacobian(layer, torch.zeros(1, *shape), vectorize=True)
    return float(torch.linalg.matrix_norm(jacobian.reshape(-1, torch.Size(shape).numel()), 2))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(1, 4), (1,)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)), (6,)),
        (lambda: nn.Conv1d(2, 3, 3, dilation=2), (2, 12)),
        (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), (4, 7, 6)),
        (lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), (2, 5, 5)),
        (lambda: nn.ConvTranspose2d(2, 3, 3, stride=2), (2, 4, 4)),
    ],
)
def test_operator_norm_is_that_of_the_dense_matrix(make, shape):
    layer = make()
    exact = dense_norm(layer, shape)
    assert exact <= Operator(layer, torch.zeros(1, *shape)).norm() <= 1.001 * exact


def test_a_layer_of_zeros_has_norm_zero():
    layer = nn.Linear(5, 5)
    nn.init.zeros_(layer.weight)
    assert Operator(layer, torch.zeros(1, 5)).norm() == 0


@pytest.fixture(scope="module")
def images(digits):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.ReLU(),
        nn.Flatten(), nn.Linear(96, 24), nn.ReLU(), nn.Linear(24, 7),
    )  # fmt: skip
    x, y = digits.train[0].view(-1, 1, 8, 8), digits.train[1]
    return trained(model, x, y, steps=150, rate=1e-2), x, y


def test_bounding_a_relu_network_keeps_its_predictions(images):
    model, x, _ = images
    network = Softmax().fit(model, x).predictor_.network.trainable_copy()
    SpectralBound(network, 1.0, Batch({"0": x[:16]}))
    assert dense_norm(network.model[3], (6, 6, 6)) <= 1 < dense_norm(model[3], (6, 6, 6))
    torch.testing.assert_close(network.model(x), model(x), rtol=0.02, atol=0.2)


def test_the_bound_holds_for_convolutions_after_training(images):
    model, x, y = images
    uq = DDU(spectral_norm=1.0, epochs=2, learning_rate=1e-2, random_state=0).fit(model, (x, y))
    tuned = uq.predictor_.method.network.model
    assert list(tuned.state_dict()) == list(model.state_dict())
    for index, shape in {0: (1, 8, 8), 3: (6, 6, 6), 6: (96,)}.items():
        assert 0.8 < dense_norm(tuned[index], shape) <= 1
    assert uq.score(x, y) > 0.95


@pytest.mark.filterwarnings("error:The model's accuracy is at chance")
@pytest.mark.parametrize("name", ["BeliefMatching", "DDU", "DUE", "DUQ", "Evidential", "PostNet", "PriorNet", "SNGP"])
def test_from_scratch_ignores_the_weights(name):
    model, (x, y) = mlp(8, 3, width=16), blobs(150, spread=4)
    nn.init.zeros_(model[0].weight)
    nn.init.constant_(model[0].bias, -1)  # dead, so no gradient would revive it
    uq = getattr(methods, name)(from_scratch=True, epochs=25, optimizer="sgd", learning_rate=1e-2, random_state=0)
    assert uq.fit(model, (x, y)).score(x, y) > 0.9


def test_dirichlet_level_ignores_a_shift_of_the_logits(digits):
    shifted = copy.deepcopy(digits.model)
    shifted[-1].bias.data += 20
    uq = BeliefMatching(epochs=1, head_steps=20, learning_rate=1e-7, random_state=0)
    plain, other = (
        uq.fit(model, digits.train).predict_uncertainty(digits.unseen).alpha for model in (digits.model, shifted)
    )
    assert other == pytest.approx(plain, rel=1e-2)


def test_noise_follows_each_columns_scale_and_tokens_stay_valid(digits):
    network = digits.fit(Softmax()).predictor_.network
    x = torch.randn(4000, 64) * torch.logspace(-2, 2, 64)
    assert ((noisy(network, Batch({"0": x})).inputs["0"] - x).std(0) / x.std(0) - 1).abs().max() < 0.1
    network.float_inputs = [False]
    codes = torch.randint(5, (200, 3)) + torch.tensor([0, 10, 20])
    swapped = noisy(network, Batch({"0": codes})).inputs["0"]
    assert (swapped // 10 == codes // 10).all() and (swapped != codes).float().mean() > 0.3


def test_evidential_keeps_its_evidence_with_many_classes():
    x, y = blobs(1500, classes=50, features=32)
    uq = methods.Evidential(epochs=12, random_state=0).fit(trained(mlp(32, 50), x, y, steps=200, rate=1e-2), (x, y))
    assert uq.score(*blobs(500, classes=50, features=32)) > 0.9


def test_lost_accuracy_is_reported(digits):
    with pytest.warns(UserWarning, match="SNGP is right on .* Pass more epochs"):
        digits.fit(SNGP(from_scratch=True, epochs=1, learning_rate=1e-6, n_random_features=8, random_state=0))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Softmax(temperature="auto"), "or 'fit'"),
        (Softmax(temperature=0), "temperature=0"),
        (Softmax(temperature="fit"), "Pass validation="),
        (KNN(k=5000), "smaller k"),
        (KNN(bank_size=10**6), "at most 20000"),
        (DDU(spectral_norm=True), "spectral_norm=True"),
        (DUQ(learning_rate=float("nan")), "learning_rate=nan"),
        (DUQ(embedding_dim=10**6), "smaller embedding_dim"),
        (DUE(n_inducing=10**4), "smaller n_inducing"),
        (SNGP(n_random_features=20_000), "smaller n_random_features"),
        (RefinedLaplace(n_samples=10**6), "smaller n_samples"),
        (PriorNet(divergence="backward"), "'reverse', 'forward'"),
        (BeliefMatching(optimizer="lbfgs"), "'adam', 'sgd'"),
    ],
)
def test_bad_settings_are_refused(digits, method, message):
    with pytest.raises(ValueError, match=message):
        method.fit(digits.model, digits.train)


@pytest.mark.parametrize("method", [PriorNet, RefinedLaplace])
def test_missing_labels_are_refused(digits, method):
    with pytest.raises(ValueError, match=f"{method.__name__} needs labels"):
        method().fit(digits.model, digits.train[0])


def test_ddu_refuses_large_covariances_before_reading_the_data():
    stream = iter([torch.randn(64, 1024)] * 3)
    with pytest.raises(ValueError, match="1,000 × 1,024 × 1,024 .* Use Mahalanobis"):
        DDU().fit(nn.Linear(1024, 1000), stream)
    assert len(list(stream)) == 2


def test_due_names_its_extra(digits, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpytorch", None)
    with pytest.raises(ImportError, match="extra 'gp'"):
        digits.fit(DUE())


def test_a_layer_that_cannot_be_rescaled_is_refused():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.ReLU(), nn.Linear(8, 3))
    with pytest.raises(ValueError, match="spectral_norm=None"):
        SNGP().fit(model, blobs(60))


def test_differential_entropy_refuses_onnx(digits, tmp_path):
    uq = digits.fit(BeliefMatching(measure="differential_entropy", epochs=1, head_steps=0))
    with pytest.raises(ValueError, match="measure='epistemic'"):
        uq.export_onnx(tmp_path / "method.onnx", digits.unseen[:3])
