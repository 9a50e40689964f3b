"""Models that name their own features, and saved outputs."""

import numpy as np
import pytest
import torch
from problems import assert_same, fit
from torch import nn

import posthocdir
from posthocdir import SGLD, DirichletDistiller, Ensemble, Laplace, MCDropout, methods


class Named(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        features = self.model[2:4](inner := self.model[:2](x))
        return {"logits": self.model[4](features), "features": features, "layers": [x, inner]}


@pytest.fixture(scope="module")
def saved(digits):
    def arrays(x, y=None):
        found = Named(digits.model)(x)
        found = {"logits": found["logits"], "features": found["features"], "layers": found["layers"]}
        found = torch.utils._pytree.tree_map(lambda values: values.detach().numpy(), found)
        return found if y is None else found | {"labels": y.numpy()}

    return [arrays(*part) for part in (digits.train, digits.validation, digits.test, (digits.unseen,))]


def test_a_model_that_names_its_features_is_taken_at_its_word(digits, default):
    named = fit(Named(digits.model), digits.train, digits.validation)
    assert (named.model_info_.n_features, len(named.model_info_.support_layers)) == (64, 3)
    assert (
        named.score_ood(digits.test, digits.unseen).auroc > default.score_ood(digits.test, digits.unseen).auroc - 0.02
    )


def test_saved_outputs_score_as_the_network_does_and_need_no_model(digits, default, saved, tmp_path):
    train, validation, test, unseen = saved
    np.save(tmp_path / "features.npy", train["features"])
    uq = fit("precomputed", train | {"features": np.load(tmp_path / "features.npy", mmap_mode="r")}, validation)
    assert uq.score_ood(test, unseen).auroc > default.score_ood(digits.test, digits.unseen).auroc - 0.02
    uq.conformalize(test).save(tmp_path / "uq")
    loaded = posthocdir.load(tmp_path / "uq")
    assert_same(loaded.predict_uncertainty(unseen), uq.predict_uncertainty(unseen), 0, 0)
    assert not loaded.monitor().observe(test).drifted and loaded.monitor().observe(unseen).drifted
    assert "unseen" in str(loaded.report(test, ood={"unseen": unseen}, n_resamples=0))
    with pytest.raises(ValueError, match="features"):
        uq.predict({"logits": test["logits"]})


@pytest.mark.filterwarnings("ignore:The model looks")
@pytest.mark.parametrize("keys", [("logits",), ("logits", "features")])
@pytest.mark.parametrize("kind", [DirichletDistiller, Laplace, methods.Mahalanobis])
def test_only_logits_are_required(saved, keys, kind):
    pool, test, unseen = ({key: part[key] for key in keys} for part in saved[1:])
    uq = kind(random_state=0).fit("precomputed", validation=pool)
    np.testing.assert_array_equal(methods.Softmax().fit("precomputed", pool).predict(test), test["logits"].argmax(1))
    assert uq.score_ood(test, unseen).auroc > 0.75 and uq.predict_uncertainty(test).is_ood.mean() < 0.12


@pytest.mark.parametrize("teacher", [Ensemble(), SGLD(), MCDropout(), Laplace(weights="all")], ids=repr)
def test_a_teacher_that_needs_the_network_refuses_by_name(saved, teacher):
    with pytest.raises(ValueError, match=f"{type(teacher).__name__}.* needs the network"):
        DirichletDistiller(teacher).fit("precomputed", saved[0])


def test_a_lost_head_names_this_cure(digits):
    with pytest.warns(UserWarning, match="'features'|\"features\""):
        fit(torch.jit.script(digits.model), digits.train, digits.validation)
