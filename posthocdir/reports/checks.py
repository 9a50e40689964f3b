"""The figures and verdicts of a report that miss what was asked of them."""

import math
import re
from collections.abc import Iterable, Iterator
from numbers import Real

from .analysis import Block
from .findings import fall, judged
from .tables import METRICS
from .wording import Finding, changed_sets, short

BOUND = re.compile(r"(min|max)_(?:(shifted|ood|subgroup)_)?(\w+)")
DETECTION = ("auroc", "aupr", "fpr95")  # the test rows have none of their own, so these mean the unfamiliar sets
ANSWERS = {"answer_error": "answered", "span_error": "spans_answered"}
CURES = {"shifted": "Pass shifts= or domains=", "ood": "Pass ood=", "subgroup": "Pass by="}


def _sets(block: Block, scope: str | None) -> dict[str, Block]:
    if scope == "ood":
        return {f"on {short(name)}": figures for name, figures in block["ood"].items()}
    if scope == "shifted":
        return {where: changed for where, (_, changed) in changed_sets(block).items()}
    if scope == "subgroup":
        return {f"in {short(name)}": figures for name, figures in block.get("by", {}).items()}
    return {"on the test rows": block["test"]}


def _missed_bound(block: Block, name: str, bound: float) -> Iterator[str]:
    if not (parsed := BOUND.fullmatch(name)) or parsed[3] not in METRICS:
        raise TypeError(
            f"{name}= is not a bound. Write min_ or max_, then shifted_, ood_, subgroup_ or nothing, then one of "
            f"{', '.join(METRICS)}."
        )
    if not isinstance(bound, Real) or math.isnan(bound):
        raise TypeError(f"{name}={bound!r} is not a number. Pass shares as fractions, such as 0.9.")
    side, scope, metric = parsed.groups()
    scope = scope or ("ood" if metric in DETECTION else None)
    if not (sets := _sets(block | {"test": block.get("teacher", {}) | block["test"]}, scope)):
        yield f"{name}={bound:g} was not measured. {CURES[str(scope)]} to report()."
    for where, figures in sets.items():
        if metric in ANSWERS and figures.get(ANSWERS[metric]) == 0:  # no answer, so no wrong one
            continue
        if (value := figures.get(metric)) is None:
            why = figures["undefined"].get(metric, "That set has no such figure, or its rule is not calibrated.")
            yield f"{metric} was not measured {where}, for {name}={bound:g}. {why}"
        elif value < bound if side == "min" else value > bound:
            yield f"{metric} is {value:.4g} {where}, {'under' if side == 'min' else 'over'} {name}={bound:g}."


def _missed_verdicts(found: list[Finding], topics: list[str] | None) -> Iterator[str]:
    by_topic = {finding.topic.lower(): finding for finding in found}
    for topic in [finding.topic for finding in found if finding.passed is False] if topics is None else topics:
        if (finding := by_topic.get(str(topic).lower())) is None:
            yield f"{topic}: there is no such verdict, only {', '.join(finding.topic for finding in found)}."
        elif not finding.passed:
            yield f"{finding.topic}: {finding.verdict} {finding.detail}"


def _losses(changes: Block, baseline: str, max_class_drop: float | None) -> Iterator[str]:
    def counts(entry: Block) -> str:
        return f"{entry['newly_wrong']:,} newly wrong and {entry['newly_right']:,} newly right"

    if changes["worse"]:
        yield f"It is less accurate than {short(baseline)}, beyond chance: {counts(changes)}."
    for entry in changes["per_class"]:
        if entry["worse"] if max_class_drop is None else entry["drop"] > max_class_drop + 1e-12:
            why = "beyond chance" if max_class_drop is None else f"by over max_class_drop={max_class_drop:g}"
            seen = f"{counts(entry)}, of {entry['count']:,}"
            yield f"The recall of {fall(entry)} against {short(baseline)}, {why}: {seen}."


def _check_baseline(numbers: Block, baseline: str | None, max_class_drop: float | None) -> None:
    if max_class_drop is not None and not (isinstance(max_class_drop, Real) and 0 <= max_class_drop <= 1):
        raise ValueError(f"max_class_drop={max_class_drop!r} is not a share. Pass a fraction, such as 0.05.")
    if baseline is None and max_class_drop is not None:
        raise ValueError("max_class_drop= needs an estimator to fall from. Pass its name as baseline=.")
    if baseline is not None and baseline not in numbers.get("against", ()):
        raise ValueError(
            f"baseline={baseline!r} is not paired with another estimator in this report, which has "
            f"{', '.join(map(repr, numbers['estimators']))}. Pass one of the names given to compare()."
        )


def misses(
    numbers: Block,
    verdicts: Iterable[str] | str | None,
    bounds: dict[str, float],
    baseline: str | None,
    max_class_drop: float | None,
) -> list[str]:
    estimators, found = numbers["estimators"], []
    _check_baseline(numbers, baseline, max_class_drop)
    topics = [verdicts] if isinstance(verdicts, str) else list(verdicts) if verdicts is not None else None
    for name, block in estimators.items():
        if name == baseline:  # it is not what is being released
            continue
        own = [line for item in bounds.items() for line in _missed_bound(block, *item)]
        if topics is not None or (not bounds and baseline is None):
            own += _missed_verdicts(judged(block, numbers["softmax"]), topics)
        if baseline is not None:
            own += _losses(numbers["against"][baseline][name], baseline, max_class_drop)
        found += [f"{short(name)}: {line}" if len(estimators) > 1 else line for line in own]
    return found
