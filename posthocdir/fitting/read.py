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
from ..data.batch import Batch, check_inputs, has_gaps
from ..data.batches import NO_ROWS, MisreadError, holds_rows, is_one_shot
from ..data.duplicates import first_of_each, keyed
from ..data.groups import Grouped, grouped, held_groups
from ..data.rows import Reservoir, Rows
from ..data.signature import Signature
from ..data.tables import TABLE_CHECKS, Checked, Table
from ..data.values import is_array, row_count
from ..models.activations import Activations
from ..models.built_in import Precomputed, table_network
from ..models.calling import is_dispatched, private_inputs
from ..models.copies import is_model, is_pipeline, not_a_model, private_copy, unwrap
from ..models.discovery import inspect_model
from ..models.feeding import as_batches, feed, preprocess_of, read_samples
from ..models.fingerprint import fingerprint
from ..models.network import Network
from ..models.pretrained import configured_names
from ..models.probe import FAILURES, Sample
from ..runtime import draws
from ..runtime.generators import borrowed
from ..runtime.progress import progress
from ..tasks.labels import NO_REGRESSION, UNLABELLED, check_classes, encode_labels
from .context import FOLDS, FitContext, Need
from .positions import no_positions_error, sampled_positions, small_batches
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
    groups: Any = None  # each row's independent unit, as `fit` got it
    pool: bool = False  # whether the data is rows that the model has not seen, and there are no others

    def open(self, model: Any, data: Any, y: Any, validation: Any) -> tuple[FitContext, Iterator[Batch], Any]:
        """A context with no rows yet, the training batches and the validation data, for either form of `fit`."""
        settings, groups = self.settings, self.groups
        if validation is not None and groups is not None:  # they matter only for the rows that calibrate
            named = isinstance(groups, str)
            if named or len(groups) == _known_rows(validation) or len(groups) != _known_rows(data):
                validation = grouped(validation, groups=groups)
            groups = groups if named else None
        if is_model(model):
            return *self.wrap(model, data if y is None else (data, y), groups=groups), validation
        if settings.task is not None:
            raise ValueError(f"task={settings.task!r} wraps a trained model, and trains none. Call fit(model, data).")
        if y is None and isinstance(data, tuple) and len(data) == 2 and is_array(data[0]):
            data, y = data
        if y is None:
            raise ValueError(
                f"{type(settings).__name__} requires y to be passed, but the target y is None. "
                "Call fit(X, y) to train a network, or fit(model, data) with a trained torch.nn.Module."
            )
        return self.train_on_table(model, data, y, validation, groups)

    def wrap(
        self, model: Any, data: Any, origin: str = "given", groups: Any = None
    ) -> tuple[FitContext, Iterator[Batch]]:
        """A context with no rows yet, and the whole stream of `data`, of which a few batches have been looked at."""
        origin = "built-in" if isinstance(model, Precomputed) else origin
        try:
            return self._wrap(model, grouped(data, groups=groups), origin, None)
        except MisreadError:
            if isinstance(data, list):  # it may hold batches where examples were guessed, or the reverse
                with suppress(*FAILURES):
                    batched = not holds_rows(data[0], self._signature(unwrap(model)))
                    return self._wrap(model, grouped(data, groups=groups), origin, batched)
            raise

    def _signature(self, module: nn.Module) -> Signature:
        settings = self.settings
        return Signature.of(
            module,
            task=settings.task,
            unpacked=settings.unpack is not None,
            preprocessed=preprocess_of(settings) is not None,
            stored=isinstance(module, Precomputed),
        )

    def _wrap(self, model: Any, data: Grouped, origin: str, batched: bool | None) -> tuple[FitContext, Iterator[Batch]]:
        settings, original = self.settings, unwrap(model)
        module = _own_copy(original, settings.copy_model) if origin == "given" else original
        if settings.device is not None:
            module = _moved(module, torch.device(settings.device), settings.copy_model)
        signature = self._signature(module.eval())
        samples = read_samples(settings, signature, data, batched=batched)
        first = _lookahead(samples.stream)
        limit = max(row_count(sample.inputs) or 0 for sample in first) or None if samples.as_given else None
        names = settings.classes
        if names is None and not isinstance(model, nn.Module):
            names = getattr(model, "classes", None)  # skorch
        network = inspect_model(
            module,
            first,
            signature,
            original=original if origin == "given" else None,
            limit=limit,
            classes=names,
            output=settings.output,
            head=settings.head,
            support_layers=settings.support_layers if self.reads_layers or settings.task is None else (),
            coarse=self.reads_layers,
            origin=origin,
            fingerprint=fingerprint(module) if origin == "given" else "",
        )
        own_names = [name for _, name in sorted(samples.label_names.items())]
        guesses = (names for names in (configured_names(model), own_names) if len(names) == network.n_classes)
        signature.label_names = next((names for names in guesses if names[0] != "LABEL_0"), [])
        classes = check_classes(names, network.n_classes, may_repeat=is_pipeline(model))
        context = FitContext(network, classes, settings.verbose, data.data, limit, groups=data.values.get("groups"))

        def reread() -> Iterator[Batch]:
            again = read_samples(settings, signature, data.data, batched=batched)
            return checked(network, as_batches(network, again, classes, settings.ignore_index))

        context.reread = None if is_one_shot(data.data) else reread
        return context, as_batches(
            network, samples._replace(stream=chain(first, samples.stream)), classes, settings.ignore_index
        )

    def train_on_table(
        self, factory: Any, x: Any, y: Any, validation: Any, groups: Any
    ) -> tuple[FitContext, Iterator[Batch], Any]:
        """Train a new network on (x, y). Returns its context, the rows it was trained on, and ones that it was not."""
        if factory is not None and not callable(factory):
            raise not_a_model(factory)
        units = grouped(x, groups=groups).values.get("groups")
        apart = [groups] if isinstance(groups, str) else []
        if units is not None and apart:
            units.read(x)
            x = x.drop(columns=apart)
        x, y = validate_data(self.settings, x, y, **TABLE_CHECKS)
        try:
            check_classification_targets(y)
        except ValueError as error:
            raise ValueError(f"{error} {NO_REGRESSION}" if y.dtype.kind == "f" else str(error)) from None
        classes = np.unique(y) if self.settings.classes is None else np.array(self.settings.classes)
        ignored = [] if self.settings.ignore_index is None else [self.settings.ignore_index]
        if self.settings.classes is None:
            classes = classes[[name not in (UNLABELLED, *ignored) for name in classes.tolist()]]
        if len(classes) < 2:
            raise ValueError(f"y has one class, {classes.tolist()}. A classifier needs rows of at least two.")
        table = Table(x, encode_labels(y, classes, ignored))
        table.check()
        if validation is None and units is not None:
            codes = units.take(len(table))
            units.check_used()
            held = held_groups(units, self.settings.validation_fraction)(codes).numpy()
            _check_split(held.any() and not held.all())
            validation = grouped(Checked((x[held], y[held])), groups=codes[held])
            x = x[~held]
            y = y[~held]
            table = table.where(~held)
        elif validation is None:
            held, spare = table.hold_back(self.settings.validation_fraction)
            validation = Checked((x[held], y[held]) if held.any() else (x, y))
            x, y, table = x[~spare], y[~spare], table.where(~spare)
        if factory is None:
            model = table_network(x, len(classes))
        else:
            with borrowed():
                model = factory(x.shape[1], len(classes))
        context, _ = self.wrap(model, Checked((x,)), origin="built-in" if factory is None else "factory")
        if context.network.n_classes != len(classes):
            raise ValueError(
                f"The factory's network has {context.network.n_classes} classes, and y has {len(classes)}. "
                "Give its last layer n_classes outputs."
            )
        context.classes, context.data = check_classes(classes, len(classes)), Checked((x, y))
        context.reread, context.network.signature.apart = table.__iter__, apart
        validation = self.sample(context, validation)
        train_classifier(
            context.network, table.only_labelled(), validation, Schedule(learning_rate=3e-3), context.verbose
        )
        context.network.requires_grad_(False)
        return context, iter(table), validation

    def sample(self, context: FitContext, data: Any, labels: bool = True) -> Rows:
        """A bounded random sample of `data`."""
        if isinstance(data, Rows):
            return data
        network, reservoir = context.network, _held_reservoir(context.network, labels)
        batches = feed(network, self.settings, data, context.classes if labels else None, context.limit)
        for batch in progress(small_batches(network, checked(network, batches)), "Reading rows", context.verbose):
            reservoir.add(batch)
        return reservoir.rows()

    def read(
        self, context: FitContext, batches: Iterator[Batch], validation: Any, transfer: Any, need: Need
    ) -> FitContext:
        """Fill `context` in one pass."""
        network, context.validated = context.network, validation is not None or self.pool
        context.pooled = self.pool and need < Need.PASSES  # a method that trains gets a share of the pool held back
        if validation is not None:
            context.held = self.sample(context, validation)
        if transfer is not None:
            context.transfer = self.sample(context, transfer, labels=False)
        widest = {Need.SUMMARY: CHEAP_SQUARE, Need.SQUARES: MAX_SQUARE}.get(need)
        summary = None if widest is None else Summary(network, widest)
        kept = _KeptRows(context, need)
        batches = small_batches(network, checked(network, batches))
        split = validation is None and not context.pooled
        if split and context.groups is not None:
            batches, split = self._without_held_groups(context, batches), False

        def positions(batch: Batch, keys: Tensor, maps: Activations | None = None) -> Batch:
            maps = network.observe([batch]) if maps is None else maps
            return sampled_positions(network, batch, maps, keys)

        for batch, keys in progress(keyed(batches, split or context.pooled), "Reading data", context.verbose):
            kept.add(batch, keys)
            if summary is not None:
                summary.add_positions(positions(batch, keys))
        context.rows = kept.rows()
        if context.pooled:
            context.rows = context.held = _in_folds(context.rows)
        leaving = self._hold_back(context, kept.count) if split else Rows()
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
            context.stream = stream.Stream(kept.reread, kept.count - split * len(held), context.rows, held)
        return context

    def _without_held_groups(self, context: FitContext, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The training rows. Those of some whole groups are left in `context` as its held-out ones."""
        assert context.groups is not None
        is_held = held_groups(context.groups, self.settings.validation_fraction)
        reservoir = _held_reservoir(context.network)
        others = 0
        for batch in batches:
            if (held := is_held(batch.extra["groups"])).any():
                reservoir.add(batch.take(held))
            if not held.all():
                others += 1
                yield batch.take(~held)
        context.held = reservoir.rows()
        _check_split(bool(others and len(context.held)))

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


def _in_folds(rows: Rows) -> Rows:
    """With a "fold" for each. Copies of a row share a key, and so share a fold, as the rows of a group do."""
    units = rows.column("groups" if "groups" in rows.groups[0].extra else "key").unique(return_inverse=True)[1]
    if (count := int(units.max()) + 1) < 2:
        raise ValueError(
            "validation= has one distinct row or group, and there is no other data. Pass more: hundreds are best."
        )
    return rows.with_extra(fold=(draws.randperm(count) % FOLDS)[units])


def _check_split(possible: Any) -> None:
    if not possible:
        raise ValueError("groups= has too few groups to hold some back. Pass more, or pass validation= rows as well.")


def _held_reservoir(network: Network, held: bool = True) -> Reservoir:
    return _reservoir(network, min(SAMPLE_ROWS, HELD_LOGITS // network.n_classes), held)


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
        fewest = (
            FEWEST_LARGE_ROWS if context.validated and need < Need.PASSES else 2 * FEWEST_LARGE_HELD
        )  # half may be held back
        most = min(SAMPLE_ROWS, HELD_LOGITS // context.network.n_classes) if context.pooled else SAMPLE_ROWS
        self.reservoir = _reservoir(context.network, most, held=context.pooled, fewest=fewest)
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


def _lookahead(samples: Iterator[Sample]) -> list[Sample]:
    """Copies of the first batches that have rows, since a loader may reuse its buffers."""
    first, count = [], 0
    for sample in (sample for sample in samples if row_count(sample.inputs) != 0):
        if row_count(sample.inputs):
            check_inputs(Batch(sample.inputs, start=count))
        labels = sample.labels.detach().clone() if isinstance(sample.labels, Tensor) else copy.copy(sample.labels)
        first.append(
            sample._replace(
                inputs=private_inputs(sample.inputs, torch.device("cpu")),
                labels=labels,
                extra=copy.deepcopy(sample.extra),
            )
        )
        count += row_count(sample.inputs) or 4
        if count >= INSPECTED_ROWS or len(first) == INSPECTED_BATCHES:
            break
    if not first:
        raise ValueError(NO_ROWS)
    return first


def _moved(module: nn.Module, device: torch.device, private: bool) -> nn.Module:
    if is_dispatched(module):
        raise ValueError(
            f"device_map= has placed the model's weights, so they cannot move to {device}. Leave device= out."
        )
    if not private and any(p.device != torch.empty(0, device=device).device for p in module.parameters()):
        raise ValueError(f"copy_model=False shares the weights, so they cannot move to {device}. Move the model first.")
    return module.to(device)


def checked(network: Network, batches: Iterable[Batch]) -> Iterator[Batch]:
    """On the CPU. Rows with NaN are refused now, unless the model fills it in."""
    for batch in batches:
        if has_gaps(batch):
            check_inputs(batch)
            network.observe([batch])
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
