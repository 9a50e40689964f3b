"""What `update` gains from known outliers and from an approved source, and what that costs elsewhere."""

import copy
import warnings
from functools import partial
from typing import Any

from posthocdir import DirichletDistiller

from ..data import Folder, split
from ..networks import cached, fit_weights, plain_cnn
from ..unseen_tasks import unseen_task

TASKS = ("Fashion-MNIST, ResNet", "EMNIST letters, MLP", "Dry beans, MLP", "CLINC150, MLP")
SEED, COUNTS, DRAWS = 2, (10, 50), 3
APPROVED = 300


def _figures(uq: DirichletDistiller, familiar: Any, others: dict[str, Any]) -> dict[str, float]:
    flagged = float(uq.predict_uncertainty(familiar).is_ood.mean())
    return {"flagged": flagged, **{name: uq.score_ood(familiar, rows).auroc for name, rows in others.items()}}


def outliers(name: str, folder: Folder) -> dict[str, Any]:
    """The other kind of outlier is the mean of two test rows."""
    task, spent = unseen_task(name, folder, SEED), DRAWS * max(COUNTS)
    uq = DirichletDistiller(random_state=0, verbose=False).fit(task.model, task.train, validation=task.validation)
    x, unseen = task.test[0], task.ood["unseen classes"]
    sets = {"same kind": unseen[spent:], "other kind": (x + x.roll(1, 0)) / 2}
    found = {"0": [_figures(uq, x, sets)]}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These outliers did not help")
        for count in COUNTS:
            draws = unseen[:spent].split(count)[:DRAWS]
            found[str(count)] = [_figures(copy.copy(uq).update(outliers=rows), x, sets) for rows in draws]
    return {"outliers": found}


def source(folder: Folder) -> dict[str, Any]:
    """An MNIST network is told that USPS digits are familiar."""
    validation, train = split(folder.images("mnist-train", 12_000), 2000)
    model = cached(folder.weights("update-mnist"), lambda: plain_cnn(10, 24), lambda m: fit_weights(m, *train, 4), 0)
    uq = DirichletDistiller(random_state=0, verbose=False).fit(model, train, validation=validation)
    x, usps, kmnist = (folder.images(f"{name}-test", 2000)[0] for name in ("mnist", "usps", "kmnist"))

    def figures() -> dict[str, float]:
        flagged = uq.predict_uncertainty(usps[APPROVED:]).is_ood
        return {**_figures(uq, x, {"KMNIST": kmnist}), "USPS flagged": float(flagged.mean())}

    before = figures()
    uq.update(familiar=usps[:APPROVED])
    return {"Before": before, "After": figures()}


JOBS = {**{f"outliers/{name}": partial(outliers, name) for name in TASKS}, "source/USPS": source}
