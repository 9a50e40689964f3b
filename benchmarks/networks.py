"""The networks that the benchmarks train, and how they are trained."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .data import Labelled


def perceptron(inputs: int, classes: int, width: int = 128) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, classes))


def plain_cnn(classes: int, filters: int) -> nn.Module:
    """For 28 × 28 grey images. It is Wang and Ji's network with a first stride of 2."""
    convolutions = [nn.Conv2d(1, filters, 4, 2), nn.ReLU(), nn.Conv2d(filters, filters, 4), nn.ReLU()]
    dense = [nn.Linear(filters * 5 * 5, 128), nn.ReLU(), nn.Linear(128, classes)]
    return nn.Sequential(*convolutions, nn.MaxPool2d(2), nn.Flatten(), *dense)


class Stage(nn.Module):
    """Halves the resolution, then applies one residual convolution."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.down, self.down_norm = nn.Conv2d(inputs, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width)
        self.mix, self.mix_norm = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down_norm(self.down(x)).relu()
        return (x + self.mix_norm(self.mix(x))).relu()


def residual_cnn(channels: int, classes: int, width: int = 16) -> nn.Module:
    stages = [Stage(channels, width), Stage(width, 2 * width), Stage(2 * width, 4 * width)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, classes))


def resnet18(classes: int) -> nn.Module:
    """With the usual stem for 32 × 32 images."""
    import torchvision

    model = torchvision.models.resnet18(num_classes=classes)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return model


class RowTransformer(nn.Module):
    """Reads a 28 × 28 image as 14 strips and a class token."""

    def __init__(self, classes: int, width: int = 32) -> None:
        super().__init__()
        self.embed, self.places = nn.Linear(56, width), nn.Parameter(torch.randn(15, width) / 5)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.encoder, self.classify = nn.TransformerEncoder(layer, 2), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        strips = nn.functional.pad(self.embed(x.reshape(-1, 14, 56)), (0, 0, 1, 0))
        return self.classify(self.encoder(strips + self.places)[:, 0])


def _augmented(x: Tensor) -> Tensor:
    """Each image flipped at random, turned by up to 15 degrees, and moved by up to an eighth of its side."""
    angle, flip = (2 * torch.rand(len(x)) - 1) * torch.pi / 12, torch.randn(len(x)).sign()
    across, down = (torch.rand(2, len(x)) - 0.5) / 2
    maps = torch.stack([flip * angle.cos(), -angle.sin(), across, flip * angle.sin(), angle.cos(), down], 1)
    grid = nn.functional.affine_grid(maps.view(-1, 2, 3), list(x.shape), align_corners=False)
    return nn.functional.grid_sample(x, grid, "nearest", align_corners=False)


@torch.no_grad()
def _right(model: nn.Module, x: Tensor, y: Tensor) -> int:
    return int((torch.cat([model(part).argmax(1) for part in x.split(256)]) == y).sum())


def fit_weights(model: nn.Module, x: Tensor, y: Tensor, epochs: int, held: Labelled | None = None) -> nn.Module:
    """AdamW with cosine decay or, given `held` rows to pick the best epoch, Wang and Ji's SGD (Appendix E.1)."""
    paper, best = held is not None, (-1, {})
    size, deep = 128 if paper else 64, hasattr(model, "layer4")
    steps = epochs * len(range(0, len(x), size))
    if paper:
        optimiser = torch.optim.SGD(model.parameters(), 0.1 if deep else 0.01, momentum=0.9, weight_decay=5e-4)
        rates = torch.optim.lr_scheduler.StepLR(optimiser, int(0.3 * steps) if deep else steps)
    else:
        optimiser = torch.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.02, fused=True)
        rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(len(x)).tensor_split(steps // epochs):
            inputs = _augmented(x[rows]) if deep else x[rows]
            nn.functional.cross_entropy(model(inputs), y[rows]).backward()
            optimiser.step()
            optimiser.zero_grad()
            rates.step()
        if held is not None and (right := _right(model.eval(), *held)) >= best[0]:
            best = right, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1] or model.state_dict())
    return model.eval()


def cached(path: Path, build: Callable[[], nn.Module], fit: Callable[[nn.Module], object], seed: int) -> nn.Module:
    """A network trained once, whose weights are kept at `path`."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = build()
        if not path.exists():
            fit(model)
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(model.state_dict(), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    model.load_state_dict(load_file(path))
    return model.eval()
