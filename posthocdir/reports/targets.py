"""Whether prediction sets and abstention keep their targets: on each set, in each class and in each subgroup."""

import math
from typing import NamedTuple

from scipy.special import ndtr, ndtri

from .analysis import FEWEST_UNITS, Block, holds_by_class
from .wording import SMALL_FALL, Finding, changed_sets, lead_of, listed, named, percent, short

CHANCE = 3  # standard errors by which a rule may miss its target


class Target(NamedTuple):
    """A rule's share of misses on some rows, and the share that it should keep under."""

    where: str
    share: float
    allowed: float
    units: float  # independent ones, that the share was measured on
    calibration_units: float

    @property
    def excess(self) -> float:
        """In standard errors of the sampling of both sets of rows."""
        variance = self.allowed * (1 - self.allowed) * (1 / self.units + 1 / self.calibration_units)
        return (self.share - self.allowed) / math.sqrt(variance)


def _units(block: Block) -> int:
    return block.get("groups") or block["rows"]


def _calibrating(ours: Block, rule: Block, figures: Block) -> float:
    """The units that set the rule or, for a subgroup, its likely part of them."""
    return _units(rule) * (_units(figures) / _units(ours["test"]) if "too_few" in figures else 1)


def _target(where: str, figures: Block, name: str, allowed: float, units: float, calibrating: float) -> Target:
    """A unit of many predictions is worth more than one, if there are enough units to see how they vary."""
    worth = figures.get("effective_rows", {}).get(name) if units >= FEWEST_UNITS else None
    share = 1 - figures[name] if name == "set_coverage" else figures[name]
    scale = (worth or units) / units
    return Target(where, share, allowed, scale * units, scale * calibrating)


def _set_targets(ours: Block, sets: dict[str, Block]) -> tuple[list[Target], list[Target]]:
    """Those of whole `sets`, and those of their classes where the rule has any."""
    rule, whole, by_class = ours["conformal"], [], []
    levels = rule["coverage"] if isinstance(rule["coverage"], list) else [rule["coverage"]] * len(ours["per_class"])
    level_of = {entry["class"]: level for entry, level in zip(ours["per_class"], levels, strict=True)}
    for where, figures in sets.items():
        units, calibrating = _units(figures), _calibrating(ours, rule, figures)
        if figures["set_coverage"] is not None and not isinstance(rule["coverage"], list):
            whole.append(_target(where, figures, "set_coverage", 1 - rule["coverage"], units, calibrating))
        for entry in _classes_of(ours, figures) if holds_by_class(rule) else ():
            if (level := level_of[entry["class"]]) and (own := entry.get("groups", 0)) >= FEWEST_UNITS:
                within = f"for {named('class', entry['class'])} {where}"
                by_class.append(_target(within, entry, "set_coverage", 1 - level, own, calibrating * own / units))
    return whole, by_class


def _answers(figures: Block) -> tuple[float | None, float | None]:
    """The share answered, and the share of those that are wrong. A tagger's rule is about its spans."""
    names = ("spans_answered", "span_error") if "span_error" in figures else ("answered", "answer_error")
    return figures[names[0]], figures[names[1]]


def _error_targets(ours: Block, sets: dict[str, Block]) -> tuple[list[Target], list[Target]]:
    rule, whole, by_class = ours["abstention"], [], []
    for where, figures in sets.items() if "error_rate" in rule else ():
        units = _units(figures)
        calibrating = _calibrating(ours, rule, figures)
        allowed = rule["error_rate"]
        name = "span_error" if "span_error" in figures else "answer_error"
        if answered := _answers(figures)[0]:
            answering = answered * min(units, figures.get("spans", units))
            whole.append(_target(where, figures, name, allowed, answering, calibrating))
        for entry in _classes_of(ours, figures) if holds_by_class(rule) and name == "answer_error" else ():
            if (own := entry["groups_answered"]) >= FEWEST_UNITS:
                within = f"for {named('class', entry['class'])} {where}"
                by_class.append(_target(within, entry, name, allowed, own, calibrating * own / units))
    return whole, by_class


def _classes_of(ours: Block, figures: Block) -> list[Block]:
    return ours["per_class"] if figures is ours["test"] else figures.get("per_class", [])


def _missed(whole: list[Target], parts: list[Target]) -> list[Target]:
    """Worst first. The `parts`, classes or subgroups, are many, so they share one chance of a false miss."""
    limit = -ndtri(ndtr(-CHANCE) / max(len(parts), 1))
    missed = [target for target in whole if target.excess > CHANCE] + [t for t in parts if t.excess > limit]
    return sorted(missed, key=lambda target: -target.excess)


def _is_over(targets: list[Target]) -> bool:
    return any(target.share > target.allowed + 1e-9 for target in targets)


def _labelled_sets(ours: Block) -> dict[str, Block]:
    return {"on the test rows": ours["test"]} | {where: figures for where, (_, figures) in changed_sets(ours).items()}


def judge_sets(ours: Block) -> Finding:
    test, target, sets = ours["test"], ours["conformal"]["coverage"], _labelled_sets(ours)
    changed = {where: s["set_coverage"] for where, s in sets.items() if s is not test and s["set_coverage"] is not None}
    verdict = f"Hold the label on {percent(test['set_coverage'])} of the test rows"
    if "unit" in test:
        verdict = f"Hold {percent(test['set_coverage'])} of a test row's true {test['unit']}s"
    if changed:
        where = min(changed, key=changed.__getitem__)
        verdict += f", and {changed[where]:.1%} at worst, {where}"
    if isinstance(target, list):
        levels = zip(ours["per_class"], target, strict=True)
        target = listed(
            f"{level:.1%} for {named('class', e['class'])} (here {percent(e['set_coverage'])})"
            for e, level in levels
            if level
        )
    else:
        target = f"{target:.1%}" + " in every class" * ("groups" in test and holds_by_class(ours["conformal"]))
    detail = f"The target is {target}, and the mean size on the test rows is {test['set_size']:.2f}."
    whole, by_class = _set_targets(ours, sets)
    if missed := _missed(whole, by_class):
        worst = f", with {1 - missed[0].share:.1%} {missed[0].where}" * (missed[0] in by_class)
        detail += f" They miss that target{worst}."
    elif _is_over(whole + by_class):
        detail += " They fall short of it, by no more than chance explains."
    lowest = None if holds_by_class(ours["conformal"]) else _lowest_coverage(ours["per_class"])
    if lowest and lowest["set_coverage"] < test["set_coverage"] - SMALL_FALL:
        detail += f" The class {short(lowest['class'])} is covered {lowest['set_coverage']:.1%} of the time."
    return Finding("Prediction sets", f"{verdict}.", detail, not missed)


def _lowest_coverage(per_class: list[Block]) -> Block | None:
    judged = (entry for entry in per_class if entry.get("groups", 0) >= FEWEST_UNITS)
    return min(judged, key=lambda entry: entry["set_coverage"], default=None)


def judge_abstention(ours: Block) -> Finding:
    test, rule, sets = ours["test"], ours["abstention"], _labelled_sets(ours)
    changed = {where: error for where, s in sets.items() if s is not test and (error := _answers(s)[1]) is not None}
    unfamiliar = {name: figures for name, figures in ours["ood"].items() if "answered" in figures}
    (answered, error), details = _answers(test), []
    what = "its spans" if "span_error" in test else f"the test {test.get('unit', 'row')}s"
    verdict = f"Answers {percent(answered)} of {what}" + (
        "." if error is None else f", and {error:.1%} of those wrongly."
    )
    if changed:
        where = max(changed, key=changed.__getitem__)
        verdict += f" At worst {changed[where]:.1%} of its answers are wrong, {where}."
    if unfamiliar:
        units = f"the {test['unit']}s of " if "unit" in test else ""
        shares = (f"{figures['answered']:.1%} of {units}{short(name)}" for name, figures in unfamiliar.items())
        details.append(f"It answers {', '.join(shares)}.")
    if mixed := [(s["mixed_error"], s["rows"]) for s in unfamiliar.values() if s.get("mixed_error") is not None]:
        details.append(
            f"With {rule['outlier_share']:.0%} of the traffic unfamiliar, up to {max(mixed)[0]:.1%} are wrong."
        )
    if "error_rate" not in rule:
        return Finding("Abstention rule", verdict, " ".join(details))
    whole, by_class = _error_targets(ours, sets)
    target = f"its target of {rule['error_rate']:.1%} wrong"
    whole += [Target("", share, rule["error_rate"], min(rows, _units(test)), _units(rule)) for share, rows in mixed]
    if missed := _missed(whole, by_class):
        worst = f", with {missed[0].share:.1%} {missed[0].where}" * (missed[0] in by_class)
        details.append(f"It misses {target}{worst}.")
    elif _is_over(whole + by_class):
        details.append(f"It is over {target}, by no more than chance explains.")
    else:
        details.append(f"It meets {target}.")
    return Finding("Abstention rule", verdict, " ".join(details), not missed)


def judge_subgroups(ours: Block) -> Finding:
    """It fails where a rule misses its target in a subgroup, whether or not the rule was calibrated by subgroup."""
    lead, title = lead_of(ours["test"])
    judged = {named("subgroup", name): block for name, block in ours["by"].items() if not block["too_few"]}
    few = [f"{named('subgroup', name)} ({_units(block)})" for name, block in ours["by"].items() if block["too_few"]]
    units = "rows" if _units(ours["test"]) == ours["test"]["rows"] else "groups"
    too_few = [f"Too few {units} to judge: {listed(few)}."] * bool(few)
    if not (values := {name: block[lead] for name, block in judged.items() if block[lead] is not None}):
        return Finding("Subgroups", "Cannot be judged.", " ".join(too_few))
    low, high = min(values, key=values.__getitem__), max(values, key=values.__getitem__)
    verdict = f"{title} is {values[low]:.1%} in {low}" + f", and {values[high]:.1%} in {high}" * (low != high) + "."
    sets, details, targets = {f"in {name}": block for name, block in judged.items()}, [], []
    if "conformal" in ours:
        shares = {where: s["set_coverage"] for where, s in sets.items() if s["set_coverage"] is not None}
        for where, block in sets.items():
            if entry := _lowest_coverage(block["per_class"]):
                shares[f"for {named('class', entry['class'])} {where}"] = entry["set_coverage"]
        if lowest := min(shares, key=shares.__getitem__, default=None):
            details.append(f"The sets' coverage is lowest {lowest}, at {shares[lowest]:.1%}.")
        targets += [("The sets miss their target", target) for part in _set_targets(ours, sets) for target in part]
    if "abstention" in ours:
        where = min(sets, key=lambda name: _answers(sets[name])[0] or 0)
        details.append(f"The share answered is lowest {where}, at {percent(_answers(sets[where])[0])}.")
        targets += [("The rule misses its target", target) for part in _error_targets(ours, sets) for target in part]
    missed = _missed([], [target for _, target in targets])
    for fault in dict.fromkeys(fault for fault, target in targets if target in missed):
        details.append(f"{fault} {listed(t.where for own, t in targets if own == fault and t in missed)}.")
    if not missed and _is_over([target for _, target in targets]):
        details.append("Where a target is missed, it is by no more than chance explains.")
    return Finding("Subgroups", verdict, " ".join(details + too_few), not missed if targets else None)
