"""Each generated block of the results pages, by the name in its marker."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from .ablation_tables import ABLATION_BLOCKS
from .catalogue import DEFAULT, PARTS, PEERS, SIMPLE
from .deployed.pages import DEPLOYED_BLOCKS
from .figures import Figures, Place
from .grids import GREY, Pairs, clean, detection, grid_block, sizes_block
from .imagenet_tasks import IMAGENET, OTHER_PHOTOS
from .markdown import notes, number, table, with_mean
from .outputs.pages import OUTPUT_BLOCKS
from .paper_blocks import PAPER_BLOCKS
from .published_networks import NETWORKS, other_sets
from .speed_tables import SPEED_BLOCKS
from .tables import FRESH_SEEDS, MANY_CLASS_PEERS, TABLES
from .unseen_tasks import UNSEEN

PUBLISHED_PAIRS = [(name, other) for name in NETWORKS for other in other_sets(name)]
IMAGENET_PAIRS = [(name, other) for name in IMAGENET for other in OTHER_PHOTOS]
ERROR_TABLES = dict.fromkeys(("imagenet", "published", "pretrained"), "") | {"peers": ", small CNN"}
ERROR_TABLES["convergence"] = ", full size"
BACKBONE_PAIRS = [
    ("MiniLM", "out of scope"),
    ("DistilBERT", "CLINC"),
    ("DistilBERT", "CLINC, same lengths"),
    ("ResNet-18", "CIFAR-100"),
    ("ResNet-18", "SVHN"),
]
RIVALS = [*SIMPLE, *PEERS]
CALIBRATED = [DEFAULT, "Entropy", "laplace-torch, entropy"]


def unseen_scores(folder: Path, seeds: Iterable[int]) -> dict[str, list[float]]:
    """For each task, the AUROC of each simple score, of the best of them at each seed, and of the default."""
    figures, scores = Figures.read(folder, "unseen", seeds=seeds), {}
    for task in UNSEEN:
        found = [figures.by_seed(method, Place(task, "ood/unseen classes/auroc")) for method in (*SIMPLE, DEFAULT)]
        rows = [[values[seed] for values in found] for seed in found[0] if all(seed in values for values in found)]
        *simple, ours = np.array(rows or [[np.nan] * len(found)]).T
        scores[task] = [float(values.mean()) for values in (*simple, np.max(simple, 0), ours)]
    return scores


def _with_mean_row(scores: dict[str, list[float]]) -> dict[str, list[float]]:
    return scores | {"**Mean**": np.mean([*scores.values()], 0).tolist()}


def _unseen(seeds: tuple[int, ...], folder: Path) -> str:
    scores = _with_mean_row(unseen_scores(folder, seeds))
    rows = [[task, *map(number, row), number(row[-1] - row[-2], sign="+")] for task, row in scores.items()]
    note = notes(Figures.read(folder, "unseen", seeds=seeds), [*SIMPLE, DEFAULT], UNSEEN)
    return f"{table(['Task', *SIMPLE, 'Best of these', DEFAULT, 'Lead'], rows)}\n\n{note}"


def _by_pair(name: str, pairs: Pairs, rivals: list[str], folder: Path) -> str:
    """A row for each pair, since they are too many for columns."""
    figures, shown = Figures.read(folder, name), [DEFAULT, *rivals]
    scores = {
        pair: [figures.mean(method, *places) for method in shown] for pair, places in detection(pairs, "auroc").items()
    }
    scores = _with_mean_row(scores)
    rows = [[pair, *(f"**{number(x)}**" if x == max(row) else number(x) for x in row)] for pair, row in scores.items()]
    return table(["Network → unfamiliar set", *(method.removeprefix("pytorch-ood ") for method in shown)], rows)


def _errors(folder: Path) -> str:
    """Each method's AUROC for its own errors."""
    scores = {}
    for name, suffix in ERROR_TABLES.items():
        figures = Figures.read(folder, name)
        for task in figures.tasks:
            model = "Entropy" if (task, "Entropy") in figures.cells else "Softmax"
            cells = [(model, "accuracy"), (DEFAULT, "error_auroc"), (model, "top_error_auroc")]
            values = [figures.mean(method, Place(task, f"test/{metric}")) for method, metric in cells]
            ensemble = figures.mean("Ensemble", Place(task, "test/top_error_auroc"))
            scores[task + suffix] = [*values, values[1] - values[2], ensemble]
    scores = _with_mean_row(scores)
    rows = [[task, *(number(x, sign="+" * (i == 3)) for i, x in enumerate(row))] for task, row in scores.items()]
    return table(["Model", "Accuracy", "`risk`", "Its top probability", "Lead", "An ensemble of five's"], rows)


def _label_words(folder: Path) -> str:
    figures, vector = Figures.read(folder, "label-words"), "Default, vector scaling"
    cells = [(method, "ood/out of scope/auroc") for method in (DEFAULT, "Softmax")]
    cells += [(method, "test/accuracy") for method in (DEFAULT, vector)]
    rows = [
        [task, *(number(figures.mean(method, Place(task, path))) for method, path in cells)] for task in figures.tasks
    ]
    return table(["Model, task", "AUROC: default", "Entropy", "Accuracy", 'With `calibration="vector"`'], rows)


def _votes(folder: Path) -> str:
    figures = Figures.read(folder, "published")
    columns = [(DEFAULT, "aleatoric"), (DEFAULT, "epistemic"), ("Entropy", "total")]
    rows = [
        [name, *(f"{figures.mean(method, Place(name, 'votes/' + part)):.2f}" for method, part in columns)]
        for name, (stem, *_) in NETWORKS.items()
        if stem.startswith("cifar10-")
    ]
    return table(["Network", "`aleatoric`", "`epistemic`", "The model's own entropy"], rows)


def _environment(folder: Path) -> str:
    runs = [run for path in sorted(folder.glob("*.json")) if path.stem in TABLES for run in _environments(path)]
    keys = dict.fromkeys(key for run in runs for key in run if key != "commit")
    return "; ".join(f"{key} {' or '.join(dict.fromkeys(str(run[key]) for run in runs))}" for key in keys) + "."


def _environments(path: Path) -> list[dict[str, object]]:
    return json.loads(path.read_bytes())["environments"]


BLOCKS: dict[str, Callable[[Path], str]] = {
    "environment": _environment,
    "peers": grid_block("peers", [DEFAULT, *RIVALS], with_mean(detection(GREY, "auroc"))),
    "parts": grid_block("peers", PARTS, with_mean(detection(GREY, "auroc"))),
    "imagenet": partial(_by_pair, "imagenet", IMAGENET_PAIRS, [*SIMPLE, *MANY_CLASS_PEERS]),
    "errors": _errors,
    "label words": _label_words,
    "published": partial(_by_pair, "published", PUBLISHED_PAIRS, RIVALS),
    "published calibration": grid_block("published", CALIBRATED, clean(NETWORKS, "nll", "ece")),
    "votes": _votes,
    "peers calibration": grid_block("peers", CALIBRATED, clean(("MNIST", "Fashion-MNIST"), "nll", "ece")),
    "pretrained": grid_block("pretrained", [DEFAULT, *RIVALS], with_mean(detection(BACKBONE_PAIRS, "auroc"))),
    "unseen fresh": partial(_unseen, FRESH_SEEDS),
    "pretrained sizes": partial(sizes_block, "pretrained"),
    **ABLATION_BLOCKS,
    **PAPER_BLOCKS,
    **SPEED_BLOCKS,
    **DEPLOYED_BLOCKS,
    **OUTPUT_BLOCKS,
}
