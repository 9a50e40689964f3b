"""The default beside the simple scores, which are computed here from the model's own logits and features."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

from posthocdir import DirichletDistiller

from ..data import Folder, Task
from .camvid import camvid_task
from .text import goemotions_task, wnut_task

Figures = dict[str, Any]
NEIGHBOURS = 50
TRAINING_PIXELS = 200_000  # that the Mahalanobis distance is fitted on
TEST_STEP = 3  # one test pixel in this many is judged, in each direction


def detection(scores: dict[str, Any], positive: Any) -> Figures:
    """AUROC and average precision, in per cent."""
    metrics = {"auroc": roc_auc_score, "ap": average_precision_score}
    return {name: {key: 100 * metric(positive, x) for key, metric in metrics.items()} for name, x in scores.items()}


@torch.no_grad()
def passes(model: nn.Module, head: nn.Module, batches: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's logits and last features, with the channels last."""
    seen: list[Tensor] = []
    with head.register_forward_hook(lambda _, inputs, output: seen.extend([output, inputs[0]])):
        for batch in batches:
            call(model, batch)
            yield tuple(x.movedim(1, -1) if x.ndim == 4 else x for x in seen)
            seen.clear()


def call(model: nn.Module, batch: Any) -> Any:
    return model(batch) if isinstance(batch, Tensor) else model(batch["input_ids"], batch["attention_mask"])


def mahalanobis(x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    """Lee et al. (2018): the distance to the nearest class mean, under the pooled covariance."""
    x, (classes, index) = x.double(), y.unique(return_inverse=True)
    means = torch.stack([x[y == label].mean(0) for label in classes])
    values, vectors = torch.linalg.eigh((x - means[index]).T.cov())
    whitener = vectors * (values + 1e-6 * values.mean()).rsqrt()
    return lambda features: torch.cdist(features.double() @ whitener, means @ whitener).amin(1)


def simple_scores(logits: Tensor, distances: Tensor) -> dict[str, Tensor]:
    entropy = torch.special.entr(logits.double().softmax(1)).sum(1)
    return {"Max logit": -logits.amax(1), "Entropy": entropy, "Mahalanobis": distances}


def cost(uq: DirichletDistiller, model: nn.Module, batch: Any, repeats: int) -> float:
    """A prediction's processor time over a forward pass's: the median of pairs, taken in turn."""

    def seconds(run: Callable[[], Any]) -> float:
        start = time.process_time()
        run()
        return time.process_time() - start

    with torch.inference_mode():
        runs = (lambda: uq.predict_uncertainty(batch), lambda: call(model, batch))
        return float(np.median([np.divide(*map(seconds, runs)) for _ in range(repeats + 1)][1:]))


def fitted(task: Task, kind: str) -> DirichletDistiller:
    return DirichletDistiller(task=kind, random_state=0, verbose=False).fit(
        task.model, task.train, validation=task.validation
    )


def _classified(logits: Tensor, y: Tensor, label: np.ndarray, probs: np.ndarray) -> Figures:
    nll = {"model": float(F.cross_entropy(logits, y)), "default": float(F.nll_loss(torch.tensor(probs).log(), y))}
    agreement = float((logits.argmax(1).numpy() == label).mean())
    return {"accuracy": float((logits.argmax(1) == y).float().mean()), "same_label": agreement, "nll": nll}


def pixels(folder: Folder, split: str) -> Figures:
    task, unseen = camvid_task(folder, split)
    uq, model, (x, y) = fitted(task, "pixels"), task.model, task.test
    step = int(np.sqrt(task.train[1].numel() / TRAINING_PIXELS))
    features = torch.cat([f[:, ::step, ::step].clone() for _, f in passes(model, model.head, task.train[0].split(8))])
    known = (labels := task.train[1][:, ::step, ::step]) >= 0
    distance, result = mahalanobis(features[known], labels[known]), uq.predict_uncertainty(x)
    some = np.s_[:, 1::TEST_STEP, 1::TEST_STEP]
    parts = ([part[some].clone() for part in pair] for pair in passes(model, model.head, x.split(8)))
    (logits, features), y, unseen = map(torch.cat, zip(*parts, strict=True)), y[some], unseen[some]
    judged = (known := y.numpy() >= 0) | unseen
    scores = simple_scores(logits[judged], distance(features[judged]))
    scores |= {"Default": result.position_score[some][judged], "Its epistemic": result.epistemic[some][judged]}
    return {
        "unseen": detection(scores, unseen[judged]),
        **_classified(logits[known], y[known], result.label[some][known], result.probs[some][known]),
        "flagged": {"rows": result.is_ood.mean(), "positions": result.position_is_ood[some][known].mean()},
        "cost": {f"{rows} rows": cost(uq, model, x[:rows], 15) for rows in (1, 8)},
    }


def tokens(folder: Folder) -> Figures:
    task, unseen = wnut_task(folder)
    uq, model = fitted(task, "tokens"), task.model

    def flat(parts: Any) -> Tensor:
        return torch.cat([torch.as_tensor(part).flatten(0, 1) for part in parts])

    features = flat(features for _, features in passes(model, model.classifier, task.train))
    known = (labels := flat(batch["labels"] for batch in task.train)) >= 0
    distance, seen = mahalanobis(features[known], labels[known]), []
    with uq.predictor_.network.head.register_forward_hook(lambda _, inputs, output: seen.append((output, inputs[0]))):
        results = [*map(uq.predict_uncertainty, task.test)]  # one pass of BERT serves every score
    logits, features = map(flat, zip(*seen, strict=True))
    ours = {
        name: flat(getattr(result, name) for result in results).numpy()
        for name in ("position_score", "position_is_ood", "epistemic", "risk", "label", "probs")
    }
    y, unseen = flat(batch["labels"] for batch in task.test), flat(unseen).numpy()
    judged = (known := y.numpy() >= 0) | unseen
    scores = simple_scores(logits, distance(features))
    scores |= {"Default": ours["position_score"], "Its epistemic": ours["epistemic"]}
    for_errors = scores | {"Default": ours["risk"], "Its score": ours["position_score"]}
    flags = np.concatenate([result.is_ood for result in results])  # the rows are in order of length
    return {
        "unseen": detection({name: x[judged] for name, x in scores.items()}, unseen[judged]),
        "errors": detection({name: x[known] for name, x in for_errors.items()}, (logits.argmax(1) != y)[known]),
        **_classified(logits[known], y[known], ours["label"][known], ours["probs"][known]),
        "flagged": {"rows": flags.mean(), "positions": ours["position_is_ood"][known].mean()},
        "flagged_by_length": [part.mean() for part in np.array_split(flags, 3)],
        "cost": {
            f"{rows} rows": cost(uq, model, {key: x[:rows] for key, x in task.test[len(task.test) // 2].items()}, 5)
            for rows in (1, 16)
        },
    }


def labels(folder: Folder) -> Figures:
    task = goemotions_task(folder)
    uq, model, rows = fitted(task, "multilabel"), task.model, [*task.test, *task.ood["CLINC150"]]
    bank = F.normalize(torch.cat([features for _, features in passes(model, model.classifier, task.train)]))
    logits, features = map(torch.cat, zip(*passes(model, model.classifier, rows), strict=True))
    result = uq.predict_uncertainty(rows)
    y = torch.cat([batch["labels"] for batch in task.test]).float()
    scores = {
        "Max logit": -logits.amax(1),
        "JointEnergy": -F.softplus(logits).sum(1),
        "KNN": torch.cdist(F.normalize(features), bank).kthvalue(NEIGHBOURS).values,
        "Default": result.score,
    }
    probs = {"model": logits.sigmoid(), "default": torch.tensor(result.probs)}
    return {
        "unseen": detection(scores, np.arange(len(logits)) >= len(y)),
        "same_label": float(((logits > 0).numpy() == result.label).mean()),
        "nll": {name: float(F.binary_cross_entropy(p[: len(y)], y)) for name, p in probs.items()},
        "flagged": {"rows": result.is_ood[: len(y)].mean()},
    }
