"""The tasks of Wang and Ji's and Mai et al.'s tables. The seed picks the rows and the weights."""

import time
from collections.abc import Callable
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
SMALL_SET_EPOCHS = 30  # for PACS's photos and one hospital's patients


def _network(x: torch.Tensor, classes: int, recipe: Recipe) -> nn.Module:
    if x.ndim == 2:
        return perceptron(x.shape[1], classes, 32)
    if x.shape[1] == 1:
        return plain_cnn(classes) if recipe.full_size else plain_cnn(classes, 16, 2)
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
            fit_weights(model, x, y, epochs, recipe.full_size)
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".seconds").write_text(f"{time.process_time() - start:.2f}")

        return cached(path, build, fit, 1000 * seed + member)

    model = grow(0)
    seconds = float(folder.weights(f"{stem}-0").with_suffix(".seconds").read_text())
    return Task(model, *parts, {}, grow=grow, about={"epochs": epochs, "training_seconds": seconds})


def _test_set(name: str, folder: Folder, recipe: Recipe, seed: int) -> Labelled:
    return folder.images(f"{FILES[name]}-test", recipe.test_rows, seed)


def image_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    """A data set's own training and test splits."""
    x, y = folder.images(f"{FILES[name]}-train", recipe.training_rows, seed)
    parts = [*split((x, y), len(x) - len(x) // 10), _test_set(name, folder, recipe, seed)]
    return _trained(FILES[name], folder, recipe, seed, parts, recipe.epochs(x.shape[1]))


def ood_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    ood = {other: _test_set(other, folder, recipe, seed)[0] for other in OOD[name]}
    return replace(image_task(name, folder, recipe, seed), ood=ood)


def shift_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    """`ood_task`, with rotated digits or noisy CIFAR-10 too."""
    task = ood_task(name, folder, recipe, seed)
    if name in SHIFTS:
        shift, (x, y) = make_shift(SHIFTS[name], value_range=(0, 1)), (t[: recipe.shift_rows] for t in task.test)
        task.shifted = {f"{level:g}": (shift(x, level, seed), y) for level in shift.severities if level}
    return task


def corruption_task(name: str, folder: Folder, recipe: Recipe, seed: int) -> Task:
    """One pooled set of test rows under every corruption at every severity."""
    task = image_task(name, folder, recipe, seed)
    (x, y), rng, parts = task.test, np.random.default_rng(seed), []
    for shift in (make_shift(corruption, value_range=(0, 1)) for corruption in CORRUPTIONS):
        for level in shift.severities:
            rows = rng.permutation(len(x))[: recipe.corruption_rows]
            parts.append((shift(x[rows], level, int(rng.integers(2**31))), y[rows]))
    inputs, labels = map(torch.cat, zip(*parts, strict=True))
    return replace(task, shifted={"corrupted": (inputs, labels)})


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
    hospital, y = table["dataset"].to_numpy(str), torch.tensor((table["HeartDisease"] > 0).to_numpy()).long()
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
