"""Map every method's score around two moons. Needs the extras "report" and "gp".

python examples/two_moons.py [docs/images/two-moons.png]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import make_moons
from torch import nn

from posthocdir import methods

NAMES = [
    *("Softmax", "Mahalanobis", "KNN", "DDU", "RefinedLaplace"),
    *("BeliefMatching", "Evidential", "PriorNet", "PostNet", "KnowledgeDistiller"),
    *("DUQ", "DUE", "SNGP"),
]


class Block(nn.Module):
    """A residual layer, which the distance-aware methods need to keep far inputs far apart."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.layer(x).relu()


def trained_model(x: np.ndarray, y: np.ndarray) -> nn.Module:
    model = nn.Sequential(nn.Linear(2, 64), Block(64), Block(64), nn.Linear(64, 2))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(x).float()), torch.tensor(y)).backward()
        optimiser.step()
    return model


def main(path: Path) -> None:
    torch.manual_seed(0)
    (x, y), validation = (make_moons(500, noise=0.15, random_state=seed) for seed in (0, 1))
    model = trained_model(x, y)
    across, up = np.meshgrid(np.linspace(-3, 4, 140), np.linspace(-2.75, 3.25, 120))
    grid = np.column_stack([across.ravel(), up.ravel()])

    figure, axes = plt.subplots(3, 5, figsize=(12.5, 7.2), layout="constrained")
    for axis in axes.flat:
        axis.set_axis_off()
    for axis, name in zip(axes.flat, NAMES, strict=False):
        uq = getattr(methods, name)(random_state=0).fit(model, (x, y), validation=validation)
        # the scores have different units, so each is drawn as its rank among the validation rows
        familiar, result = np.sort(uq.predict_uncertainty(validation[0]).score), uq.predict_uncertainty(grid)
        rank = 100 * np.searchsorted(familiar, result.score).reshape(across.shape) / len(familiar)
        image = axis.pcolormesh(across, up, rank, cmap="Blues", vmin=0, vmax=100)
        axis.contour(across, up, result.is_ood.reshape(across.shape), [0.5], colors="#ff9d00", linewidths=1.2)
        axis.scatter(*x[::3].T, c=np.where(y[::3], "white", "black"), s=7, edgecolors="black", linewidths=0.3)
        axis.set(title=name, aspect="equal")

    bar = axes[2, 3].inset_axes((0.15, 0.62, 1.7, 0.07), in_layout=False)
    figure.colorbar(image, cax=bar, orientation="horizontal", label="Score, as a percentile of the validation rows")
    bar.text(50, -6, "Dark is unfamiliar. The orange line is the is_ood threshold.", ha="center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "docs/images/two-moons.png"))
