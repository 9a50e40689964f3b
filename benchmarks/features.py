"""A task reduced to its last layer, so that methods which read only the last features share one pass."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .data import Task


def labels_of(data: Any) -> Tensor:
    """The labels of an `(x, y)` pair or of a list of dict batches."""
    return data[1] if isinstance(data, tuple) else torch.cat([batch["labels"] for batch in data])


def _calls(data: Any) -> Iterator[tuple[tuple[Tensor, ...], dict[str, Tensor]]]:
    if isinstance(data, list):
        yield from (((), {key: x for key, x in batch.items() if key != "labels"}) for batch in data)
    else:
        yield from (((x,), {}) for x in (data[0] if isinstance(data, tuple) else data).split(128))


def count_rows(data: Any) -> int:
    if (
        data is None
        or isinstance(texts := data[0] if isinstance(data, tuple) else data, list)
        and isinstance(texts[0], str)
    ):
        return 0 if data is None else len(texts)
    return sum(len(next(iter([*args, *keywords.values()]))) for args, keywords in _calls(data))


@torch.no_grad()
def last_layer_task(task: Task) -> Task:
    """The last linear layer as the model, and its inputs as the data."""
    head = [module for module in task.model.modules() if isinstance(module, nn.Linear)][-1]

    def features(data: Any) -> Tensor:
        seen: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone())):
            for args, keywords in _calls(data):
                task.model(*args, **keywords)
        return torch.cat(seen)

    parts = [(features(data), labels_of(data)) for data in (task.train, task.validation, task.test)]
    ood = {name: features(data) for name, data in task.ood.items()}
    return Task(nn.Sequential(copy.deepcopy(head)), *parts, ood, votes=task.votes, about=task.about)
