"""What the default's probabilities and its `epistemic` mean."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import blobs, mlp, trained
from sklearn.metrics import log_loss
from torch import nn

from posthocdir import DirichletDistiller, HeadStudent, Laplace
from posthocdir.dirichlet import epistemic_uncertainty
from posthocdir.evaluation import make_shift
from posthocdir.methods import Softmax
from posthocdir.ood.constants import PRIOR
from posthocdir.students.evidence import ambiguity, plain_doubt


def test_epistemic_shrinks_with_data_and_has_the_teachers_median():
    medians = []
    for rows in (200, 8000):
        train, validation, (x, _) = (blobs(count, 3, 4, spread=1.5) for count in (rows, 500, 2000))
        model = trained(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), *train, rate=1e-2)
        uq = DirichletDistiller(random_state=0).fit(model, train, validation=validation)
        ours, theirs = (estimator.predict_uncertainty(x).epistemic for estimator in (uq, uq.teacher_))
        medians.append(np.median(ours))
    assert medians[0] > 4 * medians[1] and medians[1] == pytest.approx(np.median(theirs), rel=0.25)


@given(st.integers(0, 2**31), st.integers(2, 200), st.floats(1, 14), st.floats(0, 20))
def test_the_short_formula_for_mutual_information(seed, classes, log_evidence, sharpness):
    probs = (sharpness * torch.randn(8, classes, generator=torch.Generator().manual_seed(seed)).double()).softmax(1)
    evidence = torch.full((8, 1), log_evidence).double().exp()
    short = ambiguity(evidence, probs, plain_doubt(classes)) * plain_doubt(classes) / (evidence + PRIOR)
    torch.testing.assert_close(
        short[:, 0], epistemic_uncertainty(evidence * probs + PRIOR / classes), rtol=0.25, atol=0
    )


def test_a_shift_that_fit_never_saw_is_softened_and_clean_rows_are_not(digits, default):
    (x, y), scaled = digits.test, digits.fit(Softmax(temperature="fit"))
    speckled = make_shift("impulse_noise")(x.view(-1, 1, 8, 8), severity=5, random_state=0).flatten(1)
    clean, shifted = ([log_loss(y, uq.predict_proba(rows)) for uq in (default, scaled)] for rows in (x, speckled))
    assert clean[0] < clean[1] + 0.01 and shifted[0] < shifted[1] - 0.02
    np.testing.assert_array_equal(default.predict_proba(speckled).argmax(1), scaled.predict(speckled))


def test_a_teacher_that_is_too_wide_gets_a_narrower_prior():
    train, validation, (x, y) = (blobs(rows, 40, 32, spread=3) for rows in (240, 400, 1000))
    model = trained(mlp(32, 40), *train, steps=200)
    student = HeadStudent(epochs=5)
    uq = DirichletDistiller(Laplace(), student=student, random_state=0).fit(model, train, validation=validation)
    wide = Laplace(random_state=0).fit(model, train, validation=validation)
    assert uq.teacher.prior_precision is None and uq.teacher_.prior_precision_ > 2 * wide.prior_precision_
    own = log_loss(y, model(x).detach().softmax(1))
    assert log_loss(y, uq.teacher_.predict_proba(x)) < own + 0.05 < log_loss(y, wide.predict_proba(x))
    with pytest.raises(ValueError, match="prior_precision"):
        Laplace(weights="all", prior_precision="validation").fit(model, train)


def test_explain_names_the_layer(digits):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 7))
    uq = DirichletDistiller(student=HeadStudent(epochs=3), random_state=0)
    why = uq.fit(trained(model, *digits.train), digits.train, validation=digits.validation).explain(torch.rand(50, 64))
    assert set(why.main_cause) <= set(why.parts) and why.parts["layers:1"].mean() > 1
    np.testing.assert_array_equal(why.parts["layers"], why.parts["layers:1"])


def test_fit_runs_each_training_row_once(digits, brief):
    rows, model = [], nn.Sequential(*digits.model)
    model.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    DirichletDistiller().fit(model, tuple(torch.cat(4 * [part]) for part in digits.train), validation=digits.validation)
    assert sum(rows) < 4 * len(digits.train[1]) + len(digits.validation[1]) + 512 + 100  # copies, and probes


def test_rows_with_far_larger_logits_than_any_in_training_are_unfamiliar(digits, default):
    assert default.score_ood(digits.test, 3 * digits.test[0]).auroc > 0.95
