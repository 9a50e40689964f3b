"""A newcomer's teachers and student, with no base class, and the calibrate step on its own."""

import copy
import pickle

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, trained
from sklearn.frozen import FrozenEstimator
from torch import nn
from torch.distributions import Dirichlet

import posthocdir
from posthocdir import DirichletDistiller, HeadStudent, Student, Teacher
from posthocdir.data.rows import Rows
from posthocdir.fitting.context import HeldOut
from posthocdir.inference import calibration
from posthocdir.inference.reading import read_batches
from posthocdir.methods import DDU, Softmax


class KnownEvidence:
    """Samples of a Dirichlet around the model's softmax, whose log evidence is linear in the input."""

    def __init__(self, model):
        self.model = model

    def alpha(self, x):
        return (7 + 0.5 * x[:, :1] - 0.3 * x[:, 1:2]).exp() * self.model(x).detach().softmax(1) + 0.1

    def sample_logits(self, x):
        return Dirichlet(self.alpha(x)).sample((100,)).log().transpose(0, 1)


class Bootstrap:
    """Copies of the model, each fitted to its own resample of the rows."""

    def fit_teacher(self, model, batches):
        self.x, y = map(torch.cat, zip(*batches, strict=True))
        self.members = [model, *(copy.deepcopy(model) for _ in range(7))]
        for member in self.members:
            rows, optimiser = torch.randint(len(y), y.shape), torch.optim.Adam(member.parameters(), 0.05)
            for _ in range(40):
                optimiser.zero_grad()
                nn.functional.cross_entropy(member(self.x[rows]), y[rows]).backward()
                optimiser.step()
        return self

    def sample_logits(self, x):
        return torch.stack([member(x) for member in self.members], 1)


class LinearEvidence(nn.Linear):
    def forward(self, seen):
        return super().forward(seen.features)


class LeastSquares:
    def distil(self, lessons):
        x, target = map(torch.cat, zip(*((lesson.features, lesson.log_evidence) for lesson in lessons), strict=True))
        solution = torch.linalg.lstsq(nn.functional.pad(x, (0, 1), value=1.0), target).solution
        head = LinearEvidence(x.shape[1], 1)
        head.load_state_dict({"weight": solution[:-1].T, "bias": solution[-1]})
        return head


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return trained(nn.Linear(8, 3), *blobs(2000, spread=0.7), steps=100, rate=0.02)


def fit(model, teacher, student=None, rows=600, **settings):
    settings = {"student": student or LeastSquares(), "support": False, "random_state": 0, **settings}
    return DirichletDistiller(teacher, **settings).fit(model, blobs(rows, spread=0.7), validation=blobs(90)[0])


def test_the_protocols_are_met_without_a_base_class(model):
    assert isinstance(KnownEvidence(model), Teacher) and isinstance(Bootstrap(), Teacher)
    assert isinstance(LeastSquares(), Student) and isinstance(HeadStudent(), Student)
    assert not isinstance(model, Teacher) and not isinstance(Bootstrap(), Student)


def test_a_newcomers_student_recovers_the_evidence_of_a_newcomers_teacher(model):
    teacher, x = KnownEvidence(model), blobs(200, spread=0.7)[0]
    uq = fit(model, teacher)
    result = uq.predict_uncertainty(x)
    assert uq.teacher_ is teacher
    assert np.abs(np.log(result.alpha / teacher.alpha(x).numpy())).mean() < 0.05
    np.testing.assert_allclose(uq.to_module()(x)["epistemic"], result.epistemic, rtol=1e-4)
    assert_same(pickle.loads(pickle.dumps(uq)).predict_uncertainty(x), result, 0, 0)


def test_a_newcomers_student_gets_the_discount(digits):
    plain, discounted = (
        digits.fit(DirichletDistiller(student=Returns(Gives(lambda z: 5 + 0 * z[:, :1])), support=support))
        for support in (False, True)
    )
    before, after = (uq.score_ood(digits.test, digits.unseen, "precision").auroc for uq in (plain, discounted))
    assert after > 0.9 > before


def test_a_teacher_that_learns_grows_surer_with_more_rows_and_changes_nothing_of_the_users(model):
    teacher, weights, x = Bootstrap(), copy.deepcopy(model.state_dict()), blobs(200, spread=0.7)[0]
    few, many = (fit(model, teacher, rows=rows) for rows in (300, 9000))
    assert np.median(few.predict_uncertainty(x).epistemic) > 5 * np.median(many.predict_uncertainty(x).epistemic)
    assert len(many.teacher_.x) == 9000  # more than the sample that other teachers get
    assert not vars(teacher)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert fit(model, FrozenEstimator(few.teacher_)).teacher_ is few.teacher_


def test_a_newcomers_draws_follow_the_seed_and_leave_the_global_generator(model):
    class Untrained:
        def distil(self, lessons):
            return LinearEvidence(8, 1)

    data, results = blobs(60), []
    for outside, seed in [(1, 0), (2, 0), (1, 1)]:
        state = torch.manual_seed(outside).get_state()
        uq = DirichletDistiller(Bootstrap(), student=Untrained(), support=False, random_state=seed)
        uq.fit(model, data, validation=data[0])
        assert torch.equal(torch.get_rng_state(), state)
        results.append((uq.predict_uncertainty(data[0]).alpha, uq.teacher_.sample_logits(data[0]).detach()))
    for first, same, other in zip(*results, strict=True):
        assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_a_teacher_that_forgets_to_return_itself_is_told_so(model):
    class Forgetful(Bootstrap):
        def fit_teacher(self, model, batches):
            self.members = [model, model]

    with pytest.raises(TypeError, match="fit_teacher returned None. Return self"):
        fit(model, Forgetful())


class Gives(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, seen):
        return self.function(seen.logits)


class Returns:
    def __init__(self, value):
        self.value = value

    def distil(self, lessons):
        return self.value


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (None, TypeError, "Returns.distil returned a NoneType. Return a torch.nn.Module"),
        (lambda seen: seen.logits[:, :1], TypeError, "returned a function"),
        (Gives(lambda z: z[:, 0]), ValueError, r"Returns.distil gave .*\(90,\).*shaped \(rows, 1\)"),
        (Gives(lambda z: z), ValueError, r"gave .*\(90, 3\)"),
        (Gives(lambda z: z[:1, :1]), ValueError, r"gave .*\(1, 1\)"),
        (Gives(lambda z: z[:, :1].double()), ValueError, "gave .*float64.*float32"),
        (Gives(lambda z: z[:, :1].numpy()), ValueError, "gave ndarray"),
        (Gives(lambda z: z[:, :1].log()), ValueError, "NaN or infinity"),
    ],
)
def test_a_student_that_returns_the_wrong_thing_is_told_so(model, value, error, message):
    with pytest.raises(error, match=message):
        fit(model, KnownEvidence(model), Returns(value), rows=30)


def test_a_students_settings_are_checked_before_the_data_is_read(model):
    class Fussy(LeastSquares):
        def check_settings(self):
            raise ValueError("ridge is negative")

    stream = iter([blobs(30)])
    with pytest.raises(ValueError, match="ridge is negative"):
        DirichletDistiller(student=Fussy()).fit(model, stream)
    assert len(list(stream)) == 1


def test_a_file_leaves_a_newcomers_teacher_out_and_refuses_their_student(model, tmp_path):
    uq, x = fit(model, KnownEvidence(model), HeadStudent(epochs=2), rows=60), blobs(30)[0]
    uq.save(tmp_path / "uq")
    assert_same(posthocdir.load(tmp_path / "uq", model).predict_uncertainty(x), uq.predict_uncertainty(x), 0, 0)
    with pytest.raises((TypeError, ValueError), match="LinearEvidence"):
        fit(model, KnownEvidence(model), rows=60).save(tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    "estimator",
    [DirichletDistiller(student=HeadStudent(epochs=3)), DDU(), Softmax(temperature="fit")],
    ids=lambda estimator: type(estimator).__name__,
)
def test_the_calibrate_step_runs_alone_on_a_loaded_estimator(estimator, model, tmp_path):
    sharp = copy.deepcopy(model)
    sharp.weight.data *= 3
    data, validation, (x, y) = (blobs(300, spread=0.7) for _ in range(3))
    estimator.set_params(random_state=0).fit(sharp, data, validation=validation).save(tmp_path / "uq")
    loaded = posthocdir.load(tmp_path / "uq", sharp)

    def calibrated(predictor, rows, rate):
        held_out = HeldOut(predictor.network, Rows(read_batches(loaded, rows, labels=True)), validated=True)
        return calibration.calibrated(predictor, held_out, rate)

    # Other rows and another rate come first, so that a step which did nothing could not pass
    fitted, moved = estimator.predictor_, calibrated(loaded.predictor_, (2 * x, y), 0.3)
    assert moved.threshold != pytest.approx(fitted.threshold, rel=0.01)
    assert moved.method.head.temperature != pytest.approx(fitted.method.head.temperature, rel=0.01)
    again = calibrated(moved, validation, 0.05)
    assert again.threshold == pytest.approx(fitted.threshold, rel=1e-5)
    assert again.method.head.temperature == pytest.approx(fitted.method.head.temperature, rel=1e-5)
    assert_same(again.answer(read_batches(loaded, x)), estimator.predict_uncertainty(x))
    assert_same(loaded.predict_uncertainty(x), estimator.predict_uncertainty(x), 0, 0)
