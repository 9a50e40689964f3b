import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve

from posthocdir import evaluation as ev

RNG = np.random.default_rng(0)
CONFIDENCE = RNG.uniform(0.4, 1, 20_000)
CORRECT = RNG.random(20_000) < CONFIDENCE**2
INSIDE, OUTSIDE = RNG.normal(size=20_000), RNG.normal(1.5, size=5_000)
NAME = r"_<b>$\oops{$ é"
PLOTS = {
    "plot_reliability": ((CONFIDENCE, CORRECT), {"label": NAME}),
    "plot_histograms": (({"test": INSIDE, NAME: OUTSIDE},), {"threshold": 1.6}),
    "plot_roc": ((INSIDE, OUTSIDE), {"label": NAME}),
    "plot_precision_recall": ((INSIDE, OUTSIDE), {"label": NAME}),
    "plot_risk_coverage": ((1 - CONFIDENCE, CORRECT), {"label": NAME}),
    "plot_shift": (([0, 1, 2, 3], [0.9, None, 0.5, 0.4]), {"unit": NAME}),
    "plot_student_teacher": ((np.exp(INSIDE[:300]), np.exp(INSIDE[:300] + OUTSIDE[:300] / 2)), {"measure": NAME}),
    "plot_per_class": ((np.arange(20_000) % 3, CONFIDENCE, CORRECT, ["a", "b", NAME]), {}),
    "plot_thumbnails": ((RNG.random((3, 1, 8, 8)), ["a", NAME, "c"]), {}),
    "plot_simplex": (
        ([8, 3, 1.5], RNG.dirichlet([8, 3, 1.5], 200), RNG.dirichlet([8, 3, 1.5], 20)),
        {"class_names": ["a", "b", NAME]},
    ),
}


def drawn(name):
    arguments, options = PLOTS[name]
    return getattr(ev, name)(*arguments, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in ev.__all__ if name.startswith("plot_")])
def test_a_plot_draws_on_its_axes_and_keeps_names_as_text(name):
    settings, figures = dict(matplotlib.rcParams), pyplot.get_fignums()
    (arguments, options), ax, svg = PLOTS[name], Figure().add_subplot(), io.StringIO()
    assert getattr(ev, name)(*arguments, **options, ax=ax) is ax
    assert drawn(name).figure is not ax.figure
    assert (dict(matplotlib.rcParams), pyplot.get_fignums()) == (settings, figures)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg, format="svg")
    assert r"_&lt;b&gt;$\oops{$ é</text>" in svg.getvalue()


def test_the_reliability_diagram_is_scikit_learns():
    accuracy, confidence = calibration_curve(CORRECT, CONFIDENCE, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(drawn("plot_reliability").lines[0].get_data(), [confidence, accuracy])


@pytest.mark.parametrize(
    ("name", "area"),
    [
        ("plot_roc", ev.ood_score(INSIDE, OUTSIDE).auroc),
        ("plot_precision_recall", ev.ood_score(INSIDE, OUTSIDE).aupr),
        ("plot_risk_coverage", ev.aurc(1 - CONFIDENCE, CORRECT)),
    ],
)
def test_thinned_curves_keep_their_area(name, area):
    x, y = drawn(name).lines[-1].get_data()
    assert len(x) <= 120 and abs(np.diff(x) @ (y[1:] + y[:-1]) / 2) == pytest.approx(area, abs=0.003)


@pytest.mark.parametrize(
    ("scores", "scale"),
    [(INSIDE, "linear"), (np.exp(3 * INSIDE), "log"), (np.zeros(5), "linear"), (np.r_[np.zeros(50), 1, 2], "log")],
)
def test_histograms_hold_every_row(scores, scale):
    ax = ev.plot_histograms({"test": scores})
    assert ax.get_xscale() == scale and ax.patches[0].get_data().values.sum() == pytest.approx(1)


def test_the_darkest_shade_of_the_simplex_is_around_the_mode():
    ax, corners = ev.plot_simplex([21, 6, 11], teacher_samples=np.eye(3)), np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
    shades, samples = ax.collections
    assert shades.get_paths()[-1].contains_point(np.array([20, 5, 10]) / 35 @ corners)
    assert not shades.get_paths()[-1].contains_point(corners.mean(0))
    np.testing.assert_allclose(samples.get_offsets(), corners)


@pytest.mark.parametrize("alpha", [[0.01, 0.01, 0.01], [1, 1, 1], [1e9, 0.1, 0.1]])
def test_the_simplex_takes_extreme_concentrations(alpha):
    assert len(ev.plot_simplex(alpha).collections[0].get_paths()[-1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ev.plot_simplex(), "nothing to draw"),
        (lambda: ev.plot_simplex([1, 2, 3, 4]), "three corners"),
        (lambda: ev.plot_simplex([1, 2, 0]), "not positive"),
        (lambda: ev.plot_simplex(teacher_samples=[[3, -1, 2]]), "softmax"),
        (lambda: ev.plot_thumbnails(np.zeros((65, 8, 8))), "at most 64"),
        (lambda: ev.plot_reliability([80, 90], [True, False]), r"probs.max\(1\)"),
        (lambda: ev.plot_shift([0, 1], [0.5]), "one each"),
    ],
)
def test_bad_plots_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
