"""An intent router on CLINC150, from raw strings to a service that is monitored and updated.

It needs transformers and the extras "report" and "onnx", downloads 90 MB, and takes about six minutes on one core.
The folder holds clinc150-{train,val,test,oos-test}.csv, as docs/results/data.md describes. The queries and their labels
are those of S. Larson et al. (CC BY 3.0).

python examples/intent_router.py DATA_FOLDER [ENCODER]
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import posthocdir

if len(sys.argv) < 2:
    sys.exit(__doc__)
folder, encoder = Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "sentence-transformers/all-MiniLM-L6-v2"
(output := Path("output")).mkdir(exist_ok=True)
train, validation, test, strange = (
    pd.read_csv(folder / f"clinc150-{part}.csv").sample(frac=1, random_state=0)
    for part in ("train", "val", "test", "oos-test")
)
intents, tokenizer = sorted(set(train.label)), AutoTokenizer.from_pretrained(encoder)


def tokens(texts) -> dict:
    return dict(tokenizer(list(texts), padding=True, truncation=True, return_token_type_ids=False, return_tensors="pt"))


def loader(table: pd.DataFrame, labelled: bool = True) -> DataLoader:
    """Sorted by length, so that little is spent on padding. Indices into it are rows of `by_length(table)`."""

    def batch(rows: list) -> dict:
        texts, labels = zip(*rows, strict=True)
        return tokens(texts) | ({"labels": torch.tensor([*map(intents.index, labels)])} if labelled else {})

    return DataLoader(by_length(table)[["text", "label"]].to_numpy().tolist(), 64, collate_fn=batch)


def by_length(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("text", key=lambda texts: texts.str.len(), kind="stable")


class Router(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(encoder)
        self.classifier = nn.Linear(self.encoder.config.hidden_size, len(intents))

    def embed(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.embed(input_ids, attention_mask))


# 1. Train a linear layer on the frozen encoder, and wrap the whole model
model = Router().eval().requires_grad_(False)
features = torch.cat([model.embed(**batch) for batch in loader(train, labelled=False)])
regression = LogisticRegression(max_iter=300).fit(features, by_length(train).label)
model.classifier.weight.copy_(torch.tensor(regression.coef_))
model.classifier.bias.copy_(torch.tensor(regression.intercept_))
uq = posthocdir.DirichletDistiller(classes=intents, random_state=0)
uq.fit(model, loader(train), validation=loader(validation))

# 2. Certify one rule, for traffic of which a quarter is out of scope. Then check it on rows that played no part
calibration, live = test[: len(test) // 2], test[len(test) // 2 :]
known_strange, new_strange = strange[: len(strange) // 2], strange[len(strange) // 2 :]


def certify(uq: posthocdir.DirichletDistiller) -> None:
    outliers = loader(known_strange, labelled=False)
    uq.calibrate_abstention(loader(calibration), error_rate=0.05, confidence=0.9, outliers=outliers, outlier_share=0.25)


certify(uq)
report = uq.report(loader(live), {"out of scope": loader(new_strange, labelled=False)}, n_resamples=0)
report.save(output / "router-report.html")
report.check("Abstention rule", min_accuracy=0.9)
figures = report.to_dict()["estimators"]["DirichletDistiller"]
inside, outside = figures["test"]["answered"], figures["ood"]["out of scope"]["answered"]
print(f"It answers {inside:.1%} of queries in scope and {outside:.1%} of the others.")
print(f"In the mix it answers {0.75 * inside + 0.25 * outside:.1%}, ", end="")
print(f"and {figures['ood']['out of scope']['mixed_error']:.1%} of those wrongly.")

# 3. Ship it: one file for Python, and one for any ONNX runtime
uq.save(output / "router.safetensors")
uq.export_onnx(output / "router.onnx", tokens(live.text[:2]))
tokenizer.backend_tokenizer.save(str(output / "router-tokenizer.json"))

# 4. Serve it from several processes that have no torch. Each takes a line of JSON, and gives all its outputs as one
WORKER = """
import json, sys, numpy, onnxruntime, tokenizers
session, tokenizer = onnxruntime.InferenceSession(sys.argv[1]), tokenizers.Tokenizer.from_file(sys.argv[2])
tokenizer.enable_padding()
names = [output.name for output in session.get_outputs()]
for line in sys.stdin:
    texts = tokenizer.encode_batch(json.loads(line))
    inputs = {"input_ids": [text.ids for text in texts], "attention_mask": [text.attention_mask for text in texts]}
    outputs = session.run(names, {name: numpy.array(rows, "int64") for name, rows in inputs.items()})
    print(json.dumps({name: values.tolist() for name, values in zip(names, outputs)}), flush=True)
"""
command = [sys.executable, "-c", WORKER, output / "router.onnx", output / "router-tokenizer.json"]
workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(2)]

# One monitor watches them all. Loaded without its model, it needs only their outputs
uq.monitor(window=len(new_strange)).save(output / "router-monitor.safetensors")
monitor = posthocdir.load(output / "router-monitor.safetensors")


def serve(requests: pd.DataFrame) -> pd.DataFrame:
    """The index of `requests` holds their ids."""
    batches, routes = [requests[start : start + 16] for start in range(0, len(requests), 16)], []
    for start in range(0, len(batches), len(workers)):
        busy = list(zip(workers, batches[start:], strict=False))
        for worker, batch in busy:
            print(json.dumps(batch.text.tolist()), file=worker.stdin, flush=True)
        for worker, batch in busy:
            outputs = json.loads(worker.stdout.readline())
            monitor.observe(outputs, ids=batch.index, times=time.time())
            routes += [
                "a person" if no else intents[i] for i, no in zip(outputs["label"], outputs["abstains"], strict=True)
            ]
    return requests.assign(route=routes)


quiet, later = live[: len(new_strange) * 2], live[len(new_strange) * 2 :][: len(new_strange) * 3 // 2]
serve(quiet)
checked = quiet.sample(frac=0.2, random_state=0)  # the labels of a random fifth come later
print("Usual traffic:", monitor.add_labels(checked.index, checked.label))
turned_up, unseen = new_strange[::2], new_strange[1::2]
traffic = pd.concat([later, turned_up.rename(index="new {}".format)]).sample(frac=1, random_state=0)
for request in serve(traffic).groupby(traffic.label == "oos").head(2).itertuples():
    print(f"  {request.text!r} -> {request.route}")
print(f"From row {len(quiet):,}, a quarter is out of scope:", monitor.status)
monitor.report("Intent router").save(output / "router-monitor.html")
for worker in workers:
    worker.communicate()

# 5. Look at what came. The data's own labels stand in for someone who reads the picks
picks = by_length(traffic).iloc[uq.select(loader(traffic, labelled=False), len(traffic) // 10)]
bad = picks[picks.label == "oos"]
print(f"Of {len(picks)} rows picked for a label, {len(bad)} are out of scope. The nearest known queries to some:")
known = by_length(validation)
near = uq.neighbours(tokens(bad.text[:3]), loader(known), k=1)
for text, index, label in zip(bad.text, near.indices[:, 0], near.labels[:, 0], strict=False):
    print(f"  {text!r} is like {known.text.iloc[index]!r} ({label})")

# 6. Learn from them. That clears the rule, with a warning, so certify it again on other outliers than those
before = uq.score_ood(loader(quiet), loader(unseen, labelled=False)).auroc
certify(uq.update(outliers=loader(bad, labelled=False)))
after = uq.score_ood(loader(quiet), loader(unseen, labelled=False)).auroc
print(f"AUROC on other queries out of scope: {before:.1%} before the update, {after:.1%} after.")
uq.save(output / "router.safetensors")
