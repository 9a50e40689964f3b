"""What every estimator shares: the two forms of `fit`, prediction, scoring and shipping."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .adapters.batches import Unpack, is_array, is_one_shot
from .adapters.models import is_model, not_a_model, private_copy
from .adapters.network import check_inputs, check_logits
from .adapters.rows import Batch
from .evaluation.measures import measure_of
from .evaluation.metrics import ood_score
from .export import FIELDS, UncertaintyModule, write_onnx
from .job import Job, Reader
from .persistence import fitted_state, save_estimator
from .readout import Outputs, Readout
from .reporting import ReportingMixin
from .results import ModelInfo, OODScore, Uncertainty
from .runtime import Verbose, check_fraction, generators_kept, isolated, progress, resolve_seed
from .threshold import alarm_threshold, warn_if_memorised

E = TypeVar("E", bound="UncertaintyEstimator")
Arrays = dict[str, np.ndarray]
TABLE_CHECKS = {"accept_sparse": "csr", "allow_nd": True}


# Subclasses are dataclasses too, so constructors inherit these arguments and only store them, as scikit-learn asks
@dataclass(kw_only=True, eq=False, repr=False)
class UncertaintyEstimator(ReportingMixin, ClassifierMixin, BaseEstimator):
    """The arguments and calls of every distiller, teacher and method.

    Parameters
    ----------
    model : Module, callable or None
        For ``fit(X, y)``: a trained module, wrapped as it is; a factory ``(n_features, n_classes) -> Module``; or
        None for a small MLP. The last two are trained first.
    false_alarm_rate : float
        The share of familiar rows that ``is_ood`` may flag.
    validation_fraction : float
        The share of rows held back when `fit` gets no ``validation``.
    classes : sequence or None
        The names of the model's outputs, in order.
    output : {"logits", "log_probs", "probs"} or None
        What the model returns. None detects it, as for the next three; see ``model_info_``.
    head : str or None
        The name of the module whose input is the last features.
    support_layers : sequence of str or None
        The names of the inner modules to watch.
    unpack : callable or None
        Splits a batch into ``(inputs, labels)``. `inputs` is a tensor, a tuple or a dict of keywords.
    copy_model : bool
        False shares the model's weights instead of copying them. They must then stay as they are.
    device : str, torch.device or None
        Where to run. None is the model's device.
    random_state : int, RandomState or None
        The same seed gives the same result.
    verbose : bool or "auto"
        Progress bars. "auto" shows them on long work in a terminal or notebook.

    Attributes
    ----------
    classes_ : ndarray
    threshold_ : float
        ``is_ood`` is ``score > threshold_``.
    """

    model: Any = None
    false_alarm_rate: float = 0.05
    validation_fraction: float = 0.15
    classes: Any = None
    output: str | None = None
    head: str | None = None
    support_layers: Sequence[str] | None = None
    unpack: Unpack | None = None
    copy_model: bool = True
    device: str | torch.device | None = None
    random_state: Any = None
    verbose: Verbose = "auto"

    def _keeps(self) -> str:
        """What `fit` keeps of the data: a "sample", a "summary" too, or all "rows", to train on."""
        return "summary"

    def _check(self, data: Any) -> None:
        """Refuse bad settings before any work is done."""
        check_fraction(self.false_alarm_rate, "false_alarm_rate")
        check_fraction(self.validation_fraction, "validation_fraction")

    def _check_network(self, job: Job) -> None:
        """Refuse a model that the method cannot handle, before the data is read."""

    def _fit(self, job: Job) -> nn.Module:
        """The fitted method: a `Part` from a dict of inputs to tensors keyed as `Uncertainty` is."""
        raise NotImplementedError

    def fit(
        self: E,
        X: Any = None,
        y: Any = None,
        *,
        model: Any = None,
        data: Any = None,
        validation: Any = None,
        transfer: Any = None,
    ) -> E:
        """Fit as ``fit(model, data)``, around a trained model that is never changed, or as ``fit(X, y)``.

        Parameters
        ----------
        data
            A DataLoader, Dataset, iterable of batches, tensor, array, DataFrame or ``(X, y)`` pair.
        validation
            Rows that the model was not trained on. They set the ``is_ood`` threshold and, if labelled, the
            temperature. Without them a share of `data` is held back, and no temperature is fitted.
        transfer
            Extra unlabelled inputs to query a teacher on.
        """
        if is_model(X):
            model, X, y = X, y, None
        elif is_model(y):
            raise TypeError("The model must come first. Call fit(model, data).")
        elif callable(X) or isinstance(X, BaseEstimator) or (isinstance(X, Mapping) and isinstance(y, DataLoader)):
            raise not_a_model(X)
        if X is not None and data is not None:
            raise TypeError("fit got its data twice. Call fit(model, data) or fit(X, y).")
        model, data = self.model if model is None else model, X if data is None else data
        if data is None:
            raise ValueError("fit got no data. Call fit(model, data) or fit(X, y).")
        draft = type(self)(**self.get_params(deep=False))  # so that a failure leaves an earlier fit whole
        draft._check(data)
        with isolated(resolve_seed(self.random_state)):
            job = draft._read(model, data, y, validation, transfer)
            warn_if_memorised(job, draft._fit_job(job)["probs"])
        for name in fitted_state(self):
            delattr(self, name)
        self.__dict__.update(vars(draft))
        return self

    def _read(self, model: Any, data: Any, y: Any, validation: Any, transfer: Any) -> Job:
        reader = Reader(self)
        if is_one_shot(data) and (validation is data or transfer is data):
            raise ValueError("One generator was given twice, and can be read once only. Pass a list or a DataLoader.")
        if is_model(model):
            data = self._table_checked(data if y is None else (data, y), reset=True)
            validation = self._table_checked(validation)
            job, batches = reader.wrap(model, data)
        else:
            if y is None and isinstance(data, tuple) and len(data) == 2 and is_array(data[0]):
                data, y = data
            if y is None:
                raise ValueError(
                    f"{type(self).__name__} requires y to be passed, but the target y is None. "
                    "Call fit(X, y) to train a network, or fit(model, data) with a trained torch.nn.Module."
                )
            x, y = validate_data(self, data, y, **TABLE_CHECKS)
            job, batches, validation = reader.train_on_table(model, x, y, self._table_checked(validation))
        self._check_network(job)
        return reader.read(job, batches, validation, self._table_checked(transfer), self._keeps())

    def _fit_job(self, job: Job) -> Arrays:
        """Fit, set the threshold, and return the outputs on the rows that set it."""
        self.network_, self.classes_ = job.network, job.classes
        self._install(self._fit(job), job)
        return self._set_threshold(job)

    def _install(self, module: nn.Module, job: Job) -> None:
        self.module_ = module.to(job.network.device).eval()
        shared = set() if self.copy_model else set(job.network.parameters())
        for parameter in set(module.parameters()) - shared:
            parameter.requires_grad_(False)

    def _set_threshold(self, job: Job) -> Arrays:
        module = self.module_
        if isinstance(module, Readout) and module.network is job.network:
            with torch.no_grad():
                chunks = job.held_seen.chunks(job.network.device)
                held = _joined([_arrays(module.read(seen)) for seen in chunks])
        else:
            held = _joined([self._run(batch) for batch in job.held])
        if not np.isfinite(held["score"]).all():
            raise ValueError("The fit gave scores that are not finite. Check the model's weights and input scale.")
        self.threshold_ = alarm_threshold(held["score"], self.false_alarm_rate)
        return held

    def _table_checked(self, data: Any, reset: bool = False) -> Any:
        """scikit-learn's checks of columns and their names, for DataFrames and for estimators fitted on a table."""
        if data is None or isinstance(data, Tensor):
            return data
        if isinstance(data, tuple) and data:
            return (self._table_checked(data[0], reset), *data[1:])
        table = is_array(data) or hasattr(data, "__array__") or sparse.issparse(data)
        if hasattr(data, "columns") or (table and hasattr(self, "n_features_in_")):
            return validate_data(self, data, reset=reset, **TABLE_CHECKS)
        return data

    def _require_fit(self) -> None:
        if "module_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit(model, data) first.")

    def _batches(self, data: Any, labels: bool = False) -> Iterator[Batch]:
        """The user's data as batches, with labels if they are asked for and present."""
        self._require_fit()
        classes = self.classes_ if labels else None
        if isinstance(data, Tensor) and self.network_.takes_whole(data):
            yield Batch({"0": data.detach() if data.requires_grad else data})
            return
        with nullcontext() if is_array(data) else generators_kept():  # a DataLoader draws a seed
            batches = self.network_.batches(self._table_checked(data), self.unpack, classes)
            yield from progress(batches, "Predicting", self.verbose)

    def _run(self, batch: Batch, module: Any = None) -> Arrays:
        """Checked outputs for one batch. A `Readout` adds its network's "logits"."""
        module = self.module_ if module is None else module
        try:
            with torch.inference_mode():
                outputs = _arrays((module.quick if isinstance(module, Readout) else module)(batch.inputs))
        except (RuntimeError, ValueError) as error:
            self.network_.blame_shape(batch, error)
            raise
        if not np.isfinite(outputs["score"]).all():
            check_inputs(batch)
            check_logits(self.network_.observe([batch]).logits)
            raise ValueError("The model's activations overflowed to NaN or infinity. Check the scale of the inputs.")
        return outputs

    def _uncertainty(self, parts: list[Arrays], threshold: float | None = None) -> Uncertainty:
        outputs = _joined(parts)
        index = outputs["label"] if "label" in outputs else outputs["probs"].argmax(1)
        flagged = outputs["score"] > np.float64(self.threshold_ if threshold is None else threshold)
        outputs = {**outputs, "label": self.classes_[index], "is_ood": flagged}
        return Uncertainty(*map(outputs.get, FIELDS))  # type: ignore[arg-type]

    def predict_uncertainty(self, x: Any) -> Uncertainty:
        """Labels, probabilities and uncertainties for `x`, which is any data that `fit` takes."""
        return self._uncertainty([self._run(batch) for batch in self._batches(x)])

    def predict(self, X: Any) -> np.ndarray:
        """The predicted classes."""
        return np.concatenate([self._uncertainty([self._run(batch)]).label for batch in self._batches(X)])

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities shaped (rows, classes)."""
        return np.concatenate([self._run(batch)["probs"] for batch in self._batches(X)])

    def score_ood(self, in_data: Any, out_data: Any, measure: str | None = None) -> OODScore:
        """How well `measure` tells `out_data`, the positive class, from `in_data`.

        `measure` is "score" (the default), "total", "aleatoric", "epistemic", "max_probability",
        "differential_entropy" or "precision". Each is signed so that higher is more uncertain.
        """
        inside, outside = (
            np.concatenate([measure_of(self._uncertainty([self._run(b)]), measure) for b in self._batches(data)])
            for data in (in_data, out_data)
        )
        return ood_score(inside, outside)

    @property
    def model_info_(self) -> ModelInfo:
        """What was found, or set, about the model."""
        self._require_fit()
        return self.network_.info

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically, for `posthocdir.load`. It holds no pickle."""
        self._require_fit()
        save_estimator(self, path)

    def to_module(self) -> nn.Module:
        """A separate `nn.Module` from the model's inputs to a dict of tensors, keyed as `Uncertainty` is."""
        self._require_fit()
        with torch.inference_mode(False):
            module = UncertaintyModule(private_copy(self.module_), self.threshold_, self.classes_)
            return module.requires_grad_(False).eval()

    def export_onnx(self, path: str | Path, example: Any) -> None:
        """Write `to_module()` as ONNX with a free batch size, traced on the batch `example`. Needs the extra "onnx"."""
        inputs = next(self._batches(example)).inputs
        module: Any = self.to_module()
        write_onnx(module, self.network_.prepare(inputs), path, sequences=self.network_.mask is not None)

    def __sklearn_clone__(self: E) -> E:
        # Users' networks and data are never changed, so clones share them
        settings = self.get_params(deep=False)
        cloned = {k: clone(v) for k, v in settings.items() if isinstance(v, BaseEstimator) and not is_model(v)}
        return type(self)(**{**settings, **cloned, "random_state": copy.deepcopy(self.random_state)})

    def __sklearn_is_fitted__(self) -> bool:
        return "module_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_memory"}


def _arrays(outputs: Outputs) -> Arrays:
    if isinstance(outputs["score"], np.ndarray):
        return outputs  # type: ignore[return-value]
    return {name: value.numpy(force=True) for name, value in outputs.items()}


def _joined(parts: list[Arrays]) -> Arrays:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
