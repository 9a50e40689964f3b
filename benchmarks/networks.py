"""The networks that the benchmarks train, and how they are trained."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn


def perceptron(inputs: int, classes: int, width: int = 128) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, classes))


def plain_cnn(classes: int, filters: int = 32, stride: int = 1) -> nn.Module:
    """For 28 × 28 grey images. The defaults give the network of Wang and Ji's Appendix E.1."""
    side = (24 // stride + 1 - 3) // 2
    convolutions = [nn.Conv2d(1, filters, 4, stride), nn.ReLU(), nn.Conv2d(filters, filters, 4), nn.ReLU()]
    dense = [nn.Linear(filters * side * side, 128), nn.ReLU(), nn.Linear(128, classes)]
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


def fit_weights(model: nn.Module, x: Tensor, y: Tensor, epochs: int, paper: bool = False) -> nn.Module:
    """AdamW with cosine decay or, with `paper`, Wang and Ji's SGD (Appendix E.1)."""
    size, deep = 128 if paper else 64, hasattr(model, "layer4")
    steps = epochs * len(range(0, len(x), size))
    if paper:
        optimiser = torch.optim.SGD(model.parameters(), 0.1 if deep else 0.01, momentum=0.9, weight_decay=5e-4)
        rates = torch.optim.lr_scheduler.StepLR(optimiser, int(0.3 * steps) if deep else steps)
    else:
        optimiser = torch.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.02, fused=True)
        rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).tensor_split(steps // epochs):
            inputs = x[rows]
            if deep:  # flips and shifts
                inputs = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, inputs.flip(3), inputs)
                inputs = inputs.roll(torch.randint(-4, 5, (2,)).tolist(), (2, 3))
            nn.functional.cross_entropy(model(inputs), y[rows]).backward()
            optimiser.step()
            optimiser.zero_grad()
            rates.step()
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
