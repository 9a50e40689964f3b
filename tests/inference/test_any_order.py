"""Updates, settings, rules and files, in any order."""

import copy
import pickle
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from problems import assert_same, blobs, fit, mlp, trained
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler

import posthocdir

SHIFTS = 7 * torch.eye(8)  # the first two make sources that may be approved, and the last makes outliers


def rows(count, source=None):
    x, y = blobs(count, spread=1.5)
    return x if source is None else x + SHIFTS[source], y


@cache
def start():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = trained(mlp(8, 3, 16), *(train := rows(900)), steps=150)
        return model, fit(model, train, rows(600))


def allowed(rate, count):
    """Three and a half standard errors, of a rate that was set on `count` rows and is measured on 2,000."""
    return 3.5 * (rate * (1 - rate) * (1 / count + 1 / 2000)) ** 0.5


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.uq = start()[0], copy.copy(start()[1])
        self.rate, self.sources, self.mixed, self.coverage, self.answered = 0.05, set(), False, None, None

    def update(self, **news):
        """A rule may be cleared, but never in silence."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.uq.update(**news)
        said = " ".join(str(warning.message) for warning in caught)
        self.coverage = None if "conformalize" in said else self.coverage
        self.answered = None if "calibrate_abstention" in said else self.answered

    @rule(source=st.sampled_from([0, 1]))
    def approve(self, source):
        self.update(familiar=rows(300, source)[0])
        self.sources.add(source)

    @rule()
    def teach_outliers(self):
        self.update(outliers=rows(60, -1)[0])

    @rule(labelled=st.booleans(), copies=st.booleans(), mixed=st.booleans())
    def validate(self, labelled, copies, mixed):
        parts = [rows(600)] * (1 + copies) + [rows(200, source) for source in self.sources if mixed]
        x, y = map(torch.cat, zip(*parts, strict=True))
        self.update(validation=(x, y) if labelled else x)
        self.rate, self.mixed = self.uq.false_alarm_rate, bool(mixed and self.sources)

    @rule(prior=st.sampled_from([(0.2, 0.3, 0.5), (1 / 3,) * 3]))
    def set_prior(self, prior):
        self.update(prior=prior)

    @rule(rate=st.sampled_from([0.05, 0.15]))
    def set_rate(self, rate):
        self.uq.set_params(false_alarm_rate=rate)

    @rule(coverage=st.sampled_from([0.8, 0.95]))
    def conformalize(self, coverage):
        self.uq.conformalize(rows(600), coverage)
        self.coverage = coverage

    @rule(measure=st.sampled_from(["risk", "score"]))
    def abstain(self, measure):
        self.uq.calibrate_abstention(rows(600), coverage=0.7, measure=measure)
        self.answered = 0.7

    @precondition(lambda self: self.uq.predictor_ is not start()[1].predictor_)
    @rule(pickled=st.booleans())
    def save_and_load(self, pickled):
        with tempfile.TemporaryDirectory() as folder:
            self.uq.save(Path(folder) / "uq")
            loaded = (
                pickle.loads(pickle.dumps(self.uq)) if pickled else posthocdir.load(Path(folder) / "uq", self.model)
            )
        x = torch.cat([rows(50, source)[0] for source in (None, 0, -1)])
        ours, theirs = (uq.predict_uncertainty(x) for uq in (self.uq, loaded))
        assert_same(ours, theirs, 0, 0)
        assert np.array_equal(ours.is_ood, theirs.is_ood) and loaded.false_alarm_rate_ == self.rate
        self.uq = loaded

    @invariant()
    def every_stated_rate_holds(self):
        x, y = rows(2000)
        result = self.uq.predict_uncertainty(x)
        # On mixed traffic the rate is that of the mix, to which an approved source may add few alarms
        excess = result.is_ood.mean() - self.rate * (5 / 3 if self.mixed else 1)
        assert self.uq.false_alarm_rate_ == self.rate and excess < allowed(self.rate, 600)
        assert result.is_ood.mean() > self.rate / 3
        for source in self.sources:
            assert self.uq.predict_uncertainty(rows(2000, source)[0]).is_ood.mean() < self.rate + allowed(
                self.rate, 300
            )
        assert (result.in_set is None, result.abstains is None) == (self.coverage is None, self.answered is None)
        if self.coverage:
            assert abs(result.in_set[np.arange(2000), y].mean() - self.coverage) < allowed(self.coverage, 600)
        if self.answered:
            assert abs(1 - result.abstains.mean() - self.answered) < allowed(self.answered, 600)


TestLife = Life.TestCase
TestLife.settings = settings(max_examples=8, stateful_step_count=10, phases=[Phase.generate])


@pytest.mark.parametrize("count", [10, 30])
def test_a_source_approved_from_few_rows_has_the_stated_false_alarms(count):
    new = rows(500, 0)[0]
    rates = [
        copy.copy(start()[1]).update(familiar=rows(count, 0)[0]).predict_uncertainty(new).is_ood.mean()
        for _ in range(25)
    ]
    assert start()[1].predict_uncertainty(new).is_ood.mean() > 0.3 and np.mean(rates) < 0.07


SAMPLED = {
    "batch sampler": lambda data: {"batch_sampler": BatchSampler(RandomSampler(data), 16, False)},
    "weighted": lambda data: {"sampler": WeightedRandomSampler(torch.rand(len(data)), 50), "batch_size": 16},
    "drop_last": lambda data: {"shuffle": True, "drop_last": True, "batch_size": 16},
}


@pytest.mark.parametrize("kind", SAMPLED)
def test_indices_are_into_a_sampled_loaders_data_set(kind):
    uq, data = start()[1], TensorDataset(*rows(70))
    loader, x = DataLoader(data, **SAMPLED[kind](data)), data.tensors[0]
    np.testing.assert_array_equal(uq.neighbours(x, loader, 1).indices[:, 0], np.arange(70))
    np.testing.assert_array_equal(uq.select(loader, 5), uq.select(x, 5))
