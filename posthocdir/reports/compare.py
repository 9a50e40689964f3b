"""Reports on one fitted estimator, or on several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..evaluation.bootstrap import FEWEST_RESAMPLES
from ..evaluation.measures import MEASURES
from ..runtime.arguments import check_choice, check_count
from ..runtime.generators import isolated, resolve_seed
from .report import TITLE, Report
from .subjects import subjects_of
from .survey import Survey

MAX_NAMED = 8  # estimators, out-of-distribution sets or domains: as many as a plot has colours for


def _named(given: Any, argument: str) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} is a {type(given).__name__}, but each needs a name. Pass {{'name': ...}}.")
    if len(given) > MAX_NAMED:
        raise ValueError(f"{argument} has {len(given)} entries, and a report holds {MAX_NAMED}. Make several reports.")
    named = {str(name): value for name, value in given.items()}
    if len(named) < len(given):
        raise ValueError(f"{argument} has keys that read the same as text: {list(given)}. Pass distinct names.")
    return named


def compare(
    estimators: Mapping[str, Any],
    test_data: Any,
    ood: Mapping[str, Any] | None = None,
    shifts: Any = None,
    *,
    domains: Mapping[str, Any] | None = None,
    groups: Any = None,
    by: Any = None,
    neighbours: Any = None,
    token_names: Callable[[list[int]], Sequence[str]] | None = None,
    measure: str | None = None,
    error_measure: str = "risk",
    shift_rows: int = 2000,
    n_resamples: int = 200,
    title: str = TITLE,
    random_state: Any = 0,
) -> Report:
    """One report on several fitted estimators, beside the softmax of the first one's model.

    Each data set is read once, and every estimator sees the same rows. The page compares the others with the first,
    row by row.

    Parameters
    ----------
    estimators : dict of str to estimator or pipeline
        At most 8, with the same task, the same classes and the same inputs or raw items.
    test_data
        Labelled rows that neither the models nor `fit` have seen.
    ood : dict of str to data, or None
        At most 8 sets of unfamiliar inputs. They need no labels.
    shifts : str, Shift, callable, a list or dict of those, or None
        At most 24 changes to the test rows: names that `make_shift` knows, "corruptions" for all of those, or "auto"
        for rotation and noise on images, and noise and missing features otherwise. A callable maps a batch of
        inputs, or a list of raw items, to a changed one. In a pipeline, shifts come before the transformers. Masks
        follow the built-in shifts that move pixels.
    domains : dict of str to data, or None
        At most 8 labelled sets of the same classes from another source.
    groups : array, str or None
        The unit that each test row belongs to, such as a patient: a value for each row, or the name of a key or
        column. Intervals and tests then count units.
    by : array, str, list of str or None
        Each test row's subgroup, in the same forms, or several columns' names. At most 100 get their own figures.
    neighbours : data or None
        Where to look for the rows shown beside the most unfamiliar ones, such as the training data. None takes 500 of
        the test rows.
    token_names : callable or None
        For data that is ids: from a list of them to their texts, as a tokenizer's ``convert_ids_to_tokens``.
    measure, error_measure : str
        What finds unfamiliar rows (by default "score"), and what finds mistakes. The names are those of `score_ood`.
    shift_rows : int
        The shifts are applied to a random sample of this many test rows, or of 256 MiB of inputs if that is fewer.
    n_resamples : int
        For the bootstrap intervals: at least 20, or 0 for none.
    title : str
        The page's heading.
    random_state : int, RandomState or None
        Seeds the sample, the shifts and the bootstrap.

    Returns
    -------
    Report
        Print it, or save it as a page or as JSON.
    """
    subjects = subjects_of(_named(estimators, "estimators"))
    ood = _named(ood, "ood")
    domains = _named(domains, "domains")
    measure = "score" if measure is None else measure
    check_choice(measure, "measure", MEASURES)
    check_choice(error_measure, "error_measure", MEASURES)
    check_count(shift_rows, "shift_rows")
    check_count(n_resamples, "n_resamples", FEWEST_RESAMPLES if n_resamples else 0)
    survey = Survey(subjects, measure, error_measure, token_names, seed := resolve_seed(random_state))
    with isolated(seed):  # a loader may shuffle, and a user's teacher may draw
        survey.test(test_data, shifts, shift_rows, groups=groups, by=by)
        survey.ood(ood)
        survey.domains(domains)
        survey.examples(neighbours)
    return Report(survey.study, n_resamples, seed, str(title))
