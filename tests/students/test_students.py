import numpy as np
import pytest
import torch
from problems import assert_same, blobs, digits_teacher, mlp, trained
from sklearn.frozen import FrozenEstimator
from torch.distributions import Dirichlet

from posthocdir import SGHMC, SGLD, DirichletDistiller, Ensemble, HeadStudent, Laplace
from posthocdir.data.rows import Rows
from posthocdir.dirichlet import epistemic_uncertainty
from posthocdir.evaluation import expected_calibration_error
from posthocdir.fitting.perturbations import perturbed_rows
from posthocdir.inference.reading import read_batches
from posthocdir.students.evidence import concentration, matching_log_evidence
from posthocdir.students.targets import lesson


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize(
    ("kind", "student"),
    [(kind, "head") for kind in (Laplace, Ensemble, SGLD, SGHMC)] + [(Laplace, "network"), (Ensemble, "network")],
)
def test_each_student_keeps_up_with_each_teacher(digits, kind, student):
    teacher = digits_teacher(kind)
    uq = digits.fit(DirichletDistiller(FrozenEstimator(teacher), student=student, support=False, random_state=0))
    x, y = digits.test
    own, taught = (estimator.score_ood(x, digits.unseen).auroc for estimator in (uq, teacher))
    assert uq.teacher_ is teacher and taught > 0.88 and own > taught - 0.02
    assert uq.score(x, y) >= (digits.model(x).argmax(1) == y).float().mean() - 0.01
    assert expected_calibration_error(uq.predict_proba(x), y) < 0.04


def test_bisection_finds_the_evidence_of_a_known_dirichlet():
    probs, log_evidence = (3 * torch.randn(50, 6)).softmax(1), 15 * torch.rand(50, 1)
    information = epistemic_uncertainty(concentration(log_evidence, probs))[:, None]
    torch.testing.assert_close(matching_log_evidence(probs, information), log_evidence, atol=0.01, rtol=0)


class KnownDirichlet:
    """A user's own teacher, whose evidence is a known function of the input."""

    def __init__(self, model):
        self.model = model

    def alpha(self, x):
        return concentration(6.5 + 0.5 * x[:, :1].clamp(-3, 3), self.model(x).softmax(1))

    def sample_logits(self, x):
        return Dirichlet(self.alpha(x).double()).sample((200,)).log().transpose(0, 1).numpy()


@pytest.mark.parametrize("loss", ["mutual_information", "likelihood", "reverse_kl"])
def test_each_loss_recovers_a_known_dirichlet(loss):
    data = blobs(1500, spread=0.5)
    model = trained(mlp(8, 3), *data, steps=20).requires_grad_(False)
    teacher, x = KnownDirichlet(model), blobs(200, spread=0.5)[0]
    uq = DirichletDistiller(teacher, student=HeadStudent(loss=loss), support=False, random_state=0).fit(model, data)
    assert np.abs(np.log(uq.predict_uncertainty(x).alpha / teacher.alpha(x).numpy())).mean() < 0.1
    fidelity = uq.fidelity(x)
    assert fidelity.bounded_rows > 0.95 and fidelity.epistemic.rank_correlation > 0.9
    for gap in (fidelity.total, fidelity.aleatoric, fidelity.epistemic):
        assert gap.bounded_error < min(gap.bound, 0.01)


def test_fidelity_says_why_it_has_no_bounds(digits):
    uq = digits.fit(DirichletDistiller(Ensemble(n_members=2, epochs=3), student=HeadStudent(epochs=3), random_state=0))
    fidelity = uq.fidelity(digits.test)
    assert fidelity.total.bound is None and "needs 28 teacher samples, not 2" in repr(fidelity)


def test_a_teacher_of_the_wrong_shape_is_refused(digits):
    class Flat:
        def sample_logits(self, x):
            return digits.model(x)

    with pytest.raises(ValueError, match=r"Expected \(rows, samples, classes\)"):
        digits.fit(DirichletDistiller(Flat()))
    with pytest.raises(TypeError, match="not a teacher"):
        digits.fit(DirichletDistiller(Laplace))


@pytest.mark.parametrize("precision", [None, 3000.0])
def test_dir_la_targets_match_monte_carlo_for_wide_and_narrow_posteriors(digits, precision):
    teacher = digits.fit(Laplace(prior_precision=precision, random_state=0))
    (batch,) = read_batches(teacher, digits.unseen[:30])
    seen, head = teacher.predictor_.network.observe([batch]), teacher.predictor_.method.head
    noise = torch.randn(30, 20_000, 7)
    noise = torch.cat([noise, -noise], 1) * head.variances(seen.features).sqrt()[:, None]
    truth = (seen.logits[:, None] + noise @ head.class_basis).log_softmax(2).mean(1)
    target = lesson(teacher, teacher.predictor_.network, batch, None, "likelihood")["target"]
    torch.testing.assert_close(target, truth, atol=0.15 if precision is None else 0.003, rtol=0)


def test_transfer_rows_reach_the_teacher_and_held_out_rows_do_not(digits):
    asked = []

    class Listener:
        def sample_logits(self, x):
            asked.extend(map(tuple, x.tolist()))
            return digits.model(x)[:, None] + torch.randn(len(x), 4, 7)

    extra = torch.rand(20, 64)
    uq = DirichletDistiller(Listener(), student=HeadStudent(perturb=False, epochs=1))
    uq.fit(digits.model, digits.train, validation=digits.validation, transfer=extra)
    assert (
        set(map(tuple, extra.tolist())) <= set(asked) <= set(map(tuple, torch.cat([extra, digits.train[0]]).tolist()))
    )


def test_perturbed_rows_differ_and_stay_in_range(default, digits):
    x = digits.train[0]
    (changed,) = perturbed_rows(Rows(read_batches(default, x)), default.predictor_.network, 500).groups
    values = changed.inputs["0"]
    assert (values >= x.amin(0)).all() and (values <= x.amax(0)).all()
    assert (torch.cdist(values, x).amin(1) > 0.05).float().mean() > 0.9


@pytest.mark.parametrize("support", [True, False])
def test_a_few_rows_get_the_answers_that_they_get_among_many(digits, support):
    uq = digits.fit(DirichletDistiller(student=HeadStudent(epochs=3), support=support, random_state=0))
    x = torch.cat([digits.test[0][:60], digits.unseen[:60], 1e4 * digits.unseen[:3], torch.zeros(1, 64)])
    few = uq.predict_uncertainty(list(x.split(4)))
    assert few.score.dtype == np.float32
    assert_same(few, uq.predict_uncertainty(x), rtol=3e-4, atol=1e-6)
