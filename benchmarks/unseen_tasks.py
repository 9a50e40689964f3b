"""Tasks that ask for classes which the network never saw. The seed picks the classes, the rows and the weights."""

from collections.abc import Callable

import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import nn

from .data import Folder, Labelled, Task, split
from .networks import RowTransformer, cached, fit_weights, perceptron, plain_cnn, residual_cnn


def _images(name: str) -> Callable[[Folder, int], Labelled]:
    return lambda folder, seed: folder.images(name, 14_000, seed)


def _codes(column: pd.Series) -> torch.Tensor:
    return torch.tensor(pd.factorize(column, sort=True)[0])


def _beans(folder: Folder, seed: int) -> Labelled:
    table = folder.table("dry-bean")
    return torch.tensor(table.drop(columns="Class").to_numpy()).float(), _codes(table["Class"])


def _digits(folder: Folder, seed: int) -> Labelled:
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16).float(), torch.tensor(y)


def _intents(folder: Folder, seed: int) -> Labelled:
    table = folder.table("clinc150-train")
    # the vocabulary comes from other rows
    words = TfidfVectorizer(max_features=1000).fit(folder.table("clinc150-val").iloc[:, 0])
    return torch.tensor(words.transform(table.iloc[:, 0]).toarray()).float(), _codes(table.iloc[:, 1])


# name: (rows, the network for a number of classes, epochs)
UNSEEN: dict[str, tuple[Callable[[Folder, int], Labelled], Callable[[int], nn.Module], int]] = {
    "MNIST, CNN": (_images("mnist-train"), lambda k: plain_cnn(k, 24), 4),
    "MNIST, transformer": (_images("mnist-train"), RowTransformer, 8),
    "Fashion-MNIST, ResNet": (_images("fashion-mnist-train"), lambda k: residual_cnn(1, k), 4),
    "Fashion-MNIST, MLP": (_images("fashion-mnist-train"), lambda k: perceptron(784, k), 10),
    "KMNIST, CNN": (_images("kmnist-test"), lambda k: plain_cnn(k, 24), 6),
    "EMNIST letters, MLP": (_images("emnist-letters-test"), lambda k: perceptron(784, k, 256), 20),
    "CIFAR-10, ResNet": (_images("cifar10-train"), lambda k: residual_cnn(3, k), 6),
    "Dry beans, MLP": (_beans, lambda k: perceptron(16, k, 48), 10),
    "Digits, MLP": (_digits, lambda k: perceptron(64, k), 40),
    "CLINC150, MLP": (_intents, lambda k: perceptron(1000, k), 8),
}


def unseen_task(name: str, folder: Folder, seed: int) -> Task:
    read, build, epochs = UNSEEN[name]
    x, y = read(folder, seed)
    generator = torch.Generator().manual_seed(seed + sum(name.encode()))
    classes = torch.randperm(int(y.max()) + 1, generator=generator)
    order = torch.randperm(len(y), generator=generator)
    x, y = x[order], classes[y[order]]
    known = round(0.65 * len(classes))
    count = int((y < known).sum())
    if read is _beans:
        mean_and_scale = x[y < known][: int(0.62 * count)]
        x = (x - mean_and_scale.mean(0)) / mean_and_scale.std(0)
    train, validation, test = split((x[y < known], y[y < known]), int(0.62 * count), int(0.15 * count))
    path = folder.weights(f"unseen-{name.replace(', ', '-').replace(' ', '-')}-{seed}")
    model = cached(path, lambda: build(known), lambda new: fit_weights(new, *train, epochs), seed)
    return Task(model, train, validation, test, {"unseen classes": x[y >= known][:2000]})
