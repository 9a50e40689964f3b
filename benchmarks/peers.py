"""laplace-torch and pytorch-ood behind the two calls that the benchmarks make. Both take a `last_layer_task`."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from .data import Labelled

PROBIT_CLASSES = 10  # past this, laplace-torch's dense Jacobians take too long, and its sampled predictive stands in
SAMPLES = 100  # laplace-torch's default


class Answer(NamedTuple):
    label: np.ndarray
    probs: np.ndarray
    total: np.ndarray
    score: np.ndarray


def _entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs.double()).sum(-1)


def _answer(probs: Tensor, score: Tensor) -> Answer:
    return Answer(*(values.numpy(force=True) for values in (probs.argmax(1), probs, _entropy(probs), score)))


def _inputs(data: Tensor | Labelled) -> Tensor:
    return data[0] if isinstance(data, tuple) else data


@dataclass
class LaplaceTorch:
    """A last-layer Kronecker posterior whose prior maximises the marginal likelihood.

    `score` is "entropy", of its default probit predictive, or "information", the mutual information of its samples.
    """

    score: str

    def fit(self, model: nn.Sequential, data: Labelled, validation: Any = None) -> "LaplaceTorch":
        from laplace import Laplace

        network = nn.Sequential(nn.Identity(), copy.deepcopy(model[0]).requires_grad_())  # it refuses a lone module
        self.posterior = Laplace(network, "classification", "last_layer", "kron")
        self.posterior.fit(DataLoader(TensorDataset(*data), 128))
        self.posterior.optimize_prior_precision(pred_type="glm", method="marglik")
        self.closed_form = self.score == "entropy" and model[0].out_features <= PROBIT_CLASSES
        return self

    def predict_uncertainty(self, data: Tensor | Labelled) -> Answer:
        x = _inputs(data)
        if self.closed_form:
            probs = torch.cat([self.posterior(part).detach() for part in x.split(128)])
            return _answer(probs, _entropy(probs))
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)  # every set meets the same weights
            samples = self.posterior.predictive_samples(x, pred_type="nn", n_samples=SAMPLES)
        probs = samples.mean(0)
        expected = sum(map(_entropy, samples)) / len(samples) if self.score == "information" else 0
        return _answer(probs, _entropy(probs) - expected)


@dataclass
class PytorchOod:
    """The detector of that name with its defaults. ViM has no default subspace, and keeps half the features."""

    name: str

    def fit(self, model: nn.Sequential, data: Labelled, validation: Any = None) -> "PytorchOod":
        from pytorch_ood import detector

        self.head = head = model[0]
        vim = {"d": head.in_features // 2, "w": head.weight.detach(), "b": head.bias.detach()}
        self.detector = getattr(detector, self.name)(None, **(vim if self.name == "ViM" else {}))
        if hasattr(self.detector, "fit_features"):
            self.detector.fit_features(*data)
        return self

    @torch.no_grad()
    def predict_uncertainty(self, data: Tensor | Labelled) -> Answer:
        x = _inputs(data)
        logits = self.head(x)
        if hasattr(self.detector, "predict_features"):
            return _answer(logits.softmax(1), self.detector.predict_features(x))
        return _answer(logits.softmax(1), self.detector.predict_logits(logits))
