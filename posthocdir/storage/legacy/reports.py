"""Pickled reports of both releases, which held their plots' data in classes that are gone."""

import math
import re
from typing import Any

REPORT_PARTS = {  # by their old modules
    "evaluation.outcomes": ("Example", "Record", "Study"),
    "reports.outcomes": ("Example", "Likeness", "Record", "Study"),
    "reports.places.examples": ("Example",),
    "reports.places.survey": ("PlaceRecord", "PlaceStudy"),
    "reports.places.tally": ("Tally",),
}
REWORDED = {  # today's sentences, and the releases'
    r"It is over (its target of \S+ wrong), by no more than chance explains": r"It meets \1",
    r" They fall short of it, by no more than chance explains\.| A fall of up to \d+ points passes\.": "",
}


class ReportPart:
    """Any of those classes: a dataclass's attributes, or the `values` of a named tuple."""

    values: tuple

    def __new__(cls, *values: Any) -> "ReportPart":
        part = super().__new__(cls)
        part.values = values
        return part


def released_wording(verdict: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """A verdict on the numbers in an old report's `state`, as it read then."""
    detail = verdict["detail"]
    for now, then in REWORDED.items():
        detail = re.sub(now, then, detail)
    if "unit" in state["_numbers"]["softmax"]["test"]:
        detail = detail.replace("Pass shifts= or domains=", "Pass domains=")
    return verdict | {"detail": detail}


def released_report(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a report, but for its verdicts, from those in its old pickle."""
    study, state = state["_study"], {name: value for name, value in state.items() if name != "_study"}
    empty: dict[str, Any] = {"shift_units": {}, "extremes": {}, "likenesses": [], "maps": []}
    return state | {"_shown": empty | (_of_task(study) if hasattr(study, "unit") else _of_rows(study))}


def _of_rows(study: Any) -> dict[str, Any]:
    records = [
        {
            "name": record.name,
            "threshold": record.threshold,
            "scores": [outcomes[record.measure] for outcomes in (record.test, *record.ood.values())],
            "confidence": record.test["confidence"],
            "correct": record.test["correct"],
            "doubt": record.test[record.error_measure],
            "teacher": record.teacher,
        }
        for record in (*study.estimators, study.softmax)
    ]
    test, names = study.estimators[0].test, [str(name) for name in study.classes]

    def judged(image: Any, row: int) -> tuple:
        truth = [] if test["correct"][row] else [f"is {names[test['y'][row]]}"]
        return image, [f"{names[test['predicted'][row]]} {test['confidence'][row]:.0%}", *truth]

    def likeness(source: str | None, image: Any, predicted: int, neighbours: list) -> tuple:
        others = [(other, ["" if y is None else names[y]]) for other, y in neighbours]
        return source, [(image, [f"taken for {names[predicted]}"]), *others]

    return {
        "records": records,
        "shift_units": study.units,
        "extremes": {end: [judged(*example.values) for example in rows] for end, rows in study.examples.items()},
        "likenesses": [likeness(*part.values) for part in getattr(study, "likenesses", ())],
    }


def _of_task(study: Any) -> dict[str, Any]:
    records = [
        {
            "name": record.name,
            "threshold": record.threshold,
            "scores": [tally.rows["measure"] for (kind, _), tally in record.sets.items() if kind != "domains"],
            **{name: record.sets["test", ""].sample[name] for name in ("confidence", "correct", "doubt")},
            "teacher": None,
        }
        for record in study.records
    ]

    def mapped(score: float, row: int, flagged: bool, shown: Any, maps: dict) -> dict[str, Any]:
        scaled = maps | {"total": maps["total"] / math.log(len(study.classes))}
        return {"row": row, "flagged": flagged, "shown": shown, "maps": scaled}

    maps = [
        (None if kind == "test" else name, [mapped(*example.values) for example in rows])
        for (kind, name), rows in study.examples.items()
    ]
    return {"records": records, "maps": maps, "scale": study.scale}
