"""A loader's rows in the order of its data set, so that each can be named by its index there."""

from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..runtime.generators import borrowed, isolated


def unshuffled(data: Any) -> tuple[Any, np.ndarray | None]:
    """`data` and None or, for a loader that samples, one that reads each row that it could draw, and their indices."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return data, None
    batcher = data.sampler if data.batch_sampler is None else data.batch_sampler
    if type(batcher) is SequentialSampler:  # the data set's items are batches
        return data, None
    if type(batcher) is BatchSampler:
        if type(batcher.sampler) is SequentialSampler and not batcher.drop_last:
            return data, None
        indices, size = _reachable(batcher.sampler), batcher.batch_size
    else:
        batches = _one_pass(batcher)
        if not all(np.ndim(batch) == 1 for batch in batches):
            raise ValueError(
                "This loader draws whole batches at random, so its rows have no index. Pass the rows themselves, or a "
                "loader that does not shuffle."
            )
        indices, size = np.unique(np.concatenate(batches)), max(map(len, batches))
    batches = list(BatchSampler(indices.tolist(), size, drop_last=False))
    options = {name: getattr(data, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    order: dict[str, Any] = (
        {"batch_size": None, "sampler": batches} if data.batch_sampler is None else {"batch_sampler": batches}
    )
    return DataLoader(data.dataset, **order, **options), indices


def _reachable(sampler: Any) -> np.ndarray:
    """Every index that a sampler could give. One pass may miss some, if it draws with replacement."""
    if isinstance(sampler, RandomSampler | SequentialSampler):
        return np.arange(len(sampler.data_source))
    if isinstance(sampler, WeightedRandomSampler):
        return np.flatnonzero(sampler.weights.numpy())
    return np.unique(sampler.indices if isinstance(sampler, SubsetRandomSampler) else _one_pass(sampler))


def _one_pass(sampler: Any) -> list[Any]:
    with isolated(0), borrowed():
        return list(sampler)
