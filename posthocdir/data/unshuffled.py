"""Data read so that a row's place in it can be named."""

from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from ..runtime.generators import borrowed, isolated


def unshuffled(data: Any) -> tuple[Any, np.ndarray | None]:
    """`data` and None or, for a loader that samples, one that does not and its rows' indices in the data set."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset) or data.batch_sampler is None:
        return data, None
    sampler = getattr(data.batch_sampler, "sampler", None)
    if type(sampler) is SequentialSampler and not data.drop_last:
        return data, None
    if type(sampler) in (RandomSampler, SequentialSampler) and data.batch_size:
        indices, size = np.arange(len(data.dataset)), data.batch_size  # type: ignore[arg-type]
    else:
        with isolated(0), borrowed():
            batches = [list(batch) for batch in data.batch_sampler]
        indices, size = np.unique([int(i) for batch in batches for i in batch]), max(map(len, batches), default=1)
    options = {name: getattr(data, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    return DataLoader(data.dataset, size, sampler=indices.tolist(), **options), indices
