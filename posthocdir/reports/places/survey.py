"""Running the estimators over each set of a task's report."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...data.batch import Batch
from ...dirichlet.maps import entropy_map
from ...evaluation.measures import measure_of, prediction_measure
from ...inference.reading import read_batches
from ...models.headed import NetworkWithHead
from ...runtime.arrays import Arrays, row_means
from ..subjects import Subject
from ..survey import SOFTMAX
from .examples import Example, TokenNames, most_unfamiliar
from .tally import Tally

SHOWN = {"test": 4, "ood": 2, "domains": 2}  # rows of each kind of set
Set = tuple[str, str]  # its kind, and its name


@dataclass
class PlaceRecord:
    name: str
    measure: str
    error_measure: str
    threshold: float | None = None
    targets: dict[str, Any] = field(default_factory=dict)
    sets: dict[Set, Tally] = field(default_factory=dict)

    @property
    def test(self) -> Tally:
        return self.sets["test", ""]


@dataclass
class PlaceStudy:
    records: list[PlaceRecord]  # the estimators, and then the first one's model
    classes: list
    unit: str
    scale: tuple[float, float]  # the first estimator's usual position score, and its threshold
    examples: dict[Set, list[Example]] = field(default_factory=dict)


@torch.no_grad()
def _plain(predictor: Any, batch: Batch, outputs: Arrays) -> Arrays:
    """The unwrapped model's answers."""
    network, shared = predictor.network, isinstance(predictor.method, NetworkWithHead)
    choices = network.task.likelihood.choices(
        torch.tensor(outputs["logits"]) if shared else network(batch.inputs).logits.cpu()
    )
    probs = choices.softmax(1)
    own = {
        "probs": network.task.likelihood.public(probs.movedim(1, -1)),
        "label": choices.max(1)[1],
        "total": entropy_map(probs),
    }
    return {name: outputs[name] for name in ("y", "mask") if name in outputs} | {k: v.numpy() for k, v in own.items()}


def _answers(subjects: list[Subject], data: Any, labels: bool) -> Iterator[tuple[int, Batch, Arrays]]:
    """The data is read once, unless pipelines each have to transform it."""
    piped = any(subject.transformers for subject in subjects)
    for group in [[i] for i in range(len(subjects))] if piped else [range(len(subjects))]:
        first = subjects[group[0]]
        rows = (first.transformed(data), data[1]) if first.transformers and isinstance(data, tuple) else None
        for batch in read_batches(first.estimator, rows or first.transformed(data), labels):
            yield from ((index, batch, subjects[index].predictor.outputs(batch)) for index in group)


def survey_places(
    subjects: list[Subject],
    test_data: Any,
    ood: Mapping[str, Any],
    domains: Mapping[str, Any],
    measures: tuple[str, str],
    token_names: TokenNames | None,
) -> PlaceStudy:
    first: Any = subjects[0].predictor
    measure, error_measure = measures
    described = [subject.record(*measures) for subject in subjects]
    records = [PlaceRecord(r.name, *measures, r.threshold, r.targets) for r in described]
    records.append(PlaceRecord(SOFTMAX if first.row_score else "Unwrapped sigmoids", "total", "total"))
    usual = 0.0 if not first.row_score else (math.exp if first.row_score.logarithm else float)(first.row_score.centre)
    study = PlaceStudy(records, first.classes.tolist(), first.network.task.unit, (usual, first.position_threshold))
    sets = {("test", ""): test_data} | {("ood", k): v for k, v in ood.items()}
    for key, data in (sets | {("domains", k): v for k, v in domains.items()}).items():
        tallies = [
            record.sets.setdefault(key, Tally(first.network.task.likelihood, len(study.classes))) for record in records
        ]
        for index, batch, outputs in _answers(subjects, data, labels=key[0] != "ood"):
            result = subjects[index].predictor.uncertainty(outputs)
            if error_measure != "score":
                doubt = prediction_measure(result, error_measure)
            else:
                doubt = outputs.get("position_score", np.broadcast_to(result.score[:, None], result.total.shape[:2]))
            tallies[index].add(outputs, measure_of(result, measure), doubt)
            if not index:
                plain = _plain(first, batch, outputs)
                tallies[-1].add(plain, row_means(plain["total"], result.mask), plain["total"])
            if not index and result.mask is not None:
                kept, count = study.examples.get(key, []), SHOWN[key[0]]
                floor = kept[-1].score if len(kept) == count else -math.inf
                kept += most_unfamiliar(batch, outputs, count, floor, token_names)
                study.examples[key] = sorted(kept, key=lambda example: -example.score)[:count]
        for tally in tallies:
            tally.close()
        if key[0] != "ood" and not tallies[0].sample:
            who = "test_data" if key[0] == "test" else f"domains[{key[1]!r}]"
            raise ValueError(f"{who} has no labels. Pass (X, y), or batches of (inputs, labels).")
    return study
