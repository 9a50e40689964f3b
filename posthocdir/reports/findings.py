"""A report's numbers, in a few plain sentences."""

from collections.abc import Callable

from .analysis import Block
from .targets import judge_abstention, judge_sets, judge_subgroups
from .wording import SMALL_FALL, Finding, changed_sets, lead_of, listed, named, percent, short

WELL_CALIBRATED = 0.03  # ECE
NOTICES, PARTLY_NOTICES = 0.9, 0.7  # AUROC


def _accuracy(ours: Block, softmax: Block) -> Finding:
    test, (lead, title) = ours["test"], lead_of(ours["test"])
    predictions = f"the {test['unit']}s of " if "unit" in test else ""
    right = f"on {test['accuracy']:.1%} of {predictions}{test['rows']:,} test rows."
    unwrapped = f"The unwrapped model gets {percent(softmax[lead])}."
    unwrapped += " The answers are the cheapest, not the likeliest." * ("costs" in ours.get("abstention", ()))
    if lead == "accuracy":
        return Finding("Accuracy", f"Right {right}", unwrapped)
    if lead == "span_f1":
        verdict = (
            f"{percent(test['span_precision'])} of its {test['spans']:,} spans are exact, and it finds "
            f"{percent(test['span_recall'])} of the true ones. {title} is {test[lead]:.1%}."
        )
    else:
        verdict = f"{title} is {test[lead]:.1%}, over the {'labels' if test['unit'] == 'label' else 'classes'}."
        if present := [entry for entry in ours["per_class"] if entry["recall"] is not None]:
            worst = min(present, key=lambda entry: entry["recall"])
            unwrapped += f" The lowest recall is {worst['recall']:.1%}, for {named('class', worst['class'])}."
    return Finding("Accuracy", verdict, f"{unwrapped} With any background counted, it is right {right}")


def _diagnosis(test: Block, positive: object) -> Finding:
    auroc = "n/a" if test["diagnostic_auroc"] is None else f"{test['diagnostic_auroc']:.3f}"
    verdict = f"Sensitivity is {percent(test['sensitivity'])} and specificity {percent(test['specificity'])}."
    detail = (
        f"The positive class is {short(positive)}. At the test rows' prevalence, the positive predictive value is "
        f"{percent(test['ppv'])} and the negative one {percent(test['npv'])}. The diagnostic AUROC is {auroc}."
    )
    return Finding("Diagnosis", verdict, detail)


def _calibration(test: Block, softmax: Block) -> Finding:
    """Spans, or each predicted class alike, are judged first. A calibrated background then hides nothing."""
    scopes = {"span_ece": "over its spans", "class_ece": "over the predicted classes", "ece": "on average"}
    names = [name for name in scopes if test.get(name) is not None]
    names = list(dict.fromkeys([names[0], "ece"]))
    failed = [name for name in names if test[name] > max(WELL_CALIBRATED, test[f"{name}_by_chance"])]
    gaps = {"ece": test["mean_confidence"] - test["accuracy"], "class_ece": 0.0}
    gaps |= {"span_ece": test["span_confidence"] - test["span_precision"]} if "span_ece" in names else {}
    if failed:
        gap, error = gaps[failed[0]], test[failed[0]]
        verdict = "Miscalibrated." if 2 * abs(gap) < error else "Overconfident." if gap > 0 else "Underconfident."
    elif all(test[name] <= WELL_CALIBRATED for name in names):
        verdict = "Well calibrated."
    else:
        verdict = "No miscalibration beyond what chance gives on this many rows."
    offs = " and by ".join(f"{100 * test[name]:.1f} points {scopes[name]}" for name in names)
    plain = " and ".join("n/a" if softmax.get(name) is None else f"{100 * softmax[name]:.1f}" for name in names)
    return Finding(
        "Calibration", verdict, f"Its confidence is off by {offs}, against {plain} for the softmax.", not failed
    )


def _unfamiliar(ours: Block, softmax: Block) -> Finding:
    sets, alarms = ours["ood"], f"{ours['test']['flagged']:.1%} of the test rows"
    if not sets:
        return Finding("Unfamiliar inputs", "Not tested.", f"Pass ood= to test this. It flags {alarms}.")
    ranked = sorted(sets, key=lambda name: -sets[name]["auroc"])
    best, worst = sets[ranked[0]]["auroc"], sets[ranked[-1]]["auroc"]
    if worst >= NOTICES:
        verdict = "Notices them."
    else:
        verdict = "Notices some of them." if best >= PARTLY_NOTICES else "Mostly misses them."
    parts = [
        f"{sets[name]['flagged']:.0%} of {short(name)} (AUROC {sets[name]['auroc']:.3f}, "
        f"softmax {softmax['ood'][name]['auroc']:.3f})"
        for name in dict.fromkeys([ranked[0], ranked[-1]])
    ]
    between = " The other sets rank between those." if len(sets) > 2 else ""
    return Finding(
        "Unfamiliar inputs", verdict, f"It flags {', '.join(parts)} and {alarms}.{between}", worst >= NOTICES
    )


def _abstaining(test: Block) -> Finding:
    error, kept = 1 - test["accuracy"], test["error_at_coverage"]["0.8"]
    if test["error_auroc"] is None:
        return Finding("Abstaining", "Cannot be judged.", test["undefined"]["error_auroc"])
    verdict = "Helps." if kept <= 0.75 * error else "Helps a little." if kept <= 0.95 * error else "Does not help."
    units = f"{test.get('unit', 'row')}s"
    detail = f"Declining the most uncertain fifth of the {units} takes the error rate from {error:.1%} to {kept:.1%}."
    return Finding("Abstaining", verdict, detail, kept <= 0.95 * error)


def _shift(ours: Block) -> Finding:
    lead, title = lead_of(ours["test"])
    sets = {where: pair for where, pair in changed_sets(ours).items() if None not in (pair[0][lead], pair[1][lead])}
    if not sets:
        return Finding("Shift", "Not tested.", "Pass shifts= or domains= to test this.")
    losses = {where: clean[lead] - changed[lead] for where, (clean, changed) in sets.items()}
    # flags must rise at least half as much as errors do, in every set that costs much accuracy
    silent = [w for w, (c, s) in sets.items() if losses[w] > max(SMALL_FALL, 2 * (s["flagged"] - c["flagged"]))]
    where = max(silent or losses, key=losses.__getitem__)
    (clean, worst), holds = sets[where], losses[where] <= SMALL_FALL
    verdict = "holds." if holds else "can fall with little warning." if silent else "falls, and it warns."
    detail = (
        f"{title} goes from {clean[lead]:.1%} to {worst[lead]:.1%} {where}, where mean confidence is "
        f"{worst['mean_confidence']:.0%} and it flags {worst['flagged']:.0%} of the rows."
    )
    allowed = f" A fall of up to {100 * SMALL_FALL:.0f} points passes." * (holds and losses[where] >= 0.001)
    return Finding("Shift", f"{title} {verdict}", detail + allowed, not silent)


def _costs(test: Block, softmax: Block) -> Finding:
    ours, theirs = test["cost_at_handover"], softmax["cost_at_handover"]
    verdict = f"A {test.get('unit', 'row')} costs {test['cost']:.3g}, and {ours['0.1']:.3g} with a tenth handed over."
    detail = f"For the softmax that is {softmax['cost']:.3g} and {theirs['0.1']:.3g}. The review is not counted."
    return Finding("Costs", verdict, detail)


def fall(entry: Block) -> str:
    """Of one class, in a comparison with a baseline."""
    return f"{named('class', entry['class'])} falls from {entry['baseline_recall']:.1%} to {entry['recall']:.1%}"


def _against(name: str, baseline: str, changes: Block, unit: str) -> Finding:
    fallen = [entry for entry in changes["per_class"] if entry["worse"]]
    if fallen:
        verdict = f"The recall of {listed(map(fall, fallen))}."
    else:
        verdict = "Worse overall." if changes["worse"] else "No loss beyond chance, overall or in any class."
    detail = f"{changes['newly_wrong']:,} {unit}s are newly wrong, and {changes['newly_right']:,} newly right."
    if fallen and changes["worse"]:
        detail += " It is worse overall too."
    elif not fallen and (largest := next(iter(changes["per_class"]), None)) and largest["drop"] > 0:
        detail += f" At most, the recall of {fall(largest)}."
    return Finding(f"{short(name)} against {short(baseline)}", verdict, detail, not (fallen or changes["worse"]))


def _leader(topic: str, what: str, numbers: Block, value: Callable[[Block], float] | str, sign: int = 1) -> Finding:
    """`value` is a function of an estimator's block, or the name of a test metric, which may have an interval."""
    blocks = numbers["estimators"]
    read = value if callable(value) else lambda block: block["test"][value] or 0
    values = {name: read(block) for name, block in blocks.items()}
    first, second = sorted(values, key=lambda name: -sign * values[name])[:2]
    ends = None if callable(value) else blocks[first]["test"]["intervals"].get(value)
    clear = abs(values[first] - values[second]) >= 0.001 and not (ends and ends[0] <= values[second] <= ends[1])
    if value == "accuracy" and "against" in numbers:
        clear = numbers["against"][first][second]["worse"]
    verdict = f"{short(first)} leads." if clear else "No clear leader."
    figures = f"{values[first]:.3f} for {short(first)}, then {values[second]:.3f} for {short(second)}"
    return Finding(topic, verdict, f"{what} is {figures}. The softmax has {read(numbers['softmax']):.3f}.")


def _mean_of(blocks: list[Block], name: str) -> float:
    return sum(block[name] for block in blocks) / len(blocks)


def _comparison(numbers: Block) -> list[Finding]:
    def mean_auroc(block: Block) -> float:
        return _mean_of(list(block["ood"].values()), "auroc")

    def shifted_brier(block: Block) -> float:
        return _mean_of([changed for _, changed in changed_sets(block).values()], "brier")

    baseline, first = next(iter(numbers["estimators"].items()))
    lead, title = lead_of(first["test"])
    found = [
        _leader("Accuracy", title, numbers, lead),
        _leader("Calibration", "ECE", numbers, "ece", -1),
        _leader("Abstaining", "The risk-coverage area", numbers, "aurc", -1),
    ]
    if numbers["softmax"]["ood"]:
        found.insert(2, _leader("Unfamiliar inputs", "Mean AUROC", numbers, mean_auroc))
    if changed_sets(numbers["softmax"]):
        found.append(_leader("Shift", "The mean Brier score on shifted rows", numbers, shifted_brier, -1))
    unit, others = first["test"].get("unit", "row"), numbers.get("against", {}).get(baseline, {})
    return found + [_against(name, baseline, changes, unit) for name, changes in others.items()]


def judged(ours: Block, softmax: Block) -> list[Finding]:
    """The verdicts on one estimator."""
    test = ours["test"]
    judges = {"conformal": judge_sets, "abstention": judge_abstention, "by": judge_subgroups}
    return [
        _accuracy(ours, softmax["test"]),
        _calibration(test, softmax["test"]),
        _unfamiliar(ours, softmax),
        _abstaining(test),
        _shift(ours),
        *(judge(ours) for name, judge in judges.items() if name in ours),
        *([_diagnosis(test, ours["per_class"][1]["class"])] if "sensitivity" in test else []),
        *([_costs(test, softmax["test"])] if "cost" in test else []),
    ]


def findings(numbers: Block) -> list[Finding]:
    """Verdicts on one estimator, or the leaders among several."""
    first, *others = numbers["estimators"].values()
    return _comparison(numbers) if others else judged(first, numbers["softmax"])
