"""The report, and the forms that it takes."""

import copy
import textwrap
from collections.abc import Iterable
from typing import Any

from ..storage.legacy.reports import released_report, released_wording
from .analysis import Study, analyse
from .checks import misses
from .document import Document
from .findings import findings
from .sections import plotted, render
from .tables import headline
from .wording import Finding, short

TITLE = "Uncertainty report"


class Report(Document):
    """Whether to trust a model: what `report` and `compare` return.

    ``print(report)`` gives a short summary, and a notebook shows the whole page. Only the page needs the extra
    "report". The numbers are fixed when the report is made, and it holds no estimator.
    """

    def __init__(self, study: Study, n_resamples: int, seed: int, title: str = TITLE) -> None:
        self._numbers = analyse(study, n_resamples, seed)
        self._title = title
        self._shown = plotted(study)
        self._verdicts = [finding._asdict() for finding in findings(self._numbers)]
        self._page: str | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_verdicts" not in state:
            verdicts = [released_wording(finding._asdict(), state) for finding in findings(state["_numbers"])]
            state = released_report(state) | {"_verdicts": verdicts}
        vars(self).update(state)

    def to_dict(self) -> dict[str, Any]:
        """Every number, as JSON values. A metric with no value is None, and "undefined" beside it says why.

        The softmax and each estimator have these keys. Intervals cover the sampling of the test rows only.

        - ``test``: the figures below, with error_at_coverage, cost_at_handover and intervals.
        - ``ood[name]``: auroc, aupr, fpr95, flagged, mean_entropy, intervals and by_measure. With rules, answered,
          set_size and mixed_error, which is the error with ``outlier_share`` drawn from this set.
        - ``shifts[name]``, by severity, and ``domains[name]``: the figures below, and an auroc against clean rows.
        - ``by[name]``: the figures below, with too_few, per_class and intervals.
        - ``per_class``: each class's rows, recall, precision, set_coverage, answer_error and means.
        - ``teacher``: the agreement of the labels, and rank correlations of the uncertainties, on 500 rows.
        - ``conformal``, ``abstention``: the settings of any rules.

        The figures of a labelled set are:

        - Always: rows, groups, accuracy, mean_recall, macro_f1, nll, brier, ece, ece_equal_mass, ece_by_chance,
          mean_confidence, mean_risk, mean_entropy, error_auroc, error_auprc, aurc, alc, flagged.
        - With two classes: sensitivity, specificity, ppv, npv, diagnostic_auroc.
        - With a task: places (how many predictions), unit, class_ece, positions_flagged, mean_iou.
        - With BIO tags: span_f1, span_precision, span_recall, span_confidence, span_ece, spans_flagged,
          spans_answered, span_error.
        - With rules: set_coverage, set_size, answered, answer_error, cost, answer_cost, effective_rows.

        Returns
        -------
        dict
            A new copy, with the keys "verdicts", "classes", "estimators" (by name) and "softmax". A comparison has
            "against" too, by the baseline's name and then by the other's.
        """
        return copy.deepcopy({"verdicts": self._verdicts, **self._numbers})

    def to_html(self) -> str:
        """One self-contained page, with no script.

        Returns
        -------
        str
        """
        if self._page is None:
            found = [Finding(**verdict) for verdict in self._verdicts]
            self._page = render(self._shown, self._numbers, found, self._title)
        return self._page

    def summary(self) -> str:
        """The opening sentences and the headline figures, as text.

        Returns
        -------
        str
            What ``print(report)`` shows.
        """
        sentences = ["{topic}: {verdict} {detail}".format(**verdict) for verdict in self._verdicts]
        blocks = [*self._numbers["estimators"].values(), self._numbers["softmax"]]
        table = headline([short(record["name"]) for record in self._shown["records"]], blocks)
        return "\n".join([*(textwrap.fill(line, 100, subsequent_indent="  ") for line in sentences), "", str(table)])

    def check(
        self,
        verdicts: Iterable[str] | str | None = None,
        *,
        baseline: str | None = None,
        max_class_drop: float | None = None,
        **bounds: float,
    ) -> None:
        """Fail a release whose figures miss their bounds. With no arguments, fail on any verdict that did not pass.

        Parameters
        ----------
        verdicts : str, a list of those, or None
            Topics, such as "Calibration", whose verdict must have passed.
        baseline : str or None
            The name of one of the compared estimators. Every other one fails if, on the same rows, it is less accurate
            beyond chance, or if the recall of a class falls. The baseline itself is not checked.
        max_class_drop : float or None
            The largest fall in a class's recall that passes, such as 0.05. None passes any that chance explains.
        **bounds : float
            ``min_<metric>`` or ``max_<metric>`` on the test rows, such as ``min_accuracy=0.9``. With ``shifted_``
            before the metric it must hold under every shift and in every domain, with ``ood_`` on every
            unfamiliar set, and with ``subgroup_`` in every subgroup: ``max_shifted_answer_error=0.1``.

        Raises
        ------
        AssertionError
            Naming every figure, of every estimator, that misses its bound or was not measured.
        """
        if found := misses(
            self._numbers, verdicts, bounds, None if baseline is None else str(baseline), max_class_drop
        ):
            raise AssertionError(
                "\n- ".join([f"The report misses {len(found)} check{'s' * (len(found) > 1)}:", *found])
            )
