"""What monitors and their references lack in a document of format 2."""


def migrate(document: dict) -> None:
    """The monitor itself starts any array that its state lacks, as it does when it is new."""
    for part in document["parts"]:
        if part["class"] == "reference":
            part["fields"].setdefault("labels", None)
    if document["root"].get("estimator") == "monitor" and "state_" in (state := document["root"]["state"]):
        state["task_key_"] = state.pop("task_", None)  # every task of that format had its name for a key
        state["ignore_index_"] = None
        if "predicted" in (recent := state["state_"]["dict"]["recent"]["dict"]):
            recent["answered"] = recent["predicted"]  # neither a prior nor costs could move a label then
