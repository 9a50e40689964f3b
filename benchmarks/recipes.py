"""How large the networks, the data and the training runs are."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """A row count of None means every row in the file."""

    name: str
    full_size: bool  # Wang and Ji's networks and optimiser
    training_rows: int | None  # a tenth of them validate
    test_rows: int | None  # of each test and out-of-distribution set
    shift_rows: int | None  # at each angle and noise level
    corruption_rows: int  # for each corruption at each severity
    grey_epochs: int  # MNIST and Fashion-MNIST
    colour_epochs: int
    tuning_epochs: int  # of a student, and of a method that starts from the trained network
    chain_epochs: int | None = None  # of SGLD's and SGHMC's burn-in, then of their sampling. None is their default

    @property
    def curvature_rows(self) -> int:
        """The most rows that the last layer's full Hessian is measured on."""
        return 20_000 if self.full_size else 2048

    def epochs(self, channels: int) -> int:
        return self.grey_epochs if channels == 1 else self.colour_epochs

    def training(self, channels: int) -> dict[str, Any]:
        """The settings of a comparison method that trains: from scratch, if there is time for that."""
        if not self.full_size or self.tuning_epochs < self.grey_epochs:
            return {"epochs": self.tuning_epochs}
        sgd = {"optimizer": "sgd", "learning_rate": 1e-2, "weight_decay": 5e-4, "batch_size": 128}
        return {"from_scratch": True, "epochs": self.epochs(channels), **sgd}

    def chain(self) -> dict[str, Any]:
        """The settings of SGLD and SGHMC."""
        if (length := self.chain_epochs) is None:
            return {}
        return {"burn_in": length, "n_samples": length, "thinning": 1, "prior_precision": 1.0, "cyclical": False}


RECIPES = {
    "small": Recipe("small", False, 6000, 1000, 400, 25, grey_epochs=5, colour_epochs=8, tuning_epochs=2),
    "paper": Recipe(
        "paper", True, None, None, None, 1000, grey_epochs=30, colour_epochs=100, tuning_epochs=30, chain_epochs=50
    ),
}
SHORT = Recipe("short", True, None, None, 1000, 50, grey_epochs=30, colour_epochs=100, tuning_epochs=1)
LONG_CHAINS = replace(SHORT, name="long chains", tuning_epochs=4, chain_epochs=15)
