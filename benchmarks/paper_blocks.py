"""The generated blocks of the pages that repeat the papers' experiments."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from posthocdir.evaluation import make_shift

from .catalogue import CHAINS, COMPARED, COSTS, DEPTHS, DISTILLED, ONE_NETWORK, RHOS, SINGLE_PASS, VARIANTS, WEAK
from .convergence import STUDENTS, TEACHERS
from .figures import Figures, Place, published
from .grids import GREY, LABELS, Pairs, clean, detection, sizes_block
from .markdown import NOTHING, Columns, grid, notes, number, table, with_mean
from .paper_tasks import SEVERITIES, SHIFTS

WANG, MAI = "Wang and Ji", "Mai et al."
COLOUR = [(task, other) for task in ("CIFAR-10", "CIFAR-100") for other in ("SVHN", "Tiny ImageNet")]
OTHERS = [name for name in COMPARED if name not in DISTILLED or name in ("Softmax", "Ensemble")]
Block = Callable[[Path], str]


def levels(task: str, metric: str) -> dict[float, Place]:
    """The metric at each level of the task's shift. Level 0 is the test set, which has no AUROC against itself."""
    every = [level for level in make_shift(SHIFTS[task]).severities if level or metric != "auroc"]
    return {level: Place(task, f"shifted/{level:g}/{metric}" if level else f"test/{metric}") for level in every}


def _measured(tables: str, methods: Iterable[str], columns: Columns, paper: str) -> Block:
    """A grid of the methods that have a figure in it, and the names of the rest."""
    names, places = list(methods), [place for column in columns.values() for place in column]

    def block(folder: Path) -> str:
        figures = Figures.read(folder, *tables.split())
        found = [n for n in names if any(figures.by_seed(n, p) or figures.failures(n, p.task) for p in places)]
        missing = "; ".join(name for name in names if name not in found)
        if not found:
            return "Not measured."
        return grid(figures, found, columns, paper) + (f"\n\nNot measured: {missing}." if missing else "")

    return block


def _levels_of_cost(folder: Path) -> str:
    figures, task = Figures.read(folder, "full-size"), "Fashion-MNIST"
    columns = {
        "`fit` (s)": (0, "fit_seconds"),
        "Predict (s)": (1, "predict_seconds"),
        "Accuracy": (1, "test/accuracy"),
        "NLL": (3, "test/nll"),
        "Errors, ALC": (3, "test/alc"),
        "NLL, corrupted": (3, "shifted/corrupted/nll"),
        "AUROC": (1, "ood/EMNIST/auroc", "ood/MNIST/auroc"),
    }

    def cell(method: str, digits: int, *paths: str) -> str:
        return f"{figures.mean(method, *(Place(task, path) for path in paths)):.{digits}f}".replace("nan", NOTHING)

    return table(
        ["Method", *columns], ([name, *(cell(name, *column) for column in columns.values())] for name in COSTS)
    )


def _generalisation(tasks: tuple[str, ...], folder: Path) -> str:
    figures, parts = Figures.read(folder, "mai"), []
    headers = {"accuracy": "Accuracy", "auprc_correct": "AUPRC, right rows", "auprc_wrong": "AUPRC, wrong rows"}
    headers |= {"entropy": "Entropy", "auroc": "AUROC"}
    for task in (task for task in tasks if task in figures.tasks):
        for name in (
            name for name in figures.tasks[task]["rows"] if not name.startswith(("train", "valid", "severity"))
        ):
            path, metrics = (name, [*headers][:-1]) if name == "test" else (f"shifted/{name}", headers)
            columns = {headers[metric]: [Place(task, f"{path}/{metric}")] for metric in metrics}
            text = _measured("mai", SINGLE_PASS, columns, MAI)(folder).partition("\n\n")[0]
            parts.append(text.replace("Method", f"{task}: {name}", 1))
    missing = [f"{name} on {task}" for task in tasks for name in SINGLE_PASS if (task, name) not in figures.cells]
    gaps = [f"Not measured: {'; '.join(missing)}."] if parts and missing else []
    return "\n\n".join([*parts, notes(figures, [*SINGLE_PASS], tasks), *gaps])


def _cost(folder: Path) -> str:
    figures, task = Figures.read(folder, "full-size"), "CIFAR-10"
    rows = [
        [method]
        + [number(figures.mean(method, Place(task, f"{step}_seconds")), "seconds") for step in ("fit", "predict")]
        + [published(WANG).get((method, Place(task, key)), NOTHING) for key in ("epoch_seconds", "gpu_predict_seconds")]
        for method in ONE_NETWORK
    ]
    header = ["Method", "Fit", "Predict the test rows", "Paper: one epoch", "Paper: 10,000 rows"]
    return f"{table(header, rows)}\n\n{notes(figures, ONE_NETWORK, [task])}"


def _severities(metric: str) -> Block:
    sets = {**{str(level): f"severity {level}" for level in SEVERITIES}, "Pooled": "corrupted"}
    columns = {header: [Place("CIFAR-10", f"shifted/{name}/{metric}")] for header, name in sets.items()}
    clean = {} if metric == "auroc" else {"Clean": [Place("CIFAR-10", f"test/{metric}")]}
    return _measured("full-size", SINGLE_PASS, {**clean, **columns}, MAI)


def _detection(name: str, methods: Iterable[str], pairs: Pairs, metric: str = "auroc") -> Block:
    return _measured(name, methods, with_mean(detection(pairs, metric)), WANG)


def _ablation(methods: Iterable[str], pairs: Pairs = GREY[:1]) -> Block:
    return _measured("ablations wang-ji", methods, detection(pairs, "auroc", "aupr"), WANG)


def _chains(name: str, pairs: list[tuple[str, str]]) -> Block:
    task = pairs[0][0]
    columns = detection(pairs, "auroc", "aupr") | clean([task], "accuracy") | {"R-hat": [Place(task, "r_hat")]}
    return _measured(name, CHAINS, columns, WANG)


def _shift(task: str, metric: str) -> Block:
    columns = {f"{level:g}": [place] for level, place in levels(task, metric).items()}
    return _measured("full-size", DISTILLED if task == "MNIST" else ONE_NETWORK, with_mean(columns), WANG)


PAPER_BLOCKS: dict[str, Block] = {
    **{f"{name} sizes": partial(sizes_block, name) for name in ("full-size", "wang-ji", "mai")},
    **{f"full {metric}": _detection("full-size", DISTILLED, GREY, metric) for metric in ("auroc", "aupr")},
    "full colour": _measured("full-size", ONE_NETWORK, detection(COLOUR[:2], "auroc", "aupr"), WANG),
    "variants": _detection("full-size", sorted(["Laplace", "Dir-LA", "Ensemble", "Dir-ESB", *VARIANTS]), GREY[2:]),
    "convergence": _measured(
        "convergence",
        [*TEACHERS, *sorted(STUDENTS)],
        with_mean(detection(GREY[2:], "auroc")) | clean(["Fashion-MNIST"], "accuracy"),
        WANG,
    ),
    "chains": _chains("full-size", GREY[:2]),
    "long chains": _chains("chains", GREY[2:]),
    "cost": _cost,
    "levels of cost": _levels_of_cost,
    "grey auroc": _detection("wang-ji", OTHERS, GREY),
    "colour auroc": _detection("wang-ji", OTHERS, COLOUR),
    "rho": _ablation([*(f"Dir-LA, ρ = {rho}" for rho in RHOS), "Dir-LA"]),
    "depth": _ablation(["Dir-ESB-NF", *(f"Dir-ESB-NF, {n} couplings" for n in DEPTHS)]),
    "weak": _ablation(WEAK, [GREY[1], ("MNIST", "Fashion-MNIST")]),
    **{f"{SHIFTS[task]} {metric}": _shift(task, metric) for task in SHIFTS for metric in [*LABELS][:5]},
    **{f"corruptions {key}": _severities(key) for key in ("accuracy", "auroc", "auprc_correct", "entropy")},
    "small corruptions": partial(_generalisation, ("CIFAR-10", "CIFAR-100")),
    "domains": partial(_generalisation, ("PACS photos", "MNIST", "Heart, Cleveland")),
    "camelyon": partial(_generalisation, ("PatchCamelyon",)),
}
