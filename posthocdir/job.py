"""The arguments of `fit`, read once into what every method works from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from sklearn.utils.multiclass import check_classification_targets
from torch import nn

from .adapters.batches import NO_ROWS, Signature, Unpack, raw_batches
from .adapters.discovery import PROBE_ROWS, inspect_model
from .adapters.labels import as_array, check_classes, encode_labels
from .adapters.models import fingerprint, not_a_model, private_copy, unwrap
from .adapters.network import Network, Observation, check_inputs
from .adapters.rows import Batch, Reservoir, Rows
from .adapters.summary import Summary
from .adapters.tables import Table, stratified_share, table_network
from .runtime import Verbose, progress
from .training import Schedule, train_classifier

SAMPLE_ROWS = 8192
SAMPLE_BYTES = 2**28
MAX_TRAINING_BYTES = 2**32
MIN_HELD = 60  # held back if the data can spare them, since a 5% threshold needs at least 19


@dataclass
class Job:
    """A model and its data, ready for a method to fit."""

    network: Network  # the user's model
    classes: np.ndarray
    verbose: Verbose
    data: Any = None  # as the user gave it
    rows: Rows = field(default_factory=Rows)  # training rows: all for a method that trains, or else a sample
    held: Rows = field(default_factory=Rows)  # validation rows, or a share held back from `rows`
    transfer: Rows = field(default_factory=Rows)
    validated: bool = False  # whether `held` was given as rows that the model has not seen

    @cached_property
    def summary(self) -> Summary:
        """Statistics of the user's model on all training rows but `held`."""
        summary = Summary(self.network)
        for batch in progress(self.rows, "Reading features", self.verbose):
            summary.add(self.network.observe([batch]), batch.y)
        return summary

    @cached_property
    def held_seen(self) -> Observation:
        return self.network.observe(self.held)

    @property
    def calibration_labels(self) -> torch.Tensor | None:
        """The labels of `held`, if they may set a temperature."""
        return self.held.labels if self.validated and self.held.labelled else None

    def require_labels(self, who: str) -> None:
        if not self.rows.labelled:
            raise ValueError(f"{who} needs labels, and the data has none. Pass batches of (inputs, labels).")


@dataclass(frozen=True)
class Reader:
    """Builds a `Job` from an estimator's settings."""

    settings: Any

    @property
    def unpack(self) -> Unpack | None:
        return self.settings.unpack

    def wrap(self, model: Any, data: Any, origin: str = "given") -> tuple[Job, Iterator[Batch]]:
        """A job with no rows yet, and the whole stream of `data`, of which a few batches have been looked at."""
        settings, module = self.settings, unwrap(model)
        if origin == "given":
            module = private_copy(module, share_weights=not settings.copy_model)
            if settings.copy_model:
                for parameter in module.parameters():
                    parameter.requires_grad_(False)
        if settings.device is not None:
            module = _moved(module, torch.device(settings.device), settings.copy_model)
        signature = Signature.of(module, unpacked=self.unpack is not None)
        stream, probe = raw_batches(data, signature.required), Rows()
        first: list[Any] = []
        for raw in islice(stream, PROBE_ROWS):
            if not first:
                signature.learn(raw, self.unpack)
            first.append(raw)
            probe += Rows([Batch(signature.split(raw, self.unpack)[0]).take(slice(PROBE_ROWS))])
            if len(probe) >= PROBE_ROWS:
                break
        if not len(probe):
            raise ValueError(NO_ROWS)
        network = inspect_model(
            module.eval(),
            probe.groups[0].inputs,
            signature,
            output=settings.output,
            head=settings.head,
            support_layers=settings.support_layers,
            origin=origin,
            fingerprint=fingerprint(module) if origin == "given" else "",
        )
        names = settings.classes
        if names is None and not isinstance(model, nn.Module):
            names = getattr(model, "classes", None)  # skorch
        job = Job(network, check_classes(names, network.n_classes), settings.verbose, data)
        batches = (network.batch(raw, self.unpack, job.classes) for raw in chain(first, stream))
        return job, (batch for batch in batches if len(batch))

    def train_on_table(self, factory: Any, x: Any, y: Any, validation: Any) -> tuple[Job, Iterator[Batch], Any]:
        """Train a new network on (x, y). Returns its job, the rows it was trained on, and ones that it was not."""
        if factory is not None and not callable(factory):
            raise not_a_model(factory)
        y = as_array(y)
        check_classification_targets(y)
        classes = np.unique(y) if self.settings.classes is None else np.array(self.settings.classes)
        if len(classes) < 2:
            raise ValueError(f"y has one class, {classes[0]!r}. A classifier needs rows of at least two.")
        indices = encode_labels(y, classes)
        if validation is None:
            held = stratified_share(indices, self.settings.validation_fraction)
            validation = (x[held], y[held]) if held.any() else (x, y)
            x, y, indices = x[~held], y[~held], indices[~held]
        model = table_network(x, len(classes)) if factory is None else factory(x.shape[1], len(classes))
        job, _ = self.wrap(model, x, origin="built-in" if factory is None else "factory")
        if job.network.n_classes != len(classes):
            raise ValueError(
                f"The factory's network has {job.network.n_classes} classes, and y has {len(classes)}. "
                "Give its last layer n_classes outputs."
            )
        job.classes, job.data = check_classes(classes, len(classes)), (x, y)
        held_rows = self.sample(job, validation)
        train_classifier(job.network, Table(x, indices), held_rows, Schedule(learning_rate=3e-3), job.verbose)
        job.network.requires_grad_(False)
        return job, job.network.batches((x, y), None, job.classes), validation

    def sample(self, job: Job, data: Any, labels: bool = True) -> Rows:
        """A bounded random sample of `data`."""
        reservoir = Reservoir(SAMPLE_ROWS, SAMPLE_BYTES)
        for batch in _checked(job.network.batches(data, self.unpack, job.classes if labels else None)):
            reservoir.add(batch)
        return reservoir.rows()

    def read(self, job: Job, batches: Iterator[Batch], validation: Any, transfer: Any, keeps: str) -> Job:
        """Fill `job` in one pass. `keeps` is "rows" for all of them, "summary" for statistics too, or "sample"."""
        job.validated = validation is not None
        if validation is not None:
            job.held = self.sample(job, validation)
        if transfer is not None:
            job.transfer = self.sample(job, transfer, labels=False)
        summary = Summary(job.network) if keeps == "summary" else None
        reservoir, everything, count, size = Reservoir(SAMPLE_ROWS, SAMPLE_BYTES), [], 0, 0
        for batch in progress(_checked(batches), "Reading data", job.verbose):
            keys = torch.rand(len(batch), dtype=torch.float64)
            count, size = count + len(batch), size + batch.nbytes
            if keeps == "rows":
                _check_size(size * max(_known_rows(job.data) / count, 1))
                everything.append(batch.map(torch.clone).with_extra(key=keys))  # a loader may reuse its buffers
            else:
                reservoir.add(batch, keys)
            if summary is not None:
                summary.add(job.network.observe([batch]), batch.y, keys)
        job.rows = Rows(everything) if keeps == "rows" else reservoir.rows()
        if summary is not None:
            job.summary = summary
        if validation is None:
            self._hold_back(job, count, summary)
        return job

    def _hold_back(self, job: Job, count: int, summary: Summary | None) -> None:
        wanted = max(round(self.settings.validation_fraction * count), min(MIN_HELD, round(0.4 * count)))
        wanted = min(wanted, len(job.rows) // 2, SAMPLE_ROWS // 2)
        if not wanted:
            raise ValueError("The data has 1 sample. Pass at least two rows, or pass validation= rows as well.")
        keys = job.rows.column("key")
        held = keys <= keys.kthvalue(wanted).values
        job.held, job.rows = job.rows.where(held), job.rows.where(~held)
        if summary is not None:
            summary.withdraw(job.held, job.held_seen)


def _moved(module: nn.Module, device: torch.device, private: bool) -> nn.Module:
    if not private and any(p.device != torch.empty(0, device=device).device for p in module.parameters()):
        raise ValueError(f"copy_model=False shares the weights, so they cannot move to {device}. Move the model first.")
    return module.to(device)


def _checked(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        check_inputs(batch)
        yield batch.map(torch.Tensor.cpu)


def _known_rows(data: Any) -> int:
    """The number of rows, where the container tells it; otherwise 0."""
    source: Any = getattr(data, "sampler", data[0] if isinstance(data, tuple) else data)
    if hasattr(source, "shape"):
        return source.shape[0]
    return len(source) if hasattr(source, "__len__") and not isinstance(source, dict) else 0


def _check_size(size: float) -> None:
    if size > MAX_TRAINING_BYTES:
        raise ValueError(
            f"This method trains on rows held in memory. They would take {size / 2**30:.1f} GiB or more, and the limit "
            f"is {MAX_TRAINING_BYTES / 2**30:g} GiB. Pass a subset, or use DirichletDistiller's defaults, which stream."
        )
