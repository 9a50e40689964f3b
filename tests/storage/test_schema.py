"""What the format calls each class and its fields changes only on purpose.

After deciding on a change as docs/contributing.md says, record it with ``python tests/storage/test_schema.py``.
"""

import inspect
import re
from pathlib import Path

import pytest
from sklearn.base import BaseEstimator

import posthocdir
from posthocdir.runtime.fitted import FittedModule
from posthocdir.storage.archive import read_archive
from posthocdir.storage.migrations import STEPS, migrated
from posthocdir.storage.schema import CLASSES, FORMAT_VERSION, NAMES, register

RECORD = Path(__file__).with_name("schema.txt")
FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = [
    path
    for path in sorted([*FIXTURES.glob("format-*.safetensors"), *FIXTURES.glob("*/*.safetensors")])
    if path.stem != "networks"
]


def saved_names(cls):
    """A part's fields, or an estimator's settings and the fitted attributes that its source sets."""
    if issubclass(cls, FittedModule):
        return set(cls.declared)
    if not issubclass(cls, BaseEstimator) or cls is posthocdir.Pipeline:
        return set()
    source = "".join(inspect.getsource(base) for base in cls.__mro__ if base.__module__.startswith("posthocdir"))
    targets = "".join(re.findall(r"^.* = ", source, re.MULTILINE))
    fitted = set(re.findall(r"self\.([a-z]\w*_)(?=,| =|:)", targets))
    return {*cls._get_param_names(), *(name for name in fitted if not hasattr(cls, name))}


def schema():
    lines = [" ".join([f"{name}:", *sorted(saved_names(CLASSES[name]))]) for name in sorted(CLASSES)]
    return [f"version {FORMAT_VERSION}", *lines]


def test_the_schema_is_the_recorded_one():
    assert schema() == RECORD.read_text(encoding="utf-8").splitlines(), __doc__
    assert list(STEPS) == list(range(1, FORMAT_VERSION))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_migrated_file_states_every_field_and_leaves_none_to_a_default(path):
    document, _, version = read_archive(path)
    document = migrated(document, version)
    for part in document["parts"]:
        given = {"model"} if part["class"] == "network" else set()
        assert part["fields"].keys() | given == saved_names(CLASSES[part["class"]]), part["class"]
    root = document["root"]
    root = root["pipeline"][-1][1] if "pipeline" in root else root
    names = {*root["settings"], *root["state"]} - {"n_features_in_", "feature_names_in_"}
    assert names <= saved_names(CLASSES[root["estimator"]])


def test_every_fitted_module_that_is_no_mere_base_has_a_format_name():
    def leaves(cls):
        ours = [child for child in cls.__subclasses__() if child.__module__.startswith("posthocdir.")]
        return {leaf for child in ours for leaf in leaves(child)} or {cls}

    assert leaves(FittedModule) <= NAMES.keys()


def test_a_name_or_a_class_cannot_be_registered_twice(monkeypatch):
    monkeypatch.setattr("posthocdir.storage.schema.CLASSES", dict(CLASSES))
    for table in ({"laplace": posthocdir.SWAG}, {"other": posthocdir.SWAG}):
        with pytest.raises(ValueError, match="twice"):
            register(table)


if __name__ == "__main__":
    RECORD.write_text("\n".join(schema()) + "\n", encoding="utf-8")
