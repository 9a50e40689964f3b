"""CIFAR classifiers that others trained and published. docs/results/data.md says where to get the checkpoints."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from .data import Folder, Task, split

TRAINING_ROWS, ROWS = 5000, 1000


class Block(nn.Module):
    """He et al.'s (2016) basic block. Where it narrows the image, the shortcut is projected or padded with zeros."""

    def __init__(self, inputs: int, outputs: int, projected: bool) -> None:
        super().__init__()
        self.stride, self.added = outputs // inputs, (outputs - inputs) // 2
        self.first = nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False)
        self.first_norm = nn.BatchNorm2d(outputs)
        self.second = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.second_norm = nn.BatchNorm2d(outputs)
        self.projection = None
        if projected and self.added:
            self.projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        change = self.second_norm(self.second(self.first_norm(self.first(x)).relu_()))
        if self.projection is not None:
            x = self.projection(x)
        elif self.added:
            x = F.pad(x[..., ::2, ::2], (0, 0, 0, 0, self.added, self.added))
        return (x + change).relu_()


def _activated_conv(inputs: int, outputs: int, size: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, padding="same", bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution)


class DenseBlock(nn.Module):
    """Huang et al.'s (2017) block of 16 bottleneck layers, each of which adds 12 channels."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(_activated_conv(inputs + 12 * i, 48, 1), _activated_conv(48, 12, 3)) for i in range(16)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return x


def _resnet(blocks: int, projected: bool) -> tuple[list[nn.Module], int]:
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
    stages = [
        nn.Sequential(*(Block(width if i else max(width // 2, 16), width, projected) for i in range(blocks)))
        for width in (16, 32, 64)
    ]
    return [stem, *stages], 64


def _densenet() -> tuple[list[nn.Module], int]:
    def transition(width: int) -> nn.Module:
        return nn.Sequential(_activated_conv(width, width // 2, 1), nn.AvgPool2d(2))

    stem = nn.Conv2d(3, 24, 3, 1, 1, bias=False)
    blocks = [DenseBlock(24), transition(216), DenseBlock(108), transition(300), DenseBlock(150)]
    return [stem, *blocks, nn.BatchNorm2d(342), nn.ReLU()], 342


class Classifier(nn.Module):
    """For images in [0, 1], which it standardises as its authors did."""

    def __init__(self, layers: list[nn.Module], width: int, classes: int, mean: tuple, spread: tuple) -> None:
        super().__init__()
        self.layers, self.fc = nn.Sequential(*layers), nn.Linear(width, classes)
        self.register_buffer("standard", torch.tensor([mean, spread])[..., None, None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = ((x - self.standard[0]) / self.standard[1]).contiguous(memory_format=torch.channels_last)
        return self.fc(self.layers(x).mean((2, 3)))


_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
# name: (the file's stem, which starts with its data set; the layers; the inputs' mean and spread)
NETWORKS: dict[str, tuple[str, Callable[[], tuple[list[nn.Module], int]], tuple]] = {
    "ResNet-20": (
        "cifar10-resnet20-idelbayev",
        partial(_resnet, 3, False),
        ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ),
    "ResNet-56": ("cifar10-resnet56-chen", partial(_resnet, 9, True), _CIFAR10),
    "DenseNet-100": ("cifar10-densenet100-dice", _densenet, _CIFAR10),
    "ResNet-56, CIFAR-100": (
        "cifar100-resnet56-chen",
        partial(_resnet, 9, True),
        ((0.5070, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761)),
    ),
}


def _by_layer(weights: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in weights.items():
        layer, _, field = name.rpartition(".")
        if field != "num_batches_tracked":
            layers.setdefault(layer, {})[field] = tensor
    return list(layers.values())


def _read(stem: Path) -> dict[str, Tensor]:
    """The weights in the order that their layers run. safetensors keeps no order, so its names must sort into it."""
    if (path := stem.with_suffix(".safetensors")).exists():
        return dict(sorted(load_file(path).items(), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(4), item[0])))
    checkpoint = torch.load(stem.with_suffix(".pt"), "cpu", weights_only=True)
    return checkpoint.get("state_dict", checkpoint)


def load(name: str, folder: Folder) -> nn.Module:
    """Authors name their layers as they please, so weights are matched by order, and checked by shape."""
    stem, build, standard = NETWORKS[name]
    model = Classifier(*build(), 100 if stem.startswith("cifar100") else 10, *standard)
    for ours, theirs in zip(
        _by_layer(model.state_dict()), _by_layer(_read(folder.path / "published" / stem)), strict=True
    ):
        if {field: x.shape for field, x in ours.items()} != {field: x.shape for field, x in theirs.items()}:
            raise ValueError(f"The checkpoint {stem} does not have the layers of {name}.")
        for field, tensor in ours.items():
            tensor.copy_(theirs[field])
    return model.eval()


def other_sets(name: str) -> dict[str, str]:
    """The unfamiliar sets of a network, with their files."""
    near = {"CIFAR-10": "cifar10"} if NETWORKS[name][0].startswith("cifar100") else {"CIFAR-100": "cifar100"}
    return {"SVHN": "svhn", "Tiny ImageNet": "tiny-imagenet-resize", **near}


def published_task(name: str, folder: Folder, seed: int) -> Task:
    """Each network saw its whole training set, so the validation rows come out of the test set."""
    own = NETWORKS[name][0].partition("-")[0]
    validation, test = split(folder.images(f"{own}-test", 2 * ROWS, seed), ROWS)
    ood = {other: folder.images(f"{file}-test", ROWS, seed)[0] for other, file in other_sets(name).items()}
    task = Task(load(name, folder), folder.images(f"{own}-train", TRAINING_ROWS, seed), validation, test, ood)
    if own == "cifar10":
        with np.load(folder.path / "cifar10h.npz") as arrays:
            votes = arrays["counts"]
        task.votes = votes[np.random.default_rng(seed).permutation(len(votes))[ROWS : 2 * ROWS]]  # as `images` does
    return task
