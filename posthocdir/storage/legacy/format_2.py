"""From a document of format 2 to one of format 3."""

from typing import Any

# A part's name in format 2, and its name in format 3 where that differs
CLASSES = {"task/predictor": "predictor", "task/network": "network", "task/signature": "signature"}
CLASSES |= {
    name: f"format-2/{name}"
    for name in ("depth", "dirichlet-head", "discount", "prototypes", "softening", "support", "task/head")
}
CAUSE = "cause/"  # starts the names of the scores' classes, which are now one

# By the names of format 3: the fields that were renamed, and those that are new, at values that keep the old answers
RENAMED: dict[str, dict[str, str]] = {"network": {"task": "task_key"}}
UNSAID: dict[str, dict[str, Any]] = {
    "format-2/cause": dict.fromkeys(["longest", "largest", "turn", "means", "whitener", "rest", "depth", "cells"]),
    "network": {"task_key": None, "logit_style": None, "stride": [], "pad_value": None, "options": False},
    "signature": {"task": None, "stored": False, "preprocessed": False, "apart": [], "label_names": []},
    "predictor": {"position_threshold": 0.0, "calibration": "temperature"}
    | dict.fromkeys(["position_thresholds", "row_score", "risk_model", "span_risk_model", "vector_scaling"])
    | dict.fromkeys(["implied_prior", "prior"]),
    "flow-head": {"ranks": True},
    "update/source": {"left_out": None},
    "update/taught": {"floor": None, "held_beyond": None},
}


def migrate(document: dict) -> None:
    for part in document["parts"]:
        if part["class"].startswith(CAUSE):
            part["fields"]["kind"], part["class"] = part["class"].removeprefix(CAUSE), "format-2/cause"
        name = part["class"] = CLASSES.get(part["class"], part["class"])
        fields = {RENAMED.get(name, {}).get(field, field): value for field, value in part["fields"].items()}
        part["fields"] = {**UNSAID.get(name, {}), **fields}
        if name == "network" and "part" in fields["signature"]:  # which comes earlier
            document["parts"][fields["signature"]["part"]]["fields"]["task"] = part["fields"]["task_key"]
    _migrate_monitor(document)


def _migrate_monitor(document: dict) -> None:
    """The monitor itself starts any array that its state lacks, as it does when it is new."""
    for part in document["parts"]:
        if part["class"] == "reference":
            part["fields"].setdefault("labels", None)
    if document["root"].get("estimator") == "monitor" and "state_" in (state := document["root"]["state"]):
        state["task_key_"] = state.pop("task_", None)  # every task of that format had its name for a key
        state["ignore_index_"] = None
        if "predicted" in (recent := state["state_"]["dict"]["recent"]["dict"]):
            recent["answered"] = recent["predicted"]  # neither a prior nor costs could move a label then
