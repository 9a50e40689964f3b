import random

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.datasets import load_sample_image

from posthocdir.evaluation import CORRUPTIONS, Shift, make_shift, normalised_range
from posthocdir.evaluation.shifts.catalogue import resolve_shifts

IMAGE_SHIFTS = ("rotation", "noise", *CORRUPTIONS)
MEAN, STD = torch.tensor([0.5, 0.4, 0.3]), torch.tensor([0.2, 0.25, 0.3])


@pytest.fixture(scope="module")
def photos():
    image = torch.tensor(load_sample_image("china.jpg")[:384, :512]).permute(2, 0, 1) / 255
    small = torch.nn.functional.avg_pool2d(image, 4)
    return small.unfold(1, 32, 32).unfold(2, 32, 32).permute(1, 2, 0, 3, 4).flatten(0, 1).contiguous()


def test_the_default_severities_are_the_papers():
    assert list(make_shift("rotation").severities) == [0, 20, 40, 60, 80, 100, 120, 140, 160, 180]
    assert list(make_shift("noise").severities) == [0, 0.05, 0.1, 0.15, 0.2, 0.25]
    assert len(CORRUPTIONS) >= 13 and {tuple(make_shift(name).severities) for name in CORRUPTIONS} == {(1, 2, 3, 4, 5)}


@pytest.mark.parametrize("name", IMAGE_SHIFTS)
def test_image_shifts_are_seeded_grow_and_stay_in_range(name, photos):
    shift, before, state = make_shift(name), photos.clone(), torch.get_rng_state()
    severities = [0, *[s for s in shift.severities if s][: 3 if name == "rotation" else 5]]
    shifted = [shift(photos, severity) for severity in severities]
    damage = [float((x - photos).square().mean()) for x in shifted]
    assert damage[0] == 0 and (np.diff(damage) > 0).all()
    assert all(x.shape == photos.shape and x.min() >= 0 and x.max() <= 1 for x in shifted)
    assert torch.equal(shift(photos, severities[-1]), shifted[-1])
    assert torch.equal(photos, before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", IMAGE_SHIFTS)
def test_image_shifts_commute_with_normalisation_and_layout(name, photos):
    def normalise(x):
        return (x - MEAN[:, None, None]) / STD[:, None, None]

    severity = make_shift(name).severities[2]
    expected = make_shift(name)(photos, severity)
    shifted = make_shift(name, value_range=normalised_range(MEAN, STD))(normalise(photos), severity)
    # rounding can change a count of photons, and every draw after it, or a JPEG coefficient
    tolerance = {"shot_noise": 0.4, "jpeg": 0.02}.get(name, 1e-4)
    assert (shifted - normalise(expected)).abs().mean() < tolerance
    stored = (255 * photos).round().byte().permute(0, 2, 3, 1).numpy()
    result = make_shift(name)(stored, severity)
    assert (result.dtype, result.shape) == (stored.dtype, stored.shape)
    assert result.mean() / 255 == pytest.approx(float(expected.mean()), abs=0.01)


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (2, 28, 28), (2, 6, 5, 9), (1, 3, 70, 50)])
def test_image_shifts_take_any_size_and_channels(shape):
    x = torch.rand(shape, dtype=torch.float64)
    for shift in map(make_shift, IMAGE_SHIFTS):
        shifted = shift(x, shift.severities[-1])
        assert (shifted.shape, shifted.dtype) == (x.shape, x.dtype)
        assert shifted.isfinite().all() and not torch.equal(shifted, x), shift.name


def test_rotation_matches_scipy_and_fills_with_black(photos):
    rotation = make_shift("rotation")
    torch.testing.assert_close(rotation(photos, 180), photos.flip(2, 3), atol=1e-4, rtol=0)
    expected = ndimage.rotate(photos.numpy(), 40, axes=(3, 2), reshape=False, order=1)
    np.testing.assert_allclose(rotation(photos, 40)[..., 8:24, 8:24], expected[..., 8:24, 8:24], atol=1e-4)
    normalised = torch.cat([photos, 0 * photos[:1]]) * 4 - 1.5
    assert (rotation.fitted(normalised)(normalised[:2], 40)[..., 0, 0] == -1.5).all()


@pytest.mark.parametrize("white", [1, 255])
def test_noise_has_the_stated_variance_on_the_unit_scale(white):
    grey = torch.full((50, 3, 32, 32), 0.5 * white)
    noise = make_shift("noise")
    assert float((noise(grey, 0.01) / white).var()) == pytest.approx(0.01, rel=0.02)
    assert not torch.equal(noise(grey, 0.01), noise(grey, 0.01, random_state=1))


def test_feature_noise_follows_each_columns_scale():
    x = torch.cat(
        [torch.randn(5000, 2) * torch.tensor([0.01, 300]), torch.randint(2, (5000, 1)), torch.ones(5000, 1)], 1
    )
    change = make_shift("feature_noise")(x, 0.25) - x
    np.testing.assert_allclose(change.std(0), [0.0025, 75, 0, 0], rtol=0.05)


def test_missing_features_take_the_median_or_the_fill():
    x = torch.randn(2001, 3).exp()
    shifted = make_shift("missing_features").fitted(x)(x[:1000], 0.3)
    lost = shifted != x[:1000]
    assert float(lost.float().mean()) == pytest.approx(0.3, abs=0.03)
    np.testing.assert_array_equal(shifted[lost], np.broadcast_to(np.median(x, 0), (1000, 3))[lost])
    assert make_shift("missing_features", fill=np.nan)(x, 1).isnan().all()


@given(st.integers(0, 1000), st.floats(0, 1), st.sampled_from(["feature_noise", "missing_features"]))
def test_table_shifts_stay_in_each_columns_range(seed, severity, name):
    x = np.random.default_rng(seed).lognormal(size=(12, 3))
    shifted = make_shift(name)(x, severity, seed)
    assert (x.min(0) <= shifted).all() and (shifted <= x.max(0)).all()


def test_a_frame_keeps_its_text_types_and_gaps():
    frame = pd.DataFrame({"town": list("abcd") * 10, "age": range(40), "pay": [np.nan, *np.linspace(0, 1, 39)]})
    before, shifted = frame.copy(), make_shift("feature_noise")(frame, 1)
    assert frame.equals(before) and shifted.dtypes.equals(frame.dtypes) and shifted.town.equals(frame.town)
    assert (shifted.age != frame.age).mean() > 0.8 and shifted.pay.isna().tolist() == frame.pay.isna().tolist()


def test_a_users_function_is_seeded_and_gets_a_copy():
    shift = Shift("mine", lambda x, s: x.add_(s * (random.random() + np.random.rand() + torch.rand(()))))
    x, states = torch.zeros(2, 2), (random.getstate(), np.random.get_state()[1].tolist())
    assert torch.equal(shift(x, 1), shift(x, 1)) and shift(x, 1).all() and not x.any()
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_shift("frost"), "is not known"),
        (lambda: make_shift("fog", [2.5]), "whole number from 0 to 5"),
        (lambda: make_shift("noise", [-1]), "from 0"),
        (lambda: make_shift("rotation", range(13)), "from 1 to 12"),
        (lambda: make_shift("rotation")(torch.rand(4, 64), 20), "For a table"),
        (lambda: make_shift("rotation")(torch.full((1, 8, 8), torch.nan), 20), "NaN"),
        (lambda: make_shift("fog", value_range=(1, 0))(torch.rand(1, 8, 8), 1), "black the lower"),
        (lambda: make_shift("fog", fill=0), "missing_features"),
        (lambda: make_shift("feature_noise", value_range=(0, 1)), "image shifts"),
        (lambda: make_shift("feature_noise")(["a", "b"], 1), "own callable"),
        (lambda: make_shift("feature_noise").fitted(torch.rand(4, 3))(torch.rand(4, 2), 1), "fitted on rows"),
    ],
)
def test_bad_shifts_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_auto_reads_the_papers_noise_levels_as_standard_deviations():
    grey = torch.full((20, 3, 32, 32), 0.5)
    _, noise = resolve_shifts("auto", grey)
    spreads = [float(noise(grey, level).std()) for level in noise.severities[:4]]
    assert noise.name == "noise" and spreads == pytest.approx([0, 0.05, 0.1, 0.15], rel=0.02)
