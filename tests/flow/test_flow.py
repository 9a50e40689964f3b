import copy
import math
import pickle

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, mlp, trained
from scipy import stats
from sklearn.metrics import log_loss
from torch.distributions import Dirichlet

import posthocdir
from posthocdir import DirichletDistiller, Ensemble, HeadStudent, Laplace, NetworkStudent, methods
from posthocdir.dirichlet.measures import summarise, summarise_samples
from posthocdir.dirichlet.simplex import dirichlet_noise, from_sticks, sample_log_probs, to_sticks
from posthocdir.flow.head import FlowHead
from posthocdir.flow.simplex_flow import SimplexFlow


def bent(classes, couplings=3, size=0.15):
    flow = SimplexFlow(classes, couplings).double()
    for conditioner in flow.conditioners:
        torch.nn.init.normal_(conditioner.output.weight, std=size)
    return flow


@pytest.mark.parametrize("classes", [2, 3, 4, 150])
def test_round_trip_and_identity_start(classes):
    log_probs = (5 * torch.randn(6, 4, classes)).double().log_softmax(2)
    flow = bent(classes)
    moved = flow(log_probs)
    assert (moved - log_probs).abs().max() > 0.01
    torch.testing.assert_close(moved.logsumexp(2), torch.zeros(6, 4).double())
    torch.testing.assert_close(from_sticks(flow.inverse(moved)[0]), log_probs)
    alpha = torch.rand(6, classes).double() + 0.5
    expected = Dirichlet(alpha[:, None]).log_prob(log_probs.exp())
    torch.testing.assert_close(SimplexFlow(classes, 10).double().log_density(log_probs, alpha), expected)


@pytest.mark.parametrize("classes", [2, 5])
def test_the_density_matches_autograd(classes):
    flow, alpha = bent(classes), torch.rand(1, classes).double() + 1
    point = torch.randn(classes).double().softmax(0)

    def pulled_back(free):
        return from_sticks(flow.inverse(torch.cat([free, 1 - free.sum()[None]]).log())[0]).exp()

    jacobian = torch.autograd.functional.jacobian(pulled_back, point[:-1])[:-1]
    expected = Dirichlet(alpha[0]).log_prob(pulled_back(point[:-1])) + jacobian.slogdet().logabsdet
    torch.testing.assert_close(flow.log_density(point.log()[None, None], alpha)[0, 0], expected)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_density_integrates_to_one(classes):
    uniform = Dirichlet(torch.ones(classes).double()).sample((1, 200_000))
    density = bent(classes).log_density(uniform.log(), torch.tensor([[4.0, 3.0, 5.0][:classes]])).exp()
    assert density.mean().item() / math.factorial(classes - 1) == pytest.approx(1, abs=0.02)


def test_very_confident_rows_stay_finite_in_float32():
    log_probs = (300 * torch.randn(200, 1, 10)).log_softmax(2)
    alpha = 1e11 * log_probs[:, 0].exp() + 0.03
    flow = bent(10).float()
    torch.testing.assert_close(from_sticks(to_sticks(log_probs)), log_probs, atol=1e-3, rtol=1e-5)
    assert flow.log_density(log_probs, alpha).isfinite().all()
    refined = FlowHead(base=None, flow=flow, noise=dirichlet_noise(32, 10)).refine(summarise(alpha))
    assert all(value.isfinite().all() and (value >= 0).all() for value in refined.values())


@pytest.mark.parametrize("alpha", [[0.05, 0.3], [2.0, 5.0], [300.0, 1.0]])
def test_fixed_noise_samples_follow_the_beta_distribution(alpha):
    draws = sample_log_probs(torch.tensor([alpha]).double(), dirichlet_noise(20_000, 2).double())[0, :, 0].exp()
    assert stats.kstest(draws, stats.beta(*alpha).cdf).statistic < 0.012


def test_refined_measures_match_many_draws():
    alpha = torch.tensor([[30.0, 3.0, 2.0], [2.0, 40.0, 5.0]])
    head = FlowHead(base=None, flow=bent(3).float(), noise=dirichlet_noise(32, 3))
    refined, truth = head.refine(summarise(alpha)), summarise_samples(head.draw(alpha, dirichlet_noise(50_000, 3))[1])
    torch.testing.assert_close(refined["probs"], truth["probs"], atol=0.02, rtol=0)
    torch.testing.assert_close(refined["epistemic"], truth["epistemic"], atol=0, rtol=0.2)


def test_a_flow_that_moves_the_mean_to_another_class_keeps_the_label():
    alpha = 50 + torch.rand(40, 3)
    head = FlowHead(base=None, flow=bent(3, size=0.5).float(), noise=dirichlet_noise(32, 3))
    assert (head.draw(alpha, head.noise)[1].exp().mean(1).argmax(1) != alpha.argmax(1)).any()
    assert torch.equal(head.refine(summarise(alpha))["probs"].argmax(1), alpha.argmax(1))


class TwoModes:
    """Half of the samples favour the class after the model's choice, and half the one before."""

    def __init__(self, model):
        self.model = model

    def sample_logits(self, x):
        logits = self.model(x).detach()
        lean = torch.nn.functional.one_hot((logits.argmax(1, keepdim=True) + torch.tensor([1, 2] * 8)) % 3, 3)
        return logits[:, None] + 2.0 * lean - 1 + 0.1 * torch.randn(lean.shape)


def test_samples_follow_members_that_split_between_two_classes():
    model = torch.nn.Linear(2, 3).requires_grad_(False)
    model.weight /= 4
    model.bias[:] = torch.tensor([0.5, 0, -2])
    members = [copy.deepcopy(model) for _ in range(16)]
    for i, member in enumerate(members):
        member.bias += 2 * torch.eye(3)[i % 2] + 0.3 * torch.randn(3)
    x, held, test = torch.randn(900, 2).split([600, 200, 100])
    uq = DirichletDistiller(Ensemble(members), support=False, random_state=0).fit(model, x, validation=held)
    teacher = torch.stack([member(test).softmax(1) for member in members], 1).numpy()
    plain = uq.sample_probs(test)
    refined = uq.refine_with_flow(learning_rate=1e-2, veto=False).sample_probs(test)
    between = [(abs(draws[..., 0] - 0.5) < 0.1).mean() for draws in (teacher, refined, plain)]
    assert between[0] < 0.02 and between[1] < 0.12 and between[2] > 2 * between[1]
    assert (refined[..., 0] < 0.4).mean() > 0.3 and (refined[..., 0] > 0.6).mean() > 0.3


def test_the_flow_is_trained_on_the_alpha_that_it_is_applied_to(default, digits, monkeypatch):
    trained_on, density = [], SimplexFlow.log_density

    def spy(flow, log_probs, alpha):
        trained_on.append(alpha)
        return density(flow, log_probs, alpha)

    monkeypatch.setattr(SimplexFlow, "log_density", spy)
    copy.copy(default).refine_with_flow(n_couplings=1, steps=1, veto=False)
    used = default.predict_uncertainty(digits.validation).alpha
    np.testing.assert_allclose(np.sort(trained_on[0].sum(1)), np.sort(used.sum(1)), rtol=1e-3)


@pytest.fixture(scope="module")
def pair(default, digits):
    plain = default
    refined = copy.copy(default).conformalize(digits.validation)
    assert refined.refine_with_flow() is refined and refined.flow_gain_ > 0
    return plain, refined


def test_refinement_keeps_labels_and_the_ranking_of_rows(pair, digits):
    plain, refined = pair
    before, after = plain.predict_uncertainty(digits.test), refined.predict_uncertainty(digits.test)
    assert not np.allclose(before.epistemic, after.epistemic, rtol=1e-2)
    np.testing.assert_array_equal(before.label, after.probs.argmax(1))
    np.testing.assert_array_equal(before.score, after.score)
    own, kept = (refined.score_ood(digits.test, digits.unseen, name).auroc for name in ("epistemic", "score"))
    assert 0.9 < own != kept and refined.threshold_ == pytest.approx(plain.threshold_)
    held = np.sort(refined.predict_uncertainty(digits.validation).score)
    assert refined.threshold_ == pytest.approx(held[int(np.ceil(0.95 * (len(held) + 1))) - 1], rel=1e-3)
    unrefined = refined.predict_uncertainty(digits.test, refined=False)
    assert_same(unrefined, before)
    np.testing.assert_array_equal(unrefined.is_ood, before.is_ood)
    assert not hasattr(refined, "conformal_")
    drawn, probs = refined.sample_probs(digits.test[0][:30], 2000).mean(1), refined.predict_proba(digits.test[0][:30])
    kept = drawn.argmax(1) == probs.argmax(1)  # elsewhere the mean stays the Dirichlet's
    assert kept.mean() > 0.9 and np.abs(drawn - probs)[kept].max() < 0.03


def test_refined_answers_repeat_and_travel(pair, digits, tmp_path):
    refined, x = pair[1], digits.unseen[:40]
    result = refined.predict_uncertainty(x)
    assert_same(refined.predict_uncertainty(list(x.split(1))), result)
    refined.save(tmp_path / "uq")
    loaded = posthocdir.load(tmp_path / "uq", digits.model)
    for other in (refined, loaded, pickle.loads(pickle.dumps(refined))):
        np.testing.assert_array_equal(other.predict_uncertainty(x).score, result.score)
    np.testing.assert_allclose(refined.to_module()(x)["score"], result.score, rtol=1e-4)
    with pytest.raises(ValueError, match="ONNX cannot express the flow"):
        refined.export_onnx(tmp_path / "uq.onnx", x)
    with pytest.raises(ValueError, match="keeps no rows"):
        loaded.refine_with_flow()
    assert loaded.refine_with_flow(digits.train, digits.validation, steps=30).flow_gain_ > 0


def test_without_a_gain_the_flow_stays_the_identity(default, digits):
    uq = copy.copy(default)
    before = uq.predict_uncertainty(digits.test)
    with pytest.warns(UserWarning, match="stays the identity"):
        uq.refine_with_flow(steps=10, learning_rate=0.0)
    assert uq.flow_gain_ == 0
    np.testing.assert_array_equal(uq.predict_uncertainty(digits.test).score, before.score)


@pytest.fixture
def unguarded(monkeypatch):
    """Any flow that gains likelihood is kept, so that a test cannot pass on the identity."""
    monkeypatch.setattr("posthocdir.flow.head.NLL_SLACK", math.inf)


@pytest.mark.filterwarnings("ignore:The model looks")
def test_a_flow_that_would_spoil_the_held_out_nll_is_passed_over(unguarded, monkeypatch):
    class Runner:
        """Its samples favour the class after the model's choice."""

        def sample_logits(self, x):
            return TwoModes(model).sample_logits(x)[:, ::2]

    data = blobs(120)
    model = trained(mlp(8, 3), *data, steps=20)
    uq = DirichletDistiller(student=HeadStudent(epochs=3), support=False, random_state=0)
    uq.fit(model, data, validation=(held := blobs(90)))
    plain = log_loss(held[1], uq.predict_proba(held[0]))
    options = {"teacher": Runner(), "n_couplings": 2, "steps": 6, "learning_rate": 0.03}
    free = uq.refine_with_flow(**options).flow_gain_
    monkeypatch.setattr("posthocdir.flow.head.NLL_SLACK", 0.01)
    assert 0 < uq.refine_with_flow(**options).flow_gain_ < free  # part of the way
    assert log_loss(held[1], uq.predict_proba(held[0])) <= plain + 0.01
    monkeypatch.setattr("posthocdir.flow.head.RETREATS", 0)
    with pytest.warns(UserWarning, match="stays the identity"):
        assert uq.refine_with_flow(**options).flow_gain_ == 0


@pytest.mark.filterwarnings("ignore:The model looks")
@pytest.mark.parametrize("student", [HeadStudent(epochs=5), NetworkStudent(epochs=1)])
@pytest.mark.parametrize("classes", [2, 150])
def test_few_and_many_classes_with_either_student(classes, student, unguarded):
    data, test = blobs(600, classes, 24), blobs(300, classes, 24)[0]
    uq = DirichletDistiller(student=student, random_state=0)
    uq.fit(trained(mlp(24, classes), *data, steps=200), data, validation=blobs(150, classes, 24))
    result = uq.refine_with_flow(n_couplings=2, steps=8 if classes > 2 else 60).predict_uncertainty(test)
    assert uq.flow_gain_ > 0 and not np.array_equal(result.epistemic, result.score)
    assert np.isfinite(result.epistemic).all() and result.is_ood.mean() < 0.15
    assert uq.score_ood(test, 3 * torch.randn(200, 24)).auroc > 0.95


@pytest.mark.filterwarnings("ignore:The model looks")
def test_a_flow_on_150_classes_gains_likelihood_and_keeps_the_labels():
    data, test = blobs(1500, 150, 24, spread=4), blobs(300, 150, 24, spread=4)[0]
    uq = DirichletDistiller(student=HeadStudent(epochs=5), support=False, random_state=0)
    uq.fit(trained(mlp(24, 150), *data, steps=100), data, validation=blobs(300, 150, 24, spread=4))
    before, after = uq.predict_uncertainty(test), uq.refine_with_flow(steps=16).predict_uncertainty(test)
    assert (
        uq.flow_gain_ > 1
        and np.isfinite(after.epistemic).all()
        and not np.array_equal(before.epistemic, after.epistemic)
    )
    np.testing.assert_array_equal(before.label, after.label)


@pytest.mark.parametrize("method", [methods.BeliefMatching, methods.Evidential, methods.PriorNet, methods.PostNet])
def test_dirichlet_methods_are_refined_given_a_teacher(digits, method):
    uq = digits.fit(method(epochs=1, head_steps=50, random_state=0))
    before = uq.predict_uncertainty(digits.test)
    with pytest.raises(ValueError, match="Pass teacher="):
        uq.refine_with_flow()
    after = uq.refine_with_flow(digits.train, teacher=Laplace(), n_couplings=2, steps=16).predict_uncertainty(
        digits.test
    )
    assert uq.flow_gain_ > 0 and not np.allclose(before.epistemic, after.epistemic, rtol=1e-3)
    np.testing.assert_array_equal(before.label, after.label)
    assert_same(uq.predict_uncertainty(digits.test, refined=False), before)
