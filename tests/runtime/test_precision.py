"""torch's two interfaces for TF32, in each way that users set them."""

import pytest
import torch
from torch import backends

from posthocdir.runtime.precision import full_precision

SWITCHES = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "cuda": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "mkldnn": lambda: setattr(backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "every backend": lambda: setattr(backends, "fp32_precision", "tf32"),
}
EXACT = ["ieee", "ieee", False, "highest"]


@pytest.fixture(autouse=True)
def put_back():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
        backend.fp32_precision = "none"


def readings():
    found = [backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision]
    for read in (lambda: backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found


@pytest.mark.parametrize("name", SWITCHES)
def test_both_interfaces_read_as_exact_inside_and_as_before_after_an_error(name):
    SWITCHES[name]()
    before = readings()
    with pytest.raises(KeyError), full_precision():
        inside = readings()
        raise KeyError
    assert inside == EXACT != before and readings() == before


def test_an_inherited_setting_stays_inherited():
    SWITCHES["every backend"]()
    with full_precision():
        pass
    backends.fp32_precision = "ieee"
    assert readings() == EXACT


def test_a_head_multiplies_in_full_precision_whatever_the_user_allows(default, digits, monkeypatch):
    uq, seen, scored = default, [], default.predictor_.head.scored
    monkeypatch.setattr(type(uq.predictor_.head), "scored", lambda _, rows: seen.append(readings()) or scored(rows))
    SWITCHES["medium"]()
    uq.predict(digits.unseen[:20])
    assert seen == [EXACT] and readings() == ["tf32", "bf16", True, "medium"]
