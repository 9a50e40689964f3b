"""The default with each part taken out, and with each part put in that it does without. Run it again to go on.

A network runs once. Each variant then fits and judges its head on the same activations.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from posthocdir import DirichletDistiller
from posthocdir.data.batch import Batch
from posthocdir.evaluation import nll, ood_score
from posthocdir.fitting.context import FitContext
from posthocdir.fitting.copies import perturbed_copies
from posthocdir.fitting.threshold import _extended, alarm_threshold
from posthocdir.models.activations import Activations
from posthocdir.ood import WeightedSum, constants
from posthocdir.runtime.generators import isolated
from posthocdir.students.dirichlet_head import DirichletHead, dirichlet_head

from .data import Folder, Task
from .imagenet_tasks import RESNETS, imagenet_task
from .jobs import run_jobs
from .networks import fit_weights
from .paper_tasks import ood_task
from .published_networks import NETWORKS, published_task
from .recipes import RECIPES
from .store import RESULTS
from .unseen_tasks import UNSEEN, unseen_task

FEW = (8, 12)  # held-out rows, too few for a quantile at 5%
RARE = ("Fashion-MNIST, MLP", "KMNIST, CNN", "Dry beans, MLP")
Term = Callable[[dict[str, Tensor]], Tensor]  # from the standardised scores


@dataclass(frozen=True)
class Variant:
    constants: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    term: Term | None = None  # joins the sum, at the mean weight


def _without(name: str) -> Variant:
    weights = zip(constants.SUMMED, constants.Recipe().weights, strict=True)
    return Variant(recipe={"weights": [1e-9 if own == name else weight for own, weight in weights]})


UNFITTED = {"STIFFNESS": 1e3}
VARIANTS = {
    "Default": Variant(),
    **{f"Without `{name}`": _without(name) for name in constants.SUMMED},
    "Weights not fitted": Variant(UNFITTED),
    "Weights equal, and not fitted": Variant(UNFITTED, {"weights": [1.0] * 5}),
    "One prototype a class": Variant(recipe={"prototypes": 1}),
    "Class means without the last layer": Variant({"WEIGHTS_SHARE": 0.0}),
    "No limits of length": Variant(recipe={"out_of_range": 1e-9}),
    "No knee": Variant(recipe={"knee": -3.0}),
    "With hinges": Variant(term=lambda z: sum(F.softplus(2 * z[name] - 3) for name in constants.SUMMED) / 2),
    "With `rival_class`": Variant(term=lambda z: z["rival_class"]),
    "With faintness": Variant(term=lambda z: -z["feature_scale"]),
    "With 64 axes and every direction": Variant({"AXES": 64, "DIRECTIONS": 2**20}),
}


class _Extended(WeightedSum):
    term: Any

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        return super().forward(z, label) + self.term(dict(zip(self.names, z.split(1, 1), strict=True)))


class _Kept(DirichletDistiller):
    def _finish(self, context: FitContext) -> None:
        self.context = context


class Laboratory:
    """One fit of the default, and the activations of every set."""

    def __init__(self, task: Task) -> None:
        self.copies, self.labels = cache(lambda: perturbed_copies(*self._asked)), task.test[1].numpy()
        with self._sharing_copies():
            self.fitted = _Kept(random_state=0, verbose=False).fit(task.model, task.train, validation=task.validation)
        self.test = self._seen(task.test[0])
        self.ood = {name: self._seen(x) for name, x in task.ood.items()}

    def _sharing_copies(self) -> Any:
        def copies(*arguments: Any) -> Any:
            self._asked = arguments
            return self.copies()

        return patch("posthocdir.students.dirichlet_head.perturbed_copies", copies)

    def _seen(self, x: Tensor) -> Activations:
        return self.fitted.predictor_.network.observe([Batch({"0": part}) for part in x.split(64)])

    @torch.no_grad()
    def head(self, variant: Variant) -> DirichletHead:
        context, recipes = self.fitted.context, {None: constants.Recipe(**variant.recipe)}
        with patch.multiple(constants, RECIPES=recipes, **variant.constants), self._sharing_copies(), isolated(0):
            head = dirichlet_head(self.fitted.predictor_.head.student, context, True).calibrated(context.held_out, 0.05)
        if (term := variant.term) is None:
            return head
        names = head.weighing.names
        held = head.weighing.standardised(head.scored(context.held_out.activations).columns)
        usual = term(dict(zip(names, held.split(1, 1), strict=True)))
        weight = head.weighing.weights[[names.index(name) for name in constants.SUMMED]].mean()
        scaled = lambda z: weight * (term(z) - usual.mean()) / usual.std()  # noqa: E731
        return head.replaced(weighing=_Extended(**head.weighing.fields(), term=scaled))

    def figures(self, variant: Variant) -> dict[str, Any]:
        head = self.head(variant)
        test = head(self.test)
        aurocs = {name: 100 * ood_score(test["score"], head(seen)["score"]).auroc for name, seen in self.ood.items()}
        return {"auroc": aurocs, "nll": nll(test["probs"].numpy(), self.labels)}


def tails(scores: np.ndarray) -> dict[str, float]:
    """The false alarms, for a stated 5%, of each way to extend a few scores to a threshold."""
    rules = {
        "linear": lambda few: _extended(few, 0.05),
        "logarithmic": lambda few: np.exp(_extended(np.log(few), 0.05)),
        "blend": lambda few: alarm_threshold(few, 0.05),
    }
    rng = np.random.default_rng(0)
    draws = [np.sort(rng.choice(scores.astype(float), size, replace=False)) for size in FEW for _ in range(200)]
    return {name: float(np.mean([(scores > rule(few)).mean() for few in draws])) for name, rule in rules.items()}


def ablate(task: Task) -> dict[str, Any]:
    lab = Laboratory(task)
    variants = {name: lab.figures(variant) for name, variant in VARIANTS.items()}
    return {"variants": variants, "tails": tails(lab.fitted.predictor_.head(lab.test)["score"].numpy())}


def relief(name: str, folder: Folder) -> dict[str, Any]:
    """The network learns a third of its classes from a twentieth of their rows."""
    task, (_, build, epochs) = unseen_task(name, folder, 2), UNSEEN[name]
    classes = int(task.train[1].max()) + 1

    def thinned(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        kept = (y >= classes // 3) | (torch.arange(len(y)) % 20 == 0)
        return x[kept], y[kept]

    train, validation, (x, y), found = thinned(*task.train), thinned(*task.validation), task.test, {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = fit_weights(build(classes), *train, 2 * epochs)
    for key, size in (("with", constants.RELIEF), ("without", 0.0)):
        with patch.object(constants, "RELIEF", size):
            uq = DirichletDistiller(random_state=0, verbose=False).fit(model, train, validation=validation)
        sets = {"rare": x[y < classes // 3], "common": x[y >= classes // 3], "outliers": task.ood["unseen classes"]}
        found[key] = {part: float(uq.predict_uncertainty(rows).is_ood.mean()) for part, rows in sets.items()}
    return found


TASKS: dict[str, Callable[[Folder], Task]] = {
    **{name: partial(unseen_task, name, seed=2) for name in UNSEEN},
    **{name: partial(ood_task, name, recipe=RECIPES["small"], seed=0) for name in ("MNIST", "Fashion-MNIST")},
    **{name: partial(published_task, name, seed=1) for name in NETWORKS},
    **{name: partial(imagenet_task, name) for name in RESNETS},
}
JOBS: dict[str, Callable[[Folder], dict[str, Any]]] = {
    **{name: lambda folder, build=build: ablate(build(folder)) for name, build in TASKS.items()},
    **{f"relief/{name}": partial(relief, name) for name in RARE},
}


def main(arguments: list[str] | None = None) -> None:
    run_jobs("ablation", JOBS, RESULTS / "parts.json", arguments)


if __name__ == "__main__":
    main()
