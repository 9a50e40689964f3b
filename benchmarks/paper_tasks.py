"""The tasks of Wang and Ji's and Mai et al.'s tables. The seed picks the rows and the weights."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

from posthocdir.evaluation import CORRUPTIONS, make_shift

from .data import Folder, Labelled, Task, split
from .networks import cached, fit_weights, perceptron, plain_cnn, residual_cnn, resnet18
from .paper_cnn import trained_cnn
from .published_networks import load
from .recipes import Recipe

FILES = {
    "MNIST": "mnist",
    "Fashion-MNIST": "fashion-mnist",
    "CIFAR-10": "cifar10",
    "CIFAR-100": "cifar100",
    "Omniglot": "omniglot",
    "KMNIST": "kmnist",
    "EMNIST": "emnist-letters",
    "SVHN": "svhn",
    "Tiny ImageNet": "tiny-imagenet-resize",
    "USPS": "usps",
    "PatchCamelyon": "pcam",
}
OOD = {
    "MNIST": ("Omniglot", "KMNIST", "Fashion-MNIST"),
    "Fashion-MNIST": ("EMNIST", "MNIST"),
    "CIFAR-10": ("SVHN", "Tiny ImageNet", "CIFAR-100"),
    "CIFAR-100": ("SVHN", "Tiny ImageNet"),
}
SHIFTS = {"MNIST": "rotation", "CIFAR-10": "noise"}
SEVERITIES = (1, 2, 3, 4, 5)
SMALL_SET_EPOCHS = 30  # for PACS's photos and one hospital's patients


def _network(x: torch.Tensor, classes: int, recipe: Recipe) -> nn.Module:
    if x.ndim == 2:
        return perceptron(x.shape[1], classes, 32)
    if x.shape[1] == 1:
        return plain_cnn(classes, 16)
    return resnet18(classes) if recipe.full_size else residual_cnn(3, classes)


def _trained(name: str, folder: Folder, recipe: Recipe, seed: int, parts: list[Labelled], epochs: int) -> Task:
    """A task around a network trained on the first of `parts`: the training, validation and test rows."""
    x, y = parts[0]
    build = partial(_network, x, max(int(labels.max()) for _, labels in parts) + 1, recipe)
    stem = f"{recipe.name}-{name}-{len(x)}-rows-{epochs}-epochs-{seed}"

    @cache
    def grow(member: int) -> nn.Module:
        path = folder.weights(f"{stem}-{member}")

        def fit(model: nn.Module) -> None:
            start = time.process_time()
            fit_weights(model, x, y, epochs, parts[1] if recipe.full_size else None)
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".seconds").write_text(f"{time.process_time() - start:.2f}")

        return cached(path, build, fit, 1000 * seed + member)

    model = grow(0)
    seconds = float(folder.weights(f"{stem}-0").with_suffix(".seconds").read_text())
    return Task(model, *parts, {}, grow=grow, about={"epochs": epochs, "training_seconds": seconds})


def _paper_cnns(name: str, folder: Folder, seed: int, parts: list[Labelled], epochs: int) -> Task:
    """As `_trained`, around the paper's CNN."""
    stem = f"{name}-{len(parts[0][0])}-rows-{epochs}-epochs-{seed}"

    @cache
    def trained(member: int) -> tuple[nn.Module, float]:
        path = folder.path / "runs" / f"{stem}-{member}.pt"
        return trained_cnn(path, parts[0], parts[1], epochs, 1000 * seed + member)

    model, seconds = trained(0)
    about = {"epochs": epochs, "training_seconds": round(seconds)}
    return Task(model, *parts, {}, grow=lambda member: trained(member)[0], about=about)


def _test_set(name: str, folder: Folder, recipe: Recipe, seed: int) -> Labelled:
    return folder.images(f"{FILES[name]}-test", recipe.test_rows, seed)


def image_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    """A data set's own training and test splits."""
    x, y = folder.images(f"{FILES[name]}-train", recipe.training_rows, seed)
    parts = [*split((x, y), len(x) - len(x) // 10), _test_set(name, folder, recipe, seed)]
    if recipe.full_size and x.shape[1] == 1:
        return _paper_cnns(FILES[name], folder, seed, parts, recipe.grey_epochs)
    return _trained(FILES[name], folder, recipe, seed, parts, recipe.epochs(x.shape[1]))


def ood_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    ood = {other: _test_set(other, folder, recipe, seed)[0] for other in OOD[name]}
    return replace(image_task(name, folder, recipe, seed), ood=ood)


def _with_levels(task: Task, name: str, recipe: Recipe, seed: int) -> Task:
    """With rotated digits or noisy CIFAR-10 too. The paper's levels of noise are read as standard deviations."""
    if name not in SHIFTS:
        return task
    shift = make_shift(SHIFTS[name], value_range=(0, 1))
    x, y = (t[: recipe.shift_rows] for t in task.test)
    power = 2 if shift.unit == "variance" else 1
    sets = {f"{level:g}": (shift(x, level**power, seed), y) for level in shift.severities if level}
    return replace(task, shifted={**task.shifted, **sets})


def _with_corruptions(task: Task, recipe: Recipe, seed: int) -> Task:
    """With test rows under every corruption too: a set for each severity, and all of them pooled."""
    (x, y), rng, sets = task.test, np.random.default_rng(seed), {}
    for level in SEVERITIES:
        parts = []
        for corruption in CORRUPTIONS:
            shift = make_shift(corruption, value_range=(0, 1))
            rows = rng.permutation(len(x))[: recipe.corruption_rows]
            parts.append((shift(x[rows], level, int(rng.integers(2**31))), y[rows]))
        sets[f"severity {level}"] = _joined(parts)
    return replace(task, shifted={**task.shifted, **sets, "corrupted": _joined(sets.values())})


def shift_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    return _with_levels(ood_task(name, folder, recipe, seed), name, recipe, seed)


def corruption_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    return _with_corruptions(image_task(name, folder, recipe, seed), recipe, seed)


def full_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    """All the rows, around a published ResNet for CIFAR-10, and otherwise the paper's CNN."""
    if name == "CIFAR-10":  # it was trained on the whole training file, so the test file gives the validation rows
        train, held = (folder.images(f"cifar10-{part}", seed=seed) for part in ("train", "test"))
        task = Task(load("ResNet-20", folder), train, *split(held, len(held[1]) // 10), {})
    else:
        task = image_task(name, folder, recipe, seed)
    task.ood = {other: _test_set(other, folder, recipe, seed)[0] for other in OOD[name][:2]}
    return _with_levels(task if name == "MNIST" else _with_corruptions(task, recipe, seed), name, recipe, seed)


def _joined(parts: Iterable[Labelled]) -> Labelled:
    inputs, labels = map(torch.cat, zip(*parts, strict=True))
    return inputs, labels


def usps_task(folder: Folder, recipe: Recipe, seed: int) -> Task:
    return replace(image_task("MNIST", folder, recipe, seed), shifted={"USPS": _test_set("USPS", folder, recipe, seed)})


def _one_source(
    name: str, folder: Folder, recipe: Recipe, seed: int, home: Labelled, away: dict[str, Labelled]
) -> Task:
    epochs = recipe.colour_epochs if recipe.full_size else SMALL_SET_EPOCHS
    parts = split(home, _training_share(len(home[1])), int(0.15 * len(home[1])))
    return replace(_trained(name, folder, recipe, seed, parts, epochs), shifted=away)


def _training_share(rows: int) -> int:
    return int(0.6 * rows)


def pacs_task(folder: Folder, recipe: Recipe, seed: int) -> Task:
    """Trained on the photos, and tested on each other domain."""
    x, y = folder.images("pacs", seed=seed)
    with np.load(folder.path / "pacs.npz") as arrays:
        domain = arrays["domains"][arrays["domain"]][
            np.random.default_rng(seed).permutation(len(y))
        ]  # as `images` does
    sets = {str(name).replace("_", " "): (x[domain == name], y[domain == name]) for name in np.unique(domain)}
    home = sets.pop("photo")
    away = {name: (x[: recipe.test_rows], y[: recipe.test_rows]) for name, (x, y) in sets.items()}
    return _one_source("pacs", folder, recipe, seed, home, away)


def heart_task(folder: Folder, recipe: Recipe, seed: int) -> Task:
    """Trained on Cleveland's patients, and tested on each other hospital's. Training rows alone fill the gaps."""
    table = folder.table("heart-disease").sample(frac=1, random_state=seed)
    hospital = table["dataset"].to_numpy(str)
    y = torch.tensor((table["HeartDisease"] > 0).to_numpy()).long()
    table = table.drop(columns=["id", "dataset", "HeartDisease"]).replace({"chol": {0: np.nan}})
    table = table.astype({column: object for column in table.select_dtypes(exclude="number")})
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    words = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore"))
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=words, sparse_threshold=0
    )
    cleveland = table[hospital == "Cleveland"]
    x = torch.tensor(encoder.fit(cleveland[: _training_share(len(cleveland))]).transform(table)).float()
    sets = {str(name): (x[hospital == name], y[hospital == name]) for name in np.unique(hospital)}
    return _one_source("heart", folder, recipe, seed, sets.pop("Cleveland"), sets)


GENERALISATION: dict[str, Callable[[Folder, Recipe, int], Task]] = {
    "CIFAR-10": partial(corruption_task, "CIFAR-10"),
    "CIFAR-100": partial(corruption_task, "CIFAR-100"),
    "PACS photos": pacs_task,
    "MNIST": usps_task,
    "Heart, Cleveland": heart_task,
    "PatchCamelyon": partial(image_task, "PatchCamelyon"),
}
