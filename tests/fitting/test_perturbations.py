"""Perturbed copies of images, and the margin that rounding needs."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from posthocdir.data.batch import Batch
from posthocdir.data.rows import Rows
from posthocdir.fitting.perturbations import IMAGES, ROWS_PER_KIND, perturbed_rows
from posthocdir.fitting.threshold import TF32_TIE, TIE, tie_margin
from posthocdir.methods import Softmax
from posthocdir.runtime.generators import isolated


@pytest.fixture(scope="module")
def network():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4 * 8 * 10, 3)), torch.rand(60, 3, 10, 12)
    return Softmax(output="logits").fit(model, x[:30], validation=x[30:]).predictor_.network


def test_channels_last_images_get_the_copies_of_their_channels_first_twins(network):
    x, copies = torch.rand(40, 3, 10, 12), []
    for images in (x, x.permute(0, 2, 3, 1).contiguous()):
        with isolated(0):
            rows = perturbed_rows(Rows([Batch({"0": images})]), network, len(IMAGES) * ROWS_PER_KIND)
        copies.append(rows.groups[0].inputs["0"])
    torch.testing.assert_close(copies[1].permute(0, 3, 1, 2), copies[0])


def test_only_convolutions_in_tf32_widen_the_margin(network, default, monkeypatch):
    cuda = torch.device("cuda")
    assert tie_margin(network, cuda) == TF32_TIE
    assert tie_margin(network) == tie_margin(default.predictor_.network, cuda) == TIE
    monkeypatch.setattr(torch.backends.cudnn, "conv", SimpleNamespace(fp32_precision="ieee"))
    assert tie_margin(network, cuda) == TIE
