"""Rewrite the tables and plots of the results pages from the JSON. The prose around them is left alone."""

import argparse
import re
from pathlib import Path

from .blocks import BLOCKS
from .plots import PLOTS
from .store import RESULTS

DOCS = Path(__file__).parent.parent / "docs"
MARKED = re.compile(r"<!-- generated: (.+?) -->\n.*?<!-- end -->", re.DOTALL)


def pages(docs: Path = DOCS) -> list[Path]:
    return [page for page in sorted(docs.rglob("*.md")) if MARKED.search(page.read_text("utf-8"))]


def rendered(text: str, results: Path = RESULTS) -> str:
    """The page with each marked block made again."""
    return MARKED.sub(lambda mark: f"<!-- generated: {mark[1]} -->\n\n{BLOCKS[mark[1]](results)}\n\n<!-- end -->", text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.render", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of JSON files")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of pages to rewrite")
    options = parser.parse_args(arguments)
    if not any(options.results.glob("*.json")):
        parser.error(f"{options.results} holds no JSON. Run python -m benchmarks first.")
    for page in pages(options.docs):
        page.write_text(rendered(page.read_text("utf-8"), options.results), "utf-8")
    for name, plot in PLOTS.items():
        if figure := plot(options.results):
            figure.savefig(options.docs / "images" / f"results-{name}.png", dpi=110)


if __name__ == "__main__":
    main()
