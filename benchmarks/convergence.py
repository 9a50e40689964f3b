"""Train Wang and Ji's ensemble on Fashion-MNIST by their schedule. Run it again to go on where it stopped."""

import argparse
from pathlib import Path

from .data import Folder, split
from .paper_cnn import trained_cnn

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("folder", type=Path, help="the data folder; see docs/benchmarks.md")
    folder = Folder(parser.parse_args().folder)
    train, held = split(folder.images("fashion-mnist-train", seed=0), 54_000)
    for member in range(5):
        trained_cnn(folder.path / "runs" / f"fashion-mnist-54000-rows-0-{member}.pt", train, held, 30, member)
