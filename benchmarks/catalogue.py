"""Every row of every table: its name, and how its method is set up and fitted."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from sklearn.frozen import FrozenEstimator

from posthocdir import SGHMC, SGLD, DirichletDistiller, Ensemble, Laplace, NetworkStudent, methods

from .data import Task
from .features import last_layer_task
from .peers import LaplaceTorch, PytorchOod
from .recipes import Recipe

DEFAULT = "Default"
PAPER_STUDENT = {"loss": "likelihood", "link": "plain_exp", "perturb": False}
OUR_LINK = {"link": "evidence", "perturb": True}
RHOS, DEPTHS, SIZES = (25, 30, 40, 65), (15, 20), (5, 10, 20)  # Dir-LA has ρ = 50, and Dir-ESB-NF ten couplings


@dataclass
class Bench:
    """One task, and the methods fitted on it so far. Only its training and validation rows reach a `fit`."""

    task: Task
    recipe: Recipe
    seed: int
    seconds: dict[str, float] = field(default_factory=dict)  # of each fit, without those that it builds on
    _fitted: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def _last_layer(self) -> Task:
        return last_layer_task(self.task)

    def task_of(self, name: str) -> Task:
        return self._last_layer if name in ON_FEATURES else self.task

    def fitted(self, name: str) -> Any:
        if name not in self._fitted:
            task, method = self.task_of(name), METHODS[name](self)
            if hasattr(method, "set_params"):
                method.set_params(random_state=self.seed, verbose=False)
            start = time.process_time()
            self._fitted[name] = method.fit(task.model, task.train, validation=task.validation)
            self.seconds[name] = time.process_time() - start
        return self._fitted[name]

    def teacher(self, name: str) -> FrozenEstimator:
        return FrozenEstimator(self.fitted(name))

    def ensemble(self, size: int) -> Ensemble:
        assert self.task.grow is not None
        return Ensemble(members=[self.task.grow(member) for member in range(size)])

    def trained(self, method: Callable[..., Any], **settings: Any) -> Any:
        return method(**self.recipe.training(self.task.train[0].shape[1]), **settings)

    def dirichlet(self, teacher: str, **settings: Any) -> DirichletDistiller:
        """Wang and Ji's Dir-X, which takes Eq. 19 for a Laplace teacher."""
        expectation = "closed_form" if teacher.startswith("Laplace") else "sampled"
        settings = {**PAPER_STUDENT, "epochs": self.recipe.tuning_epochs, "expectation": expectation, **settings}
        return DirichletDistiller(self.teacher(teacher), student=NetworkStudent(**settings), support=False)


@dataclass
class Refinement:
    """Its `fit` adds a flow to a copy of a fitted student."""

    student: DirichletDistiller
    couplings: int = 10

    def fit(self, model: Any, data: Any, validation: Any) -> DirichletDistiller:
        settings = {"n_couplings": self.couplings, "learning_rate": 1e-4}  # the paper's rate
        return copy.copy(self.student).refine_with_flow(data, validation, **settings)


Setup = Callable[[Bench], Any]
TRAINED = ("PriorNet", "PostNet", "Evidential", "DUQ", "DUE", "SNGP", "BeliefMatching")

COMPARED: dict[str, Setup] = {
    "Softmax": lambda b: methods.Softmax(),
    "Mahalanobis": lambda b: methods.Mahalanobis(),
    "KNN": lambda b: methods.KNN(),
    "DDU": lambda b: methods.DDU(),
    **{name: partial(Bench.trained, method=getattr(methods, name)) for name in TRAINED},
    "Laplace": lambda b: Laplace(curvature="full", max_rows=b.recipe.curvature_rows),
    "RefinedLaplace": lambda b: methods.RefinedLaplace(),
    "Ensemble": lambda b: b.ensemble(5),
    "KnowledgeDistiller": lambda b: b.trained(methods.KnowledgeDistiller, teacher=b.teacher("Ensemble")),
    "Dir-LA": lambda b: b.dirichlet("Laplace"),
    "Dir-ESB": lambda b: b.dirichlet("Ensemble"),
    "Dir-ESB-NF": lambda b: Refinement(b.fitted("Dir-ESB")),
    DEFAULT: lambda b: DirichletDistiller(),
}
ONE_NETWORK = ("Softmax", "Laplace", "Dir-LA", DEFAULT)  # the rows that a published network can have
DISTILLED = ("Softmax", "Laplace", "Dir-LA", "Ensemble", "Dir-ESB", "Dir-ESB-NF", DEFAULT)
VARIANTS: dict[str, Setup] = {
    "Laplace, Kronecker": lambda b: Laplace(),
    "Dir-LA, sampled, our link and views": lambda b: b.dirichlet("Laplace", expectation="sampled", **OUR_LINK),
    "Dir-ESB, our link": lambda b: b.dirichlet("Ensemble", link="evidence"),
    "Dir-ESB, our views": lambda b: b.dirichlet("Ensemble", perturb=True),
    "Dir-ESB, our link and views": lambda b: b.dirichlet("Ensemble", **OUR_LINK),
}
SETTINGS: dict[str, Setup] = {
    **{f"Dir-LA, ρ = {rho}": partial(Bench.dirichlet, teacher="Laplace", rho=rho) for rho in RHOS},
    **{f"Dir-ESB-NF, {n} couplings": lambda b, n=n: Refinement(b.fitted("Dir-ESB"), n) for n in DEPTHS},
}
CHAINS: dict[str, Setup] = {
    "SGLD": lambda b: SGLD(**b.recipe.chain()),
    "Dir-SGLD": lambda b: b.dirichlet("SGLD"),
    "SGHMC": lambda b: SGHMC(**b.recipe.chain()),
    "Dir-SGHMC": lambda b: b.dirichlet("SGHMC"),
}


def _weak(size: int) -> dict[str, Setup]:
    teacher, student = f"Ensemble of {size}", f"Dir-ESB, weak, of {size}"
    return {
        teacher: lambda b: b.ensemble(size),
        student: lambda b: b.dirichlet(teacher, rho=10),
        f"Dir-ESB-NF, weak, of {size}": lambda b: Refinement(b.fitted(student)),
    }


WEAK = {name: setup for size in SIZES for name, setup in _weak(size).items()}
SINGLE_PASS: dict[str, Setup] = {
    "Softmax": COMPARED["Softmax"],
    "BeliefMatching, differential entropy": lambda b: b.trained(methods.BeliefMatching, measure="differential_entropy"),
    "DDU, spectral norm": lambda b: b.trained(methods.DDU, spectral_norm=3),
    DEFAULT: COMPARED[DEFAULT],
}
PARTS: dict[str, Setup] = {
    DEFAULT: COMPARED[DEFAULT],
    "Default, ensemble teacher": lambda b: DirichletDistiller(b.teacher("Ensemble")),
    "Default, no support": lambda b: DirichletDistiller(support=False),
    "Default, no support, ensemble teacher": lambda b: DirichletDistiller(b.teacher("Ensemble"), support=False),
}
COSTS: dict[str, Setup] = {
    "Softmax, with a temperature": lambda b: methods.Softmax(temperature="fit"),
    DEFAULT: COMPARED[DEFAULT],
    "Default, ensemble teacher": PARTS["Default, ensemble teacher"],
    "Network student, ensemble teacher": lambda b: DirichletDistiller(b.teacher("Ensemble"), student="network"),
    "Ensemble": COMPARED["Ensemble"],
}
SIMPLE: dict[str, Setup] = {
    "Entropy": COMPARED["Softmax"],
    "5th-nearest cosine": lambda b: methods.KNN(k=5),
    "Mahalanobis distance": lambda b: methods.Mahalanobis(normalize=False, ridge=1e-3),
    "Mahalanobis++": lambda b: methods.Mahalanobis(),
}
DETECTORS = ("KNN", "ViM", "Mahalanobis", "RMD", "GMM", "EnergyBased", "SCALE", "NCI", "NNGuide")
PEERS: dict[str, Setup] = {
    "laplace-torch, entropy": lambda b: LaplaceTorch("entropy"),
    "laplace-torch, mutual information": lambda b: LaplaceTorch("information"),
    **{f"pytorch-ood {name}": lambda b, name=name: PytorchOod(name) for name in DETECTORS},
}
ON_FEATURES = SIMPLE | PEERS
VECTOR: dict[str, Setup] = {"Default, vector scaling": lambda b: DirichletDistiller(calibration="vector")}
METHODS = VECTOR | COMPARED | VARIANTS | SETTINGS | CHAINS | WEAK | SINGLE_PASS | PARTS | COSTS | ON_FEATURES
