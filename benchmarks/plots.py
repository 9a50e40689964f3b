"""The plots of the results pages."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .blocks import BACKBONE_PAIRS, IMAGENET_PAIRS, PUBLISHED_PAIRS, RIVALS, unseen_scores
from .catalogue import DEFAULT
from .convergence import STUDENTS, TASK
from .deployed.pages import DEPLOYED_PLOTS
from .figures import Figures
from .grids import GREY, LABELS, detection
from .paper_blocks import levels
from .paper_tasks import SHIFTS
from .tables import FRESH_SEEDS

OURS, BLUE, OTHERS = "#d55e00", "#0072b2", "#7f8c99"
LINES = {"Softmax": OTHERS, "Ensemble": BLUE, "Dir-LA": "#009e73", "Dir-ESB": "#cc79a7", DEFAULT: OURS}


def peers(folder: Path) -> Figure:
    figure = Figure((8, 9), layout="constrained")
    ax, names = figure.subplots(), []
    tables = {"imagenet": IMAGENET_PAIRS, "published": PUBLISHED_PAIRS, "pretrained": BACKBONE_PAIRS, "peers": GREY}
    for table, pairs in tables.items():
        figures = Figures.read(folder, table)
        for name, places in detection(pairs, "auroc").items():
            rivals = [figures.mean(method, *places) for method in RIVALS]
            dots = ax.scatter(rivals, [len(names)] * len(rivals), 22, OTHERS, alpha=0.7, linewidths=0)
            ours = ax.scatter(figures.mean(DEFAULT, *places), len(names), 50, OURS, marker="D", edgecolors="white")
            names.append(name)
    ax.set(xlabel="AUROC (%)", yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    ax.grid(alpha=0.25)
    figure.legend([ours, dots], [DEFAULT, "Each peer and simple score"], loc="outside upper right", ncols=2)
    return figure


def unseen(folder: Path) -> Figure:
    figure = Figure((8, 4.2), layout="constrained")
    ax = figure.subplots()
    scores = unseen_scores(folder, FRESH_SEEDS)
    ax.barh(range(len(scores)), [row[-1] - row[-2] for row in scores.values()], 0.6, color=OURS)
    ax.set(xlabel="The default's lead over the best simple score (AUROC points)", yticks=range(len(scores)))
    ax.set(yticklabels=list(scores), ylim=(len(scores) - 0.4, -0.6))
    ax.axvline(0, color="black", linewidth=0.8)
    return figure


def shifts(folder: Path) -> Figure:
    figure, figures = Figure((10, 5.5), layout="constrained"), Figures.read(folder, "full-size")
    units = ("MNIST, rotation (degrees)", "CIFAR-10, σ of the noise")
    for axes, task, unit in zip(figure.subplots(2, 3), SHIFTS, units, strict=True):
        for ax, metric in zip(axes, ("accuracy", "ece", "auroc"), strict=True):
            places = levels(task, metric)
            for method, colour in LINES.items():
                values = [figures.mean(method, place) for place in places.values()]
                ax.plot(list(places), values, ".-", color=colour, label=method)
            ax.set(xlabel=unit, ylabel=LABELS[metric] + " (%)" * (metric != "ece"))
            ax.grid(alpha=0.25)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=len(LINES))
    return figure


def convergence(folder: Path) -> Figure | None:
    if not (cells := Figures.read(folder, "convergence").cells):
        return None
    figure = Figure((9, 3.8), layout="constrained")
    for ax, teacher in zip(figure.subplots(1, 2, sharey=True), ("Ensemble", "Laplace"), strict=True):
        for name, (own, start) in STUDENTS.items():
            if own == teacher and (cell := cells.get((TASK, name))):
                curve = [100 * np.mean([*epoch["auroc"].values()]) for epoch in cell[0]["curve"]]
                ax.plot(range(1, len(curve) + 1), curve, ".-", color=OURS if start == "random" else BLUE, label=name)
        for name, style in ((teacher, "--"), ("Softmax", ":")):
            if cell := cells.get((TASK, name)):
                level = 100 * np.mean([*cell[0]["auroc_on_curve_rows"].values()])
                ax.axhline(level, color=OTHERS, linestyle=style, label=name)
        ax.set(xlabel="Epoch", ylabel="Mean AUROC (%)")
        ax.grid(alpha=0.25)
        ax.legend(loc="lower right")
    return figure


PLOTS = {"convergence": convergence, "peers": peers, "unseen": unseen, "shifts": shifts, **DEPLOYED_PLOTS}
