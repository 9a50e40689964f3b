"""Rows, padding, options and grids, found by what the model does. Each form must answer as its plain twin does."""

import copy

import numpy as np
import pytest
import torch
from problems import assert_same, blobs, fit, mlp, trained
from task_problems import problem, scenes, sentences
from torch import nn
from torch.nn import functional as F

import posthocdir
from posthocdir.methods import Mahalanobis, Softmax

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The model (looks|gets)")


class Around(nn.Module):
    def __init__(self, net, run):
        super().__init__()
        self.net, self.run = net, run

    def forward(self, x):
        return self.run(self.net, x)


def clips(rows):
    x, y = blobs(rows, spread=1.0)
    return x[:, None] + 0.3 * torch.randn(rows, 4, 8), y


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return trained(mlp(8, 3, 16), *blobs(600, spread=1.0), steps=100)


FRAMES = {
    "folded": lambda net, x: net(x.reshape(-1, 8)).view(len(x), 4, 3).mean(1),
    "frames first": lambda net, x: net(x.transpose(0, 1).reshape(-1, 8)).view(4, len(x), 3).mean(0),
    "a call for each frame": lambda net, x: sum(net(x[:, i]) for i in range(4)) / 4,
    "a call for each row": lambda net, x: torch.stack([net(row).mean(0) for row in x]),
}


@pytest.mark.parametrize("form", FRAMES)
def test_each_row_gets_the_mean_of_its_own_frames(net, form):
    x = clips(9)[0]
    seen = fit(Around(net, FRAMES[form]), clips(90), clips(30)).predictor_.network({"0": x})
    torch.testing.assert_close(seen.features, net[:4](x).mean(1))
    torch.testing.assert_close(seen.layers[-1], net[:2](x).mean(1))


def test_features_are_found_behind_several_small_heads_and_arithmetic(net):
    heads = nn.ModuleList([net[:4], *(nn.Linear(16, 1) for _ in range(3))])

    def run(heads, x):
        features = heads[0](x)
        return torch.cat([head(features) for head in heads[1:]], 1).cumsum(1).tanh() * 4

    x = blobs(60)[0]
    seen = Mahalanobis().fit(Around(heads, run), x, validation=x + 0.5).predictor_.network({"0": x})
    torch.testing.assert_close(seen.features[:, :16], net[:4](x))


class Pooled(nn.Module):
    """Frames at half the input's rate, of which only the real ones are pooled."""

    def __init__(self, by_length):
        super().__init__()
        self.front, self.by_length = nn.Sequential(nn.Conv1d(2, 8, 2, 2), nn.Tanh()), by_length
        self.back, self.head = nn.Sequential(nn.Conv1d(8, 8, 1), nn.ReLU()), nn.Linear(8, 3)

    def forward(self, x, extent):
        frames, count = self.back(self.front(x)), (extent if self.by_length else extent.sum(1)) // 2
        real = torch.arange(frames.shape[2]) < count[:, None, None]
        return 5 * self.head((frames * real).sum(2) / count[:, None])


@pytest.mark.parametrize("full", [True, False], ids=["full rows", "padded rows"])
@pytest.mark.parametrize("by_length", [True, False], ids=["lengths", "mask"])
def test_what_leaves_the_logits_alone_leaves_the_score_alone(by_length, full):
    def batch(x, lengths):
        return {"x": x, "extent": lengths if by_length else (torch.arange(x.shape[2]) < lengths[:, None]).long()}

    def rows(count, full):
        lengths = torch.full((count,), 24) if full else torch.randint(8, 25, (count,))
        return torch.randn(count, 2, 24) * (torch.arange(24) < lengths[:, None, None]), lengths

    uq = fit(Pooled(by_length).eval(), batch(*rows(100, full)), batch(*rows(40, full)), output="logits")
    x, lengths = rows(10, False)
    assert_same(*(uq.predict_uncertainty(batch(F.pad(x, (0, more)), lengths)) for more in (0, 40)), rtol=1e-2)


@pytest.mark.parametrize("fill", [-torch.inf, -1e4, torch.finfo(torch.float32).min])
def test_a_masked_class_gets_nothing_and_the_rates_hold(fill):
    def questions(rows):
        x, y = blobs(rows, 5, spread=1.0)
        absent = (torch.rand(rows, 1) < 0.5) & (torch.rand(rows, 5) < 0.4) & ~F.one_hot(y).bool()
        return torch.cat([x, absent.float()], 1), y

    plain = trained(mlp(8, 5, 16), *blobs(600, 5, spread=1.0), steps=100)
    model = Around(plain, lambda net, x: net(x[:, :8]).masked_fill(x[:, 8:] > 0.5, fill))
    (x, y), uq = questions(2000), fit(model, questions(600), questions(600)).conformalize(questions(600))
    result, absent = uq.predict_uncertainty(x), x[:, 8:].numpy() > 0
    assert not result.probs[absent].any() and not result.in_set[absent].any()
    np.testing.assert_allclose(result.probs.sum(1), 1, atol=1e-5)
    assert all(result.is_ood[rows].mean() < 0.1 for rows in (absent.any(1), ~absent.any(1)))
    assert -np.log(result.probs[np.arange(2000), y]).mean() < F.cross_entropy(model(x), y) + 0.02


def tiled(net, x):
    return torch.cat([torch.cat([net(tile) for tile in strip.split(8, 3)], 3) for strip in x.split(8, 2)], 2)


def supervised(net, x):
    return [F.avg_pool2d(logits := net(x), 4), F.avg_pool2d(logits, 2), logits]


@pytest.mark.parametrize("run", [tiled, supervised])
def test_a_segmenter_is_read_on_its_finest_grid_and_through_windows(run):
    net = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 6, 1), nn.ReLU(), nn.Conv2d(6, 3, 1))
    train, validation, x = (scenes(rows, (16, 16))[0] for rows in (30, 30, 4))
    uq = fit(Around(net, run).eval(), train, validation, task="pixels")
    np.testing.assert_array_equal(uq.predict(x), net(x).argmax(1))
    features = uq.predictor_.network({"0": x}).features
    gaps = torch.cdist(features.flatten(2).mT, net[:4](x).flatten(2).mT, compute_mode="donot_use_mm_for_euclid_dist")
    assert features.shape[1] == 6 and gaps.amin(2).max() < 0.2 * gaps.mean()


def test_a_side_head_is_no_inner_layer():
    net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Conv2d(3, 6, 1), nn.ReLU(), nn.Conv2d(6, 3, 1))
    parts = nn.ModuleList([net, nn.Conv2d(6, 3, 1)])
    model = Around(parts, lambda parts, x: [parts[1](F.avg_pool2d(parts[0][:4](x), 2)), parts[0](x)]).eval()
    train, validation, x = (scenes(rows, (16, 16))[0] for rows in (30, 30, 4))
    uq, plain = (fit(network, train, validation, task="pixels") for network in (model, net))
    assert uq.model_info_.support_layers == ("net.0.1",)  # it is as wide as the classes too, but feeds the output
    assert_same(uq.predict_uncertainty(x), plain.predict_uncertainty(x))


class SplitTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.net = nn.Embedding(7, 2), mlp(5, 2, 16)

    def forward(self, numbers, codes, unused=None):
        return self.net(torch.cat([numbers, self.embed(codes).flatten(1)], 1))


@pytest.mark.parametrize("split", [False, True])
def test_an_unseen_code_is_flagged_in_a_table_whole_or_split(split, tmp_path):
    table = torch.cat([torch.randn(1200, 3), torch.randint(1, 6, (1200, 1))], 1)
    model = SplitTable() if split else Around(SplitTable(), lambda net, x: net(x[:, :3], x[:, 3:].long()))

    def form(x):
        return {"codes": x[:, 3:].long(), "numbers": x[:, :3]} if split else x

    uq, new = fit(model.eval(), form(table[:500]), form(table[500:900])), table[900:].clone()
    assert uq.model_info_.support_layers[0] == "<input>" and uq.predict_uncertainty(form(new)).is_ood.mean() < 0.09
    for code in (0, 6):
        new[:, 3] = code
        assert (result := uq.predict_uncertainty(form(new))).is_ood.mean() > 0.9
    uq.save(tmp_path / "uq")
    assert_same(posthocdir.load(tmp_path / "uq", model).predict_uncertainty(form(new)), result)
    np.testing.assert_allclose(uq.to_module()(form(new))["score"], result.score, rtol=1e-3)
    if split:  # an input that the model can do without is no part of the table
        optional = fit(
            model, form(table[:500]) | {"unused": table[:500]}, form(table[500:900]) | {"unused": table[:400]}
        )
        assert len(optional.predict(form(new))) == len(new)


def test_coverage_holds_on_the_grid_of_the_users_masks():
    coarse = Around(problem("pixels").model, lambda net, x: F.avg_pool2d(net(x), 4))
    uq = Softmax(task="pixels").fit(coarse, validation=scenes(40)).conformalize(scenes(200), 0.95)
    x, y = scenes(200)
    sets = torch.tensor(uq.predict_set(x)).repeat_interleave(4, 1).repeat_interleave(4, 2)
    assert 0.94 < sets.gather(3, y.clamp_min(0)[..., None])[y >= 0].float().mean() < 0.965


def test_overlapping_regions_and_a_map_without_channels_get_a_beta_each():
    net, x = problem("pixels").model, scenes(60)[0]
    regions = Around(net, lambda net, x: (logits := net(x))[:, 1:] - logits[:, :1])
    masks = (regions(x + 0.1 * torch.randn(x.shape)) > 0).float()
    result = fit(regions, (x[:30], masks[:30]), (x[30:], masks[30:]), task="pixels").predict_uncertainty(x[:3])
    assert result.alpha.shape == (3, 16, 20, 2, 2) and result.label.all(-1).any()
    np.testing.assert_array_equal(result.label, (regions(x[:3]) > 0).movedim(1, -1))
    plane = Around(regions, lambda net, x: net(x)[:, 0])
    uq = fit(plane, (x[:30], masks[:30, 0]), (x[30:], masks[30:, 0]), task="pixels")
    np.testing.assert_array_equal(uq.predict(x[:3]), plane(x[:3]) > 0)


def test_emissions_beside_a_decoded_path_are_warned_of():
    class Decoding(nn.Module):
        def __init__(self):
            super().__init__()
            self.tagger = problem("tokens").model

        def forward(self, ids, mask):
            emissions = self.tagger(ids, mask)
            return emissions, (emissions + emissions.roll(1, 1) / 2).argmax(2)

    with pytest.warns(UserWarning, match="marginals"):
        Softmax(task="tokens").fit(Decoding(), validation=sentences(60))


def test_gaps_that_the_model_fills_are_taken_and_others_refused(net):
    x, y = blobs(400, spread=1.0)
    x[::7, 2] = torch.nan
    uq = fit(Around(net, lambda net, x: net(x.nan_to_num())), (x[:200], y[:200]), (x[200:], y[200:]))
    assert_same(uq.predict_uncertainty(x[:20]), uq.predict_uncertainty(x[:20].nan_to_num()))
    with pytest.raises(ValueError, match="NaN"):
        fit(net, (x, y))


def test_offloaded_weights_answer_and_load_as_plain_ones_do(net, tmp_path):
    from accelerate import dispatch_model

    places = {"0": "cpu", "1": "cpu", "2": "disk", "3": "cpu", "4": "disk"}
    model = dispatch_model(copy.deepcopy(net), places, "cpu", offload_dir=tmp_path, force_hooks=True)
    train, validation, (x, _) = (blobs(100, spread=1.0) for _ in range(3))
    fit(model, train, validation).save(tmp_path / "uq")
    assert_same(
        posthocdir.load(tmp_path / "uq", model).predict_uncertainty(x),
        fit(net, train, validation).predict_uncertainty(x),
    )


def test_a_head_may_be_called_by_keyword(net):
    x, model = blobs(60)[0], Around(net, lambda net, x: net[4](input=net[:4](x)))
    uq = Mahalanobis().fit(model, x, validation=x + 0.5)
    assert (uq.model_info_.head, uq.model_info_.linear_head) == ("net.4", True)


def test_tied_rows_leak_no_warning_of_scikit_learns(net):
    x, y = (part[:6].repeat_interleave(50, 0) for part in blobs(6, spread=1.0))
    with pytest.warns(UserWarning, match="memorised") as caught:
        fit(net, (x, y), (x, y))
    assert not any("distinct clusters" in str(warning.message) for warning in caught)
