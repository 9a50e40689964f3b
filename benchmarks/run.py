"""Filling the cells that a table lacks."""

import re
import time
import warnings
from collections.abc import Callable
from functools import cache

from .catalogue import Bench
from .data import Folder
from .measure import describe, measure
from .recipes import Recipe
from .store import Cell, Store
from .tables import Table


def _cell(bench: Callable[[], Bench], method: str) -> Cell:
    """The method's figures and the library's warnings, or the reason that there are none."""
    try:
        task = bench().task_of(method)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figures = measure(bench().fitted(method), task)
    except Exception as error:
        return {"failed": f"{type(error).__name__}: {error}"}
    notes = sorted({str(warning.message) for warning in caught if warning.category is UserWarning})
    return {"fit_seconds": bench().seconds[method], **figures, **({"warnings": notes} if notes else {})}


def fill(
    table: Table, store: Store, folder: Folder, recipe: Recipe, seed: int, only: str = "", redo: bool = False
) -> int:
    """Measure one seed's missing or failed cells whose "task/method" matches `only`. Returns how many fail."""
    failures = 0
    for task, methods in table.methods.items():
        bench = cache(lambda task=task: Bench(table.build(task, folder, recipe, seed), recipe, seed))
        for method in methods:
            old = store.find(task, method, seed)
            if not re.search(only, f"{task}/{method}") or (old and "failed" not in old and not redo):
                continue
            start = time.process_time()
            cell = _cell(bench, method)
            failures += "failed" in cell
            store.add(task, method, seed, cell, None if "failed" in cell else describe(bench().task))
            outcome = cell.get("failed", f"{time.process_time() - start:.1f} s")
            print(f"{store.path.stem}, seed {seed}, {task}/{method}: {outcome}", flush=True)
    return failures
