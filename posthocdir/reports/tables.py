"""A report's numbers, as tables of text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .analysis import Block
from .wording import changed_sets, lead_of, short

CLASS_ROWS, LABEL_ROWS = 25, 100  # shown, with one class per row and with a task
# metric: its title, and its format
METRICS = {
    "rows": ("Rows", ",d"),
    "groups": ("Groups", ",d"),
    "accuracy": ("Accuracy ↑", ".1%"),
    "mean_recall": ("Mean recall ↑", ".1%"),
    "macro_f1": ("Macro F1 ↑", ".1%"),
    "mean_iou": ("Mean IoU ↑", ".1%"),
    "iou": ("IoU ↑", ".1%"),
    "sensitivity": ("Sensitivity ↑", ".1%"),
    "specificity": ("Specificity ↑", ".1%"),
    "ppv": ("Positive predictive value ↑", ".1%"),
    "npv": ("Negative predictive value ↑", ".1%"),
    "diagnostic_auroc": ("Diagnostic AUROC ↑", ".3f"),
    "span_f1": ("Span F1 ↑", ".1%"),
    "span_precision": ("Span precision ↑", ".1%"),
    "span_recall": ("Span recall ↑", ".1%"),
    "span_confidence": ("Span confidence", ".1%"),
    "span_ece": ("Span ECE ↓", ".3f"),
    "spans_flagged": ("Spans flagged", ".1%"),
    "spans_answered": ("Spans answered", ".1%"),
    "span_error": ("Answered spans wrong", ".1%"),
    "nll": ("NLL ↓", ".3f"),
    "brier": ("Brier score ↓", ".3f"),
    "ece": ("ECE ↓", ".3f"),
    "ece_equal_mass": ("Equal-mass ECE ↓", ".3f"),
    "class_ece": ("Mean ECE by predicted class ↓", ".3f"),
    "mean_risk": ("Mean risk", ".1%"),
    "mean_confidence": ("Confidence", ".1%"),
    "mean_entropy": ("Entropy", ".3f"),
    "error_auroc": ("Error AUROC ↑", ".3f"),
    "error_auprc": ("Error AUPRC ↑", ".3f"),
    "aurc": ("Risk-coverage area ↓", ".3f"),
    "alc": ("ALC ↑", ".3f"),
    "auroc": ("OOD AUROC ↑", ".3f"),
    "aupr": ("AUPR ↑", ".3f"),
    "fpr95": ("FPR95 ↓", ".3f"),
    "flagged": ("Flagged", ".1%"),
    "places": ("Count", ",d"),
    "positions_flagged": ("Positions flagged", ".1%"),
    "frequency": ("Frequency", ".2%"),
    "mean_probability": ("Mean probability", ".2%"),
    "precision": ("Precision ↑", ".1%"),
    "recall": ("Recall ↑", ".1%"),
    "set_coverage": ("Set coverage", ".1%"),
    "set_size": ("Set size", ".2f"),
    "answered": ("Answered", ".1%"),
    "answer_error": ("Answers wrong", ".1%"),
    "mixed_error": ("Wrong in the mix", ".1%"),
    "cost": ("Cost ↓", ".3g"),
    "answer_cost": ("Cost of the answers", ".3g"),
    "count": ("Labelled", ",d"),
    "newly_wrong": ("Newly wrong", ",d"),
    "newly_right": ("Newly right", ",d"),
    "baseline_recall": ("Baseline's recall", ".1%"),
    "agreement": ("Same label", ".1%"),
    "total_rank_correlation": ("Rank correlation, total", ".3f"),
    "epistemic_rank_correlation": ("Rank correlation, epistemic", ".3f"),
}
TWO_CLASSES = ("sensitivity", "specificity", "ppv", "npv", "diagnostic_auroc")
HEADLINE = ("accuracy", *TWO_CLASSES, "nll", "brier", "ece", "error_auroc", "aurc", "cost")
UNDER_SHIFT = ("accuracy", "nll", "ece", "mean_entropy", "error_auprc", "alc", "auroc", "flagged")
ANSWERS = ("spans_answered", "span_error", "answered", "answer_error")
DECISIONS = (*ANSWERS, "mixed_error", "answer_cost", "set_coverage", "set_size")
BY_SUBGROUP = ("accuracy", "sensitivity", "specificity", "mean_confidence", "ece", "set_coverage", *ANSWERS)
BY_ROW_CLASS = ("rows", "accuracy", "precision", "mean_confidence", "mean_entropy", "flagged")
BY_CLASS = ("places", "iou", "accuracy", "precision", "mean_confidence", "mean_entropy", "positions_flagged")
BY_LABEL = ("places", "iou", "frequency", "mean_probability", "precision", "recall", "nll", "ece")


class Cell(NamedTuple):
    text: str
    interval: str = ""
    reason: str = ""  # why there is no value


@dataclass
class Table:
    corner: str
    columns: Sequence[str]
    rows: list[tuple[str, list[Cell]]]

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(cell.reason for _, cells in self.rows for cell in cells if cell.reason))

    def __str__(self) -> str:
        lines = [[self.corner, *self.columns]]
        lines += [[name, *(f"{c.text} ({c.interval})" if c.interval else c.text for c in cs)] for name, cs in self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*text, *(f"n/a: {reason}" for reason in self.reasons)])


def cell(block: Block, metric: str) -> Cell:
    if metric not in block:
        return Cell("")
    if block[metric] is None:
        return Cell("n/a", reason=block["undefined"][metric])
    form, ends = METRICS[metric][1], block.get("intervals", {}).get(metric)
    return Cell(format(block[metric], form), f"{ends[0]:{form}} to {ends[1]:{form}}" if ends else "")


def _title(metric: str, block: Block) -> str:
    """On labelled rows, a bare AUROC would read as one of telling the classes apart."""
    return "Shift detection AUROC ↑" if metric == "auroc" and "accuracy" in block else METRICS[metric][0]


def by_metric(names: Sequence[str], blocks: Sequence[Block], wanted: Iterable[str], suffix: str = "") -> Table:
    """A column for each block, and a row for each metric that any of them has."""
    present = [metric for metric in wanted if any(metric in block for block in blocks)]
    rows = [(suffix + _title(metric, blocks[0]), [cell(block, metric) for block in blocks]) for metric in present]
    return Table("", names, rows)


def by_block(corner: str, blocks: Sequence[tuple[str, Block]], wanted: Iterable[str]) -> Table:
    """A row for each block, and a column for each metric that any of them has."""
    present = [metric for metric in wanted if any(metric in block for _, block in blocks)]
    rows = [(name, [cell(block, metric) for metric in present]) for name, block in blocks]
    return Table(corner, [_title(metric, blocks[0][1]) for metric in present], rows)


def headline(names: Sequence[str], blocks: Sequence[Block]) -> Table:
    lead = lead_of(blocks[0]["test"])[0]
    first = ("span_f1", "span_precision", "span_recall", "span_ece") if lead == "span_f1" else (lead, "class_ece")
    table = by_metric(names, [block["test"] for block in blocks], dict.fromkeys((*first, *HEADLINE)))
    for name in blocks[0]["ood"]:
        table.rows += by_metric(names, [block["ood"][name] for block in blocks], ["auroc"], f"{short(name)}: ").rows
    return table


def decisions(block: Block, worst_only: bool) -> Table:
    """What the rules do on each set, or on each shift's worst severity only."""
    changed = {where: figures for where, (_, figures) in changed_sets(block).items()}
    if worst_only:
        shown = [*map(id, block["domains"].values())]
        for steps in block["shifts"].values():
            shifted = [step for step in steps if step["severity"]] or steps
            shown += [id(max(shifted, key=lambda s: s.get("span_error", s.get("answer_error")) or 0))] * (
                "abstention" in block
            )
            shown += [id(min(shifted, key=lambda s: s.get("set_coverage") or 0))] * ("conformal" in block)
        changed = {where: figures for where, figures in changed.items() if id(figures) in shown}
    unfamiliar = [(f"on {short(name)} (unfamiliar)", figures) for name, figures in block["ood"].items()]
    return by_block("", [("on the test rows", block["test"]), *unfamiliar, *changed.items()], DECISIONS)


def by_measure(names: Sequence[str], blocks: Sequence[Block]) -> Table:
    """The AUROC of each measure, given every estimator's block for one out-of-distribution set."""
    measures = dict.fromkeys(measure for block in blocks for measure in block["by_measure"])
    rows = [
        (measure, [cell(block["by_measure"].get(measure, {}), "auroc") for block in blocks]) for measure in measures
    ]
    return Table("OOD AUROC by measure", names, rows)


def per_class(block: Block) -> Table:
    """The classes with test rows, least accurate first or, with a task, commonest first."""
    unit, wanted = block["test"].get("unit"), ("set_coverage", "answer_error")
    if unit is None:
        entries = sorted((entry for entry in block["per_class"] if entry["rows"]), key=lambda entry: entry["accuracy"])
        return by_block("Class", _by_name(entries[:CLASS_ROWS]), BY_ROW_CLASS + wanted)
    entries = sorted(block["per_class"], key=lambda entry: -entry["places"])[:LABEL_ROWS]
    corner, first = ("Label", BY_LABEL) if unit == "label" else ("Class", BY_CLASS)
    return by_block(corner, _by_name(entries), first + wanted)


def _by_name(entries: Iterable[Block], prefix: str = "") -> list[tuple[str, Block]]:
    return [(prefix + short(entry["class"]), entry) for entry in entries]


def subgroups(block: Block) -> tuple[Table, Table]:
    """Each subgroup's figures, and those of its classes with the lowest recall."""
    counts = ("rows", "groups") if block["test"]["groups"] < block["test"]["rows"] else ("rows",)
    named = [(short(name) + " (too few)" * own["too_few"], own) for name, own in block["by"].items()]
    classes = []
    for name, own in block["by"].items():
        present = sorted((entry for entry in own["per_class"] if entry["rows"]), key=lambda entry: entry["recall"])
        classes += _by_name(present[: max(LABEL_ROWS // len(named), 2)], f"{short(name)}: ")
    return (
        by_block("Subgroup", named, dict.fromkeys((*counts, lead_of(block["test"])[0], *BY_SUBGROUP))),
        by_block("Subgroup and class", classes, (*counts, "recall", "precision", "set_coverage", "answer_error")),
    )


def changes(against: Block) -> Table:
    """The classes whose recall fell most against a baseline, after the counts over all of them."""
    entries = [(name + " (beyond chance)" * e["worse"], e) for name, e in _by_name(against["per_class"][:CLASS_ROWS])]
    wanted = ("count", "newly_wrong", "newly_right", "baseline_recall", "recall")
    return by_block("Class", [("All" + " (beyond chance)" * against["worse"], against), *entries], wanted)


def by_share(corner: str, names: Sequence[str], values: Sequence[dict[str, float]], form: str) -> Table:
    """A column for each of the `values`, which are keyed by a share of the predictions."""
    return Table(
        corner, names, [(f"{float(k):.0%}", [Cell(format(own[k], form)) for own in values]) for k in values[0]]
    )


def averaged(blocks: Sequence[Block]) -> Block:
    """The mean of each metric, which is undefined if any term is."""
    undefined = {name: reason for block in blocks for name, reason in block["undefined"].items()}
    names = [name for name in blocks[0] if name in METRICS or name == "severity"]
    means = {name: None if name in undefined else sum(block[name] for block in blocks) / len(blocks) for name in names}
    return {**means, "undefined": undefined}
