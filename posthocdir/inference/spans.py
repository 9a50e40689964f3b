"""A tagger's entities, from tags in the BIO scheme or one of its kin."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.batch import Batch
from ..runtime.arrays import Arrays, joined
from ..runtime.imports import require
from ..tasks.labels import UNLABELLED
from .predictor import Predictor

TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")  # begin, inside, end or last, and single or unit


class Scheme(NamedTuple):
    """By class."""

    types: np.ndarray  # the entity's, or "" for a tag that is outside all
    begins: np.ndarray
    ends: np.ndarray


def _scheme(classes: np.ndarray) -> Scheme | None:
    tags = [TAG.fullmatch(str(name)) for name in classes.tolist()]
    if "O" not in classes.tolist() or not any(tag and (tag[2] or tag[1] == "B") for tag in tags):
        return None
    if (
        sum(tag is None and not re.match(r"O$|\W", str(name)) for tag, name in zip(tags, classes.tolist(), strict=True))
        > 1
    ):
        return None  # beside "O" there may be tags such as "[PAD]" and one such as "X"
    prefixes = np.array([tag[1] if tag else "O" for tag in tags])
    types = np.array([(tag[2] or "entity") if tag else "" for tag in tags])
    return Scheme(types, np.isin(prefixes, list("BSU")), np.isin(prefixes, list("ESLU")))


def has_spans(classes: np.ndarray) -> bool:
    return _scheme(classes) is not None


def finds_spans(predictor: Predictor) -> bool:
    return predictor.network.task.name == "tokens" and has_spans(predictor.classes)


def first_of_its_type(classes: np.ndarray) -> np.ndarray:
    """For each class, the first that tags the same type of entity, or −1 if it tags none."""
    scheme = _scheme(classes)
    assert scheme is not None
    return np.where(scheme.types == "", -1, (scheme.types[:, None] == scheme.types).argmax(1))


def _decoded(tags: np.ndarray, counted: np.ndarray, scheme: Scheme) -> tuple[Arrays, np.ndarray]:
    """Each span's "row", "first" and "last" position and "label"; and the span of each position, or −1.

    Only the `counted` positions are read. As in CoNLL's scoring, an inside tag that follows nothing of its type begins.
    """
    row, position = counted.nonzero()
    tag, owner = tags[row, position], np.full(tags.shape, -1)
    kind = scheme.types[tag]
    goes_on = (
        (row == np.roll(row, 1)) & (kind == np.roll(kind, 1)) & ~scheme.begins[tag] & ~np.roll(scheme.ends[tag], 1)
    )
    goes_on[:1], inside = False, kind != ""
    starts, stops = inside & ~goes_on, inside & ~np.roll(goes_on, -1)
    owner[row[inside], position[inside]] = starts.cumsum()[inside] - 1
    return {"row": row[starts], "first": position[starts], "last": position[stops], "label": kind[starts]}, owner


def _true_spans(predictor: Predictor, outputs: Arrays) -> Arrays:
    y, scheme = outputs["y"], _scheme(predictor.classes)
    assert scheme is not None
    return _decoded(y, y != UNLABELLED, scheme)[0]


def true_span_rows(predictor: Predictor, outputs: Arrays) -> np.ndarray:
    """The row of each entity in the labels."""
    return _true_spans(predictor, outputs)["row"]


def spans(
    predictor: Predictor, outputs: Arrays, batch: Batch, on_labels: bool = False, values: Arrays | None = None
) -> Arrays:
    """The predicted entities of one batch. With labels, also whether each is "right", and "judged" by any label.

    A word has the tag of its first piece, where the words are known, or `on_labels` of its labelled one. A span rests
    on its own words and on the one that ends it. It has the highest of their risks, which is then calibrated, and of
    any other `values`, and it is declined if any of them is.
    """
    scheme, (rows, length) = _scheme(predictor.classes), outputs["label"].shape
    assert scheme is not None
    words = batch.extra["words"].numpy(force=True)[:, :length] if "words" in batch.extra else None
    offsets = batch.extra["offsets"].numpy(force=True)[:, :length] if "offsets" in batch.extra else None
    counted = outputs.get("mask", np.ones((rows, length), bool))
    if on_labels:
        counted = outputs["y"] != UNLABELLED
    elif words is not None:
        counted = counted & (words >= 0) & (np.diff(words, axis=1, prepend=-1) != 0)
    elif offsets is not None:
        counted = counted & (offsets[..., 1] > 0)
    found, owner = _decoded(outputs["label"], counted, scheme)
    row, first, last, inside = found["row"], found.pop("first"), found.pop("last"), owner >= 0
    starts = np.searchsorted(owner[inside], np.arange(len(row)))

    edges = _edges(counted, row, first, last, ~scheme.begins[outputs["label"][row, first]])

    def highest(x: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(x[inside], starts) if len(row) else x[inside]

    unflagged = np.zeros((rows, length), bool)
    by_word = {"risk": outputs["risk"], "abstains": outputs.get("abstains", unflagged)} | (values or {})
    found |= {name: np.maximum(highest(x), x[row, edges].max(0)) for name, x in by_word.items()}
    found |= {"is_ood": highest(outputs.get("position_is_ood", unflagged)), "tag": outputs["label"][row, first]}
    if predictor.span_risk_model is not None and "is_ood" in outputs:
        found["risk"] = predictor.span_risk_model(torch.tensor(found["risk"]), None).numpy()
    if "y" in outputs:
        found |= _judged(_true_spans(predictor, outputs), outputs["y"] != UNLABELLED, found, first, last)
    end = (
        last + 1
        if words is None
        else np.array([(words[r] == words[r, i]).nonzero()[0][-1] + 1 for r, i in zip(row, last, strict=True)], int)
    )
    if offsets is None or batch.items is None or not all(isinstance(item, str) for item in batch.items):
        return found | {"start": first, "end": end}
    start, end = offsets[row, first, 0], offsets[row, end - 1, 1]
    spaces = [
        batch.items[r][i : i + 1].isspace() for r, i in zip(row, start, strict=True)
    ]  # some tokens begin with one
    return found | {"start": start + np.array(spaces, int), "end": end}


def _edges(counted: np.ndarray, row: np.ndarray, first: np.ndarray, last: np.ndarray, open_: np.ndarray) -> np.ndarray:
    """The word after each span, and the word before each that is `open_` at its start. Where none is, its own."""
    rows, positions = counted.nonzero()
    rank, found = counted.cumsum().reshape(counted.shape) - 1, []
    for own, step in ((last, 1), (first, -open_.astype(int))):
        other = (rank[row, own] + step).clip(0, len(rows) - 1)
        found.append(np.where(rows[other] == row, positions[other], own))
    return np.stack(found)


def _judged(truth: Arrays, labelled: np.ndarray, found: Arrays, first: np.ndarray, last: np.ndarray) -> Arrays:
    """A span is right if it has a true one's type and just its labelled positions."""
    rank, row = labelled.cumsum(1), found["row"]
    low, high = rank[row, first] + ~labelled[row, first], rank[row, last]
    ends = (rank[truth["row"], truth[end]].tolist() for end in ("first", "last"))
    true = set(zip(truth["row"].tolist(), *ends, truth["label"].tolist(), strict=True))
    own = zip(row.tolist(), low.tolist(), high.tolist(), found["label"].tolist(), strict=True)
    return {"right": np.array([span in true for span in own], bool), "judged": low <= high}


def span_frame(predictor: Predictor, batches: Iterable[Batch]) -> Any:
    if not finds_spans(predictor):
        raise ValueError(
            "predict_spans needs task='tokens', and classes= named in the BIO scheme, such as 'O', 'B-PER' and "
            f"'I-PER'. The classes are {predictor.classes[:4].tolist()}, and so on."
        )
    parts, start = [], 0
    for batch in batches:
        parts.append(found := spans(predictor, predictor.outputs(batch), batch))
        found["row"], start = found["row"] + start, start + len(batch)
    columns = joined(parts)
    names = ("row", "start", "end", "label", "risk", "is_ood", "abstains")
    return require("pandas", "report").DataFrame({name: columns[name] for name in names})
