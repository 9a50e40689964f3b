"""Tasks on pretrained backbones from Hugging Face, a few thousand rows each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from .data import Folder, Task, split
from .networks import cached

RESNET = "hf_hub:timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _new_head(folder: Folder, name: str, width: int, labels: Tensor, features: Any) -> nn.Module:
    def fit(head: Any) -> None:
        with torch.no_grad():
            regression = LogisticRegression(max_iter=300).fit(features(), labels)
            head.weight.copy_(torch.tensor(regression.coef_))
            head.bias.copy_(torch.tensor(regression.intercept_))

    return cached(folder.weights(name), lambda: nn.Linear(width, int(labels.max()) + 1), fit, 0)


def resnet_task(folder: Folder) -> Task:
    """ResNet-18 at 96 pixels, with a new linear head for CIFAR-10."""
    import timm

    def images(name: str, rows: int) -> tuple[Tensor, Tensor]:
        x, y = folder.images(name, rows)
        mean, scale = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        return (nn.functional.interpolate(x, size=96, mode="bilinear") - mean) / scale, y

    model = timm.create_model(RESNET, pretrained=True, num_classes=0).eval()
    train, validation = split(images("cifar10-train", 3000), 2500)
    model.fc = _new_head(folder, "resnet18-head", 512, train[1], lambda: torch.cat([*map(model, train[0].split(64))]))
    ood = {"CIFAR-100": images("cifar100-test", 1000)[0], "SVHN": images("svhn-test", 1000)[0]}
    return Task(model, train, validation, images("cifar10-test", 1000), ood)


def text_batches(tokenizer: Any, texts: Sequence[str], labels: Any = None) -> list[dict[str, Tensor]]:
    """Batches of similar length, so that little is spent on padding."""
    texts = list(texts)
    order = np.argsort([len(ids) for ids in tokenizer(texts)["input_ids"]], kind="stable")
    batches = []
    for rows in np.array_split(order, -(-len(texts) // 64)):
        batch = dict(tokenizer([texts[i] for i in rows], padding=True, return_tensors="pt"))
        batch.pop("token_type_ids", None)
        batches.append(batch if labels is None else {**batch, "labels": torch.tensor(np.asarray(labels)[rows])})
    return batches


class MeanPooled(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, nn.Identity()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask / attention_mask.sum(1, keepdim=True)
        return self.classifier((states * weights[..., None]).sum(1))


def minilm_task(folder: Folder) -> Task:
    """MiniLM with a new linear head for CLINC150's intents."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model: Any = MeanPooled(AutoModel.from_pretrained(MINILM, add_pooling_layer=False)).eval()
    intents = np.unique(folder.table("clinc150-train").iloc[:, 1])

    def rows(part: str, count: int) -> list[dict[str, Tensor]]:
        table = folder.table(f"clinc150-{part}").sample(count, random_state=0)
        labels = None if part == "oos-test" else np.searchsorted(intents, table.iloc[:, 1])
        return text_batches(tokenizer, table.iloc[:, 0], labels)

    def features() -> Tensor:
        return torch.cat([model(batch["input_ids"], batch["attention_mask"]) for batch in train])

    train = rows("train", 4500)
    model.classifier = _new_head(folder, "minilm-head", 384, torch.cat([b["labels"] for b in train]), features)
    return Task(model, train, rows("val", 1000), rows("test", 1500), {"out of scope": rows("oos-test", 1000)})


def distilbert_task(folder: Folder) -> Task:
    """The SST-2 checkpoint as it is, validated on half of SST-2's development set."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()

    def rows(table: Any) -> list[dict[str, Tensor]]:
        return text_batches(tokenizer, table.iloc[:, 0], (table.iloc[:, 1] == "positive").astype(int))

    train, dev = folder.table("sst2-train").sample(1500, random_state=0), folder.table("sst2-dev")
    queries = folder.table("clinc150-test").sample(frac=1, random_state=0).iloc[:, 0].tolist()
    # Length alone separates reviews from queries, so also join queries until each is as long as one review
    supply, matched = iter(queries), []
    for ids in tokenizer(dev.iloc[1::2, 0].tolist())["input_ids"]:
        tokens: list[int] = []
        while len(tokens) < len(ids) - 2:
            tokens += tokenizer(next(supply), add_special_tokens=False)["input_ids"]
        matched.append(tokenizer.decode(tokens[: len(ids) - 2]))
    ood = {"CLINC": text_batches(tokenizer, queries[:500]), "CLINC, same lengths": text_batches(tokenizer, matched)}
    return Task(model, rows(train), rows(dev.iloc[::2]), rows(dev.iloc[1::2]), ood)


PRETRAINED = {"MiniLM": minilm_task, "DistilBERT": distilbert_task, "ResNet-18": resnet_task}
