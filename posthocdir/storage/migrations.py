"""The chain of steps that brings a document of any released version up to date."""

from collections.abc import Callable

from .legacy import format_1, format_2
from .schema import FORMAT_VERSION

# From each version to the next. A step edits the document in place, keeps the positions of its parts, and knows no
# class of the package, so that it stays true whatever becomes of them.
STEPS: dict[int, Callable[[dict], None]] = {1: format_1.migrate, 2: format_2.migrate}


def migrated(document: dict, version: int) -> dict:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This has the newer format version {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade posthocdir."
        )
    for step in range(version, FORMAT_VERSION):
        STEPS[step](document)
    return document
