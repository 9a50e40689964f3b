"""Each generated block of the results pages, by the name in its marker."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from posthocdir.evaluation import make_shift

from .catalogue import COMPARED, DEFAULT, DEPTHS, PARTS, PEERS, PRINTED, RHOS, SIMPLE, SINGLE_PASS, WEAK
from .figures import Figures, Place, published
from .markdown import NOTHING, Columns, grid, notes, number, table, with_mean
from .paper_tasks import OOD, SHIFTS
from .speed_tables import SPEED_BLOCKS
from .tables import FRESH_SEEDS, TABLES, TUNING_SEEDS
from .unseen_tasks import UNSEEN

WANG, MAI = "Wang and Ji", "Mai et al."
LABELS = {"accuracy": "accuracy", "alc": "ALC", "nll": "NLL", "ece": "ECE", "auroc": "AUROC", "aupr": "AUPR"}
GREY = [("MNIST", "Omniglot"), ("MNIST", "KMNIST"), ("Fashion-MNIST", "EMNIST"), ("Fashion-MNIST", "MNIST")]
COLOUR = [(task, other) for task in ("CIFAR-10", "CIFAR-100") for other in ("SVHN", "Tiny ImageNet")]
ABLATED = [GREY[0], COLOUR[0]]
PEER_PAIRS = [*GREY, *((task, other) for task in ("CIFAR-10", "CIFAR-100") for other in OOD[task])]
BACKBONE_PAIRS = [
    ("MiniLM", "out of scope"),
    ("DistilBERT", "CLINC"),
    ("DistilBERT", "CLINC, same lengths"),
    ("ResNet-18", "CIFAR-100"),
    ("ResNet-18", "SVHN"),
]
RIVALS = [*SIMPLE, *PEERS]
Pairs = Iterable[tuple[str, str]]


def detection(pairs: Pairs, *metrics: str) -> Columns:
    """A column for each pair of familiar and unfamiliar sets, and each metric."""
    return {
        f"{task} → {other}{f', {LABELS[metric]}' if metrics[1:] else ''}": [Place(task, f"ood/{other}/{metric}")]
        for task, other in pairs
        for metric in metrics
    }


def levels(task: str, metric: str) -> dict[float, Place]:
    """The metric at each level of the task's shift. Level 0 is the test set, which has no AUROC against itself."""
    every = [level for level in make_shift(SHIFTS[task]).severities if level or metric != "auroc"]
    return {level: Place(task, f"shifted/{level:g}/{metric}" if level else f"test/{metric}") for level in every}


def unseen_scores(folder: Path, seeds: Iterable[int]) -> dict[str, list[float]]:
    """For each task, the AUROC of each simple score, of the best of them at each seed, and of the default."""
    figures, scores = Figures.read(folder, "unseen", seeds=seeds), {}
    for task in UNSEEN:
        found = [figures.by_seed(method, Place(task, "ood/unseen classes/auroc")) for method in (*SIMPLE, DEFAULT)]
        rows = [[values[seed] for values in found] for seed in found[0] if all(seed in values for values in found)]
        *simple, ours = np.array(rows or [[np.nan] * len(found)]).T
        scores[task] = [float(values.mean()) for values in (*simple, np.max(simple, 0), ours)]
    return scores


def _unseen(seeds: tuple[int, ...], folder: Path) -> str:
    scores = unseen_scores(folder, seeds)
    scores["**Mean**"] = np.mean([*scores.values()], 0).tolist()
    rows = [[task, *map(number, row), number(row[-1] - row[-2], sign="+")] for task, row in scores.items()]
    note = notes(Figures.read(folder, "unseen", seeds=seeds), [*SIMPLE, DEFAULT], UNSEEN)
    return f"{table(['Task', *SIMPLE, 'Best of the three', DEFAULT, 'Lead'], rows)}\n\n{note}"


def _sizes(name: str, folder: Path) -> str:
    rows = [
        [task, f"{sizes['weights']:,}", str(sizes.get("epochs", NOTHING))]
        + [f"{sizes['rows'][part]:,}" for part in ("train", "validation", "test")]
        for task, sizes in Figures.read(folder, name).tasks.items()
    ]
    return table(["Task", "Weights", "Epochs", "Training rows", "Validation rows", "Test rows"], rows)


def _cost(folder: Path) -> str:
    figures, task = Figures.read(folder, "wang-ji"), "CIFAR-10"
    if task not in figures.tasks:
        return notes(figures, [], [])
    sizes = figures.tasks[task]
    rows = [
        [method]
        + [number(figures.mean(method, Place(task, f"{step}_seconds")), "seconds") for step in ("fit", "predict")]
        + [published(WANG).get((method, Place(task, key)), NOTHING) for key in ("epoch_seconds", "gpu_predict_seconds")]
        for method in COMPARED
    ]
    header = ["Method", "Fit", f"Predict {sizes['rows']['test']:,} rows", "Paper: one epoch", "Paper: 10,000 rows"]
    training = f"Training one network takes {sizes['training_seconds']:.0f} s."
    return f"{table(header, rows)}\n\n{training} {notes(figures, [*COMPARED], [task])}"


def _generalisation(tasks: tuple[str, ...], folder: Path) -> str:
    figures, parts = Figures.read(folder, "mai"), []
    headers = {"accuracy": "Accuracy", "auprc_correct": "AUPRC, right rows", "auprc_wrong": "AUPRC, wrong rows"}
    headers |= {"entropy": "Entropy", "auroc": "AUROC"}
    for task in (task for task in tasks if task in figures.tasks):
        for name in (name for name in figures.tasks[task]["rows"] if name not in ("train", "validation")):
            path, metrics = (name, [*headers][:-1]) if name == "test" else (f"shifted/{name}", headers)
            columns = {headers[metric]: [Place(task, f"{path}/{metric}")] for metric in metrics}
            text = grid(figures, SINGLE_PASS, columns, MAI).partition("\n\n")[0]
            parts.append(text.replace("Method", f"{task}: {name}", 1))
    return "\n\n".join([*parts, notes(figures, [*SINGLE_PASS], tasks)])


def _flows(folder: Path) -> str:
    figures = Figures.read(folder, "wang-ji")
    gains = {task: figures.by_seed("Dir-ESB-NF", Place(task, "flow_gain")).values() for task in OOD}
    kept = ", ".join(f"{sum(gain > 0 for gain in found)} of {len(found)} on {task}" for task, found in gains.items())
    return f"Fits that keep their flow: {kept}."


def _environment(folder: Path) -> str:
    runs = [run for path in sorted(folder.glob("*.json")) if path.stem in TABLES for run in _environments(path)]
    keys = dict.fromkeys(key for run in runs for key in run if key != "commit")
    return "; ".join(f"{key} {' or '.join(dict.fromkeys(str(run[key]) for run in runs))}" for key in keys) + "."


def _environments(path: Path) -> list[dict[str, object]]:
    return json.loads(path.read_bytes())["environments"]


def _grid(tables: str, methods: Iterable[str], columns: Columns, paper: str | None = None) -> Callable[[Path], str]:
    return lambda folder: grid(Figures.read(folder, *tables.split()), methods, columns, paper)


def _clean(tasks: Iterable[str], *metrics: str) -> Columns:
    return {f"{task}, {LABELS[metric]}": [Place(task, f"test/{metric}")] for task in tasks for metric in metrics}


def _ablation(methods: Iterable[str], pairs: Pairs = ABLATED) -> Callable[[Path], str]:
    return _grid("ablations wang-ji", methods, detection(pairs, "auroc", "aupr"), WANG)


def _shift(task: str, metric: str) -> Callable[[Path], str]:
    columns = {f"{level:g}": [place] for level, place in levels(task, metric).items()}
    return _grid("wang-ji", COMPARED, with_mean(columns), WANG)


BLOCKS: dict[str, Callable[[Path], str]] = {
    "environment": _environment,
    "peers": _grid("peers", [DEFAULT, *RIVALS], with_mean(detection(PEER_PAIRS, "auroc"))),
    "parts": _grid("peers", PARTS, with_mean(detection(PEER_PAIRS, "auroc"))),
    "peers calibration": _grid("peers", [DEFAULT, "Entropy", "laplace-torch, entropy"], _clean(OOD, "nll", "ece")),
    "pretrained": _grid("pretrained", [DEFAULT, *RIVALS], with_mean(detection(BACKBONE_PAIRS, "auroc"))),
    "unseen fresh": partial(_unseen, FRESH_SEEDS),
    "unseen tuning": partial(_unseen, TUNING_SEEDS),
    **{f"{name} sizes": partial(_sizes, name) for name in ("wang-ji", "mai", "pretrained")},
    **{
        f"{name} {metric}": _grid("wang-ji", COMPARED, with_mean(detection(pairs, metric)), WANG)
        for name, pairs in (("grey", GREY), ("colour", COLOUR))
        for metric in ("auroc", "aupr")
    },
    "printed": _grid("wang-ji", PRINTED, with_mean(detection(GREY + COLOUR, "auroc"))),
    "printed calibration": _grid("wang-ji", [*PRINTED][2:], _clean(SHIFTS, "accuracy", "nll", "ece")),
    "flows": _flows,
    "cost": _cost,
    "rho": _ablation([*(f"Dir-LA, ρ = {rho}" for rho in RHOS), "Dir-LA"]),
    "depth": _ablation(["Dir-ESB-NF", *(f"Dir-ESB-NF, {n} couplings" for n in DEPTHS)]),
    "chains": _ablation(["Ensemble", "Dir-ESB", "SGLD", "Dir-SGLD", "SGHMC", "Dir-SGHMC"], GREY),
    "weak": _ablation(WEAK, [GREY[1], ("MNIST", "Fashion-MNIST")]),
    **{f"{SHIFTS[task]} {metric}": _shift(task, metric) for task in SHIFTS for metric in [*LABELS][:5]},
    "corruptions": partial(_generalisation, ("CIFAR-10", "CIFAR-100")),
    "domains": partial(_generalisation, ("PACS photos", "MNIST", "Heart, Cleveland")),
    "camelyon": partial(_generalisation, ("PatchCamelyon",)),
    **SPEED_BLOCKS,
}
