"""The command line of a benchmark that is a list of jobs, each of which gives a line of one JSON file."""

import argparse
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .data import Folder
from .store import environment

Job = Callable[[Folder], dict[str, Any]]


def run_jobs(name: str, jobs: Mapping[str, Job], output: Path, arguments: list[str] | None = None) -> None:
    """Run it again to go on where it stopped."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description="See docs/benchmarks.md.")
    parser.add_argument("folder", type=Path, help="the data folder")
    parser.add_argument("--only", default="", metavar="REGEX", help="only the jobs whose names match")
    parser.add_argument("--redo", action="store_true", help="measure finished jobs again")
    parser.add_argument("--output", type=Path, default=output)
    options = parser.parse_args(arguments)
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder. docs/results/data.md says how to fill one.")
    if not (names := [key for key in jobs if re.search(options.only, key)]):
        parser.error(f"no job has {options.only!r} in its name. They are: {'; '.join(jobs)}.")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.output.read_bytes()) if options.output.exists() else {}
    for key in (key for key in names if options.redo or key not in results):
        found = json.dumps({**jobs[key](Folder(options.folder)), "environment": environment()}, default=float)
        results[key] = json.loads(found, parse_float=lambda text: round(float(text), 4))
        lines = ",\n".join(f" {json.dumps(job)}: {json.dumps(results[job])}" for job in jobs if job in results)
        options.output.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
        print(key, flush=True)
