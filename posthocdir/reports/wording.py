"""What the sentences and tables of a report share."""

from collections.abc import Iterable
from typing import NamedTuple

from .analysis import Block

LONGEST_NAME, MOST_LISTED = 60, 5
SMALL_FALL = 0.05  # of a share, that is not worth a warning
# What a report on several predictions a row leads with, since their accuracy is mostly that of the background
LEADS = {"span_f1": "Span F1", "mean_iou": "Mean IoU", "macro_f1": "Macro F1"}


class Finding(NamedTuple):
    topic: str
    verdict: str
    detail: str
    passed: bool | None = None  # None where nothing was judged


def short(name: object) -> str:
    """A user's name on one line of bounded length."""
    text = " ".join(str(name).split())
    return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME - 21]}…{text[-20:]}"


def named(kind: str, name: object) -> str:
    """In a sentence, where a bare number would read as a figure."""
    return f"{kind} {short(name)}" if short(name).lstrip("-")[:1].isdigit() else short(name)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = len(names) - MOST_LISTED
    return ("; " if any(", " in name for name in names) else ", ").join(names[:MOST_LISTED]) + f" and {more:,} more" * (
        more > 0
    )


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def lead_of(test: Block) -> tuple[str, str]:
    """The figure that says how good the predictions are, and its title."""
    leads = (item for item in LEADS.items() if "unit" in test and test.get(item[0]) is not None)
    return next(leads, ("accuracy", "Accuracy"))


def changed_sets(block: Block) -> dict[str, tuple[Block, Block]]:
    """Every shifted or foreign set, with the clean rows that it is measured against."""
    sets = {f"on {short(name)}": (block["test"], other) for name, other in block["domains"].items()}
    for name, steps in block["shifts"].items():
        clean = next(step for step in steps if not step["severity"])
        sets |= {f"under {short(name)} at severity {s['severity']:g}": (clean, s) for s in steps if s is not clean}
    return sets
