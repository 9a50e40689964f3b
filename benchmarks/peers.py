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
    risk: np.ndarray


def _entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs.double()).sum(-1)


def _answer(probs: Tensor, score: Tensor) -> Answer:
    fields = probs.argmax(1), probs, _entropy(probs), score, probs.sort(1).values[:, :-1].sum(1)
    return Answer(*(values.numpy(force=True) for values in fields))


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
    """The detector of that name, with its defaults except where its authors advise otherwise.

    Neighbours are as many as a hundredth of a class's rows, the ratio of Sun et al. on CIFAR-10. ViM has no default
    subspace, and keeps half the features. SCALE takes its authors' percentile.
    """

    name: str

    def fit(self, model: nn.Sequential, data: Labelled, validation: Any = None) -> "PytorchOod":
        from pytorch_ood import detector

        self.head = head = model[0]
        k = max(len(data[1]) // head.out_features // 100, 1)
        settings = {
            "KNN": {"k": k},
            "ViM": {"d": head.in_features // 2, "w": head.weight.detach(), "b": head.bias.detach()},
            "SCALE": {"head": nn.Sequential(nn.Flatten(), head), "percentile": 0.85},
            "NCI": {"head": head},
            "NNGuide": {"head": head, "k": k},
        }
        self.detector = getattr(detector, self.name)(None, **settings.get(self.name, {}))
        if hasattr(self.detector, "fit_features"):
            self.detector.fit_features(data[0], data[1].unique(return_inverse=True)[1])  # it wants every class present
        return self

    @torch.no_grad()
    def predict_uncertainty(self, data: Tensor | Labelled) -> Answer:
        x = _inputs(data)
        logits = self.head(x)
        if self.name == "SCALE":
            return _answer(logits.softmax(1), self.detector.predict_feature_maps(x[:, :, None, None]))
        if hasattr(self.detector, "predict_features"):
            return _answer(logits.softmax(1), self.detector.predict_features(x))
        return _answer(logits.softmax(1), self.detector.predict_logits(logits))
