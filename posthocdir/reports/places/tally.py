"""What a report keeps of one estimator on one set: sums by row and by class, and a bounded sample of the places."""

from collections import defaultdict

import numpy as np
import torch

from ...data.batch import Batch
from ...data.rows import Reservoir
from ...evaluation.metrics import BINS, brier_per_row, nll_per_row
from ...runtime.arrays import Arrays, joined
from ...tasks.labels import UNLABELLED
from ...tasks.likelihoods import Categorical

SAMPLE_PLACES = 100_000


class Tally:
    def __init__(self, likelihood: Categorical, classes: int) -> None:
        self.likelihood, self.classes, self.count = likelihood, classes, 0
        self._rows: list[Arrays] = []
        self._sample = Reservoir(SAMPLE_PLACES, 2**30)
        self.by_class: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(classes))
        self.gaps = np.zeros(classes * BINS)  # for each label and bin of probability, the outcomes less those

    def add(self, outputs: Arrays, measure: np.ndarray, doubt: np.ndarray) -> None:
        """A predictor's outputs, with what ranks their rows and what ranks their places' mistakes."""
        rows = {"measure": measure} | ({"flagged": outputs["is_ood"]} if "is_ood" in outputs else {})
        if "y" in outputs:
            rows |= self._judged(outputs, doubt)
        self._rows.append(rows)
        self.count += len(measure)

    def _judged(self, outputs: Arrays, doubt: np.ndarray) -> Arrays:
        likelihood, known, count = self.likelihood, outputs["y"] != UNLABELLED, len(doubt)
        row, *place = known.nonzero()
        y, label, probs = outputs["y"][known], outputs["label"][known], likelihood.by_class(outputs["probs"][known])
        each, wanted = np.arange(len(y)), likelihood.must_cover(y)
        values = {
            "places": np.ones(len(y)),
            "accuracy": label == y,
            "nll": nll_per_row(probs, y),
            "brier": brier_per_row(probs, y),
            "mean_confidence": probs[each, label],
            "mean_entropy": outputs["total"][known],
        }
        if "position_is_ood" in outputs:
            values["positions_flagged"] = outputs["position_is_ood"][known]
        if "in_set" in outputs:
            sets = outputs["in_set"][known].reshape(len(y), -1)
            values |= {"set_size": sets.sum(1), "covered": wanted & sets[each, y * (not likelihood.independent)]}
        values["wanted"], owner = wanted, place[0] if likelihood.independent else y
        if likelihood.independent:
            values |= {"mean_probability": probs[:, 1], "said": label == 1, "found": wanted & (label == 1)}
            bins = owner * BINS + (probs[:, 1] * BINS).astype(int).clip(max=BINS - 1)
            self.gaps += np.bincount(bins, y - probs[:, 1], len(self.gaps))
        for name, column in values.items():
            self.by_class[name] += np.bincount(owner, column, self.classes)
        if len(y):
            kept = {"row": self.count + row, "doubt": doubt[known], "confidence": values["mean_confidence"]}
            self._sample.add(Batch({k: torch.tensor(v) for k, v in (kept | {"correct": label == y}).items()}))
        return {name: np.bincount(row, column, count) for name, column in values.items()}

    def close(self) -> None:
        """Sets `rows`, each row's sums, and `sample`, which is empty if no place had a label."""
        names = max(self._rows, key=len)
        self.rows = joined([{k: part.get(k, np.zeros(len(part["measure"]))) for k in names} for part in self._rows])
        self.sample = {k: v.numpy() for group in self._sample.rows().groups for k, v in group.inputs.items()}
        self.by_class, self._rows = dict(self.by_class), []
