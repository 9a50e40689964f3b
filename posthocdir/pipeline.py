"""scikit-learn's pipeline, with this library's calls sent through its transformers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import sklearn.pipeline
from sklearn.compose import ColumnTransformer
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .data.groups import RowValues
from .data.values import is_array
from .monitoring.monitor import Monitor
from .reports.compare import compare
from .reports.report import Report
from .storage.files import save_estimator

BY_ROW = ("groups", "by")  # arguments that may name columns of the raw table


def _table_in(data: Any) -> Any:
    return data[0] if isinstance(data, tuple) and data else data


def _named_columns(given: Any, data: Any) -> list[str]:
    """Those of the DataFrame in `data` that ``groups=`` or ``by=`` names, if it names any."""
    keys = RowValues("groups", given).keys if isinstance(given, str | list) and len(given) else []
    return keys if all(key in getattr(_table_in(data), "columns", ()) for key in keys) else []


def _values_by_row(given: Any, data: Any) -> Any:
    """The values of the columns that `given` names, since no name outlasts the transformers. Or else `given`."""
    keys = _named_columns(given, data)
    return _table_in(data)[keys if len(keys) > 1 else keys[0]].to_numpy() if keys else given


def _selects(step: Any, column: str) -> bool:
    """Whether `step` names the `column` as an input, or takes none but those that it lists."""
    if isinstance(step, sklearn.pipeline.Pipeline):
        return _selects(step.steps[0][1], column)
    if not isinstance(step, ColumnTransformer):
        return False
    lists = [columns for *_, columns in step.transformers]
    named = any(column in np.ravel(columns).tolist() for columns in lists)
    return named or (step.remainder == "drop" and not any(isinstance(c, slice) or callable(c) for c in lists))


def _final_step_has(name: str) -> Callable[["Pipeline"], bool]:
    return lambda pipeline: hasattr(pipeline.steps[-1][1], name)


def _forwarded(name: str, data: tuple[str, ...], keywords: tuple[str, ...] = ()) -> Any:
    """A method of the last step, whose leading arguments are the `data` sets. Its `keywords` are data too."""

    def method(self: "Pipeline", *args: Any, **kwargs: Any) -> Any:
        rows = args[0] if args else kwargs.get(data[0]) if data else None
        by_row = {key: kwargs[key] for key in BY_ROW if key in kwargs and len(self.steps) > 1}
        apart = [column for given in by_row.values() for column in _named_columns(given, rows)]
        kwargs |= {key: _values_by_row(given, rows) for key, given in by_row.items()}
        args = (*(self._transformed(value, apart) for value in args[: len(data)]), *args[len(data) :])
        given = {id(value): value for key, value in kwargs.items() if key in data + keywords}
        changed = {
            key: self._transformed(value, apart) for key, value in given.items()
        }  # the same rows stay one object
        kwargs |= {key: changed[id(value)] for key, value in kwargs.items() if key in data + keywords}
        result = getattr(self[-1], name)(*args, **kwargs)
        return self if result is self[-1] else result

    method.__name__ = name
    method.__doc__ = f"""Transform the data, then call the last step's `{name}`.

    Returns
    -------
    object
        What that returns, with the pipeline in place of the step itself.
    """
    return available_if(_final_step_has(name))(method)


def _inherited(name: str) -> Any:
    """scikit-learn's own method, on `X` without the columns that only named the groups of `fit`."""

    def method(self: "Pipeline", X: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(sklearn.pipeline.Pipeline, name)(self, self._inputs(X), *args, **kwargs)

    return available_if(_final_step_has(name))(wraps(getattr(sklearn.pipeline.Pipeline, name))(method))


class Pipeline(sklearn.pipeline.Pipeline):
    """`sklearn.pipeline.Pipeline`, plus the calls of a posthocdir estimator in its last step.

    Data is ``X`` or an ``(X, y)`` pair. Transformers are saved, but not exported.
    """

    steps: list[tuple[str, Any]]

    def _inputs(self, X: Any, apart: Sequence[str] = ()) -> Any:
        """Without the columns that named the groups of `fit`, and those of `apart` that were no inputs there."""
        inputs = getattr(self.steps[0][1], "feature_names_in_", ())
        names = [*getattr(self, "apart_", ()), *(name for name in apart if name not in inputs)]
        return X.drop(columns=names, errors="ignore") if names and hasattr(X, "columns") else X

    def _transformed(self, data: Any, apart: Sequence[str] = ()) -> Any:
        if data is None or len(self.steps) == 1:
            return data
        if isinstance(data, tuple) and len(data) == 2 and (is_array(data[0]) or isinstance(data[0], list)):
            return self._transformed(data[0], apart), data[1]
        data = self._inputs(data, apart)
        for _, _, step in self._iter(with_final=False):
            data = step.transform(data)
        return data

    def fit(
        self, X: Any, y: Any = None, *, validation: Any = None, transfer: Any = None, groups: Any = None, **params: Any
    ) -> "Pipeline":
        """Fit the transformers on `X`, then the last step, with `validation` and `transfer` transformed alike.

        `groups` goes to the last step. A column that it names is no input, unless a ``ColumnTransformer`` names it too.

        Returns
        -------
        self
        """
        prefix = f"{self.steps[-1][0]}__"
        extra = {"validation": validation, "transfer": transfer}
        extra = {key: data for key, value in extra.items() if (data := params.pop(prefix + key, value)) is not None}
        self.__dict__.pop("apart_", None)
        if groups is not None and not extra and sklearn.get_config()["enable_metadata_routing"]:
            return super().fit(X, y, groups=groups, **params)  # to the steps that have asked for them
        if (groups := params.pop(prefix + "groups", groups)) is not None:
            if len(self.steps) > 1:
                calibrating = extra.get("validation", X)  # the rows whose groups count
                self.apart_ = [name for name in _named_columns(groups, calibrating) if not _selects(self[0], name)]
                groups, X = _values_by_row(groups, calibrating), self._inputs(X)
            params[prefix + "groups"] = groups
        elif not extra:
            return super().fit(X, y, **params)
        if len(self.steps) > 1:
            front = self[:-1]
            X = front.fit_transform(X, y, **{k: v for k, v in params.items() if not k.startswith(prefix)})
            self.steps = [*front.steps, self.steps[-1]]
        own = {key.removeprefix(prefix): value for key, value in params.items() if key.startswith(prefix)}
        self[-1].fit(X, y, **own, **{key: self._transformed(value) for key, value in extra.items()})
        return self

    predict = _inherited("predict")
    predict_proba = _inherited("predict_proba")
    score = _inherited("score")
    predict_uncertainty = _forwarded("predict_uncertainty", ("x",))
    score_ood = _forwarded("score_ood", ("in_data", "out_data"))
    explain = _forwarded("explain", ("x",))
    fidelity = _forwarded("fidelity", ("x",))
    sample_logits = _forwarded("sample_logits", ("x",))
    refine_with_flow = _forwarded("refine_with_flow", ("data", "validation"))
    conformalize = _forwarded("conformalize", ("data",))
    predict_set = _forwarded("predict_set", ("x",))
    predict_spans = _forwarded("predict_spans", ("x",))
    calibrate_abstention = _forwarded("calibrate_abstention", ("data",), ("outliers",))
    update = _forwarded("update", (), ("familiar", "outliers", "validation"))
    neighbours = _forwarded("neighbours", ("x", "data"))
    select = _forwarded("select", ("pool",))
    abstains = _forwarded("abstains", ("x",))

    @available_if(_final_step_has("monitor"))
    def monitor(self, false_alarm_rate: float = 0.01, *, window: int = 1000, reference: Any = None) -> Monitor:
        """The last step's `monitor`, which takes raw rows and has its own copy of the transformers.

        Returns
        -------
        Monitor
        """
        monitor = self[-1].monitor(false_alarm_rate, window=window, reference=self._transformed(reference))
        monitor.estimator_ = Pipeline([*copy.deepcopy(self.steps[:-1]), (self.steps[-1][0], monitor.estimator_)])
        monitor.estimator_.apart_ = getattr(self, "apart_", [])
        return monitor

    @available_if(_final_step_has("report"))
    def report(
        self, test_data: Any, ood: Mapping[str, Any] | None = None, shifts: Any = None, **options: Any
    ) -> Report:
        """The last step's `report`, on raw rows. Shifts change them before the transformers, as real drift does.

        Returns
        -------
        Report
        """
        return compare({type(self[-1]).__name__: self}, test_data, ood, shifts, **options)

    @available_if(_final_step_has("export_onnx"))
    def export_onnx(self, path: str | Path, example: Any) -> None:
        """The last step's `export_onnx`, if no transformer comes before it.

        Raises
        ------
        ValueError
            If one does. The file would take transformed rows, and answer raw ones wrongly with no error.
        """
        if names := [name for _, name, _ in self._iter(with_final=False)]:
            raise ValueError(
                f"ONNX is traced from torch, so it cannot hold the scikit-learn transformers {names}. Export the last "
                "step with pipeline[-1].export_onnx(path, pipeline[:-1].transform(example)) and transform the rows "
                "before each call, or ship the whole pipeline with save(path)."
            )
        self[-1].export_onnx(path, example)

    @available_if(_final_step_has("save"))
    def save(self, path: str | Path) -> None:
        """Write every step to one file with no pickle, for `posthocdir.load`. Transformers need the extra "skops".

        Raises
        ------
        TypeError
            If a step holds a function or class other than scikit-learn's own transformers. That needs pickle.
        """
        check_is_fitted(self)
        save_estimator(self, path)


def make_pipeline(*steps: Any, **options: Any) -> Pipeline:
    """A `Pipeline` whose steps are named after their classes.

    Returns
    -------
    Pipeline
        Not fitted yet.
    """
    return Pipeline(sklearn.pipeline.make_pipeline(*steps).steps, **options)
