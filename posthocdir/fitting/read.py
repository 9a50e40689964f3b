"""The first step of `fit`: its arguments, read once into a `FitContext`."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data
from torch import Tensor, nn

from ..data import stream
from ..data.batch import Batch, check_inputs
from ..data.batches import NO_ROWS, MisreadError, holds_rows, is_one_shot, raw_batches
from ..data.columns import TABLE_CHECKS, Checked, checked_columns, with_checked_names
from ..data.duplicates import first_of_each, keyed
from ..data.rows import Reservoir, Rows
from ..data.signature import Signature, Unpack
from ..data.tables import Table
from ..data.task_signature import TaskSignature
from ..data.values import is_array, row_count
from ..models.activations import Activations
from ..models.calling import private_inputs
from ..models.copies import is_model, not_a_model, private_copy, unwrap
from ..models.discovery import inspect_model
from ..models.feeding import as_batches, feed
from ..models.fingerprint import fingerprint
from ..models.network import Network
from ..models.probe import FAILURES, Sample
from ..models.table_network import table_network
from ..models.task_discovery import inspect_task
from ..runtime.generators import borrowed
from ..runtime.progress import progress
from ..tasks.one_class import NO_REGRESSION, UNLABELLED, check_classes, encode_labels
from .context import FitContext, Need
from .positions import no_positions_error, sampled_positions, small_batches, with_markers
from .summary import CHEAP_SQUARE, MAX_SQUARE, Summary
from .training import Schedule, train_classifier

SAMPLE_ROWS = 8192
SAMPLE_BYTES = 2**28
HELD_LOGITS = 2**25  # rows × classes
MAX_TRAINING_BYTES = 2**32
INSPECTED_ROWS, INSPECTED_BATCHES = 64, 16
# Rows with positions are large and each is many examples, so fewer are kept whole: this many, however large they are
FEWEST_LARGE_ROWS, FEWEST_LARGE_HELD = 8, 40
LARGE_ROW_BYTES = 2**25  # of those that only a teacher is queried on
MIN_HELD = 60  # held back if the data can spare them, since a 5% threshold needs at least 19


@dataclass(frozen=True)
class Reader:
    """Builds a `FitContext` from an estimator's settings."""

    settings: Any
    reads_layers: bool = False  # whether the method reads inner layers at each position, which takes a coarser grid

    @property
    def signature_type(self) -> type[Signature]:
        return Signature if self.settings.task is None else TaskSignature

    def open(self, model: Any, data: Any, y: Any, validation: Any) -> tuple[FitContext, Iterator[Batch], Any]:
        """A context with no rows yet, the training batches and the validation data, for either form of `fit`."""
        settings = self.settings
        if is_model(model):
            data = checked_columns(settings, data if y is None else (data, y), reset=True)
            return *self.wrap(model, data), validation
        if settings.task is not None:
            raise ValueError(f"task={settings.task!r} wraps a trained model, and trains none. Call fit(model, data).")
        if y is None and isinstance(data, tuple) and len(data) == 2 and is_array(data[0]):
            data, y = data
        if y is None:
            raise ValueError(
                f"{type(settings).__name__} requires y to be passed, but the target y is None. "
                "Call fit(X, y) to train a network, or fit(model, data) with a trained torch.nn.Module."
            )
        return self.train_on_table(model, data, y, validation)

    def wrap(self, model: Any, data: Any, origin: str = "given") -> tuple[FitContext, Iterator[Batch]]:
        """A context with no rows yet, and the whole stream of `data`, of which a few batches have been looked at."""
        try:
            return self._wrap(model, data, origin, None)
        except MisreadError:
            if isinstance(data, list):  # it may hold batches where examples were guessed, or the reverse
                signature = self.signature_type.of(unwrap(model), unpacked=False)
                with suppress(*FAILURES):
                    return self._wrap(model, data, origin, not holds_rows(data[0], signature))
            raise

    def _wrap(self, model: Any, data: Any, origin: str, batched: bool | None) -> tuple[FitContext, Iterator[Batch]]:
        settings, original = self.settings, unwrap(model)
        module = _own_copy(original, settings.copy_model) if origin == "given" else original
        if settings.device is not None:
            module = _moved(module, torch.device(settings.device), settings.copy_model)
        module.eval()
        signature = self.signature_type.of(module, unpacked=settings.unpack is not None)
        given = raw_batches(data, signature, signature.required, batched=batched)
        samples = _split(with_checked_names(settings, given.batches, reset=True), signature, settings.unpack)
        first = _lookahead(samples)
        limit = max(row_count(sample.inputs) or 0 for sample in first) or None if given.as_given else None
        names = settings.classes
        if names is None and not isinstance(model, nn.Module):
            names = getattr(model, "classes", None)  # skorch
        network = self.inspect(
            module,
            first,
            signature,
            original=original if origin == "given" else None,
            limit=limit,
            classes=names,
            output=settings.output,
            head=settings.head,
            support_layers=settings.support_layers,
            origin=origin,
            fingerprint=fingerprint(module) if origin == "given" else "",
        )
        context = FitContext(network, check_classes(names, network.n_classes), settings.verbose, data, limit)

        def reread() -> Iterator[Batch]:
            again = raw_batches(data, signature, signature.required, batched=batched)
            samples = (Sample(*signature.split(raw, settings.unpack)) for raw in again.batches)
            return checked(as_batches(network, samples, context.classes, again.as_given))

        context.reread = None if is_one_shot(data) else reread
        return context, as_batches(network, chain(first, samples), context.classes, given.as_given)

    def inspect(self, module: nn.Module, *arguments: Any, **settings: Any) -> Network:
        if self.settings.task is None:
            return inspect_model(module, *arguments, **settings)
        settings |= {} if self.reads_layers else {"support_layers": ()}
        return inspect_task(self.settings.task, module, *arguments, coarse=self.reads_layers, **settings)

    def train_on_table(self, factory: Any, x: Any, y: Any, validation: Any) -> tuple[FitContext, Iterator[Batch], Any]:
        """Train a new network on (x, y). Returns its context, the rows it was trained on, and ones that it was not."""
        if factory is not None and not callable(factory):
            raise not_a_model(factory)
        x, y = validate_data(self.settings, x, y, **TABLE_CHECKS)
        try:
            check_classification_targets(y)
        except ValueError as error:
            raise ValueError(f"{error} {NO_REGRESSION}" if y.dtype.kind == "f" else str(error)) from None
        classes = np.unique(y) if self.settings.classes is None else np.array(self.settings.classes)
        classes = classes[classes != UNLABELLED] if self.settings.classes is None else classes
        if len(classes) < 2:
            raise ValueError(f"y has one class, {classes.tolist()}. A classifier needs rows of at least two.")
        table = Table(x, encode_labels(y, classes))
        table.check()
        if validation is None:
            held, spare = table.hold_back(self.settings.validation_fraction)
            validation = Checked((x[held], y[held]) if held.any() else (x, y))
            x, y, table = x[~spare], y[~spare], table.where(~spare)
        if factory is None:
            model = table_network(x, len(classes))
        else:
            with borrowed():
                model = factory(x.shape[1], len(classes))
        context, _ = self.wrap(model, x, origin="built-in" if factory is None else "factory")
        if context.network.n_classes != len(classes):
            raise ValueError(
                f"The factory's network has {context.network.n_classes} classes, and y has {len(classes)}. "
                "Give its last layer n_classes outputs."
            )
        context.classes, context.data = check_classes(classes, len(classes)), Checked((x, y))
        context.reread = table.__iter__
        held_rows = self.sample(context, validation)
        train_classifier(
            context.network, table.only_labelled(), held_rows, Schedule(learning_rate=3e-3), context.verbose
        )
        context.network.requires_grad_(False)
        return context, iter(table), validation

    def sample(self, context: FitContext, data: Any, labels: bool = True) -> Rows:
        """A bounded random sample of `data`."""
        network = context.network
        reservoir = _reservoir(network, min(SAMPLE_ROWS, HELD_LOGITS // network.n_classes), held=labels)
        batches = feed(network, self.settings, data, context.classes if labels else None, context.limit)
        for batch in small_batches(network, checked(batches)):
            reservoir.add(batch)
        return reservoir.rows()

    def read(
        self, context: FitContext, batches: Iterator[Batch], validation: Any, transfer: Any, need: Need
    ) -> FitContext:
        """Fill `context` in one pass."""
        network, context.validated = context.network, validation is not None
        if validation is not None:
            context.held = self.sample(context, validation)
        if transfer is not None:
            context.transfer = self.sample(context, transfer, labels=False)
        widest = {Need.SUMMARY: CHEAP_SQUARE, Need.SQUARES: MAX_SQUARE}.get(need)
        summary = None if widest is None else Summary(network, widest)
        kept = _KeptRows(context, need)
        batches, markers = with_markers(network, small_batches(network, checked(batches)))

        def positions(batch: Batch, keys: Tensor, maps: Activations | None = None) -> Batch:
            maps = network.observe([batch]) if maps is None else maps
            return sampled_positions(network, batch, maps, keys, markers=markers)

        for batch, keys in progress(keyed(batches, validation is None), "Reading data", context.verbose):
            kept.add(batch, keys)
            if summary is not None:
                summary.add_positions(positions(batch, keys))
        context.rows = kept.rows()
        leaving = self._hold_back(context, kept.count) if validation is None else Rows()
        if summary is not None:
            if len(leaving) > len(context.held):  # with copies, which the held-out rows leave out
                for batch in small_batches(network, leaving):
                    summary.withdraw(positions(batch, batch.extra["key"]))
            elif len(leaving):
                for batch, maps in context.held_out.maps():
                    summary.withdraw(positions(batch, batch.extra["key"], maps))
            if not summary.count:
                raise no_positions_error("training")
            context.summary = summary
        if kept.reread is not None and not kept.whole:
            held = context.held if validation is None else Rows()
            context.stream = stream.Stream(kept.reread, kept.count - len(held), context.rows, held)
        return context

    def _hold_back(self, context: FitContext, count: int) -> Rows:
        """Returns what leaves the training rows. Copies of a row share its key, so all leave and one is held."""
        if count == 1 and context.network.task.layout.has_positions:
            warnings.warn(
                "The data is one row, such as one graph, so the positions that were fitted also set the thresholds, "
                "and false alarms will run high. Pass validation=: that row again, with labels on its held-out "
                "positions only.",
                stacklevel=2,
            )
            context.held = context.rows
            return Rows()
        keys = context.rows.column("key")
        distinct = keys.unique()
        count = count * len(distinct) // len(keys)
        wanted = max(round(self.settings.validation_fraction * count), min(MIN_HELD, round(0.4 * count)))
        wanted = min(wanted, len(distinct) // 2, SAMPLE_ROWS // 2, HELD_LOGITS // context.network.n_classes)
        if not wanted:
            raise ValueError("The data has 1 sample. Pass at least two rows, or pass validation= rows as well.")
        leaving = context.rows.where(keys <= distinct[wanted - 1])
        context.held = leaving.where(first_of_each(leaving.column("key")))
        context.rows = context.rows.where(keys > distinct[wanted - 1])
        return leaving


def _reservoir(network: Network, most: int, held: bool, fewest: int = FEWEST_LARGE_ROWS) -> Reservoir:
    """For rows that will be `held` out, or for others."""
    if not network.task.layout.has_positions:
        return Reservoir(most, SAMPLE_BYTES)
    if held:
        return Reservoir(most, SAMPLE_BYTES, FEWEST_LARGE_HELD)
    return Reservoir(most, LARGE_ROW_BYTES, fewest)


class _KeptRows:
    """The training rows: all of them for a method that trains, unless they can be streamed, and otherwise a sample."""

    def __init__(self, context: FitContext, need: Need) -> None:
        self.need, self.known_rows = need, _known_rows(context.data)
        self.reread = context.reread if need is Need.PASSES else None
        self.whole = need >= Need.PASSES and not (self.reread and stream.may_augment(context.data))
        fewest = FEWEST_LARGE_ROWS if context.validated else 2 * FEWEST_LARGE_HELD  # half may be held back
        self.reservoir = _reservoir(context.network, SAMPLE_ROWS, held=False, fewest=fewest)
        self.everything: list[Batch] = []
        self.count = self.size = 0

    def add(self, batch: Batch, keys: Tensor) -> None:
        self.count, self.size = self.count + len(batch), self.size + batch.nbytes
        expected = self.size * max(self.known_rows / self.count, 1)
        if self.whole and self.reread and expected > stream.BLOCK_BYTES:
            self.whole = False
            while self.everything:
                self.reservoir.add(self.everything[-1], self.everything.pop().extra["key"])
        if self.whole:
            check_size(expected, self.need)
            self.everything.append(batch.map(torch.clone).with_extra(key=keys))  # a loader may reuse its buffers
        else:
            self.reservoir.add(batch, keys)

    def rows(self) -> Rows:
        return Rows(self.everything) if self.whole else self.reservoir.rows()


def _own_copy(model: nn.Module, copy_weights: bool) -> nn.Module:
    private = private_copy(model, share_weights=not copy_weights)
    for parameter in private.parameters() if copy_weights else ():
        parameter.requires_grad_(False)
    return private


def _split(batches: Iterable[Any], signature: Signature, unpack: Unpack | None) -> Iterator[Sample]:
    for position, raw in enumerate(batches):
        if not position:
            signature.learn(raw, unpack)
        yield Sample(*signature.split(raw, unpack))


def _lookahead(samples: Iterator[Sample]) -> list[Sample]:
    """Copies of the first batches that have rows, since a loader may reuse its buffers."""
    first, count = [], 0
    for sample in (sample for sample in samples if row_count(sample.inputs) != 0):
        if row_count(sample.inputs):
            check_inputs(Batch(sample.inputs, start=count))
        labels = sample.labels.detach().clone() if isinstance(sample.labels, Tensor) else copy.copy(sample.labels)
        first.append(Sample(private_inputs(sample.inputs, torch.device("cpu")), labels))
        count += row_count(sample.inputs) or 4
        if count >= INSPECTED_ROWS or len(first) == INSPECTED_BATCHES:
            break
    if not first:
        raise ValueError(NO_ROWS)
    return first


def _moved(module: nn.Module, device: torch.device, private: bool) -> nn.Module:
    if not private and any(p.device != torch.empty(0, device=device).device for p in module.parameters()):
        raise ValueError(f"copy_model=False shares the weights, so they cannot move to {device}. Move the model first.")
    return module.to(device)


def checked(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        check_inputs(batch)
        yield batch.map(torch.Tensor.cpu).with_extra(position=batch.positions)


def _known_rows(data: Any) -> int:
    """The number of rows, where the container tells it; otherwise 0."""
    source: Any = getattr(data, "sampler", data[0] if isinstance(data, tuple) else data)
    if hasattr(source, "shape"):
        return source.shape[0]
    return len(source) if hasattr(source, "__len__") and not isinstance(source, dict) else 0


def check_size(size: float, need: Need) -> None:
    if size > MAX_TRAINING_BYTES:
        cure = "Pass a subset, or use DirichletDistiller's defaults, which stream."
        if need is Need.PASSES:
            cure = "A generator can be read once only: pass a DataLoader, which is streamed."
        raise ValueError(
            f"This method trains on rows held in memory. They would take {size / 2**30:.1f} GiB or more, and the limit "
            f"is {MAX_TRAINING_BYTES / 2**30:g} GiB. {cure}"
        )
