"""The positions that a fit learns from. From here on each passes for a row, as it is one under the identity layout."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..data.batch import Batch
from ..models.activations import Activations
from ..models.network import Network
from ..tasks.labels import UNLABELLED

MOST_POSITIONS = 20_000  # in a sample
POSITIONS_PER_ROW = 512  # so that a few large rows cannot fill it
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over [0, 1)


def all_are_familiar(network: Network) -> bool:
    """Whether a position without a label is ordinary data, as a word's later pieces and [CLS] are.

    A void pixel belongs to none of the classes, and a graph's unlabelled nodes are those of another split.
    """
    return network.task.name == "tokens" and network.batching != "opaque"


def sampled_positions(
    network: Network, batch: Batch, maps: Activations, keys: Tensor, most: int | None = None
) -> Batch:
    """Flat activations and labels of at most `most` positions of each row, in the order of the rows.

    Padding is left out, and so is a position without a label among others that have one, unless `all_are_familiar`.
    The choice follows from the rows' random `keys` alone, so the same rows give the same positions again. The columns
    are each position's random "key", its "row" with that one's "row_key", and its "index" among all of the batch's.
    """
    layout, y = network.task.layout, network.labels_on(batch, maps.logits).cpu()
    if not layout.has_positions:
        return Batch(
            maps.columns(), y, {"key": keys, "row_key": keys, "index": (index := torch.arange(len(y))), "row": index}
        )
    y = layout.picked(y if network.task.likelihood.independent else y[:, None], maps.features)
    used = (y != UNLABELLED).any(1).flatten(1) | (batch.y is None or all_are_familiar(network))
    if (real := network.real(batch.inputs, maps.logits)) is not None:
        used &= real.cpu()
    own_keys = (keys[:, None] + GOLDEN * torch.arange(used.shape[1], dtype=torch.float64)) % 1
    most = most or (MOST_POSITIONS if network.batching == "opaque" else POSITIONS_PER_ROW)  # one graph may be all
    if used.shape[1] > most:
        used &= own_keys <= own_keys.masked_fill(~used, 2).kthvalue(most, 1, keepdim=True).values
    index, y = used.flatten().nonzero()[:, 0], layout.flatten(y)
    row = index // used.shape[1]
    extra = {"key": own_keys.flatten()[index], "row_key": keys[row], "index": index, "row": row}
    labels = y[index] if network.task.likelihood.independent else y[index, 0]
    return Batch(maps.flattened(layout).take(index).columns(), labels, extra)


def small_batches(network: Network, batches: Iterable[Batch]) -> Iterator[Batch]:
    """With images to segment a few at a time, and masks in two bytes a pixel."""
    for batch in batches:
        if batch.y is not None and batch.y.ndim > 1 and network.n_classes < 2**15:
            batch = replace(batch, y=batch.y.short())
        size = (batch.separable and network.most_rows) or len(batch)
        if size >= len(batch):
            yield batch
        else:
            yield from (batch.take(slice(start, start + size)) for start in range(0, len(batch), size))


def no_positions_error(which: str) -> ValueError:
    return ValueError(f"Every position of the {which} rows is padding or ignored. Pass some labels, or none.")
