"""Measure the default on pixels, tokens and several labels, and write the figures as JSON."""

from functools import partial

from ..jobs import run_jobs
from ..store import RESULTS
from . import measure
from .camvid import SPLITS
from .memory import memory

JOBS = {
    **{f"pixels/{split}": partial(measure.pixels, split=split) for split in SPLITS},
    "memory": lambda folder: memory(),
    "tokens": measure.tokens,
    "multilabel": measure.labels,
}


def main(arguments: list[str] | None = None) -> None:
    run_jobs("outputs", JOBS, RESULTS / "outputs" / "figures.json", arguments)


if __name__ == "__main__":
    main()
