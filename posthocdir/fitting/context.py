"""What every method is fitted from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch, concatenate
from ..data.groups import RowValues
from ..data.rows import Rows
from ..data.stream import Stream
from ..models.activations import Activations
from ..models.network import Network
from ..runtime import draws
from ..runtime.generators import isolated
from ..runtime.progress import Verbose, progress
from .positions import MOST_POSITIONS, no_positions_error, sampled_positions, small_batches
from .summary import Summary
from .temperature import softmax_temperature

FOLDS = 5  # of one pool of rows
CACHE_BYTES = 2**28  # of the held-out rows' activations


class Need(IntEnum):
    """How much of the training data a method needs."""

    SAMPLE = 0  # a bounded random sample
    SUMMARY = 1  # that, and statistics of all rows
    SQUARES = 2  # with whole covariances, however wide
    PASSES = 3  # all rows again and again, from memory or else from the data
    ALL_ROWS = 4  # in memory, to train on


def folds_of(batch: Batch) -> Tensor:
    """Each row's fold, which is 0 unless the rows are one pool."""
    return batch.extra.get("fold", torch.zeros(len(batch), dtype=torch.long))


@dataclass
class HeldOut:
    """The rows that calibrate a method, as one network sees them."""

    network: Network
    rows: Rows
    validated: bool  # whether they were given as rows that the model has not seen
    training: Rows = field(default_factory=Rows)  # some training rows, where those are still to hand
    keeps_scores: bool = False  # whether a head should leave its score as it is, and set only its temperatures
    fold_heads: Sequence[Any] = ()  # where these rows were fitted on too: a head fitted without each fold of them

    @cached_property
    def _kept(self) -> list[Activations]:
        return []

    def maps(self) -> Iterator[tuple[Batch, Activations]]:
        """Each batch with its activations, on the CPU. Past `CACHE_BYTES` of those, the model runs again."""
        size = 0
        for count, batch in enumerate(progress(small_batches(self.network, self.rows), "Reading held-out rows")):
            maps = self._kept[count] if count < len(self._kept) else self.network.observe([batch])
            size += sum(x.nbytes for x in maps.columns().values())
            if count == len(self._kept) and size <= CACHE_BYTES:
                self._kept.append(maps)
            yield batch, maps

    @cached_property
    def positions(self) -> Batch:
        """A sample with an even share from each row, in the rows' order. A row's only position is always in it."""
        parts = []
        with isolated(0):
            for batch, maps in self.maps():
                position_bytes = sum(x.shape[1] * x.element_size() for x in (maps.features, *maps.layers))
                most = max(min(MOST_POSITIONS, CACHE_BYTES // position_bytes) // len(self.rows), 1)
                keys = batch.extra["key"] if "key" in batch.extra else draws.rand(len(batch), dtype=torch.float64)
                found = sampled_positions(self.network, batch, maps, keys, most)
                parts.append(found.with_extra(fold=folds_of(batch)[found.extra["row"]]))
        if not any(map(len, parts)):
            raise no_positions_error("held-out")
        return concatenate(parts)

    @property
    def activations(self) -> Activations:
        """Of `positions`."""
        return Activations.from_columns(self.positions.inputs)

    @property
    def calibration_labels(self) -> Tensor | None:
        """Those of `positions`, if they may set a temperature. Some may be `UNLABELLED`."""
        return self.positions.y if self.validated and self.rows.labelled else None

    @cached_property
    def temperature(self) -> float:
        """That of the model's own logits, or 1 if the labels may not set one."""
        choices = self.network.task.likelihood.choices(self.activations.logits, -1)
        labels = self.calibration_labels
        return softmax_temperature(choices.flatten(0, -2), None if labels is None else labels.flatten())

    def seen_by(self, network: Network) -> "HeldOut":
        return self if network is self.network else replace(self, network=network)


@dataclass
class FitContext:
    """A model and its data, ready for a method to fit."""

    network: Network  # the user's model
    classes: np.ndarray
    verbose: Verbose
    data: Any = None  # as the user gave it
    limit: int | None = None  # the size of the user's batches, to which their arrays are cut too
    groups: RowValues | None = None  # those of `data`
    rows: Rows = field(default_factory=Rows)  # training rows: all for a method that trains, or else a sample
    held: Rows = field(default_factory=Rows)  # validation rows, or a share held back from `rows`
    transfer: Rows = field(default_factory=Rows)
    validated: bool = False
    pooled: bool = False  # whether `held` and `rows` are the same rows, which the model has not seen
    reread: Callable[[], Iterator[Batch]] | None = None  # the data from its start, unless it is a generator
    stream: Stream | None = None  # all training rows, where a method needs passes and `rows` is only a sample

    @property
    def training(self) -> Rows | Stream:
        """Every training row that the method asked for."""
        return self.rows if self.stream is None else self.stream

    @cached_property
    def summary(self) -> Summary:
        """Statistics of the network on all training rows but `held`."""
        summary = Summary(self.network)
        for batch in progress(small_batches(self.network, self.training), "Reading features", self.verbose):
            keys = draws.rand(len(batch), dtype=torch.float64)
            summary.add_positions(sampled_positions(self.network, batch, self.network.observe([batch]), keys))
        return summary

    @cached_property
    def held_out(self) -> HeldOut:
        return HeldOut(self.network, self.held, self.validated, Rows() if self.pooled else self.rows)

    def folds(self) -> Iterator["FitContext"]:
        """For each fold of a pool, the context without its rows."""
        held_out = self.held_out
        for fold in range(int(self.held.column("fold").max()) + 1):
            left_out = (
                sampled_positions(self.network, batch.take(own), maps.take(own), batch.extra["key"][own])
                for batch, maps in held_out.maps()
                if (own := folds_of(batch) == fold).any()
            )
            others = replace(self, rows=self.rows.where(self.rows.column("fold") != fold), verbose=False)
            vars(others).update(summary=self.summary.without(left_out), held_out=held_out)
            yield others

    def seen_by(self, network: Network) -> "FitContext":
        return self if network is self.network else replace(self, network=network)

    def only_labelled(self, who: str) -> "FitContext":
        """Without the rows that have no label, for a method that needs them."""
        if not self.rows.labelled:
            raise ValueError(f"{who} needs labels, and the data has none. Pass batches of (inputs, labels).")
        rows = self.rows.only_labelled()
        held = self.held.only_labelled() if self.held.labelled else self.held
        return self if rows is self.rows and held is self.held else replace(self, rows=rows, held=held)
