"""What every estimator shares: `fit`, and the calls that predict, decide, learn and ship."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import Tags
from torch import nn
from torch.utils.data import DataLoader

from .data.batches import is_one_shot
from .data.items import Preprocess
from .data.rows import Rows
from .data.signature import Unpack
from .data.unshuffled import unshuffled
from .evaluation.measures import measure_of
from .evaluation.metrics import ood_score
from .fitting.context import FOLDS, FitContext, HeldOut, Need
from .fitting.diagnostics import warn_if_memorised, warn_if_no_softmax, warn_of_labels
from .fitting.read import Reader
from .fitting.reweighting import checked_prior
from .inference.abstaining import abstention_rule, with_costs
from .inference.calibration import calibrated
from .inference.calibration_rows import CalibrationRows, require_rule
from .inference.export import UncertaintyModule, write_onnx
from .inference.neighbours import find_neighbours
from .inference.prediction_sets import conformal_rule
from .inference.predictor import Predictor
from .inference.reading import predictor_of, read_batches
from .inference.selection import select_rows
from .inference.spans import span_frame
from .inference.update import MOST_KEPT, News, check_teachable, updated, warn_of_losses
from .models.built_in import Precomputed
from .models.copies import is_model, not_a_model, private_copy
from .models.headed import NetworkWithHead
from .models.network import Network
from .models.pretrained import brought_by
from .monitoring.monitor import Monitor
from .monitoring.start import start_monitor
from .reports.compare import compare
from .reports.report import Report
from .results import ModelInfo, Neighbours, OODScore, Uncertainty
from .runtime.arguments import check_choice, check_fraction
from .runtime.generators import isolated, resolve_seed
from .runtime.progress import Verbose, progress, reporting
from .storage.files import save_estimator
from .storage.pickling import VersionedEstimator
from .storage.writer import fitted_state
from .tasks.task import TASK_NAMES, refuse_for

E = TypeVar("E", bound="UncertaintyEstimator")


def _from_predictor(name: str) -> Any:
    """A fitted attribute that the predictor holds. One that is None there is absent."""

    def get(estimator: "UncertaintyEstimator") -> Any:
        if (value := getattr(predictor_of(estimator), name)) is None:
            raise AttributeError(f"{name}_ is not set.")
        return value

    def put(estimator: "UncertaintyEstimator", value: Any) -> None:  # copies of an estimator share one predictor
        estimator.predictor_ = predictor_of(estimator).replaced(**{name: value})

    return property(get, put)


# Subclasses are dataclasses too, so constructors inherit these arguments and only store them, as scikit-learn asks
@dataclass(kw_only=True, eq=False, repr=False)
class UncertaintyEstimator(VersionedEstimator, ClassifierMixin, BaseEstimator):
    """The arguments and calls of every distiller, teacher and method.

    Parameters
    ----------
    model : Module, callable or None
        For ``fit(X, y)``: a trained module, wrapped as it is; a factory ``(n_features, n_classes) -> Module``; or
        None for a small MLP. The last two are trained first.
    task : {"pixels", "tokens", "multilabel"} or None
        What the model classifies. None is one class per row. `Uncertainty` gives the shapes of the others.
    false_alarm_rate : float
        The share of familiar rows that ``is_ood`` may flag.
    calibration : {"temperature", "vector"}
        "vector" also fits a scale and an offset for each class on labelled validation rows, as far as cross-validation
        bears them out. ``label`` then follows ``probs``, and may differ from the model's.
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
    preprocess : callable or None
        From a list of raw items, such as strings, paths or PIL images, to the model's inputs. Data may then be raw
        items, or ``(items, labels)``.
    ignore_index : label or None
        One more label that means "no label", beside -100.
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
    false_alarm_rate_ : float
        The rate that the threshold was set for. A new `false_alarm_rate` takes effect at the next `fit`.
    """

    model: Any = None
    task: str | None = None
    false_alarm_rate: float = 0.05
    calibration: str = "temperature"
    validation_fraction: float = 0.15
    classes: Any = None
    output: str | None = None
    head: str | None = None
    support_layers: Sequence[str] | None = None
    unpack: Unpack | None = None
    preprocess: Preprocess | None = None
    ignore_index: Any = None
    copy_model: bool = True
    device: str | torch.device | None = None
    random_state: Any = None
    verbose: Verbose = "auto"

    _takes_tasks = False  # whether the method works for any value of `task`

    classes_ = _from_predictor("classes")
    threshold_ = _from_predictor("threshold")
    false_alarm_rate_ = _from_predictor("false_alarm_rate")
    conformal_ = _from_predictor("conformal")
    abstention_ = _from_predictor("abstention")

    def _data_needed(self) -> Need:
        """What `fit` must keep of the data."""
        return Need.SUMMARY

    def _check(self, data: Any) -> None:
        """Refuse bad settings before any work is done."""
        check_choice(self.task, "task", TASK_NAMES)
        if not self._takes_tasks:
            refuse_for(self.task, type(self).__name__)
        check_fraction(self.false_alarm_rate, "false_alarm_rate")
        check_choice(self.calibration, "calibration", ("temperature", "vector"))
        check_fraction(self.validation_fraction, "validation_fraction")
        if self.preprocess is not None and not callable(self.preprocess):
            raise TypeError(f"preprocess={self.preprocess!r} is not callable. Pass a function of a list of raw items.")

    def _reads_layers(self) -> bool:
        """Whether the method reads the inner layers."""
        return False

    def _keeps_weights(self) -> bool:
        """Whether the method starts from the model's weights, so that those must be trained."""
        return True

    def _runs_network(self) -> bool:
        """Whether the method needs more of the model than one pass's outputs."""
        return self._data_needed() >= Need.PASSES

    def _check_network(self, network: Network) -> None:
        """Refuse a model that the method cannot handle, before the data is read."""

    def _solve(self, context: FitContext) -> nn.Module:
        """The fitted method: a `NetworkWithHead` or a `SampledNetwork`."""
        raise NotImplementedError

    def _finish(self, context: FitContext) -> None:
        """Whatever a method does once ``predictor_`` is calibrated."""

    def fit(
        self: E,
        X: Any = None,
        y: Any = None,
        *,
        model: Any = None,
        data: Any = None,
        validation: Any = None,
        transfer: Any = None,
        groups: Any = None,
    ) -> E:
        """Fit as ``fit(model, data)`` or ``fit(model, validation=rows)``, around a trained model, or as ``fit(X, y)``.

        Parameters
        ----------
        model
            A module, which is never changed; a skorch net; a transformers pipeline; or "precomputed", if the data is a
            dict of its saved "logits", and perhaps "features", "layers" and "labels".
        data
            A DataLoader, Dataset, iterable of batches, tensor, array, DataFrame or ``(X, y)`` pair.
        validation
            Rows that the model was not trained on. They set the ``is_ood`` threshold and, if labelled, the
            temperature. Without them a share of `data` is held back, and no temperature is fitted. Without
            `data` they are one pool, which serves every step by cross-fitting.
        transfer
            Extra unlabelled inputs to query a teacher on.
        groups : array, str or None
            The unit that each row belongs to, such as a patient: a value for each row, or the name of a key or column.
            A unit is then never split, and the threshold counts units.

        Returns
        -------
        self
            Fitted. After an error, an earlier fit stays whole.
        """
        X, model = (
            Precomputed() if isinstance(x, str) and x == "precomputed" else x
            for x in (X, self.model if model is None else model)
        )
        if is_model(X):
            model, X, y = X, y, None
        elif is_model(y):
            raise TypeError("The model must come first. Call fit(model, data).")
        elif callable(X) or isinstance(X, BaseEstimator) or (isinstance(X, Mapping) and isinstance(y, DataLoader)):
            raise not_a_model(X)
        if X is not None and data is not None:
            raise TypeError("fit got its data twice. Call fit(model, data) or fit(X, y).")
        data = X if data is None else data
        if pool := data is None and validation is not None and is_model(model):
            data, validation = validation, None
        if data is None:
            raise ValueError("fit got no data. Call fit(model, data), fit(model, validation=rows) or fit(X, y).")
        if is_one_shot(data) and (validation is data or transfer is data):
            raise ValueError("One generator was given twice, and can be read once only. Pass a list or a DataLoader.")
        settings = self.get_params(deep=False)
        brought = {name: value for name, value in brought_by(model).items() if settings[name] is None}
        draft = type(self)(**settings | brought)  # so that a failure leaves an earlier fit whole
        draft._check(data)
        with isolated(resolve_seed(self.random_state)), reporting(self.verbose):
            context = draft._read(
                Reader(draft, draft._reads_layers(), groups, pool), model, data, y, validation, transfer
            )
            mislabelled = draft._keeps_weights() and warn_of_labels(context)
            if draft.calibration == "vector" and not (context.validated and context.held.labelled):
                raise ValueError(
                    "calibration='vector' needs labelled rows that the model has not seen. Pass validation=."
                )
            warn_if_no_softmax(context, declared=draft.output is not None)
            draft._solve_and_calibrate(context, draft._cross_fit(context))
            warn_if_memorised(context, draft.predictor_.reference, mislabelled)
        for name in fitted_state(self):
            delattr(self, name)
        self.__dict__.update({name: value for name, value in vars(draft).items() if name not in brought})
        if "preprocess" in brought:
            self.preprocess_ = brought["preprocess"]
        return self

    def _read(self, reader: Reader, model: Any, data: Any, y: Any, validation: Any, transfer: Any) -> FitContext:
        """Inspect the model, refuse it if the method cannot use it, and only then read the data, once."""
        need = self._data_needed()
        context, batches, validation = reader.open(model, data, y, validation)
        Nested(self).check_network(context.network)
        if need is Need.ALL_ROWS:
            context.network.require_separable(f"{type(self).__name__} with these settings trains on the inputs, so it")
        return reader.read(context, batches, validation, transfer, need)

    def _cross_fit(self, context: FitContext) -> list[Any]:
        """For one pool of rows, a head fitted without each fold, so that each row is judged as a new one will be."""
        if not context.pooled or self._data_needed() is Need.SAMPLE:
            return []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the fit on all rows says it once
            methods = [self._solve(fold) for fold in progress(context.folds(), "Cross-fitting", total=FOLDS)]
        return [
            method.head.to(context.network.device).eval() for method in methods if isinstance(method, NetworkWithHead)
        ]

    def _solve_and_calibrate(self, context: FitContext, fold_heads: Sequence[Any] = ()) -> None:
        """Fit the method on the training rows, and then its scales and thresholds on the held-out ones."""
        method = self._solve(context).to(context.network.device).eval()
        shared = set() if self.copy_model else set(context.network.parameters())
        for parameter in set(method.parameters()) - shared:
            parameter.requires_grad_(False)
        rate = self.false_alarm_rate
        fields = {"classes": context.classes, "false_alarm_rate": rate, "calibration": self.calibration}
        draft = Predictor(network=context.network, method=method, threshold=0.0, **fields)
        context.held_out.fold_heads = fold_heads
        self.predictor_: Predictor = calibrated(draft.eval(), context.held_out, rate)
        context.held_out.fold_heads = ()
        self._finish(context)

    def _output(self, x: Any, name: str) -> np.ndarray:
        return predictor_of(self).collected(read_batches(self, x), [name])[name]

    def predict_uncertainty(self, x: Any) -> Uncertainty:
        """Labels, probabilities and uncertainties for `x`, which is any data that `fit` takes.

        Returns
        -------
        Uncertainty
            One row per input.
        """
        return predictor_of(self).answer(read_batches(self, x))

    def predict(self, X: Any) -> np.ndarray:
        """The predicted classes.

        Returns
        -------
        ndarray of shape (rows,)
            Values of ``classes_``. With a `task`, the ``label`` of `Uncertainty`.
        """
        return predictor_of(self).named(self._output(X, "label"))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The predictive probabilities.

        Returns
        -------
        ndarray of shape (rows, classes)
            In the order of ``classes_``. With a `task`, the ``probs`` of `Uncertainty`.
        """
        return self._output(X, "probs")

    def score_ood(self, in_data: Any, out_data: Any, measure: str | None = None) -> OODScore:
        """How well `measure` tells `out_data`, the positive class, from `in_data`.

        `measure` is "score" (the default), "risk", "total", "aleatoric", "epistemic", "max_probability",
        "differential_entropy" or "precision". Each is signed so that higher is more uncertain. Rows are ranked, also
        with a `task`: by their ``score``, or by the mean of another measure.

        Returns
        -------
        OODScore
            AUROC, AUPR and FPR95, as fractions.
        """
        inside, outside = (
            np.concatenate([measure_of(self.predictor_.answer([batch]), measure) for batch in read_batches(self, data)])
            for data in (in_data, out_data)
        )
        return ood_score(inside, outside)

    def conformalize(
        self: E,
        data: Any,
        coverage: float | Mapping[Any, float] = 0.9,
        *,
        score: str = "plain",
        class_conditional: bool = False,
        confidence: float | None = None,
        groups: Any = None,
        by: Any = None,
    ) -> E:
        """Calibrate `predict_set` by split conformal prediction.

        With a `task` it is conformal risk control: on average, a new row's sets hold at least the share `coverage` of
        its true pixels, tags or labels.

        Parameters
        ----------
        data
            Labelled rows that neither the model nor `fit` has seen: at least coverage / (1 − coverage) of them.
        coverage : float or dict
            The least probability that the set of a new row from the same source holds its label. A dict gives a level
            for each class, and a class that it leaves out gets 0.9.
        score : {"plain", "adaptive"}
            "plain" gives the smallest sets on average, some of them empty. "adaptive" gives larger sets to harder
            rows, and none is empty.
        class_conditional : bool
            Whether the coverage must hold within every class. A class with too few rows is then always in the set.
        confidence : float or None
            The probability that the levels hold for this calibration. With None they hold on average over calibrations.
        groups : array, str or None
            The unit that each row belongs to, such as a patient: a value for each row, or the name of a key or column.
            Without it the rows must be independent.
        by : array, str, list of str or None
            Each row's subgroup, in the same forms. The coverage then holds within each, and predictions need none.

        Returns
        -------
        self
            With the thresholds in ``conformal_`` and, after `by`, the subgroup that is "binding" and any with
            "too_few".
        """
        rows = CalibrationRows(self, predictor_of(self), data, "conformalize", groups=groups, by=by)
        self.conformal_ = conformal_rule(rows, coverage, score, class_conditional, confidence)
        return self

    def predict_set(self, x: Any) -> np.ndarray:
        """Each row's conformal set of classes, which `predict_uncertainty` also gives, as ``in_set``.

        Returns
        -------
        ndarray of bool, of shape (rows, classes)
            True for the classes in the set. With a `task` it is shaped as ``probs`` is.
        """
        require_rule(predictor_of(self).conformal, "predict_set has no thresholds. Call conformalize(data)")
        return self._output(x, "in_set")

    def calibrate_abstention(
        self: E,
        data: Any,
        *,
        error_rate: float | None = None,
        coverage: float | None = None,
        confidence: float | None = None,
        measure: str = "risk",
        outliers: Any = None,
        outlier_share: float | None = None,
        class_conditional: bool = False,
        costs: Any = None,
        groups: Any = None,
        by: Any = None,
    ) -> E:
        """Set the threshold of `abstains` on held-out rows, for one of two targets.

        With a `task`, each pixel, tag or label is answered or declined, and each row weighs the same in the target.
        For a tagger with BIO tags, `error_rate` is that of the entities of `predict_spans`.

        Parameters
        ----------
        error_rate : float or None
            Answer as many rows as possible, with at most this share of the answers wrong. It needs labels.
        coverage : float or None
            Answer at least this share of new rows, on average.
        confidence : float or None
            The probability that `error_rate` holds on new rows. With None it holds on `data`, and new rows may
            fall on either side of it.
        measure : str
            What ranks the rows, named as in `score_ood`.
        outliers : data or None
            Rows that must not be answered. With them the rule also declines rows of a high ``score``, the target
            holds for traffic that contains such rows, and an answer to one counts as wrong.
        outlier_share : float or None
            Their share of that traffic. None takes their share of the rows given.
        class_conditional : bool
            Whether the target must hold among the answers of each class, so that `error_rate` bounds its precision.
        costs : array of shape (classes, classes) or None
            ``costs[true, answer]``. ``label`` is then the cheapest answer, and rows are ranked by its expected cost.
        groups, by
            As in `conformalize`.

        Returns
        -------
        self
            With the rule in ``abstention_``.
        """
        predictor = with_costs(predictor_of(self), costs)
        needs_labels = None if error_rate is None else "error_rate="
        rows = CalibrationRows(self, predictor, data, needs_labels, groups=groups, by=by)
        outside = None if outliers is None else CalibrationRows(self, predictor, outliers, None, outlying=True)
        targets = {"error_rate": error_rate, "coverage": coverage, "confidence": confidence}
        with isolated(resolve_seed(self.random_state)):
            self.abstention_ = abstention_rule(
                rows, measure, bool(class_conditional), outside, outlier_share, **targets
            )
        return self

    def abstains(self, x: Any) -> np.ndarray:
        """Which predictions are too uncertain to use. `predict_uncertainty` gives this too.

        Returns
        -------
        ndarray of bool, of shape (rows,)
            True where no answer should be given. With a `task` it is shaped as ``label`` is.
        """
        require_rule(predictor_of(self).abstention, "abstains has no threshold. Call calibrate_abstention(data, ...)")
        return self._output(x, "abstains")

    def predict_spans(self, x: Any) -> Any:
        """A tagger's entities, for ``task="tokens"`` with `classes` in the BIO scheme. Needs pandas.

        Returns
        -------
        DataFrame
            A row for each entity: its "row" in `x`; its "start" and its exclusive "end", in characters for strings and
            in tokens otherwise; its type as "label"; the "risk" that it is not exactly right; "is_ood" if any of its
            words is flagged; and "abstains" if any is declined, or the word after it.
        """
        return span_frame(predictor_of(self), read_batches(self, x))

    def update(self: E, *, familiar: Any = None, outliers: Any = None, validation: Any = None, prior: Any = None) -> E:
        """Learn from rows that turned up after `fit`. Each argument is any data that `fit` takes.

        `familiar` and `outliers` move ``score`` and ``is_ood`` only, and add to those of earlier calls. False alarms
        stay at their rate. Prediction sets and abstention are cleared, with a warning, where they would not hold.

        Parameters
        ----------
        familiar : data or None
            At least 10 rows of a new source, which should no longer be flagged.
        outliers : data or None
            Rows of a kind that should be flagged. They are used as far as cross-validation shows that they help.
        validation : data or None
            Rows that the model was not trained on. They set the threshold again, at the current `false_alarm_rate`,
            and the temperature too if they have labels.
        prior : dict, array of shape (classes,) or None
            The classes' shares in deployment. ``probs`` is corrected for them by Bayes' rule, and ``label`` follows it.

        Returns
        -------
        self
            After an error it is as it was.
        """
        old = predictor_of(self)
        given = [data for data in (familiar, outliers, validation) if data is not None]
        if not given and prior is None:
            raise ValueError("update got no rows. Pass familiar=, outliers=, validation= or prior=.")
        shares = None if prior is None else checked_prior(prior, old.classes, old.network.task.likelihood)
        if outliers is not None and (outliers is familiar or outliers is validation):
            raise ValueError("The same rows were given as outliers and as familiar ones. Pass them as one of the two.")
        if familiar is validation and is_one_shot(familiar):
            raise ValueError("One generator was given twice, and can be read once only. Pass a list or a DataLoader.")
        check_fraction(self.false_alarm_rate, "false_alarm_rate")
        if familiar is not None or outliers is not None:
            check_teachable(old, validation is not None, familiar is not None)
        reader, context = Reader(self), FitContext(old.network, old.classes, self.verbose)

        def sampled(data: Any) -> Rows | None:
            return None if data is None else reader.sample(context, data, labels=False).sample(MOST_KEPT)

        with isolated(resolve_seed(self.random_state)), reporting(self.verbose):
            held_out = None if validation is None else HeldOut(old.network, reader.sample(context, validation), True)
            news = News(sampled(familiar), sampled(outliers), held_out, shares)
            names = [name for name in ("predictor_", "plain_predictor_") if name in vars(self)]  # a flow keeps both
            new: dict[str, Any] = {name: updated(getattr(self, name), news, self.false_alarm_rate) for name in names}
        warn_of_losses(old, new["predictor_"], news)
        self.__dict__.update(new)
        if held_out is not None and "_memory" in vars(self):  # the rows that a later flow sets its threshold on
            self.__dict__["_memory"] = vars(self)["_memory"][0], held_out.rows
        return self

    def monitor(self, false_alarm_rate: float = 0.01, *, window: int = 1000, reference: Any = None) -> Monitor:
        """Start to watch a stream for drift, and to estimate its accuracy without labels.

        Parameters
        ----------
        false_alarm_rate : float
            The chance of ever raising a false alarm, however long the monitor runs.
        window : int
            How many of the latest rows its accuracy and its flagged share cover. At most 100,000.
        reference : data or None
            Rows of normal traffic that the model was not trained on, best with labels. None takes what `fit` kept of
            its validation rows.

        Returns
        -------
        Monitor
            Pass each batch to its `observe`.
        """
        return start_monitor(self, reference, Monitor(false_alarm_rate=false_alarm_rate, window=window))

    def neighbours(self, x: Any, data: Any, k: int = 5) -> Neighbours:
        """The `k` rows of `data` nearest to each row of `x`, in the space that the score uses.

        `data` is read once and not kept. A method whose score is no distance uses the model's last features.

        Returns
        -------
        Neighbours
            Their indices, distances and labels. For a loader, shuffled or not, the indices are into its data set.
        """
        data, indices = unshuffled(data)
        found = find_neighbours(predictor_of(self), read_batches(self, x), read_batches(self, data, labels=True), k)
        return found if indices is None else replace(found, indices=indices[found.indices])

    def select(self, pool: Any, n: int) -> np.ndarray:
        """Pick `n` rows to label, at most 4,096, which are uncertain and unlike each other.

        Returns
        -------
        ndarray of int, of shape (n,)
            Distinct indices into `pool`, most useful first. For a loader they are into its data set.
        """
        pool, indices = unshuffled(pool)
        picks = select_rows(predictor_of(self), read_batches(self, pool), n).numpy()
        return picks if indices is None else indices[picks]

    def report(
        self, test_data: Any, ood: Mapping[str, Any] | None = None, shifts: Any = None, **options: Any
    ) -> Report:
        """Measure calibration, detection of unfamiliar inputs, the gain from abstaining, and their decay under shift.

        Parameters
        ----------
        test_data
            Labelled rows that neither the model nor `fit` has seen.
        ood : dict of str to data, or None
            Named sets of unfamiliar inputs.
        shifts : str, Shift, callable, a list or dict of those, or None
            Changes to the test rows, such as "auto" or ``["rotation", "corruptions"]``.
        **options
            ``domains``, ``measure`` and the other keywords of `posthocdir.compare`, which also states the limits.

        Returns
        -------
        Report
            Print it, or save it as a page or as JSON.
        """
        return compare({type(self).__name__: self}, test_data, ood, shifts, **options)

    @property
    def model_info_(self) -> ModelInfo:
        """What was found, or set, about the model."""
        return predictor_of(self).network.info

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically, for `posthocdir.load`. It holds no pickle."""
        predictor_of(self)
        save_estimator(self, path)

    def to_module(self) -> nn.Module:
        """The fitted estimator as a separate, frozen torch module.

        Returns
        -------
        Module
            From the model's inputs to a dict of tensors, keyed as `Uncertainty` is.
        """
        with torch.inference_mode(False):
            module = UncertaintyModule(private_copy(predictor_of(self).for_serving()))
            return module.requires_grad_(False).eval()

    def export_onnx(self, path: str | Path, example: Any) -> None:
        """Write `to_module()` as ONNX with a free batch size, traced on the batch `example`. Needs the extra "onnx"."""
        inputs, network = next(read_batches(self, example)).inputs, self.predictor_.network
        network.require_separable("An export with a free batch size")
        if network.has_windows:
            raise ValueError("ONNX cannot express where the model's windows lie. Fit and export the inner network.")
        module: Any = self.to_module()
        write_onnx(
            module,
            network.prepare(inputs),
            path,
            sequences=network.mask is not None or network.pad_value is not None or network.task.name == "tokens",
        )

    def __sklearn_clone__(self: E) -> E:
        # Users' networks and data are never changed, so clones share them
        settings = self.get_params(deep=False)
        cloned = {k: clone(v) for k, v in settings.items() if isinstance(v, BaseEstimator) and not is_model(v)}
        return type(self)(**{**settings, **cloned, "random_state": copy.deepcopy(self.random_state)})

    def __sklearn_is_fitted__(self) -> bool:
        return "predictor_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@dataclass(frozen=True)
class Nested:
    """An estimator that another one fits, on a context that it has read for both."""

    estimator: UncertaintyEstimator

    def check(self, data: Any) -> None:
        self.estimator._check(data)

    def check_network(self, network: Network) -> None:
        if self.estimator._runs_network():
            network.require_model(type(self.estimator).__name__)
        self.estimator._check_network(network)

    def data_needed(self) -> Need:
        return self.estimator._data_needed()

    def fit(self, context: FitContext) -> None:
        self.estimator._solve_and_calibrate(context)
        self.estimator.predictor_ = self.estimator.predictor_.for_serving()  # the outer one keeps the held-out rows
