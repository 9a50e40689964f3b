"""Teachers made of independent tasks, which joblib runs and checkpoints keep."""

import copy
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, fields
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from torch.utils.data import DataLoader

from ...data.batch import Batch
from ...fitting.context import FitContext
from ...models.fingerprint import fingerprint
from ...runtime.generators import borrowed, draw_seed, generators_kept, isolated
from ...runtime.progress import Verbose, progress
from ..base import PosteriorEstimator
from .checkpoints import Checkpoints, Result, rows_digest

Task = Callable[[Verbose], Result]

NO_WORKERS = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None, "timeout": 0}


def _run(task: Task, index: int, seed: int, verbose: Verbose) -> tuple[int, Result]:
    with isolated(seed), borrowed():  # layers initialise and drop out from the global generators
        return index, {name: tensor.detach().cpu() for name, tensor in task(verbose).items()}


@dataclass(frozen=True)
class Runner:
    """Runs each task under a seed of its own, unless its result is in `store`. A task must copy what it changes."""

    seed: int
    store: Checkpoints | None
    n_jobs: int | None
    verbose: Verbose

    @property
    def in_process(self) -> bool:
        return effective_n_jobs(self.n_jobs) == 1

    def setup(self, task: Task) -> Result:
        """Work that all tasks build on. It is done here, and kept so that resumed tasks build on the same."""
        result = self.store.read("setup") if self.store else None
        if result is None:
            _, result = _run(task, 0, self.seed, self.verbose)
            if self.store:
                self.store.write("setup", result)
        return result

    def repeat(self, task: Task, count: int, description: str) -> list[Result]:
        """The results of `count` runs of `task`."""
        store, verbose = self.store, self.verbose if self.in_process else False
        done = {i: result for i in range(count) if store and (result := store.read(str(i))) is not None}
        calls = [delayed(_run)(task, i, self.seed + 1 + i, verbose) for i in range(count) if i not in done]
        streams = getattr(get_active_backend()[0], "supports_return_generator", False)
        parallel = Parallel(self.n_jobs, batch_size=1, return_as="generator_unordered" if streams else "list")
        here = self.in_process or getattr(get_active_backend()[0], "uses_threads", False)
        with nullcontext() if here else generators_kept():  # a cluster's client draws from them
            for index, result in progress(parallel(calls), description, self.verbose, total=len(calls)):
                done[index] = result
                if store:  # written here, so that workers need no shared disk
                    store.write(str(index), result)
        return [done[index] for index in range(count)]


@dataclass(kw_only=True, eq=False, repr=False)
class ParallelTeacher(PosteriorEstimator):
    """A teacher whose members or chains are independent.

    Parameters
    ----------
    n_jobs : int or None
        How many run at once. None leaves it to `joblib.parallel_config`, which also picks the backend.
    checkpoint_dir : str, Path or None
        Where each is kept once finished, so that a killed fit resumes.
    """

    n_jobs: int | None = None
    checkpoint_dir: str | Path | None = None

    def _check(self, data: Any) -> None:
        super()._check(data)
        if self.n_jobs is not None and (not isinstance(self.n_jobs, Integral) or self.n_jobs == 0):
            raise ValueError(f"n_jobs={self.n_jobs!r} is not valid. Pass a number of processes, -1 for all, or None.")

    def _recipe(self) -> dict[str, Any]:
        """The settings that decide what one task gives."""
        shared = {field.name for field in fields(ParallelTeacher)}
        return {name: value for name, value in self.get_params(deep=False).items() if name not in shared}

    def _task_rows(self, context: FitContext) -> Iterable[Batch]:
        """The rows that the tasks draw on. Only a seed fixes which rows of a large validation set are kept."""
        return context.rows if context.validated and self.random_state is None else chain(context.rows, context.held)

    def _runner(self, context: FitContext) -> Runner:
        seed, store, network = draw_seed(), None, context.network
        if self.checkpoint_dir is not None:
            network.require_separable("checkpoint_dir identifies the data row by row, so it")
            with isolated(0):  # so that keeping checkpoints changes no draw
                rows = rows_digest(self._task_rows(context)), context.validated, len(context.held)
            model = fingerprint(network.model), repr(network.model), network.output, network.info.head
            # with no random_state, the work of any seed will do
            recipe = type(self), self._recipe(), model, rows, None if self.random_state is None else seed
            store = Checkpoints(self.checkpoint_dir, recipe)
        return Runner(seed, store, self.n_jobs, context.verbose)


def portable(data: Any, workers: bool) -> Any:
    """`data` without running worker processes. It starts none unless `workers`, since joblib's own workers cannot."""
    if not isinstance(data, DataLoader):
        return data
    loader = copy.copy(data)
    vars(loader)["_iterator"] = None
    if not workers:
        vars(loader).update(NO_WORKERS)
        loader.multiprocessing_context = None
    return loader


def reseeded(data: Any) -> Any:
    """`data` with generators of its own, or else every member would see the same shuffle."""
    if not isinstance(data, DataLoader):
        return data
    shared = (data.dataset, data.collate_fn, data.multiprocessing_context)
    loader = copy.deepcopy(portable(data, workers=True), {id(value): value for value in shared})
    for owner in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", loader.batch_sampler)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(draw_seed())
    return loader
