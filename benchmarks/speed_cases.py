"""The networks that the speed benchmark times, and the contenders that it times on them."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from posthocdir import DirichletDistiller, MCDropout

from .networks import perceptron, residual_cnn

Predict = Callable[[Tensor], Any]
JACOBIAN_VALUES = 2**28  # laplace-torch is not asked for more than this at once


class Backbone(nn.Module):
    """An encoder and a linear head, which is how the peers want a model."""

    def __init__(self, encoder: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.fc = encoder, nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.encoder(x))


class FirstToken(nn.Module):
    def __init__(self) -> None:
        from transformers import DistilBertConfig, DistilBertModel

        super().__init__()
        self.bert = DistilBertModel(DistilBertConfig())

    def forward(self, ids: Tensor) -> Tensor:
        return self.bert(ids).last_hidden_state[:, 0]


def _resnet() -> nn.Module:
    from torchvision.models import resnet18

    model = resnet18()
    model.fc = nn.Identity()
    return model


@dataclass(frozen=True)
class Case:
    encoder: Callable[[], nn.Module]
    width: int
    inputs: Callable[[int], Tensor]
    rows: int  # to fit on
    classes: tuple[int, ...]
    heavy: bool = False  # then methods of several passes are timed at batch 1 only


CASES = {
    "Small CNN": Case(
        lambda: residual_cnn(3, 1, 48)[:-1], 192, lambda n: torch.rand(n, 3, 32, 32), 4000, (10, 100, 1000)
    ),
    "MLP": Case(lambda: perceptron(64, 1, 256)[:-1], 256, lambda n: torch.randn(n, 64), 10_000, (10, 100, 1000)),
    "ResNet-18": Case(_resnet, 512, lambda n: torch.rand(n, 3, 160, 160), 128, (1000,), heavy=True),
    "DistilBERT": Case(FirstToken, 768, lambda n: torch.randint(30_000, (n, 24)), 128, (10,), heavy=True),
}


@dataclass
class Setting:
    model: Backbone
    x: Tensor
    y: Tensor
    fitted: DirichletDistiller | None = None

    @property
    def data(self) -> tuple[Tensor, Tensor]:
        return self.x, self.y


def ours(setting: Setting) -> Predict:
    setting.fitted = DirichletDistiller(random_state=0).fit(setting.model, setting.data)
    return setting.fitted.predict_uncertainty


def refined(setting: Setting) -> Predict:
    estimator = DirichletDistiller(random_state=0, flow=True).fit(setting.model, setting.data)
    if not estimator.flow_gain_:
        raise NotImplementedError("the flow stayed the identity")
    return estimator.predict_uncertainty


def compiled(setting: Setting) -> Predict:
    return torch.compile(setting.fitted.to_module())


def onnx_runtime(setting: Setting) -> Predict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        setting.fitted.export_onnx(Path(folder) / "model.onnx", setting.x[:2])
        session = onnxruntime.InferenceSession(Path(folder) / "model.onnx", options)
    return lambda x: session.run(None, {"input": x.numpy(force=True)})


def ensemble(setting: Setting) -> Predict:
    members = [copy.deepcopy(setting.model) for _ in range(5)]
    return lambda x: torch.stack([member(x) for member in members]).softmax(2).mean(0)


def dropout(setting: Setting) -> Predict:
    return MCDropout(rate=0.1, random_state=0).fit(setting.model, setting.x[:4]).predict_uncertainty


def laplace_torch(setting: Setting) -> Predict:
    from laplace import Laplace

    classes, width = setting.model.fc.weight.shape
    if classes**2 * width > JACOBIAN_VALUES:
        raise NotImplementedError("its Jacobians pass 1 GiB")
    posterior = Laplace(copy.deepcopy(setting.model), "classification", "last_layer", "kron", last_layer_name="fc")
    posterior.fit(DataLoader(TensorDataset(*setting.data), 128))
    posterior.optimize_prior_precision(pred_type="glm", method="marglik")

    def predict(x: Tensor) -> Tensor:
        if len(x) * classes**2 * width > JACOBIAN_VALUES:
            raise NotImplementedError("its Jacobians pass 1 GiB")
        return posterior(x)

    return predict


def pytorch_ood(name: str, setting: Setting) -> Predict:
    from pytorch_ood import detector

    head = setting.model.fc
    vim = {"d": head.in_features // 2, "w": head.weight.detach(), "b": head.bias.detach()}
    fitted = getattr(detector, name)(setting.model.encoder, **(vim if name == "ViM" else {}))
    with torch.no_grad():
        features = torch.cat([setting.model.encoder(x) for x in setting.x.split(256)])
    fitted.fit_features(features, setting.y.unique(return_inverse=True)[1])  # it wants every class present
    return fitted.predict


CONTENDERS: dict[str, Callable[[Setting], Predict]] = {
    "posthocdir": ours,
    "with a flow": refined,
    "torch.compile": compiled,
    "ONNX Runtime": onnx_runtime,
    "Ensemble of 5": ensemble,
    "MC dropout": dropout,
    "laplace-torch": laplace_torch,
    **{name: partial(pytorch_ood, name) for name in ("KNN", "ViM", "Mahalanobis")},
}
VARIANTS = ("with a flow", "torch.compile", "ONNX Runtime")  # timed on the small networks with ten classes
SEVERAL_PASSES = ("Ensemble of 5", "MC dropout")
