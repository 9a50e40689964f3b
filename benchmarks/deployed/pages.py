"""The tables and plots of the pages on monitoring, updating and rows to look at, from deployed.json."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..markdown import NOTHING, table

OURS, BLUE, GREY = "#d55e00", "#0072b2", "#7f8c99"
WATCHERS = ("Monitor", "KS")
ESTIMATES = ("Mean confidence", "ATC", "CBPE", "Monitor", "Monitor with labels")
Result = dict[str, Any]


def _read(folder: Path, group: str) -> dict[str, Result]:
    path = folder / "deployed.json"
    results = json.loads(path.read_bytes()) if path.exists() else {}
    return {name.partition("/")[2]: result for name, result in results.items() if name.startswith(f"{group}/")}


def _changes(folder: Path) -> dict[str, dict[str, Result]]:
    """By scenario, with the corruptions' severities apart."""
    found: dict[str, dict[str, Result]] = {}
    for scenario, result in _read(folder, "monitoring").items():
        for name, change in result.get("changes", {}).items():
            found.setdefault(f"{scenario}, severity {name[-1]}" if "CIFAR" in scenario else scenario, {})[name] = change
    return found


def _percent(values: Iterable[float] | float) -> str:
    return f"{100 * np.mean(values):.1f}"


def _drift(folder: Path) -> str:
    rows = []
    for scenario, changes in _changes(folder).items():
        rows.append([scenario, str(len(changes))])
        for watcher in WATCHERS:
            delays = [delay for change in changes.values() if (delay := change["delays"][watcher] or 0) > 0]
            rows[-1] += [str(len(delays)), f"{np.median(delays):.0f}" if delays else NOTHING]
    if quiet := _read(folder, "monitoring").get("false alarms"):
        cells = (cell for watcher in WATCHERS for cell in (str(quiet["alarms"][watcher]), NOTHING))
        rows.append([f"No change in {quiet['rows']:,} rows", str(quiet["streams"]), *cells])
    return table(["Change", "Streams", *(f"{w}: {what}" for w in WATCHERS for what in ("alarms", "delay"))], rows)


def _accuracy(folder: Path) -> str:
    rows = [
        [scenario, _percent([c["accuracy"] for c in changes.values()])]
        + [_percent([abs(c["estimates"][name] - c["accuracy"]) for c in changes.values()]) for name in ESTIMATES]
        for scenario, changes in _changes(folder).items()
    ]
    return table(["Change", "True accuracy", *ESTIMATES], rows)


def _intervals(folder: Path) -> str:
    rows = []
    for scenario, changes in _changes(folder).items():
        rows.append([scenario])
        for name in ESTIMATES[-2:]:
            low, high, truth = np.transpose([[*c["intervals"][name], c["accuracy"]] for c in changes.values()])
            rows[-1] += [f"{((low <= truth) & (truth <= high)).sum()} of {len(truth)}", _percent(high - low)]
    return table(["Change", "Holds the truth", "Width", "With labels: holds it", "Width"], rows)


def _outliers(folder: Path) -> str:
    rows = []
    for task, result in _read(folder, "outliers").items():
        (before,), *after = result["outliers"].values()
        cells = [
            f"{100 * np.mean([draw[kind] - before[kind] for draw in draws]):+.1f}".replace("-", "−")
            for kind in ("same kind", "other kind")
            for draws in after
        ]
        flagged = f"{_percent(before['flagged'])} → {_percent([draw['flagged'] for draw in after[-1]])}"
        rows.append([task, _percent(before["same kind"]), *cells, flagged])
    gains = ["Gain from 10", "From 50", "On another kind, from 10", "From 50"]
    return table(["Task", "AUROC before", *gains, "Test rows flagged, %"], rows)


def _source(folder: Path) -> str:
    keys = ("USPS flagged", "flagged", "KMNIST")
    rows = [
        [when, *(_percent(result[when][key]) for key in keys)]
        for result in _read(folder, "source").values()
        for when in ("Before", "After")
    ]
    return table(["", "Other USPS rows flagged, %", "MNIST flagged, %", "KMNIST's AUROC"], rows)


def _selection(folder: Path) -> str:
    results, pickers = _read(folder, "selection"), ("Random", "Entropy", "select")
    rows = [
        [task, f"{result['labels'][-1]:,}", *(_percent(np.array(result["accuracy"][p])[:, -1]) for p in pickers)]
        for task, result in results.items()
    ]
    return table(["Task", "Labels", *pickers], rows)


def monitoring(folder: Path) -> Figure:
    figure, results = Figure((10, 3.4), layout="constrained"), _read(folder, "monitoring")
    panels = {
        "CIFAR-10 corruptions": "corruption and severity, by accuracy",
        "Gas sensors": "batch",
        "Electricity": "first row, in thousands",
    }
    for ax, (scenario, unit) in zip(figure.subplots(1, 3, width_ratios=[3, 2, 3]), panels.items(), strict=True):
        changes = results.get(scenario, {}).get("changes", {})
        if "CIFAR" in scenario:
            shown = sorted(changes.values(), key=lambda c: -c["accuracy"])
            positions = range(1, len(changes) + 1)
        else:
            shown = [*changes.values()]
            positions = [int(name.removeprefix("batch ").removesuffix("000")) for name in changes]
        ends = 100 * np.reshape([change["intervals"]["Monitor"] for change in shown], (-1, 2))
        ax.fill_between(positions, *ends.T, color=OURS, alpha=0.15, linewidth=0)
        ax.plot(positions, [100 * change["accuracy"] for change in shown], color="black", label="True accuracy")
        for name, colour in {"Mean confidence": GREY, "Monitor": OURS, "Monitor with labels": BLUE}.items():
            ax.plot(positions, [100 * change["estimates"][name] for change in shown], ".-", color=colour, label=name)
        ax.set(title=scenario, xlabel=unit, ylabel="accuracy (%)")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def selection(folder: Path) -> Figure:
    figure, results = Figure((10, 3), layout="constrained"), _read(folder, "selection")
    for ax, (task, result) in zip(figure.subplots(1, 4), results.items(), strict=False):
        for (name, curves), colour in zip(result["accuracy"].items(), (GREY, BLUE, OURS), strict=True):
            curves = 100 * np.array(curves)
            ax.fill_between(result["labels"], curves.min(0), curves.max(0), color=colour, alpha=0.15, linewidth=0)
            ax.plot(result["labels"], curves.mean(0), ".-", color=colour, label=name)
        ax.set(title=task, xlabel="labels", ylabel="accuracy (%)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


DEPLOYED_PLOTS = {"monitoring": monitoring, "selection": selection}
DEPLOYED_BLOCKS: dict[str, Callable[[Path], str]] = {
    "monitor drift": _drift,
    "monitor accuracy": _accuracy,
    "monitor intervals": _intervals,
    "update outliers": _outliers,
    "update source": _source,
    "selection": _selection,
}
