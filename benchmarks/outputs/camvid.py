"""A small U-Net on CamVid, trained with some classes void."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data import Folder, Task
from ..networks import cached

SPLITS = {"people": ("pedestrian", "bicyclist"), "cars": ("car",), "signs and fences": ("sign", "fence")}
VOID = 11
STEPS, CROP, BATCH = 900, 64, 8


def _block(inputs: int, outputs: int) -> nn.Module:
    def convolution(width: int) -> list[nn.Module]:
        return [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*convolution(inputs), *convolution(outputs))


class UNet(nn.Module):
    def __init__(self, classes: int, widths: tuple[int, ...] = (16, 32, 64, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_block, (3, *widths), widths))
        self.up = nn.ModuleList(_block(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1], strict=False))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, size=skip.shape[2:]), skip], 1))
        return self.head(x)


def _train(model: nn.Module, x: Tensor, y: Tensor) -> None:
    """AdamW on random crops."""
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=STEPS, pct_start=0.1)
    model.to(memory_format=torch.channels_last)
    for step in range(STEPS):
        rows = torch.randint(len(x), (BATCH,))
        top, left = (torch.randint(s - CROP + 1, (BATCH,)) for s in x.shape[2:])
        crops = [(i, ..., slice(a, a + CROP), slice(b, b + CROP)) for i, a, b in zip(rows, top, left, strict=True)]
        images, masks = (torch.stack([v[crop].flip(-1) if step % 2 else v[crop] for crop in crops]) for v in (x, y))
        F.cross_entropy(model(images.contiguous(memory_format=torch.channels_last)), masks).backward()
        optimiser.step()
        optimiser.zero_grad()
        rates.step()
    model.to(memory_format=torch.contiguous_format)


def camvid_task(folder: Folder, split: str) -> tuple[Task, np.ndarray]:
    """The task, whose masks have -100 for the void and the unseen classes, and which test pixels are unseen."""
    parts = {}
    for part in ("train", "val", "test"):
        with np.load(folder.path / f"camvid-{part}.npz") as arrays:
            x, y, names = torch.tensor(arrays["x"]) / 255, arrays["y"], arrays["classes"]
        known = np.flatnonzero(~np.isin(names, SPLITS[split]))
        codes = np.full(VOID + 1, -100)
        codes[known] = range(len(known))
        parts[part] = x, torch.tensor(codes[y])
    path = folder.weights(f"unet-{split.split()[0]}")
    model = cached(path, lambda: UNet(len(known)), lambda model: _train(model, *parts["train"]), 0)
    return Task(model, *parts.values(), {}, about={"classes": names[known].tolist()}), (codes[y] < 0) & (y != VOID)
