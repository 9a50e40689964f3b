"""The report as a page."""

import copy
import html
import os
import shutil
import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from playwright.sync_api import sync_playwright
from problems import unavailable
from torch import nn

import posthocdir
from posthocdir.evaluation import CORRUPTIONS, Shift
from posthocdir.methods import Softmax

NAMES = ["<script>alert(1)</script>", r"$\oops{$", "猫", "قطة", "{{ 7 * 7 }}", '"><img src=x>', "x" * 500]


@pytest.fixture(scope="module")
def images(digits):
    """An estimator of 8 × 8 images with awkward class names, its test rows, and unfamiliar ones."""
    train, validation, test = [(x.view(-1, 1, 8, 8), y) for x, y in (digits.train, digits.validation, digits.test)]
    estimator = posthocdir.Laplace(classes=NAMES, n_samples=8, random_state=0)
    estimator.fit(nn.Sequential(nn.Flatten(), digits.model), train, validation=validation)
    return estimator, test, digits.unseen.view(-1, 1, 8, 8)


@pytest.fixture(scope="module")
def report(images):
    teacher, test, unseen = images
    student = copy.copy(teacher).conformalize(test).calibrate_abstention(test, coverage=0.9)
    student.teacher_ = teacher
    shifts = [*CORRUPTIONS[:4], Shift(NAMES[5], lambda x, s: x * s, [0.5], unit=NAMES[2])]
    options = {"domains": {NAMES[4]: test}, "title": NAMES[0], "shift_rows": 40, "n_resamples": 20}
    options["by"] = np.array(NAMES)[test[1] % 2 * 5]
    return posthocdir.compare({NAMES[1]: student}, test, {NAMES[0]: unseen, NAMES[6]: unseen}, shifts, **options)


@pytest.mark.filterwarnings("error")
def test_drawing_the_page_warns_of_nothing_and_leaves_matplotlib_as_it_was(report):
    settings, figures = dict(matplotlib.rcParams), pyplot.get_fignums()
    page = report.to_html()
    assert (dict(matplotlib.rcParams), pyplot.get_fignums()) == (settings, figures)
    assert "<script" not in page and "Mean of 4 corruptions" in page
    assert html.unescape(report._repr_html_().split('srcdoc="')[1].removesuffix('"></iframe>')) == page


def test_a_browser_opens_it_offline_with_no_error(report, images, tmp_path):
    if (chromium := shutil.which("chromium")) is None:
        unavailable("chromium is not installed")
    estimator, test, unseen = images
    monitor = estimator.monitor(window=200)
    monitor.observe(*test)
    assert monitor.observe(unseen).drifted
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, chromium_sandbox=not is_root)
        documents = {"report.html": report, "monitor.html": monitor.report(NAMES[0])}
        ours, watched = (opened(browser, each.save(tmp_path / name).as_uri()) for name, each in documents.items())
        browser.close()
    assert ours == (16 + 16 + 3 * 15, 9)  # the plots, the thumbnails, and three sets' nearest rows
    assert watched == (6 + 7, 3)  # with each class's probability


def opened(browser, address):
    """Check a page, and count its images and sections."""
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog", "requestfailed"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.goto(address)
    text, widths = page.inner_text("body"), page.evaluate("[...document.images].map(image => image.naturalWidth)")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not complaints and [url for url in requests if not url.startswith("data:")] == [address]
    assert page.title() == NAMES[0] and all(name in text for name in NAMES[:6]) and min(widths) > 0
    return len(widths), page.locator("h2").count()


def test_the_most_unfamiliar_images_stand_beside_their_neighbours(images):
    estimator, (x, y), unseen = images
    worst = unseen[estimator.predict_uncertainty(unseen).score.argsort()[::-1][:3].copy()]
    for pool, options in ((x, {}), (x[:60], {"neighbours": (x[:60], y[:60])})):
        shown = estimator.report((x, y), {"new": unseen}, n_resamples=0, **options)._shown["likenesses"]
        for (_, strip), image, rows in zip(shown[3:], worst, estimator.neighbours(worst, pool, 4).indices, strict=True):
            pictures, captions = zip(*strip, strict=True)
            np.testing.assert_allclose(np.array(pictures)[..., 0] / 255, torch.cat([image, pool[rows, 0]]), atol=0.005)
            assert list(captions[1:]) == [[NAMES[k]] for k in y[rows]]
        assert options or not any((own[0] == other).all() for _, (own, *rest) in shown[:3] for other, _ in rest)


def test_the_thumbnails_are_the_most_and_least_uncertain_images(report, images):
    estimator, (x, _), _ = images
    risk = estimator.predict_uncertainty(x).risk
    for end, sign in {"least": 1, "most": -1}.items():
        shown = np.stack([image[..., 0] for image, _ in report._shown["extremes"][end]])
        np.testing.assert_allclose(shown / 255, x[(sign * risk).argsort(kind="stable")[:8], 0], atol=0.005)


def test_a_thousand_classes_give_a_small_page():
    model, x = nn.Linear(16, 1000), torch.randn(1500, 16)
    y = torch.multinomial(model(x).softmax(1), 1)[:, 0]
    report = Softmax().fit(model, x[:100], validation=x[:100]).report((x, y), n_resamples=0)
    assert len(report.to_html().encode()) < 200_000 and "25 of 1,000 classes" in report.to_html()
    assert len(report.to_dict()["estimators"]["Softmax"]["per_class"]) == 1000


def test_only_the_page_needs_the_extra(images, monkeypatch):
    estimator, test, _ = images
    for module in ("jinja2", "matplotlib"):
        monkeypatch.setitem(sys.modules, module, None)
    report = estimator.report(test, n_resamples=0)
    assert "Accuracy" in str(report) and report._repr_html_() is None
    with pytest.raises(ImportError, match="the extra 'report'"):
        report.to_html()
