"""The most unfamiliar images of each set, beside the familiar rows nearest to them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.values import to_tensor
from ..evaluation.images import infer_range, is_images, thumbnails
from ..inference.neighbours import Nearest
from .outcomes import Likeness, Outcomes
from .sources import Chunk
from .subjects import Subject

SHOWN, NEIGHBOURS = 3, 4  # images of a set, and neighbours of an image


class _Strange(NamedTuple):
    score: float
    position: int
    predicted: int
    chunk: Chunk  # of that row alone


class Gallery:
    def __init__(self, subject: Subject, measure: str) -> None:
        self.subject, self.measure = subject, measure
        self.kept: dict[str | None, list[_Strange]] = {}  # None is the test set

    def add(self, name: str | None, chunk: Chunk, outcomes: Outcomes) -> None:
        if chunk.discrete or not is_images(chunk.x):
            return
        scores, predicted = outcomes[self.measure], outcomes["predicted"]
        best = np.argsort(-scores, kind="stable")[:SHOWN]
        new = [_Strange(scores[i], chunk.positions[i], predicted[i], chunk.take(np.array([i]))) for i in best]
        self.kept[name] = sorted([*self.kept.get(name, ()), *new], key=lambda row: -row.score)[:SHOWN]

    def _coordinates(self, chunk: Chunk) -> Tensor:
        return torch.cat([self.subject.predictor.place(batch) for batch in self.subject.batches(chunk.rows)])

    def likenesses(self, familiar: Iterable[Chunk], are_test_rows: bool, reference: Any) -> list[Likeness]:
        """Images are shown in the range of `reference`. A test row is not its own neighbour."""
        rows = [(name, row) for name, kept in self.kept.items() for row in kept]
        if not rows or not is_images(reference):
            return []
        nearest = Nearest(torch.cat([self._coordinates(row.chunk) for _, row in rows]), NEIGHBOURS + 1)
        value_range = infer_range(reference)
        shown: dict[int, tuple] = {}
        for chunk in familiar:
            first = nearest.count
            nearest.add(self._coordinates(chunk))
            wanted = set(nearest.indices.flatten().tolist())
            shown = {index: entry for index, entry in shown.items() if index in wanted}
            for i in (index - first for index in wanted if index >= first):
                image = thumbnails(to_tensor(chunk.x[i : i + 1]), value_range)[0]
                shown[first + i] = chunk.positions[i], image, None if chunk.y is None else int(chunk.y[i])
        found = []
        for (name, row), indices in zip(rows, nearest.indices.tolist(), strict=True):
            itself = row.position if are_test_rows and name is None else None
            others = [shown[index][1:] for index in indices if shown[index][0] != itself][:NEIGHBOURS]
            found.append(Likeness(name, thumbnails(to_tensor(row.chunk.x), value_range)[0], int(row.predicted), others))
        return found
