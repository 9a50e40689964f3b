"""One table's JSON file, written again after every cell."""

import json
import platform
import subprocess
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .recipes import Recipe

RESULTS = Path(__file__).parent / "results"
PACKAGES = {"torch", "numpy", "scikit-learn", "laplace-torch", "pytorch-ood", "pyro-ppl", "timm", "transformers"}
Cell = dict[str, Any]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())


def _commit() -> str | None:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(command, cwd=RESULTS.parent, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


@cache
def environment() -> dict[str, Any]:
    versions = {package.name: package.version for package in metadata.distributions()}
    return {
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "commit": _commit(),
        "python": platform.python_version(),
        **{name: versions.get(name, versions.get(name.replace("-", "_"))) for name in sorted(PACKAGES)},
    }


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return round(value, 4) if isinstance(value, float) else value


class Store:
    """Holds the recipe, each environment that ran, each task's sizes, and a cell per task, method and seed."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        empty = {"recipe": asdict(recipe), "environments": [], "tasks": {}, "cells": []}
        self.content = json.loads(path.read_bytes()) if path.exists() else empty
        if self.content["recipe"] != asdict(recipe):
            raise ValueError(f"{path} holds the recipe {self.content['recipe']}. Delete it, or pass another --output.")

    def find(self, task: str, method: str, seed: int) -> Cell | None:
        key = task, method, seed
        return next(
            (cell for cell in self.content["cells"] if (cell["task"], cell["method"], cell["seed"]) == key), None
        )

    def add(self, task: str, method: str, seed: int, figures: Cell, sizes: dict[str, Any] | None) -> None:
        cells, environments = self.content["cells"], self.content["environments"]
        if environment() not in environments:
            environments.append(environment())
        if old := self.find(task, method, seed):
            cells.remove(old)
        place = {"task": task, "method": method, "seed": seed, "environment": environments.index(environment())}
        cells.append({**place, **_rounded(figures)})
        if sizes is not None:
            self.content["tasks"].setdefault(task, {})[str(seed)] = sizes
        self._write()

    def _write(self) -> None:
        """A line per cell, so that a difference between two commits is readable."""
        head = json.dumps({**self.content, "cells": None}, indent=1, ensure_ascii=False).removesuffix("null\n}")
        lines = ",\n".join(f"  {json.dumps(cell, ensure_ascii=False)}" for cell in self.content["cells"])
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.with_suffix(".part").write_text(f"{head}[\n{lines}\n ]\n}}\n", encoding="utf-8")
        self.path.with_suffix(".part").replace(self.path)
