"""The monitor beside its peers: how soon each sees a change, how often in vain, and how well it knows the accuracy."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from posthocdir import DirichletDistiller
from posthocdir.evaluation import CORRUPTIONS, make_shift

from ..data import Folder, Labelled, split
from ..networks import cached, fit_weights, perceptron, residual_cnn
from .peers import ESTIMATORS, KS_ROWS, ks_alarm

RATE = 0.01
ROWS = 1000  # of each change, at most
LATE_LABELS = 50
SEVERITIES = (2, 4)
QUIET_STREAMS, QUIET_ROWS, QUIET_REFERENCE = 30, 10_000, 500


class Scenario(NamedTuple):
    model: nn.Module
    train: Labelled
    reference: Labelled
    quiet: Tensor  # what the stream starts with
    changes: Iterable[tuple[str, Labelled]]


def _shuffled(x: Tensor, y: Tensor, seed: int = 0) -> Labelled:
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    return x[order], y[order]


def _trained(folder: Folder, name: str, build: Callable[[], nn.Module], train: Labelled, epochs: int) -> nn.Module:
    return cached(folder.weights(f"monitor-{name}"), build, lambda model: fit_weights(model, *train, epochs), 0)


def _table(folder: Folder, name: str, usual: Callable[[Any], Any]) -> tuple[Tensor, Tensor, Any]:
    """Standardised by the rows `usual`, without the columns that are constant there."""
    arrays = dict(np.load(folder.path / f"{name}.npz"))
    x = torch.tensor(arrays["x"])
    early = x[usual(arrays)]
    return ((x - early.mean(0)) / early.std(0))[:, early.amax(0) > early.amin(0)], torch.tensor(arrays["y"]), arrays


def corruptions(folder: Folder) -> Scenario:
    train = folder.images("cifar10-train", 15_000)
    reference, quiet, (x, y) = split(folder.images("cifar10-test"), 2000, 1000)

    def changes() -> Iterator[tuple[str, Labelled]]:
        for seed, (name, severity) in enumerate((name, s) for name in CORRUPTIONS for s in SEVERITIES):
            rows = np.random.default_rng(seed).permutation(len(y))[:ROWS]
            yield f"{name} {severity}", (make_shift(name)(x[rows], severity=severity, random_state=0), y[rows])

    model = _trained(folder, "cifar10", lambda: residual_cnn(3, 10), train, 6)
    return Scenario(model, train, reference, quiet[0], changes())


def gas(folder: Folder) -> Scenario:
    """Each batch is shuffled, since its rows come in runs of one class."""
    x, y, arrays = _table(folder, "gas-drift", lambda arrays: arrays["batch"] <= 2)
    batch = arrays["batch"]
    reference, quiet, train = split(_shuffled(x[batch <= 2], y[batch <= 2]), 400, KS_ROWS)
    later = [
        (f"batch {b}", split(_shuffled(x[batch == b], y[batch == b]), ROWS)[0]) for b in np.unique(batch[batch > 2])
    ]
    return Scenario(_trained(folder, "gas", lambda: perceptron(128, 6), train, 30), train, reference, quiet[0], later)


def electricity(folder: Folder) -> Scenario:
    """The later rows stay in time order."""
    x, y, _ = _table(folder, "electricity", lambda arrays: slice(10_000))
    reference, quiet, train = split(_shuffled(x[:10_000], y[:10_000]), 2000, 1000)
    starts = range(10_000, len(y) - ROWS, ROWS)
    later = [(str(start), (x[start : start + ROWS], y[start : start + ROWS])) for start in starts]
    model = _trained(folder, "electricity", lambda: perceptron(x.shape[1], 2, 32), train, 10)
    return Scenario(model, train, reference, quiet[0], later)


@torch.no_grad()
def _logits(model: nn.Module, x: Tensor) -> np.ndarray:
    return torch.cat([*map(model, x.split(128))]).double().numpy()


def _fitted(scenario: Scenario) -> DirichletDistiller:
    uq = DirichletDistiller(random_state=0, verbose=False)
    return uq.fit(scenario.model, scenario.train, validation=scenario.reference)


def watch(scenario: Scenario) -> dict[str, Any]:
    """Each change follows the quiet rows, on a new monitor. A delay of 0 or less is a false alarm."""
    uq, (x, y), lead = _fitted(scenario), scenario.reference, len(scenario.quiet)
    usual, quiet_logits = _logits(scenario.model, x), _logits(scenario.model, scenario.quiet)
    peers = {name: make(usual, y.numpy()) for name, make in ESTIMATORS.items()}
    quiet = uq.predict_uncertainty(scenario.quiet)
    early = ks_alarm(usual, quiet_logits, RATE)
    found = {}
    rng = np.random.default_rng(0)
    for name, (x, y) in scenario.changes:
        monitor = uq.monitor(RATE, window=len(y))
        logits = _logits(scenario.model, x)
        result = uq.predict_uncertainty(x)
        monitor.observe(quiet)
        blind = monitor.observe(result)
        late_labels = np.where(rng.permutation(len(y)) < LATE_LABELS, y, -100)
        ours = {"Monitor": blind, "Monitor with labels": monitor.observe(result, late_labels, seen_before=True)}
        found[name] = {
            "rows": len(y),
            "accuracy": float((logits.argmax(1) == y.numpy()).mean()),
            "estimates": {k: peer(logits) for k, peer in peers.items()} | {k: s.accuracy for k, s in ours.items()},
            "intervals": {k: status.accuracy_interval for k, status in ours.items()},
            "delays": {
                "Monitor": blind.detected_at - lead if blind.drifted else None,
                "KS": early - lead if early else ks_alarm(usual, logits, RATE),
            },
            "first cause": blind.causes[0] if blind.drifted else None,
        }
    return {"accuracy": uq.score(*scenario.reference), "changes": found}


def false_alarms(folder: Folder) -> dict[str, Any]:
    """Streams in which nothing changes: all the later rows of the electricity data, shuffled."""
    scenario = electricity(folder)
    uq = _fitted(scenario)
    pool = [*map(torch.cat, zip(*(rows for _, rows in scenario.changes), strict=True))]
    alarms = {"Monitor": 0, "KS": 0}
    for seed in range(QUIET_STREAMS):
        reference, (x, _), _ = split(_shuffled(*pool, seed), QUIET_REFERENCE, QUIET_ROWS)
        alarms["Monitor"] += uq.monitor(RATE, reference=reference).observe(x).drifted
        alarms["KS"] += ks_alarm(_logits(scenario.model, reference[0]), _logits(scenario.model, x), RATE) is not None
    return {"streams": QUIET_STREAMS, "rows": QUIET_ROWS, "alarms": alarms}


def _watched(build: Callable[[Folder], Scenario], folder: Folder) -> dict[str, Any]:
    return watch(build(folder))


SCENARIOS = {"CIFAR-10 corruptions": corruptions, "Gas sensors": gas, "Electricity": electricity}
JOBS = {f"monitoring/{name}": partial(_watched, build) for name, build in SCENARIOS.items()}
JOBS["monitoring/false alarms"] = false_alarms
