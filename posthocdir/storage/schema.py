"""The names that documents give to classes. They are part of the format, and Python names are not."""

from collections.abc import Mapping

FORMAT_VERSION = 3

CLASSES: dict[str, type] = {}  # the only ones that a file can name; `loading` fills it
NAMES: dict[type, str] = {}


def register(*tables: Mapping[str, type]) -> None:
    for name, cls in (item for table in tables for item in table.items()):
        if CLASSES.setdefault(name, cls) is not cls or NAMES.setdefault(cls, name) != name:
            raise ValueError(f"The format name {name!r}, or its class, is registered twice.")


def class_named(name: str) -> type:
    if name not in CLASSES:
        raise ValueError(f"The file holds a {name!r}, which this release does not know. Upgrade posthocdir.")
    return CLASSES[name]
