"""Measure the monitor, updates and picks of rows to label. Run it again to go on where it stopped."""

from ..jobs import run_jobs
from ..store import RESULTS
from . import monitoring, selection, updates

JOBS = {**monitoring.JOBS, **updates.JOBS, **selection.JOBS}


def main(arguments: list[str] | None = None) -> None:
    run_jobs("deployed", JOBS, RESULTS / "deployed.json", arguments)


if __name__ == "__main__":
    main()
