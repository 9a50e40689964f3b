"""A monitor's history as a page."""

import math
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..reports.document import Document
from ..reports.findings import Finding, short
from ..reports.page import COLOURS, GREY, Figure, Key, Panel, Section, look, page, svg_figure
from ..reports.tables import Cell, Table
from ..results import MonitorStatus
from ..runtime.arrays import Arrays
from ..runtime.imports import require

TITLE = "Monitor report"
MOST_SIGNALS, MOST_CLASSES, MOST_MOVES = 12, 12, 12  # shown; the dictionary has them all
TICKS = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%H:%M:%S"]  # by the unit that changes between them
LINE, ALARM = COLOURS[:2]


class Details(NamedTuple):
    """What the page tells besides the status and the history."""

    blame: dict[str, float]  # each signal's and class's share of the evidence at the alarm
    marks: np.ndarray  # the numbers and times of some rows
    sampled: bool  # whether the labelled rows look like a random sample of the window


def as_dates(seconds: np.ndarray) -> np.ndarray:
    """From seconds since 1970. NaN becomes NaT."""
    return np.round(np.asarray(seconds) * 1e6).astype("datetime64[us]")


class MonitorReport(Document):
    """What `Monitor.report` returns. Only the page needs the extra "report"."""

    _blame: dict[str, float] = {}  # these three for a report that was pickled without its details
    _marks = np.zeros((0, 2))
    _sampled = False

    def __init__(
        self,
        status: MonitorStatus,
        history: Arrays,
        mix: dict[str, tuple[float, float]],
        rate: float,
        window: int,
        title: str,
        *,
        details: Details | None = None,
    ) -> None:
        if details is not None:
            self._blame, self._marks, self._sampled = details
        self._status, self._history, self._mix = status, history, mix
        self._rate, self._window, self._title = float(rate), int(window), title

    def to_dict(self) -> dict[str, Any]:
        """Every number, as JSON values.

        Returns
        -------
        dict
            "verdicts", "status", "history" (by column), and "class_mix": each class's usual and recent share.
            "alarm" has each cause's share of the evidence that raised it.
        """
        history = {name: [*map(_plain, column.tolist())] for name, column in self._history.items()}
        verdicts = [finding._asdict() for finding in self._findings()]
        return {
            "verdicts": verdicts,
            "status": asdict(self._status),
            "history": history,
            "class_mix": dict(self._mix),
            "alarm": {name: self._blame[name] for name in self._status.causes if self._blame.get(name)},
        }

    def summary(self) -> str:
        """The opening sentences.

        Returns
        -------
        str
            What ``print(report)`` shows.
        """
        return "\n".join(f"{topic}: {verdict} {detail}" for topic, verdict, detail, _ in self._findings())

    def to_html(self) -> str:
        """One self-contained page, with no script.

        Returns
        -------
        str
        """
        status = self._status
        with look():
            sections = [self._over_time(), self._signals(), self._classes()] if status.rows else []
        blame = {name: f"{share:.0%}" for name, share in self._blame.items() if any(self._blame.values())}
        moves = [
            (short(name), [Cell(way), Cell(self._when(row, brief=True)), Cell(blame.get(name, ""))])
            for name, (way, row) in status.moves.items()
        ]
        more = f"{len(moves) - MOST_MOVES} more moved. " * (len(moves) > MOST_MOVES)
        return page(
            title=self._title,
            names=[],
            lead=f"{status.rows:,} rows observed. Recent figures cover the last {min(self._window, status.rows):,}.",
            findings=self._findings(),
            headline=Table(
                "What moved",
                ["Direction", "Since", "Share of the alarm"],
                moves[:MOST_MOVES] or [("Nothing", [Cell("")] * 3)],
            ),
            note=f"{more}A change in the labels alone cannot be seen without labels.",
            sections=sections,
        )

    def _time_of(self, row: int) -> np.ndarray:
        """Exact for the rows that were marked, and interpolated for one that had been forgotten by then."""
        times = self._history["time"]
        known = np.column_stack([self._history["rows"] - 1, times.astype(np.int64) / 1e6])[~np.isnat(times)]
        rows, first = np.unique((known := np.vstack([self._marks, known]))[:, 0], return_index=True)
        return as_dates(np.interp(row, rows, known[first, 1], left=np.nan))

    def _when(self, row: int, brief: bool = False) -> str:
        if "time" not in self._history or np.isnat(time := self._time_of(row)):
            return f"row {row:,}"
        clock = f"{time.item():%Y-%m-%d %H:%M:%S}"
        return clock if brief else f"{clock} UTC (row {row:,})"

    def _findings(self) -> list[Finding]:
        status = self._status
        odds = f"The chance of ever raising a false alarm is at most {100 * self._rate:g}%."
        if status.since is not None and status.detected_at is not None:
            clock = f", at {self._when(status.detected_at - 1, brief=True)}" if "time" in self._history else ""
            alarm = f"The alarm was raised after {status.detected_at:,} rows{clock}, first by {short(status.causes[0])}"
            verdict = f"The stream has changed since about {self._when(status.since)}."
            found = [Finding("Drift", verdict, f"{alarm}. {odds}", False)]
        else:
            found = [Finding("Drift", "None found.", odds, True)]
        if status.accuracy_interval is not None:
            span = "{:.1%} to {:.1%}".format(*status.accuracy_interval)
            if self._sampled:
                detail = f"Its 95% interval is {span}, if the {status.labelled:,} labelled rows are a random sample."
            elif status.labelled:
                detail = f"Roughly {span}. The {status.labelled:,} labelled rows are no random sample of the window."
            else:
                detail = f"Roughly {span}, by a rule of thumb. None of the recent rows had a label."
            found.append(Finding("Accuracy", f"About {status.accuracy:.1%}.", detail))
        if status.flagged is not None:
            found.append(Finding("Unfamiliar inputs", f"{status.flagged:.1%} of the recent rows are flagged.", ""))
        return found

    def _draw(self, values: np.ndarray, label: str, level: float | None = None, *, ax: Any, **options: Any) -> None:
        status, timed = self._status, "time" in self._history
        along = self._history["time" if timed else "rows"]
        if alarm := options.pop("alarm", None):  # it fell between two entries
            at = int(np.searchsorted(self._history["rows"], seen := status.detected_at or 0))
            when: Any = self._time_of(seen - 1) if timed else seen
            along, values = np.insert(along, at, when), np.insert(values, at, alarm)
        ax.plot(along, values, color=LINE, marker="." if len(along) < 20 else None)
        if band := options.pop("band", None):
            ax.fill_between(along, *band, color=LINE, alpha=0.2, linewidth=0)
        if level is not None:
            ax.axhline(level, color=GREY, linewidth=0.8, linestyle=":")
        if status.since is not None and status.detected_at is not None:
            for row, style in ((status.since, "--"), (status.detected_at - timed, "-")):
                ax.axvline(self._time_of(row) if timed else row, color=ALARM, linestyle=style, linewidth=1)
        ax.set(xlabel="time, UTC" if timed else "rows observed", ylabel=label, **options)
        if timed:
            dates = require("matplotlib.dates", "report")
            ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=5))
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, formats=TICKS, show_offset=False))
        else:
            ax.set_xlim(-0.02 * along[-1], 1.02 * along[-1])
            ax.locator_params(axis="x", nbins=4, integer=True)
            ax.xaxis.set_major_formatter("{x:,.0f}")

    def _figure(self, caption: str, *arguments: Any, **options: Any) -> Figure:
        return svg_figure(caption, partial(self._draw, *arguments, **options))

    def _over_time(self) -> Section:
        history, alarm = self._history, -math.log10(self._rate)
        band = 100 * history["accuracy_low"], 100 * history["accuracy_high"]
        # An older monitor logged the evidence of the moment, which may have passed the line between two entries
        evidence = np.maximum(np.log10(history["evidence"]), np.where(history["drifted"], alarm, 0))
        evidence = np.maximum.accumulate(evidence).clip(max=4 * alarm + 2)
        caption = "The most evidence of a change so far. The alarm is raised at the dotted line. The scale is capped."
        figures = [
            self._figure(caption, evidence, "log10 of the evidence", alarm, alarm=alarm * self._status.drifted),
            self._figure(
                "Estimated accuracy. Without labels, its band is rough.",
                100 * history["accuracy"],
                "accuracy, %",
                band=band,
            ),
            self._figure("The share of rows with is_ood set.", 100 * history["flagged"], "flagged, %", ylim=(0, None)),
        ]
        legend = [Key("likeliest start", ALARM, dashed=True), Key("alarm", ALARM)] * self._status.drifted
        text = "The evidence covers the whole stream. The other figures cover the window that ends at each point."
        return Section("Over time", text, [Panel(legend=legend, figures=figures)])

    def _signals(self) -> Section:
        ranks = {name[5:]: column for name, column in self._history.items() if name.startswith("rank:")}
        names = [*(name for name in self._status.causes if name in ranks), *ranks]
        figures = []
        for name in list(dict.fromkeys(names))[:MOST_SIGNALS]:
            moved = f": moved {self._status.moves[name][0]}" if name in self._status.moves else ""
            figures.append(self._figure(f"{short(name)}{moved}", ranks[name], "mean rank", 0.5, ylim=(0, 1)))
        text = "Each signal's mean rank among the reference rows. It stays near 0.5 while nothing changes."
        return Section("Signals", text, [Panel(figures=figures)])

    def _classes(self) -> Section:
        mix: dict[str, tuple[float, ...]] = {**self._mix}
        moves = self._status.moves
        names = sorted(mix, key=lambda name: (name not in moves, -abs(mix[name][1] - mix[name][0])))[:MOST_CLASSES]
        columns, text = ["Reference", "Recent"], "Those that changed most come first."
        if prior := self._status.prior:
            mix = {name: (*shares, true) for (name, shares), true in zip(mix.items(), prior, strict=False)}
            columns.append("Estimated prior")
            text += " The prior allows for the model's errors, and holds only if nothing but the shares has changed."
        rows = [(short(name), [Cell(f"{share:.1%}") for share in mix[name]]) for name in names]
        caption = "The share of predictions that would have to change class to match the reference."
        figure = self._figure(caption, 100 * self._history["class_mix"], "change in the mix, %", ylim=(0, None))
        panel = Panel(figures=[figure], tables=[Table("Predicted", columns, rows)])
        return Section("Predicted classes", text, [panel])


def _plain(value: Any) -> Any:
    """A value of the history, for JSON."""
    return value.isoformat() if hasattr(value, "isoformat") else None if value is None or math.isnan(value) else value
