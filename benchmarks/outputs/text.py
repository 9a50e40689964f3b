"""BERT's entity tagger on WNUT-17, and a head on MiniLM for GoEmotions."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data import Folder, Task
from ..networks import cached
from ..pretrained_tasks import MINILM, MeanPooled, text_batches

TAGGER = "dslim/bert-base-NER"
KNOWN_TYPES = {"person": "PER", "location": "LOC", "corporation": "ORG"}
SENTENCES = 32  # in a batch


def _tagged(tokenizer: Any, table: pd.DataFrame, ids: dict[str, int]) -> tuple[list[dict[str, Tensor]], list[Tensor]]:
    """Batches with a label on each word's first piece, and which of those words are of a type that has no label."""
    words, tags = ([text.split(" ") for text in table[column]] for column in ("tokens", "tags"))
    order = np.argsort([len(row) for row in tokenizer(words, is_split_into_words=True)["input_ids"]], kind="stable")
    codes = {f"{p}-{kind}": ids[f"{p}-{name}"] for p in "BI" for kind, name in KNOWN_TYPES.items()} | {"O": ids["O"]}
    batches, unseen = [], []
    for rows in np.array_split(order, -(-len(order) // SENTENCES)):
        batch = tokenizer([words[i] for i in rows], is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], -100)
        for position, row in enumerate(rows):
            for word in set(batch.word_ids(position)) - {None}:
                labels[position, batch.word_to_tokens(position, word).start] = codes.get(tags[row][word], -1)
        unseen.append(labels == -1)
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        batches.append(inputs | {"labels": labels.masked_fill(unseen[-1], -100)})
    return batches, unseen


def wnut_task(folder: Folder) -> tuple[Task, list[Tensor]]:
    """The task, and for each test batch the words that are products, groups or creative works."""
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TAGGER)
    model = AutoModelForTokenClassification.from_pretrained(TAGGER)
    parts = []
    for part, rows in {"train": 1000, "dev": 600, "test": 1287}.items():
        table = pd.read_csv(folder.path / f"wnut17-{part}.csv", keep_default_na=False).sample(rows, random_state=0)
        parts.append(_tagged(tokenizer, table, model.config.label2id))
    return Task(model.eval(), *(batches for batches, _ in parts), {}), parts[-1][1]


def goemotions_task(folder: Folder) -> Task:
    """The encoder is frozen, and its linear head is trained on the rows that `fit` gets."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model: Any = MeanPooled(AutoModel.from_pretrained(MINILM, add_pooling_layer=False)).eval()
    names = folder.table("goemotions-train")["labels"].str.get_dummies(" ").columns

    def rows(part: str, count: int) -> list[dict[str, Tensor]]:
        table = folder.table(f"goemotions-{part}").sample(count, random_state=0)
        labels = table["labels"].str.get_dummies(" ").reindex(columns=names, fill_value=0)
        return text_batches(tokenizer, table["text"], labels)

    def fit(head: nn.Module) -> None:
        with torch.no_grad():
            x = torch.cat([model(batch["input_ids"], batch["attention_mask"]) for batch in train])
        y = torch.cat([b["labels"] for b in train]).float()
        optimiser = torch.optim.AdamW(head.parameters(), 1e-2)
        for _ in range(300):
            F.binary_cross_entropy_with_logits(head(x), y).backward()
            optimiser.step()
            optimiser.zero_grad()

    train = rows("train", 6000)
    model.classifier = cached(folder.weights("goemotions-head"), lambda: nn.Linear(384, len(names)), fit, 0)
    queries = text_batches(tokenizer, folder.table("clinc150-test").sample(1500, random_state=0)["text"])
    return Task(model, train, rows("dev", 1500), rows("test", 1500), {"CLINC150": queries}, about={"classes": [*names]})
