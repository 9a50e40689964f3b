"""Reading the measured and the published figures."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .store import Cell

PERCENTAGES = ("accuracy", "auroc", "auroc_margin", "aupr", "fpr95", "auprc_correct", "auprc_wrong")
PERCENTAGES += ("error_auroc", "top_error_auroc")


class Place(NamedTuple):
    """A figure of a task. `figure` is a path into a cell, such as "ood/SVHN/auroc"."""

    task: str
    figure: str

    @property
    def metric(self) -> str:
        return self.figure.rpartition("/")[2]


@cache
def published(paper: str | None) -> dict[tuple[str, Place], str]:
    """That paper's figures as it prints them, by method and place."""
    with (Path(__file__).parent / "published.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["paper"] == paper]
    return {(row["method"], Place(row["task"], row["figure"])): row["value"] for row in rows}


@dataclass
class Figures:
    cells: dict[tuple[str, str], dict[int, Cell]]  # by task and method, then by seed
    tasks: dict[str, dict[str, Any]]  # the sizes at each task's first seed

    @classmethod
    def read(cls, folder: Path, *tables: str, seeds: Iterable[int] | None = None) -> "Figures":
        """The first table's cells, and the others' at the same seeds. A table that has no file has no cells."""
        paths = [folder / f"{table}.json" for table in tables]
        contents = [json.loads(path.read_bytes()) if path.exists() else {"cells": [], "tasks": {}} for path in paths]
        seeds = {cell["seed"] for cell in contents[0]["cells"]} if seeds is None else set(seeds)
        cells: dict[tuple[str, str], dict[int, Cell]] = defaultdict(dict)
        for cell in (cell for content in contents for cell in content["cells"] if cell["seed"] in seeds):
            cells[cell["task"], cell["method"]].setdefault(cell["seed"], cell)
        return cls(dict(cells), {task: sizes[min(sizes)] for task, sizes in contents[0]["tasks"].items()})

    def by_seed(self, method: str, place: Place) -> dict[int, float]:
        """The figure at each seed that has it, in per cent where the papers use that."""
        found = {}
        for seed, cell in self.cells.get((place.task, method), {}).items():
            value: Any = cell
            for key in place.figure.split("/"):
                value = (value or {}).get(key)
            if value is not None:
                found[seed] = value * (100 if place.metric in PERCENTAGES else 1)
        return found

    def mean(self, method: str, *places: Place) -> float:
        """Over the seeds, then over the places. It is NaN if a place has no figure."""
        return float(np.mean([np.mean([*self.by_seed(method, place).values()] or np.nan) for place in places]))

    def failures(self, method: str, task: str) -> dict[int, str]:
        return {seed: cell["failed"] for seed, cell in self.cells.get((task, method), {}).items() if "failed" in cell}
