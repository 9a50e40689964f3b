"""Learning after `fit`: from outliers, from an approved source and from new validation rows."""

import copy
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from fixtures import subjects
from problems import assert_same
from safetensors.torch import load_file
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import StandardScaler
from torch import nn

import posthocdir
from posthocdir.fitting.sketch import fit_sketch
from posthocdir.inference import teaching
from posthocdir.methods import KNN, Softmax


def rows(count, **moved):
    """The model reads the first three of 24 columns. Keywords such as ``c5=2`` move a column."""
    x = torch.randn(count, 24)
    x[:, :12] *= 2
    for name, amount in moved.items():
        x[:, int(name[1:])] += amount
    return x


def blind():
    model = nn.Linear(24, 3, bias=False)
    model.weight.data = torch.eye(3, 24)
    return model


def labelled(count, temperature=1.0):
    x = rows(count)
    return x, torch.multinomial((x[:, :3] / temperature).softmax(1), 1)[:, 0]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("update") / "uq"
    Softmax(temperature="fit", random_state=0).fit(blind(), rows(100), validation=labelled(800)).save(path)
    return posthocdir.load(path, blind())


@pytest.fixture
def uq(loaded):
    return copy.copy(loaded)


def flagged(uq, x):
    return uq.predict_uncertainty(x).is_ood.mean()


def test_left_out_predictions_are_those_of_refitting():
    held, new = (torch.randint(-5, 5, (count, 3)).to(torch.int8) for count in (12, 12))
    kernel, inside, outside = teaching.fit_kernel(held, held[:0], new, torch.ones(12))
    x, y = torch.cat([held, new]).double().numpy(), np.repeat([0, 1], 12)
    peer = KernelRidge(teaching.RIDGE, kernel="rbf", gamma=1 / kernel.width)
    expected = [peer.fit(np.delete(x, i, 0), np.delete(y, i)).predict(x[[i]])[0] for i in range(24)]
    np.testing.assert_allclose(torch.cat([inside, outside]), expected, atol=1e-5)
    np.testing.assert_allclose(kernel(torch.tensor(x).float()), peer.fit(x, y).predict(x), atol=1e-5)


def test_outliers_are_learnt_at_little_cost_to_other_kinds_and_none_to_the_rate(uq):
    loaded = copy.copy(uq.update(validation=labelled(3000)))  # the more of these, the more an update may dare
    familiar, same, other = rows(6000), rows(1000, c5=8), 0.5 * rows(2000)
    assert uq.update(outliers=rows(50, c5=8)) is uq
    (before, after), (other_before, other_after) = (
        [each.score_ood(familiar, x).auroc for each in (loaded, uq)] for x in (same, other)
    )
    assert before < 0.55 and after > 0.8 and other_after > other_before - 0.01
    assert flagged(uq, familiar) == pytest.approx(0.05, abs=0.02) and flagged(uq, same) > 0.5
    np.testing.assert_array_equal(uq.predict_proba(same), loaded.predict_proba(same))


@pytest.mark.filterwarnings("ignore:These outliers did not help")
@pytest.mark.parametrize("count", [1, 10, 50])
def test_outliers_that_teach_nothing_cost_under_a_point(loaded, count):
    familiar, other = rows(4000), 0.5 * rows(2000)
    uq = copy.copy(loaded).update(outliers=rows(count).repeat(3, 1))  # copies must not vouch for each other
    assert uq.score_ood(familiar, other).auroc > loaded.score_ood(familiar, other).auroc - 0.01
    assert flagged(uq, familiar) == pytest.approx(0.05, abs=0.02)


def test_updates_add_up_across_a_restart(uq, loaded, tmp_path):
    bad = rows(40, c5=8)
    with pytest.warns(UserWarning, match="did not help"):
        uq.update(outliers=bad[:1]).save(tmp_path / "uq")
    assert_same(uq.predict_uncertainty(bad), loaded.predict_uncertainty(bad), 0, 0)
    later = posthocdir.load(tmp_path / "uq", blind()).update(outliers=bad[1:])
    x = rows(200, c5=4)
    assert_same(later.predict_uncertainty(x), copy.copy(loaded).update(outliers=bad).predict_uncertainty(x))
    later.update(validation=labelled(800))
    assert flagged(later, rows(500, c5=8)) > 0.5 and flagged(later, rows(4000)) == pytest.approx(0.05, abs=0.02)


def brighter(x):
    return x + 0.4


@pytest.fixture(scope="module")
def taught(default, digits):
    return copy.copy(default).update(familiar=brighter(digits.train[0][:300]), outliers=digits.unseen[:50])


def test_an_approved_source_is_no_longer_flagged_and_others_still_are(taught, default, digits):
    x, unseen = digits.test[0], digits.unseen[50:]
    assert flagged(default, brighter(x)) > 0.5 and flagged(taught, brighter(x)) < 0.15
    assert flagged(taught, x) < 0.09 and flagged(taught, 255 * brighter(x)) == 1
    assert taught.score_ood(x, unseen).auroc > default.score_ood(x, unseen).auroc - 0.01
    assert flagged(taught, brighter(unseen)) > 0.5
    explained, result = taught.explain(brighter(x)), taught.predict_uncertainty(brighter(x))
    np.testing.assert_allclose(np.exp(explained.parts["update"]) * result.epistemic, result.score, rtol=1e-3)
    np.testing.assert_allclose(explained.score, result.score, rtol=1e-5)
    with pytest.warns(UserWarning, match="will count as drift"):
        taught.monitor()


def test_an_update_ships_in_a_file_a_pickle_and_a_module(taught, digits, tmp_path):
    x = torch.cat([digits.test[0][:30], brighter(digits.test[0][:30]), digits.unseen[50:80], 1e20 * digits.unseen[:1]])
    result = taught.predict_uncertainty(x)
    taught.save(tmp_path / "uq")
    for other in (posthocdir.load(tmp_path / "uq", digits.model), pickle.loads(pickle.dumps(taught))):
        assert_same(other.predict_uncertainty(x), result, 0, 0)
    assert result.is_ood[-1] and taught.predict_uncertainty(x[70:71]).score == pytest.approx(result.score[70], rel=1e-3)
    np.testing.assert_allclose(taught.to_module()(x[:-1])["score"], result.score[:-1], rtol=2e-3)


def test_an_update_ships_in_onnx(uq, tmp_path):
    x = torch.cat([rows(50), rows(50, c5=8), rows(50, c6=8)])
    result = uq.update(outliers=rows(50, c5=8), familiar=rows(100, c6=8)).predict_uncertainty(x)
    uq.export_onnx(tmp_path / "uq.onnx", x[:2])
    (score,) = onnxruntime.InferenceSession(tmp_path / "uq.onnx").run(["score"], {"input": x.numpy()})
    np.testing.assert_allclose(score, result.score, rtol=2e-3, atol=1e-6)
    assert (result.score > result.total).any() and (result.score < result.total).any()


def test_a_file_holds_no_row_and_too_little_to_rebuild_one(uq, tmp_path):
    bad, good = rows(50, c5=8), rows(100, c6=8)
    uq.update(validation=(held := labelled(800)), outliers=bad, familiar=good).save(tmp_path / "uq")
    given, reference = torch.cat([held[0], bad, good]), uq.predictor_.reference
    for tensor in load_file(tmp_path / "uq").values():
        assert tensor.shape[1:] != (24,) or torch.cdist(tensor.float(), given).min() > 1
    # even told whose numbers are whose, least squares leaves much of each row unexplained
    x = held[0][uq.predict_uncertainty(held[0]).total.argsort(kind="stable")]
    kept = torch.cat([reference.sketches.float(), reference.signals, torch.ones(800, 1)], 1).double()
    rebuilt = kept @ torch.linalg.lstsq(kept, x.double()).solution
    assert 0.15 < (rebuilt - x).square().sum() / x.square().sum() < 0.5


def test_validation_sets_the_temperature_and_the_current_rate(uq):
    uq.set_params(false_alarm_rate=0.2).update(validation=labelled(3000, temperature=3))
    assert uq.temperature_ == pytest.approx(3, rel=0.12) and uq.false_alarm_rate_ == 0.2
    assert flagged(uq, rows(3000)) == pytest.approx(0.2, abs=0.03)
    temperature = uq.temperature_
    assert uq.update(validation=2 * rows(2000)).temperature_ == temperature
    assert flagged(uq, 2 * rows(3000)) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("argument", "with_outliers", "kept"),
    [
        ("outliers", False, "in_set abstains"),
        ("outliers", True, "in_set"),
        ("familiar", False, ""),
        ("validation", False, ""),
    ],
)
def test_only_the_guarantees_that_no_longer_hold_are_cleared(uq, argument, with_outliers, kept, recwarn):
    x = labelled(300)
    uq.conformalize(x).calibrate_abstention(x, coverage=0.5, outliers=rows(50, c5=8) if with_outliers else None)
    result = uq.update(**{argument: rows(50, c5=8)}).predict_uncertainty(x)
    assert [name for name in ("in_set", "abstains") if getattr(result, name) is not None] == kept.split()
    assert ["is cleared" in str(warning.message) for warning in recwarn] == [True] * (len(kept.split()) < 2)


def test_certifying_on_the_outliers_that_were_learnt_warns(uq, recwarn):
    uq.update(outliers=(bad := rows(50, c5=8)))
    uq.calibrate_abstention(rows(300), coverage=0.5, outliers=rows(3000, c5=8))
    assert not recwarn
    with pytest.warns(UserWarning, match="Keep some outliers back"):
        uq.calibrate_abstention(rows(300), coverage=0.5, outliers=bad)


def test_a_failed_update_changes_nothing(uq):
    state, x = dict(vars(uq.conformalize(labelled(100)))), rows(50)
    for arguments, message in [
        ({}, "no rows"),
        ({"outliers": x, "familiar": x}, "same rows"),
        ({"outliers": x[:0]}, "no rows"),
        ({"validation": labelled(100), "outliers": x * torch.nan}, "NaN"),
        ({"validation": labelled(100), "familiar": x[:2].repeat(20, 1)}, "2 distinct rows"),
        ({"outliers": x[:, :5]}, "fitted on rows shaped"),
    ]:
        with pytest.raises(ValueError, match=message):
            uq.update(**arguments)
    assert vars(uq) == state


def test_a_posterior_of_several_passes_learns_in_the_models_features(tmp_path):
    members = [blind(), blind()]
    members[1].weight.data *= 1.5
    posthocdir.Ensemble(members).fit(members[0], rows(50), validation=rows(800)).save(tmp_path / "uq")
    uq, x = posthocdir.load(tmp_path / "uq", [members[0], *members]), rows(500, c5=10)
    assert flagged(uq, x) < 0.1 and flagged(uq.update(outliers=rows(50, c5=10)), x) > 0.5
    np.testing.assert_allclose(uq.to_module()(x)["score"], uq.predict_uncertainty(x).score, rtol=2e-3)
    assert flagged(uq.update(validation=rows(1000)), rows(2000)) == pytest.approx(0.05, abs=0.025)


def test_a_released_file_asks_for_validation_rows():
    folder = Path(subjects.__file__).parent / "format-1"
    uq = posthocdir.load(
        folder / "default.safetensors", subjects.network("mlp", load_file(folder / "networks.safetensors"))
    )
    x = torch.randn(900, 4)
    with pytest.raises(ValueError, match="Pass validation= as well"):
        uq.update(familiar=x + 6)
    with pytest.warns(UserWarning) as caught:
        uq.update(validation=x[:300], familiar=x[:300] + 6)
    assert any("older file" in str(warning.message) for warning in caught)
    assert flagged(uq, x[300:]) < 0.1 and flagged(uq, x[300:] + 6) < 0.15


def test_a_flow_keeps_what_was_taught_and_both_heads_learn(taught, digits, recwarn):
    uq, x = copy.copy(taught).refine_with_flow(steps=1, n_couplings=1), brighter(digits.test[0])
    assert flagged(uq, x) < 0.15
    uq.set_params(false_alarm_rate=0.3).update(validation=digits.validation[0])
    assert all(0.2 < uq.predict_uncertainty(digits.test, refined).is_ood.mean() < 0.45 for refined in (True, False))


def test_a_pipeline_transforms_every_argument():
    def raw(count, **moved):
        return 1000 + 50 * rows(count, **moved).numpy()

    pipeline = posthocdir.make_pipeline(StandardScaler(), KNN(model=blind())).fit(raw(300), validation=raw(100))
    assert pipeline.update(validation=raw(600), outliers=raw(50, c20=6)) is pipeline
    assert flagged(pipeline, raw(1000)) < 0.09 and flagged(pipeline, raw(300, c20=6)) > flagged(pipeline, raw(300))
    with pytest.raises(ValueError, match="same rows"):
        pipeline.update(familiar=(x := raw(20)), outliers=x)
    assert pipeline.neighbours(x[3:4], x, k=1).indices.item() == 3 and len(pipeline.select(x, 4)) == 4


def test_few_wide_held_out_rows_are_placed_as_new_ones_are():
    """Axes fitted to them stretch them, and every new familiar row would then look like an outlier."""
    x = torch.randn(600, 300) * torch.arange(1, 301) ** -0.3
    sketch = fit_sketch(x[:100], SimpleNamespace(batching="opaque"))
    plain, corrected, new = (
        sketch.rounded(*given).float().norm(dim=1).mean() for given in ([x[:100]], [x[:100], True], [x[100:]])
    )
    assert plain > 1.4 * new and corrected == pytest.approx(new, rel=0.25)
