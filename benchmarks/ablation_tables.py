"""The tables of what each part of the default earns, from parts.json."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .markdown import number, table


def _read(folder: Path, key: str) -> dict[str, Any]:
    path = folder / "parts.json"
    results = json.loads(path.read_bytes()) if path.exists() else {}
    return {name.removeprefix("relief/"): result for name, result in results.items() if key in result}


def _variants(folder: Path) -> str:
    networks, rows = [result["variants"] for result in _read(folder, "variants").values()], []
    for name in list(networks[0] if networks else ())[1:]:
        own, usual = ([x for found in networks for x in found[key]["auroc"].values()] for key in (name, "Default"))
        gains = np.subtract(own, usual)
        nll = np.mean([found[name]["nll"] - found["Default"]["nll"] for found in networks])
        extremes = (number(value, sign="+") for value in (gains.min(), gains.max()))
        rows.append([name, number(gains.mean(), "nll", "+"), *extremes, number(float(nll), "ece", "+")])
    pairs = sum(len(found["Default"]["auroc"]) for found in networks)
    header = ["Against the default", "Mean AUROC", "Worst pair", "Best pair", "Mean NLL"]
    return f"{table(header, rows)}\n\n{pairs} pairs on {len(networks)} networks."


def _tails(folder: Path) -> str:
    networks, rows = [result["tails"] for result in _read(folder, "tails").values()], []
    for name in networks[0] if networks else ():
        rates = 100 * np.array([found[name] for found in networks])
        rows.append([name.capitalize(), *map(number, (rates.mean(), rates.min(), rates.max()))])
    return table(["Tail", "False alarms, %", "On the lowest network", "On the highest"], rows)


def _relief(folder: Path) -> str:
    rows = [
        [
            name,
            *(f"{found['without'][part]:.0%} → {found['with'][part]:.0%}" for part in ("rare", "common", "outliers")),
        ]
        for name, found in _read(folder, "with").items()
    ]
    return table(["Flagged, without → with", "Rare classes", "Other classes", "Unseen classes"], rows)


ABLATION_BLOCKS: dict[str, Callable[[Path], str]] = {"ablation": _variants, "tails": _tails, "relief": _relief}
