"""Downloaded ImageNet models, which come without their training set: a fit gets two or three rows of each class."""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn

from .data import Folder, Labelled, Task, split

ROWS = 1000  # that validate, and that test
OTHER_PHOTOS = {"Objects": "caltech-objects", "Textures": "dtd-textures", "Plants": "plants"}
RESNETS = {"ImageNet ResNet-18": "resnet18.a1_in1k", "ImageNet ResNet-50": "resnet50.a1_in1k"}
VIT = "google/vit-base-patch16-224"
IMAGENET = [*RESNETS, "ImageNet ViT-B/16"]


def _model(name: str) -> tuple[nn.Module, tuple, tuple]:
    """With the mean and the spread of its inputs."""
    if name in RESNETS:
        import timm

        model = timm.create_model(RESNETS[name], pretrained=True)
        return model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(VIT), (0.5,) * 3, (0.5,) * 3


def imagenet_task(name: str, folder: Folder) -> Task:
    model, *standard = _model(name)
    mean, spread = torch.tensor(standard)[..., None, None]

    def photos(file: str) -> Labelled:
        with np.load(folder.path / f"{file}.npz") as arrays:
            files = np.split(arrays["jpeg"], arrays["offsets"][1:-1])
            y = torch.tensor(arrays["y"]).long()
        x = torch.tensor(np.stack([Image.open(io.BytesIO(jpeg.tobytes())) for jpeg in files]))
        return x.permute(0, 3, 1, 2).contiguous().div(255).sub_(mean).div_(spread), y

    validation, test, rest = split(photos("imagenet-val"), ROWS, ROWS)
    train = tuple(map(torch.cat, zip(photos("imagenet-train"), rest, strict=True)))
    return Task(model.eval(), train, validation, test, {other: photos(file)[0] for other, file in OTHER_PHOTOS.items()})
