"""Wang and Ji's Fashion-MNIST experiment at their own schedule, with each student's AUROC after every epoch.

It takes a little over two hours of one core. Run it again to go on from the last finished epoch.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from posthocdir import DirichletDistiller, NetworkStudent
from posthocdir.evaluation import ood_score
from posthocdir.fitting.training import Schedule
from posthocdir.runtime.generators import isolated

from .catalogue import Bench
from .data import Folder, Task
from .measure import describe, measure
from .paper_cnn import BATCH_SIZE, Run
from .paper_tasks import ood_task
from .recipes import RECIPES, Recipe
from .store import RESULTS, Store

TASK = "Fashion-MNIST"
CURVE_ROWS = 3000  # of each set. The final figures have all the rows
TEACHERS = ("Softmax", "Laplace", "Ensemble", "Default")
STUDENTS = {  # the teacher and the start
    "Dir-ESB, random start": ("Ensemble", "random"),
    "Dir-LA, trained start": ("Laplace", "model"),
    "Dir-ESB, trained start": ("Ensemble", "model"),
    "Dir-LA, random start": ("Laplace", "random"),
}


def _detection(score: Callable[[Tensor], np.ndarray], task: Task) -> dict[str, float]:
    familiar = score(task.test[0][:CURVE_ROWS])
    return {name: round(ood_score(familiar, score(x[:CURVE_ROWS])).auroc, 4) for name, x in task.ood.items()}


@dataclass(kw_only=True, eq=False, repr=False)
class WatchedStudent(NetworkStudent):
    """`NetworkStudent` with a loop that saves and reports after each epoch, and never stops early.

    Its batches, loss, rates and clipping are the library's. The test rows are only looked at: the validation loss alone
    picks the epoch that is kept.
    """

    path: Path
    task: Task
    seed: int
    report: Callable[[list[dict[str, Any]]], None]

    def _train(self, module: Any, loss: Any, loader: Any, validate: Any, min_epochs: int, **_: Any) -> None:
        network, head = module
        epochs, steps = self.epochs or min_epochs, loader.batches_per_epoch(self.batch_size)
        optimiser = torch.optim.AdamW(module.parameters(), weight_decay=self.weight_decay, fused=True)
        run = Run(self.path, module, optimiser)

        def epoch() -> None:
            done = len(run.history)
            with isolated(1000 * self.seed + done):  # so that a resumed run shuffles as an unbroken one does
                for step, batch in enumerate(loader.shuffled(self.batch_size), done * steps):
                    optimiser.param_groups[0]["lr"] = self.learning_rate * Schedule().factor(epochs * steps, step)
                    optimiser.zero_grad()
                    loss(batch).backward()
                    nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
                    optimiser.step()

        def score(x: Tensor) -> np.ndarray:
            return torch.cat([head(network({"0": part}))["epistemic"] for part in x.split(BATCH_SIZE)]).numpy()

        while len(run.history) < epochs:
            run.advance(epoch, lambda: {"validation": round(validate(), 2), "auroc": _detection(score, self.task)})
            self.report(run.history)
        module.load_state_dict(run.best)


def _student(name: str, bench: Bench, folder: Folder, store: Store) -> dict[str, Any]:
    (teacher, start), task, epochs = STUDENTS[name], bench.task, bench.recipe.tuning_epochs
    path = folder.path / "runs" / f"{teacher}-{start}-{len(task.train[0])}-rows-{epochs}-epochs-{bench.seed}.pt"

    def report(curve: list[dict[str, Any]]) -> None:
        store.add(TASK, name, bench.seed, {"curve": curve}, describe(task))

    expectation = "closed_form" if teacher == "Laplace" else "sampled"
    paper = {"loss": "likelihood", "link": "plain_exp", "perturb": False, "expectation": expectation}
    student = WatchedStudent(**paper, start=start, epochs=epochs, path=path, task=task, seed=bench.seed, report=report)
    uq = DirichletDistiller(bench.teacher(teacher), student=student, support=False, random_state=bench.seed)
    uq.set_params(verbose=False).fit(task.model, task.train, validation=task.validation)
    return {**measure(uq, task), "curve": torch.load(path, weights_only=True)["history"]}


def _teacher(name: str, bench: Bench) -> dict[str, Any]:
    teacher = bench.fitted(name)
    level = _detection(lambda x: teacher.predict_uncertainty(x).score, bench.task)
    return {**measure(teacher, bench.task), "auroc_on_curve_rows": level}


def run(folder: Folder, store: Store, recipe: Recipe, seed: int, only: str = "") -> None:
    """Measure each unfinished cell whose name matches `only`."""
    bench = Bench(ood_task(TASK, folder, recipe, seed), recipe, seed)
    for name in (*TEACHERS, *STUDENTS):
        if re.search(only, name) and "ood" not in (store.find(TASK, name, seed) or {}):
            cell = _teacher if name in TEACHERS else partial(_student, folder=folder, store=store)
            store.add(TASK, name, seed, cell(name, bench), describe(bench.task))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("folder", type=Path, help="the data folder; see docs/results/data.md")
    parser.add_argument("--only", default="", metavar="REGEX", help="only the teachers and students that match")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for convergence.json")
    options = parser.parse_args(arguments)
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder. docs/results/data.md says how to fill one.")
    store = Store(options.output / "convergence.json", RECIPES["paper"])
    run(Folder(options.folder), store, RECIPES["paper"], options.seed, options.only)


if __name__ == "__main__":
    main()
