"""The sections of a report's page."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..evaluation.plots import charts
from ..evaluation.shifts.corruptions import CORRUPTIONS
from ..runtime.arrays import Arrays
from ..runtime.imports import require
from . import tables
from .analysis import FEWEST_UNITS, Block, Study, handover_curve
from .page import COLOURS, GREY, SET_COLOURS, Figure, Key, Panel, Section, Token, look, page, svg_figure, thumbnail
from .wording import Finding, lead_of, short

MOST_COLOURS = 20  # of classes, in a legend
CURVE_POINTS = 101
FLAGS = ("flagged", "positions_flagged", "spans_flagged")
CALIBRATION = ("mean_confidence", "span_confidence", "mean_risk", "mean_entropy", "ece_equal_mass", "class_ece")
MORE = (*CALIBRATION, "error_auprc", "alc", "mean_recall", "macro_f1", *FLAGS)


def plotted(study: Study) -> dict[str, Any]:
    """What a page needs besides the numbers. It is plain values, so that a pickled report names no other class."""
    records = []
    for record in study.records:
        sample, spans = record.test.sample, record.test.spans
        scores = [tally.rows[record.measure] for tally in (record.test, *record.ood.values())]
        found: dict[str, Any] = {"name": record.name, "threshold": record.threshold, "scores": scores}
        found |= {name: sample[name] for name in ("confidence", "correct", "doubt")} | {"teacher": record.teacher}
        if spans and len(spans["row"]):
            found["spans"] = spans["confidence"], spans["correct"]
        if "cost" in sample:
            found["costs"] = np.interp(
                np.linspace(0, 1, CURVE_POINTS), np.linspace(0, 1, len(sample["row"]) + 1), handover_curve(sample)
            )
        records.append(found)
    return {"records": records, "shift_units": study.shift_units, **study.examples}


class Layout:
    """The sections of one report. Lists here run over the estimators, and then the softmax."""

    def __init__(self, shown: dict[str, Any], numbers: Block) -> None:
        self.shown, self.records, self.class_names = shown, shown["records"], numbers["classes"]
        self.blocks = [*numbers["estimators"].values(), numbers["softmax"]]
        self.names = [short(record["name"]) for record in self.records]
        self.legend = [*map(Key, self.names[:-1], COLOURS), Key(self.names[-1], GREY, dashed=True)]
        self.others = numbers.get("against", {}).get(self.records[0]["name"], {})  # paired with the first
        self.tests = [block["test"] for block in self.blocks]
        self.unit = self.tests[0].get("unit", "row")
        self.lead, self.lead_title = lead_of(self.tests[0])
        self.under_shift = tuple(dict.fromkeys((self.lead, *tables.UNDER_SHIFT)))

    def overlay(self, caption: str, plot: Callable[..., Any], arguments: Sequence[tuple]) -> Figure:
        """One call of `plot` for each record, with the first on top of the other estimators, and dashes over all."""

        def draw(ax: Any) -> None:
            for key, given in reversed(list(zip(self.legend, arguments, strict=True))):
                plot(*given, ax=ax, color=key.colour, linestyle="--" if key.dashed else "-", zorder=2 + key.dashed)

        return svg_figure(caption, draw)

    def calibration(self) -> Section:
        def plot_risk(*arrays: Any, **style: Any) -> None:
            charts.plot_risk_coverage(*arrays, **style).set_xlabel(f"share of {self.unit}s answered")

        stated, ranked = ([(r[name], r["correct"]) for r in self.records] for name in ("confidence", "doubt"))
        figures = [
            self.overlay("Reliability. Points under the diagonal are overconfident.", charts.plot_reliability, stated),
            self.overlay("Risk against coverage. Lower is better.", plot_risk, ranked),
        ]
        if all("spans" in record for record in self.records):
            spans = [record["spans"] for record in self.records]
            figures.insert(0, self.overlay("Reliability of whole spans.", charts.plot_reliability, spans))
        errors = [test["error_at_coverage"] | {"1": 1 - test["accuracy"]} for test in self.tests]
        text = (
            f"A calibrated model is right on 80% of the {self.unit}s where it says 80%. One that knows its mistakes "
            f"gets better as it declines its most uncertain {self.unit}s, ranked here by the measure "
            f"“{self.blocks[0]['error_measure']}”."
        )
        panel = Panel(
            legend=self.legend,
            figures=figures,
            tables=[tables.by_share("Errors at coverage", self.names, errors, ".1%")],
        )
        panel.folded = [("More metrics", tables.by_metric(self.names, self.tests, MORE))]
        return Section("Calibration and abstaining", text, [panel])

    def costs(self) -> Section:
        def plot(costs: np.ndarray, *, ax: Any, **style: Any) -> None:
            ax.plot(np.linspace(0, 1, len(costs)), costs, **style)
            ax.set(xlabel=f"share of {self.unit}s handed over", ylabel=f"cost per {self.unit}", xlim=(0, 1))

        text = (
            "An estimator with costs hands over its highest expected costs first, and any other its most uncertain "
            f"{self.unit}s. Those cost nothing here, so add the price of reviewing them."
        )
        if "costs" not in self.records[0]:
            return Section("Costs", text)
        figure = self.overlay("Lower is better.", plot, [(record["costs"],) for record in self.records])
        table = tables.by_share("Handed over", self.names, [t["cost_at_handover"] for t in self.tests], ".3g")
        return Section("Costs", text, [Panel(legend=self.legend, figures=[figure], tables=[table])])

    def changes(self) -> Section:
        panels = [Panel(short(name), tables=[tables.changes(changes)]) for name, changes in self.others.items()]
        text = f"The {self.unit}s on which the two differ, by their true class, with the largest fall first."
        return Section(f"Against {self.names[0]}", text, panels)

    def subgroups(self) -> Section:
        section = Section(
            "By subgroup", f"One with fewer than {FEWEST_UNITS} independent rows or groups is not judged."
        )
        for name, block in zip(self.names[:-1], self.blocks, strict=False):
            if "by" in block:
                table, classes = tables.subgroups(block)
                section.panels.append(
                    Panel(name * (len(self.names) > 2), tables=[table], folded=[("By class", classes)])
                )
        return section

    def decisions(self) -> Section:
        text = (
            "The rules' guarantees cover rows like those that calibrated them. This is what they do on the others, at "
            "each shift's worst severity. Every answer to an unfamiliar input is wrong."
        )
        section = Section("Decisions", text)
        for name, block in zip(self.names, self.blocks, strict=True):
            if "conformal" in block or "abstention" in block:
                worst, every = (tables.decisions(block, worst_only) for worst_only in (True, False))
                folded = [("Every severity", every)] * (len(every.rows) > len(worst.rows))
                section.panels.append(Panel(name if len(self.names) > 2 else "", tables=[worst], folded=folded))
        return section

    def histogram(self, record: dict[str, Any], name: str) -> Figure:
        style = {"threshold": record["threshold"], "colors": (GREY, *SET_COLOURS), "legend": False}
        note = "" if record["threshold"] is None else " Rows right of the dashed line are flagged."
        return svg_figure(f"{name}.{note}", partial(charts.plot_histograms, dict(enumerate(record["scores"])), **style))

    def unfamiliar(self) -> Section:
        sets = list(self.blocks[0]["ood"])
        text = (
            f"Inputs unlike the training data should rank high by the measure “{self.blocks[0]['measure']}” (for the "
            f"softmax, “{self.blocks[-1]['measure']}”). The AUROC is the chance that one outranks a test row. FPR95 "
            "is the share of test rows that raise a false alarm when 95% of those inputs are caught."
        )
        section = Section("Unfamiliar inputs", text)
        if sets:
            legend = [Key("test rows", GREY), *map(Key, map(short, sets), SET_COLOURS)]
            section.panels.append(Panel(legend=legend, figures=list(map(self.histogram, self.records, self.names))))
        for i, name in enumerate(sets, 1):
            pairs = [(record["scores"][0], record["scores"][i]) for record in self.records]
            figures = [
                self.overlay("ROC curve.", charts.plot_roc, pairs),
                self.overlay("Precision against recall.", charts.plot_precision_recall, pairs),
            ]
            blocks = [block["ood"][name] for block in self.blocks]
            table = tables.by_metric(self.names, blocks, ("auroc", "aupr", "fpr95", "flagged", "mean_entropy"))
            folded = [("Other measures", tables.by_measure(self.names, blocks))] if "by_measure" in blocks[0] else []
            title = f"{short(name)} ({blocks[0]['rows']:,} rows)"
            section.panels.append(Panel(title, legend=self.legend, figures=figures, tables=[table], folded=folded))
        return section

    def shift_panel(self, title: str, unit: str, series: list[list[Block]]) -> Panel:
        severities, figures = [step["severity"] for step in series[0]], []
        legible = unit.isascii() and unit.isprintable() and len(unit) <= 40  # any other unit goes in the caption
        lead = self.lead_title[0].lower() + self.lead_title[1:]
        for metric, label in {self.lead: lead, "ece": "ECE", "auroc": "shift detection AUROC"}.items():
            plot = partial(charts.plot_shift, metric=label, unit=unit if legible else "severity")
            values = [(severities, [step[metric] for step in steps]) for steps in series]
            figures.append(self.overlay("" if legible else f"Severity is in {short(unit)}.", plot, values))
        rows = [
            (f"{step['severity']:g}: {name}", step)
            for steps in zip(*series, strict=True)
            for name, step in zip(self.names, steps, strict=True)
        ]
        folded = [("All metrics, by severity", tables.by_block(short(unit), rows, self.under_shift))]
        return Panel(title, legend=self.legend, figures=figures, folded=folded)

    def corruptions_panel(self, names: list[str]) -> Panel:
        series = [[block["shifts"][name] for name in names] for block in self.blocks]
        means = [[tables.averaged(steps) for steps in zip(*lists, strict=True)] for lists in series]
        panel = self.shift_panel(f"Mean of {len(names)} corruptions", "severity", means)
        each = [
            (f"{name}: {who}", tables.averaged(block["shifts"][name][1:]))
            for name in names
            for who, block in zip(self.names, self.blocks, strict=True)
        ]
        table = tables.by_block("Corruption", each, self.under_shift)
        panel.folded = [*panel.folded, ("Each corruption, averaged over severities 1 to 5", table)]
        return panel

    def shifts(self) -> Section:
        text = (
            "As inputs drift and accuracy falls, ECE should stay low, and the shift detection AUROC should rise. That "
            "is the chance that a changed row looks less familiar than a clean one, and says nothing of its class."
        )
        section, shifts = Section("Under shift", text), self.blocks[0]["shifts"]
        if shifts:
            section.text += f" Shifts are applied to {next(iter(shifts.values()))[0]['rows']:,} test rows."
        graded = [name for name, steps in shifts.items() if [step["severity"] for step in steps] == list(range(6))]
        grouped = [name for name in graded if name in CORRUPTIONS]
        grouped = grouped if len(grouped) > 3 else []
        for name, unit in self.shown["shift_units"].items():
            if name not in grouped:
                series = [block["shifts"][name] for block in self.blocks]
                section.panels.append(self.shift_panel(short(name), unit, series))
        if grouped:
            section.panels.append(self.corruptions_panel(grouped))
        for name in self.blocks[0]["domains"]:
            blocks = [block["domains"][name] for block in self.blocks]
            table = tables.by_metric(self.names, blocks, self.under_shift)
            section.panels.append(Panel(f"Domain: {short(name)} ({blocks[0]['rows']:,} rows)", tables=[table]))
        return section

    def teachers(self) -> Section:
        text = (
            "Each dot is a test row. A student that also weighs distance from the training data is meant to leave "
            "the diagonal in epistemic uncertainty."
        )
        section = Section("Student against teacher", text)
        for record, key, block in zip(self.records, self.legend, self.blocks, strict=True):
            if record["teacher"] is not None:
                student, teacher = record["teacher"]
                plot = partial(charts.plot_student_teacher, color=key.colour)
                figures = [
                    svg_figure("", partial(plot, student[name], teacher[name], measure=f"{name} uncertainty"))
                    for name in ("total", "epistemic")
                    if name in student
                ]
                table = tables.by_metric([key.name], [block["teacher"]], tables.METRICS)
                section.panels.append(Panel(key.name, figures=figures, tables=[table]))
        return section

    def classes(self) -> Section:
        shown, count = [tables.per_class(block) for block in self.blocks[:-1]], len(self.class_names)
        text = "Least accurate first." if self.unit == "row" else "Commonest first."
        text += " A calibrated label's mean probability is its frequency." * (self.unit == "label")
        if len(shown[0].rows) < count:
            text += f" These are {len(shown[0].rows)} of {count:,} classes; to_dict() has them all."
        panel = Panel(self.names[0], tables=shown[:1], folded=list(zip(self.names[1:-1], shown[1:], strict=True)))
        return Section("By label" if self.unit == "label" else "By class", text, [panel])

    def extremes(self) -> Section:
        panels = [
            Panel(f"{end.title()} uncertain", thumbnails=_figures(rows)) for end, rows in self.shown["extremes"].items()
        ]
        return Section("Test rows", f"The predictions of {self.names[0]}, with the truth where it differs.", panels)

    def likenesses(self) -> Section:
        strips = defaultdict(list)
        for source, rows in self.shown["likenesses"]:
            strips[source].append(_figures(rows))
        text = "The most unfamiliar rows of each set, framed, and the familiar rows nearest to each."
        return Section(
            "Nearest familiar rows", text, [Panel(_set_title(name), strips=rows) for name, rows in strips.items()]
        )

    def maps(self) -> Section:
        section = Section("The most unfamiliar rows", f"As {self.names[0]} sees them. ")
        names = self.class_names
        usual = int(np.argmax([entry.get("places", 0) for entry in self.blocks[0]["per_class"]]))
        for source, rows in self.shown["maps"]:
            section.panels.append(panel := Panel(_set_title(source)))
            if rows and isinstance(rows[0]["shown"], list):
                panel.passages = [
                    _passage(row, names, None if self.unit == "label" else usual, self.shown["scale"]) for row in rows
                ]
            else:
                panel.maps = [_strip(row, len(names), self.shown["scale"]) for row in rows]
        if section.panels and section.panels[0].maps:
            section.text += "Brighter is more uncertain, and unfamiliarity is flagged from red up."
            colours = (f"#{bytes(colour).hex()}" for colour in _class_colours(len(names)))
            section.panels[0].legend = [*map(Key, map(short, names), colours)] * (len(names) <= MOST_COLOURS)
        else:
            section.text += "Darker is more unfamiliar, and flagged positions are underlined."
            section.text += f" Every class but {short(names[usual])} is named." * (self.unit != "label")
        return section


def _set_title(name: str | None) -> str:
    return "Test rows" if name is None else short(name)


def _figures(rows: Sequence[tuple[Any, Sequence[str]]]) -> list[Figure]:
    return [thumbnail(shown, "\n".join(map(short, lines))) for shown, lines in rows]


def _caption(row: dict[str, Any]) -> str:
    return f"Row {row['row']:,}{', flagged' * row['flagged']}"


def _class_colours(count: int) -> np.ndarray:
    """As bytes shaped (classes + 1, 3), ending in black for no class. Past twenty classes they repeat."""
    colours = require("matplotlib", "report").colormaps["tab20"]
    return np.pad(colours(np.resize(np.r_[0:20:2, 1:20:2], count), bytes=True)[:, :3], ((0, 1), (0, 0)))


def _heat(maps: Arrays, scale: tuple[float, float]) -> np.ndarray:
    """0 at the usual position score, and a half at the threshold. `scale` holds those two."""
    low, threshold = scale
    return ((maps["position_score"] - low) / max(2 * (threshold - low), 1e-30)).clip(0, 1)


def _strip(row: dict[str, Any], classes: int, scale: tuple[float, float]) -> list[Figure]:
    grey, maps = row["shown"].mean(2, keepdims=True), row["maps"]
    glow = require("matplotlib", "report").colormaps["inferno"]

    def over(colours: np.ndarray, caption: str) -> Figure:
        return thumbnail((0.3 * grey + 0.7 * colours[..., :3]).astype(np.uint8), caption, caption)

    return [
        thumbnail(row["shown"], _caption(row)),
        over(_class_colours(classes)[maps["label"]], "predicted classes"),
        over(glow(maps["total"], bytes=True), "total uncertainty"),
        over(glow(_heat(maps, scale), bytes=True), f"unfamiliarity: {maps['position_is_ood'].mean():.0%} flagged"),
    ]


def _passage(
    row: dict[str, Any], classes: list, usual: int | None, scale: tuple[float, float]
) -> tuple[str, list[Token]]:
    """The `usual` class goes unnamed."""
    columns = row["shown"], row["maps"]["label"], _heat(row["maps"], scale), row["maps"]["position_is_ood"]
    tokens = [
        Token(short(text), "" if label in (usual, -1) else short(classes[label]), float(heat), bool(flag))
        for text, label, heat, flag in zip(*columns, strict=True)
    ]
    return f"{_caption(row)}:", tokens


def render(shown: dict[str, Any], numbers: Block, findings: Sequence[Finding], title: str) -> str:
    layout = Layout(shown, numbers)
    parts = [layout.changes, layout.subgroups, layout.decisions, layout.costs, layout.maps, layout.calibration]
    parts += [layout.unfamiliar, layout.shifts, layout.teachers, layout.classes, layout.extremes, layout.likenesses]
    with look():
        sections = [section for part in parts if (section := part()).panels]
    test, kinds = layout.tests[0], "labels" if layout.unit == "label" else "classes"
    grouped = test.get("groups", test["rows"]) < test["rows"]
    units = ", which resample whole groups" if grouped else ", which resample whole rows" * (layout.unit != "row")
    rows = f"{test['rows']:,} test rows" + (f" in {test['groups']:,} groups" if grouped else "")
    return page(
        title=title,
        names=layout.names[:-1],
        lead=f"on {rows}, with {len(layout.class_names):,} {kinds}.",
        findings=findings,
        headline=tables.headline(layout.names, layout.blocks),
        note="Arrows point the better way."
        + f" Small figures are 95% bootstrap intervals{units}." * bool(test["intervals"]),
        sections=sections,
    )
