"""The rows that a page shows: the most and least uncertain, and the most unfamiliar with their maps and neighbours.

They leave here as plain values. A row is a picture, as bytes shaped (height, width, 3), or a text.
"""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Batch
from ..data.values import to_tensor
from ..evaluation.images import infer_range, is_images, thumbnails
from ..inference.neighbours import Nearest
from ..runtime.arrays import Arrays
from ..runtime.imports import require
from ..tasks.labels import UNLABELLED
from .sources import Chunk
from .subjects import Subject

EXTREMES, UNFAMILIAR, NEIGHBOURS = 8, 3, 4  # rows at each end, rows of a set, and neighbours of a row
THUMBNAIL_SIDE, MAP_SIDE = 96, 256  # in pixels, at most
MOST_TOKENS, MOST_CHARACTERS, MOST_LABELS = 120, 300, 4  # of a shown row
KEPT = ("label", "probs", "y", "is_ood")
MAPS = ("label", "total", "position_score", "position_is_ood", "mask")

TokenNames = Callable[[list[int]], Sequence[str]]
Shown = tuple[np.ndarray | str, list[str]]  # a row, and the lines of its caption


class _Row(NamedTuple):
    rank: tuple[float, int]
    chunk: Chunk  # of that row alone
    outputs: Arrays


class Gallery:
    """Keeps a few rows of each set, as one estimator sees them."""

    def __init__(self, subject: Subject, measure: str, error_measure: str, token_names: TokenNames | None) -> None:
        self.subject = subject
        self.measure = measure
        self.error_measure = error_measure
        self.token_names = token_names
        self.task, self.classes = subject.predictor.network.task, subject.predictor.classes.tolist()
        self.extremes: dict[str, list[_Row]] = defaultdict(list)
        self.unfamiliar: dict[str | None, list[_Row]] = defaultdict(list)  # None is the test set
        self.value_range: Any = None

    def add(self, name: str | None, chunk: Chunk, outputs: Arrays, rows: Arrays) -> None:
        """`rows` holds the measures of the chunk's rows."""
        self._keep(self.unfamiliar[name], UNFAMILIAR, -rows[self.measure], chunk, outputs)
        if name is None and not self.task.layout.has_positions:
            for end, sign in {"most": -1, "least": 1}.items():
                self._keep(self.extremes[end], EXTREMES, sign * rows[self.error_measure], chunk, outputs)

    def _keep(self, kept: list[_Row], count: int, values: np.ndarray, chunk: Chunk, outputs: Arrays) -> None:
        """The `count` rows with the lowest values so far."""
        names = (*MAPS, "is_ood") if self.task.layout.has_positions else KEPT
        for i in np.argsort(values, kind="stable")[:count]:
            rank = float(values[i]), int(chunk.columns["position"][i])
            if len(kept) < count or rank < kept[-1].rank:
                own = {name: outputs[name][i].copy() for name in names if name in outputs}
                kept[:] = sorted([*kept, _Row(rank, chunk.take(np.array([i])), own)], key=lambda row: row.rank)[:count]

    def _shown(self, chunk: Chunk) -> np.ndarray | str | None:
        """One row as it came or, failing that, its input if that is an image or has `token_names`."""
        is_image = not chunk.discrete and is_images(chunk.x)
        item = None if chunk.items is None else chunk.items[0]
        if (picture := _picture_of(item, is_image)) is not None:
            return picture
        if is_image:
            return thumbnails(to_tensor(chunk.x), self.value_range or infer_range(chunk.x), THUMBNAIL_SIDE)[0]
        if item is None and self.token_names is not None and chunk.key is not None and chunk.x.ndim == 2:
            item = self._token_names(chunk.x[0, :MOST_TOKENS].tolist())
        return _text_of(item)

    def _token_names(self, ids: list[int]) -> list[str]:
        if len(texts := (self.token_names or list)(ids)) != len(ids):
            raise ValueError(f"token_names gave {len(texts)} texts for {len(ids)} ids. Return one for each.")
        return [str(text) for text in texts]

    def _names(self, label: Any) -> str:
        """Of a row's class or labels. No one name stands for a row of pixels or tokens."""
        if label is None or self.task.layout.has_positions:
            return ""
        if self.task.single:
            return "" if label == UNLABELLED else str(self.classes[int(label)])
        names = [str(self.classes[k]) for k in np.flatnonzero(np.asarray(label) == 1)]
        return ", ".join(names[:MOST_LABELS]) + ", …" * (len(names) > MOST_LABELS) or "no label"

    def _judged(self, row: _Row) -> list[str]:
        label, y = row.outputs["label"], row.outputs["y"]
        said = self._names(label) + (f" ({row.outputs['probs'][label]:.0%})" if self.task.single else "")
        return [said] if np.all((label == y) | (y == UNLABELLED)) else [said, f"is {self._names(y)}"]

    def _coordinates(self, chunk: Chunk) -> Tensor:
        return torch.cat([self.subject.predictor.place(batch) for batch in self.subject.batches(chunk.rows)])

    def _likenesses(self, familiar: Iterable[Chunk], are_test_rows: bool) -> list[tuple[str | None, list[Shown]]]:
        """Each unfamiliar row and then its neighbours. A test row is not its own neighbour."""
        rows = [(name, row) for name, kept in self.unfamiliar.items() for row in kept]
        if are_test_rows and self._shown(rows[0][1].chunk) is None:
            return []
        nearest = Nearest(torch.cat([self._coordinates(row.chunk) for _, row in rows]), NEIGHBOURS + 1)
        near: dict[int, Chunk] = {}
        for chunk in familiar:
            first = nearest.count
            nearest.add(self._coordinates(chunk))
            wanted = nearest.indices.unique().tolist()
            near = {i: near[i] if i < first else chunk.take(np.array([i - first])) for i in wanted}

        def shown(chunk: Chunk, caption: str) -> Shown:
            found = self._shown(chunk)
            return f"Row {chunk.columns['position'][0]:,}" if found is None else found, [caption]

        found = []
        for (name, row), indices in zip(rows, nearest.indices.tolist(), strict=True):
            itself = row.rank[1] if are_test_rows and name is None else None
            others = [near[i] for i in indices if near[i].columns["position"][0] != itself][:NEIGHBOURS]
            said = self._names(row.outputs["label"])
            neighbours = (shown(other, self._names(None if other.y is None else other.y[0])) for other in others)
            found.append((name, [shown(row.chunk, said and f"taken for {said}"), *neighbours]))
        return found

    def _mapped(self, row: _Row) -> dict[str, Any]:
        """A row with a value for each of its positions. Uncertainty is scaled to end at 1."""
        maps, chunk = {name: row.outputs[name] for name in MAPS}, row.chunk
        if self.task.likelihood.independent:  # smaller regions lie on top, and −1 is none
            present = maps["label"] == 1
            areas = present.reshape(-1, len(self.classes)).sum(0)
            maps["label"] = np.where(present.any(-1), np.where(present, areas, areas.max() + 1).argmin(-1), -1)
            maps["total"] = maps["total"].max(-1) / np.log(2)
        else:
            maps["total"] = maps["total"] / np.log(len(self.classes))
        real, has_input = maps.pop("mask"), chunk.key is not None or not isinstance(chunk.rows, Batch)
        x = to_tensor(chunk.x)[0].cpu() if has_input and hasattr(chunk.x, "shape") else None
        shown: Any
        if real.ndim > 1:
            shown, maps = _under_maps(None if chunk.discrete else x, maps)
        else:
            positions = np.flatnonzero(real)
            middle = int(maps["position_score"][positions].argmax())
            positions = positions[max(min(middle - MOST_TOKENS // 2, len(positions) - MOST_TOKENS), 0) :][:MOST_TOKENS]
            shown = self._tokens(chunk, x, positions)
            maps = {name: values[positions] for name, values in maps.items()}
        return {"row": row.rank[1], "flagged": bool(row.outputs["is_ood"]), "shown": shown, "maps": maps}

    def _tokens(self, chunk: Chunk, x: Tensor | None, positions: np.ndarray) -> list[str]:
        """By `token_names`, or else from the raw text, or else as ids. Any other position shows as its number."""
        extra = chunk.rows.extra if isinstance(chunk.rows, Batch) else {}
        if self.token_names is None and "offsets" in extra and isinstance(item := chunk.items[0], str | list):
            words = extra["words"][0, positions].tolist() if "words" in extra else [0] * len(positions)
            texts = [item if isinstance(item, str) else item[word] for word in words]
            ends = extra["offsets"][0, positions].tolist()
            return [text[start:end].strip() or "·" for text, (start, end) in zip(texts, ends, strict=True)]
        if x is None or x.ndim > 1 or x.is_floating_point() or len(x) <= positions[-1]:
            return [f"#{position}" for position in positions]
        return self._token_names(x[positions].tolist())

    def examples(self, familiar: Iterable[Chunk], are_test_rows: bool, reference: Any) -> dict[str, Any]:
        """Inputs that are images are shown in the range of those in `reference`."""
        self.value_range = infer_range(reference) if is_images(reference) else None
        found: dict[str, Any] = {"likenesses": self._likenesses(familiar, are_test_rows), "extremes": {}, "maps": []}
        for end, rows in self.extremes.items():
            if shown := [(item, self._judged(row)) for row in rows if (item := self._shown(row.chunk)) is not None]:
                found["extremes"][end] = shown
        if score := self.subject.predictor.row_score:
            for name, rows in self.unfamiliar.items():
                found["maps"].append((name, [self._mapped(row) for row in rows if row.outputs["mask"].any()]))
            usual = float(np.exp(score.centre) if score.logarithm else score.centre)
            found["scale"] = usual, self.subject.predictor.position_threshold
        return found


def _picture_of(item: Any, is_image: bool) -> np.ndarray | None:
    """Of a PIL image, or of the file that an item names or holds. A string is a path only if it became an image."""
    if hasattr(item, "getbands"):
        picture = item.convert("RGB")
        picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        return np.array(picture)
    if isinstance(item, os.PathLike) or (is_image and isinstance(item, str | bytes)):
        file = io.BytesIO(item) if isinstance(item, bytes) else item
        with suppress(ImportError, OSError, ValueError), require("PIL.Image", "report").open(file) as opened:
            return _picture_of(opened, is_image)
    return None


def _text_of(item: Any) -> str | None:
    """Of a string or a path, or of those that a list of words, a pair or a record holds."""
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else [item]
    if not (texts := [str(part) for part in parts if isinstance(part, str | os.PathLike)]):
        return None
    text = (" " if isinstance(item, list) else " | ").join(texts)
    return text if len(text) <= MOST_CHARACTERS else f"{text[: MOST_CHARACTERS - 1]}…"


def _under_maps(x: Tensor | None, maps: Arrays) -> tuple[np.ndarray, Arrays]:
    """An image, stretched to its own range, and its maps at its size. Of a volume, the most unfamiliar slice."""
    score = maps["position_score"]
    x = torch.zeros(1, *score.shape) if x is None or x.ndim != score.ndim + 1 else x.float().nan_to_num()
    if score.ndim == 3:
        depth = int(score.max((1, 2)).argmax())
        x = x[:, (2 * depth + 1) * x.shape[1] // (2 * len(score))]
        maps = {k: v[depth] for k, v in maps.items()}
    size = [max(round(side * min(MAP_SIDE / max(x.shape[1:]), 1)), 1) for side in x.shape[1:]]
    x = F.interpolate((x if len(x) == 3 else x.mean(0).expand(3, -1, -1))[None], size, mode="area")[0]
    image = (255 * (x - x.min()) / (x.max() - x.min()).clamp_min(1e-12)).byte().permute(1, 2, 0).numpy()
    picks = np.ix_(*((2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip(size, maps["label"].shape, strict=True)))
    return image, {name: values[picks] for name, values in maps.items()}
