"""Wang and Ji's CNN for grey images, trained by their Appendix E.1, in runs that resume after any epoch."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .data import Labelled

BATCH_SIZE = 128


class PaperCNN(nn.Module):
    """Two 4 × 4 convolutions of 32 filters, max pooling, and a dense layer of 128 units."""

    def __init__(self) -> None:
        super().__init__()
        # pooling commutes with ReLU, and leaves it a quarter of the work
        convolutions = [nn.Conv2d(1, 32, 4), nn.ReLU(True), nn.Conv2d(32, 32, 4), nn.MaxPool2d(2), nn.ReLU()]
        self.body = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 11 * 11, 128), nn.ReLU())
        self.classify = nn.Linear(128, 10)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.body(x))


class Run:
    """A training run whose whole state is saved at `path` after each epoch."""

    def __init__(self, path: Path, module: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        self.path, self.module, self.optimiser = path, module, optimiser
        self.history: list[dict[str, Any]] = []  # a record for each epoch
        self.best = copy.deepcopy(module.state_dict())
        if path.exists():
            saved = torch.load(path, weights_only=True)
            module.load_state_dict(saved["weights"])
            optimiser.load_state_dict(saved["optimiser"])
            torch.set_rng_state(saved["generator"])
            self.history, self.best = saved["history"], saved["best"]

    def advance(self, train: Callable[[], None], validate: Callable[[], dict[str, Any]]) -> None:
        """One more epoch. The best weights are those with the lowest "validation" in what `validate` returns."""
        start = time.process_time()
        train()
        with torch.no_grad():
            record = {"epoch": len(self.history) + 1, "seconds": round(time.process_time() - start, 1), **validate()}
        if all(record["validation"] <= earlier["validation"] for earlier in self.history):
            self.best = copy.deepcopy(self.module.state_dict())
        self.history.append(record)
        state = {"weights": self.module.state_dict(), "optimiser": self.optimiser.state_dict(), "best": self.best}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({**state, "history": self.history, "generator": torch.get_rng_state()}, part := f"{self.path}.part")
        Path(part).replace(self.path)
        print(f"{self.path.stem}: {record}", flush=True)


def trained_cnn(path: Path, train: Labelled, held: Labelled, epochs: int, seed: int) -> tuple[PaperCNN, float]:
    """The network at its epoch with the fewest errors on `held`, and the CPU seconds that its training took."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = PaperCNN()
        optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4, fused=True)

        def epoch() -> None:
            x, y = train
            for rows in torch.randperm(len(x)).split(BATCH_SIZE):
                F.cross_entropy(model(x[rows]), y[rows]).backward()
                optimiser.step()
                optimiser.zero_grad()

        def errors() -> dict[str, float]:
            predicted = torch.cat([model(part).argmax(1) for part in held[0].split(BATCH_SIZE)])
            return {"validation": float((predicted != held[1]).float().mean())}

        run = Run(path, model, optimiser)
        while len(run.history) < epochs:
            run.advance(epoch, errors)
    model.load_state_dict(run.best)
    return model.eval(), sum(record["seconds"] for record in run.history)
