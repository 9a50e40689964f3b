"""The nearest rows of a stream."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ..data.batch import Batch
from ..results import Neighbours
from ..runtime.arguments import check_count
from ..tasks.labels import UNLABELLED
from .predictor import Predictor

MAX_VALUES = 2**27  # of the queries' coordinates and their neighbours together
QUERY_ROWS = 4096


class Nearest:
    """Each query's k nearest rows so far. Of rows that are as near, the earlier comes first."""

    def __init__(self, queries: Tensor, k: int) -> None:
        self.queries, self.k, self.count = queries, k, 0
        self.distances = torch.empty(len(queries), 0)
        self.indices = torch.empty(len(queries), 0, dtype=torch.long)

    def add(self, rows: Tensor) -> Tensor:
        """Returns where each neighbour came from: its place among the earlier neighbours and then `rows`."""
        # in float64, since the product form rounds short distances away
        new = torch.cat([torch.cdist(part.double(), rows.double()).float() for part in self.queries.split(QUERY_ROWS)])
        distances, kept = (part[:, : self.k] for part in torch.cat([self.distances, new], 1).sort(stable=True))
        indices = torch.arange(self.count, self.count + len(rows)).expand(len(new), -1)
        self.distances, self.indices = distances, torch.cat([self.indices, indices], 1).gather(1, kept)
        self.count += len(rows)
        return kept


def find_neighbours(predictor: Predictor, queries: Iterable[Batch], data: Iterable[Batch], k: int) -> Neighbours:
    check_count(k, "k")
    parts, size = [], 0
    for batch in queries:
        parts.append(predictor.place(batch))
        if (size := size + len(batch) * (parts[-1].shape[1] + 8 * (k + 256))) > MAX_VALUES:
            raise ValueError(f"x has too many rows to find k={k} neighbours of each at once. Pass it in parts.")
    nearest = Nearest(torch.cat(parts), k)
    labels, labelled = nearest.indices, False
    for batch in data:
        batch = batch if predictor.network.task.single else replace(batch, y=None)  # no one label stands for the row
        kept, given = nearest.add(predictor.place(batch)), batch.labels.cpu()
        labels = torch.cat([labels, given.expand(len(labels), -1)], 1).gather(1, kept)
        labelled = labelled or batch.y is not None
    if nearest.count < k:
        raise ValueError(f"k={k} is more than the {nearest.count} rows of data. Pass a smaller k.")
    names, missing = predictor.classes[labels.clamp_min(0).numpy()], (labels == UNLABELLED).numpy()
    if missing.any():
        names = names.astype(object)
        names[missing] = None
    return Neighbours(nearest.indices.numpy(), nearest.distances.numpy().copy(), names if labelled else None)
