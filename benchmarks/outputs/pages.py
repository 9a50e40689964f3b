"""The generated blocks of the pages on pixels, tokens and several labels."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..markdown import table
from .camvid import SPLITS

SIMPLE = ("Default", "Max logit", "Entropy", "Mahalanobis")


def _read(folder: Path) -> dict[str, Any]:
    path = folder / "outputs" / "figures.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def _scores(found: dict[str, Any], names: tuple[str, ...] = SIMPLE) -> list[str]:
    return [f"{found[name]['auroc']:.1f} / {found[name]['ap']:.1f}" for name in names]


def _nll(found: dict[str, Any]) -> str:
    return f"{found['nll']['default']:.4f}, {found['nll']['model']:.4f}"


def _pixels(figures: dict[str, Any]) -> str:
    rows = [
        [split.capitalize(), *_scores(found["unseen"]), _nll(found)]
        + [f"{found['flagged']['rows']:.1%}, {found['flagged']['positions']:.1%}"]
        + [", ".join(f"{cost:.2f}" for cost in found["cost"].values())]
        for split in SPLITS
        if (found := figures.get(f"pixels/{split}"))
    ]
    return table(
        ["Unseen", *SIMPLE, "NLL: default, model", "Flagged: images, known pixels", "Passes: 1, 8 images"], rows
    )


def _tokens(figures: dict[str, Any]) -> str:
    found = figures["tokens"]
    scores = table(
        ["To find", *SIMPLE], [["Unseen types", *_scores(found["unseen"])], ["Errors", *_scores(found["errors"])]]
    )
    flagged = ", ".join(f"{share:.1%}" for share in found["flagged_by_length"])
    costs = ", ".join(f"{cost:.2f}" for cost in found["cost"].values())
    header = [
        "NLL: default, model",
        "Flagged: short, middling, long sentences",
        "Known words",
        "Passes: 1, 16 sentences",
    ]
    return f"{scores}\n\n{table(header, [[_nll(found), flagged, format(found['flagged']['positions'], '.1%'), costs]])}"


def _labels(figures: dict[str, Any]) -> str:
    found, names = figures["multilabel"], ("Default", "Max logit", "JointEnergy", "KNN")
    row = [*_scores(found["unseen"], names), _nll(found), f"{found['flagged']['rows']:.1%}"]
    return table([*names, "NLL: default, model", "Test rows flagged"], [row])


def _memory(figures: dict[str, Any]) -> str:
    added, fits = figures["memory"]["added_logits"], figures["memory"]["fit_mebibytes"]
    return (
        f"At 512 × 1,024 pixels and 19 classes a prediction adds {added['U-Net']:.1f} times the logits' size to the "
        f"U-Net's peak memory, and {added['stride 8']:.1f} times to that of a light model with a stride of 8. "
        f"`fit` adds {fits['200']:.0f} MiB on 200 small images, and {fits['3200']:.0f} MiB on 3,200."
    )


def _block(key: str, draw: Callable[[dict[str, Any]], str]) -> Callable[[Path], str]:
    return lambda folder: draw(figures) if key in (figures := _read(folder)) else "Not measured."


OUTPUT_BLOCKS = {
    "pixels": _block("pixels/cars", _pixels),
    "pixel memory": _block("memory", _memory),
    "tokens": _block("tokens", _tokens),
    "multilabel": _block("multilabel", _labels),
}
