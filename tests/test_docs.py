"""The code in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from problems import unavailable
from torch.utils.data import DataLoader, TensorDataset

import posthocdir

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if "```python" in page.read_text("utf-8")
]

VERDICTS = dict.fromkeys(["great", "warm", "clever", "fun"], "positive") | dict.fromkeys(
    ["dull", "awful", "bad"], "negative"
)
REVIEWS = {f"{verdict} {noun}": label for verdict, label in VERDICTS.items() for noun in ("film", "plot", "cast")}


def need_models(names):
    from huggingface_hub import hf_hub_download

    for name in names:
        try:
            hf_hub_download(name, "model.safetensors")
        except OSError as error:
            unavailable(f"{name} cannot be downloaded: {error}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, digits, brief, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("posthocdir.fitting.copies.MOST_COPIES", 32)
    if "from transformers" in (text := page.read_text("utf-8")):
        need_models(re.findall(r'"((?:distilbert|google)/[\w.-]+)"', text))
    sets = {"train": digits.train, "val": digits.validation, "test": digits.test, "ood": (digits.unseen,)}
    names = {f"{name}_loader": DataLoader(TensorDataset(*tensors), 64) for name, tensors in sets.items()}
    names |= {"model": digits.model, "x": digits.test[0][:16], "__name__": "docs"}
    names |= {"texts": [*REVIEWS], "labels": [*REVIEWS.values()]}
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        exec(compile(block, str(page), "exec"), names)


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(posthocdir.__path__, "posthocdir.")]
    sources = [name for name in names if ">>>" in Path(importlib.util.find_spec(name).origin).read_text("utf-8")]
    results = [doctest.testmod(importlib.import_module(name)) for name in sources]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)
