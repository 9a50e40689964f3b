"""The parts of an HTML page. Users' names go in the HTML, never in a figure, so any script and any length work."""

import base64
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from ..runtime.imports import require
from .tables import Table

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b")
SET_COLOURS = (*COLOURS[1:], COLOURS[0])  # so that the first set does not look like the first estimator
GREY = "#7a7a7a"
LOOK = {
    "svg.fonttype": "none",
    "svg.hashsalt": "posthocdir",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "0.5",
    "axes.formatter.useoffset": False,
    "xtick.color": "0.3",
    "ytick.color": "0.3",
}


class Key(NamedTuple):
    """An entry of a legend."""

    name: str
    colour: str
    dashed: bool = False


class Figure(NamedTuple):
    source: str  # empty for a text
    caption: str
    description: str  # for readers who cannot see it, or the text itself


class Token(NamedTuple):
    text: str
    note: str  # its class, where that is not the row's commonest
    heat: float  # from 0 to 1
    flagged: bool


@dataclass
class Panel:
    """A heading, then whichever of the rest there is."""

    title: str = ""
    text: str = ""
    legend: Sequence[Key] = ()
    figures: Sequence[Figure] = ()
    thumbnails: Sequence[Figure] = ()
    strips: Sequence[Sequence[Figure]] = ()  # a row, then others like it
    maps: Sequence[Sequence[Figure]] = ()  # an image, then maps over it
    passages: Sequence[tuple[str, Sequence[Token]]] = ()  # a caption, and a row's tokens
    tables: Sequence[Table] = ()
    folded: Sequence[tuple[str, Table]] = ()


@dataclass
class Section:
    title: str
    text: str
    panels: list[Panel] = field(default_factory=list)


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _compact(svg: bytes) -> bytes:
    """Coordinates to a hundredth of a point, and no indentation."""
    rounded = re.sub(rb' [dxy]="[^"]*"', lambda found: re.sub(rb"(\.\d\d)\d+", rb"\1", found[0]), svg)
    return re.sub(rb" *\n *", b" ", rounded)


def svg_figure(caption: str, draw: Callable[..., Any]) -> Figure:
    figure, buffer = require("matplotlib.figure", "report").Figure((3.3, 2.6)), io.BytesIO()
    draw(ax=(ax := figure.add_axes((0.19, 0.17, 0.77, 0.8))))
    figure.savefig(buffer, format="svg", dpi=160, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Figure(
        _data_uri("svg+xml", _compact(buffer.getvalue())), caption, f"Plot of {ax.get_ylabel()} by {ax.get_xlabel()}"
    )


def thumbnail(shown: np.ndarray | str, caption: str, description: str = "An input image") -> Figure:
    """Of a picture as bytes, or of a text."""
    if isinstance(shown, str):
        return Figure("", caption, shown)
    buffer = io.BytesIO()
    require("PIL.Image", "report").fromarray(shown).save(buffer, "png")
    return Figure(_data_uri("png", buffer.getvalue()), caption, description)


def look() -> Any:
    """A context for drawing a page's figures."""
    require("matplotlib", "report")
    return require("matplotlib.style", "report").context(["default", LOOK])


def page(**contents: Any) -> str:
    """The template, filled. It loads nothing from outside itself."""
    jinja2 = require("jinja2", "report")
    options = {"autoescape": True, "trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    source = files("posthocdir.reports").joinpath("report.html.jinja").read_text(encoding="utf-8")
    return jinja2.Template(source, **options).render(**contents)
