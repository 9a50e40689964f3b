"""Measure the tables, and write each as JSON. Run it again to go on where it stopped."""

import argparse
import re
import sys
from pathlib import Path

from .data import Folder
from .recipes import RECIPES
from .run import fill
from .store import RESULTS, Store
from .tables import TABLES


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("folder", type=Path, help="the data folder; see docs/results/data.md")
    parser.add_argument("tables", nargs="*", metavar="table", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--recipe", choices=RECIPES, default="small")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default, each table's own")
    parser.add_argument("--only", default="", metavar="REGEX", help='only the cells whose "task/method" matches')
    parser.add_argument("--redo", action="store_true", help="measure finished cells again")
    parser.add_argument("--output", type=Path, help="by default benchmarks/results, or a recipe's folder inside it")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]!r}. Choose from {', '.join(TABLES)}.")
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder. docs/results/data.md says how to fill one.")
    recipe = RECIPES[options.recipe]
    output = options.output or (RESULTS if recipe.name == "small" else RESULTS / recipe.name)
    recipes = {name: TABLES[name].recipe or recipe for name in options.tables or TABLES}
    try:
        re.compile(options.only)
        stores = {name: Store(output / f"{name}.json", recipes[name]) for name in recipes}
    except (re.error, ValueError) as error:
        parser.error(str(error))
    # every table gets its first seed before any gets a second
    jobs = [(turn, name, seed) for name in stores for turn, seed in enumerate(options.seeds or TABLES[name].seeds)]
    failures = sum(
        fill(TABLES[name], stores[name], Folder(options.folder), recipes[name], seed, options.only, options.redo)
        for _, name, seed in sorted(jobs, key=lambda job: job[0])
    )
    if failures:
        print(f"{failures} cells failed. Their reasons are in the JSON.", file=sys.stderr)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
