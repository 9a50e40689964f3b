"""Write the data folder's image files from the public downloads. Files that are already there are left alone."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torchvision import datasets

Change = Callable[[Image.Image], Image.Image]
Arrays = dict[str, np.ndarray]


def resized(side: int) -> Change:
    return lambda image: image.resize((side, side), Image.Resampling.BILINEAR)


def arrays(rows: Iterable[tuple[Image.Image, int]], *changes: Change) -> Arrays:
    """`x` as bytes shaped (rows, channels, height, width), and `y` numbered from 0 in the labels' order."""
    images, labels = [], []
    for image, label in rows:
        for change in changes:
            image = change(image)
        images.append(np.atleast_3d(np.asarray(image, np.uint8)).transpose(2, 0, 1))
        labels.append(label)
    return {"x": np.stack(images), "y": np.unique(labels, return_inverse=True)[1]}


def domains(root: Path) -> Arrays:
    """Images stored as domain/class/file."""
    folders = sorted(path for path in root.iterdir() if path.is_dir())
    parts = [arrays(datasets.ImageFolder(folder), resized(32)) for folder in folders]
    joined = {key: np.concatenate([part[key] for part in parts]) for key in ("x", "y")}
    domain = np.repeat(range(len(parts)), [len(part["y"]) for part in parts])
    return {**joined, "domain": domain, "domains": np.array([folder.name for folder in folders])}


def _download(name: str, *changes: Change, **settings: Any) -> Callable[[Path], Arrays]:
    return lambda root: arrays(getattr(datasets, name)(root, download=True, **settings), *changes)


BOTH_SPLITS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
SOURCES: dict[str, Callable[[Path], Arrays]] = {
    **{
        f"{file}-{part}": _download(name, train=part == "train")
        for file, name in BOTH_SPLITS.items()
        for part in ("train", "test")
    },
    "kmnist-test": _download("KMNIST", train=False),
    "emnist-letters-test": _download(
        "EMNIST", lambda image: image.transpose(Image.Transpose.TRANSPOSE), split="letters", train=False
    ),
    "omniglot-test": _download("Omniglot", resized(28), ImageOps.invert, background=False),
    "usps-test": _download("USPS", resized(20), lambda image: ImageOps.expand(image, 4), train=False),
    "svhn-test": _download("SVHN", split="test"),
    **{f"pcam-{part}": _download("PCAM", resized(32), split=part) for part in ("train", "test")},
    "tiny-imagenet-resize-test": lambda root: arrays(
        datasets.ImageFolder(root / "tiny-imagenet-200" / "test"), resized(32)
    ),
    "pacs": lambda root: domains(root / "PACS"),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convert", description=__doc__)
    parser.add_argument("downloads", type=Path, help="where torchvision keeps its downloads")
    parser.add_argument("folder", type=Path, help="the data folder")
    parser.add_argument("files", nargs="*", metavar="file", help=f"any of {', '.join(SOURCES)}; all by default")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.files if name not in SOURCES]:
        parser.error(f"there is no file {unknown[0]!r}. Choose from {', '.join(SOURCES)}.")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.files or SOURCES:
        if not (path := options.folder / f"{name}.npz").exists():
            np.savez(path.with_suffix(".part.npz"), **SOURCES[name](options.downloads))
            path.with_suffix(".part.npz").replace(path)


if __name__ == "__main__":
    main()
