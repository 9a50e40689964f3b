"""A small language model classifies reviews, and hands those that it doubts to a larger one.

It needs transformers and the extra "report", downloads 1.3 GB, and takes about six minutes on one core. The reviews
are sst2-dev.csv, as docs/results/data.md describes, with the labels of R. Socher et al.

python examples/cascade.py DATA_FOLDER
"""

import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from posthocdir import DirichletDistiller, LabelWords
from posthocdir.methods import Softmax

if len(sys.argv) < 2:
    sys.exit(__doc__)
reviews = pd.read_csv(Path(sys.argv[1]) / "sst2-dev.csv").sample(frac=1, random_state=0)
pool, held, test = reviews[:200], reviews[200:300], reviews[300:800]


def classifier(name: str) -> LabelWords:
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    words = {"negative": "negative", "positive": "positive"}
    return LabelWords(model, tokenizer, "Review: {} Is this review positive or negative?", words)


small = DirichletDistiller(calibration="vector", random_state=0).fit(
    classifier("google/flan-t5-small"), validation=pool
)
small.calibrate_abstention(held, coverage=0.75)
large = Softmax().fit(classifier("google/flan-t5-base"), validation=pool[:20])

# The larger model answers every row here, for the whole curve. In service it gets only those with `abstains`
start = time.process_time()
first = small.predict_uncertainty(test)
middle = time.process_time()
second = large.predict(test)
dearer = (time.process_time() - middle) / (middle - start)


def cascade(handed_over: np.ndarray) -> tuple[float, float]:
    """The cost, in passes of the small model, and the accuracy in per cent."""
    return 1 + dearer * handed_over.mean(), 100 * (np.where(handed_over, second, first.label) == test["label"]).mean()


rank = (-first.risk).argsort().argsort()
curve = np.array([cascade(rank < count) for count in range(0, len(rank) + 1, 10)])
points = {"Small model": curve[0], "The rule: a quarter handed over": cascade(first.abstains)}
points["Large model alone"] = dearer, curve[-1, 1]

figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
axis.plot(*curve.T, color="#d55e00", label="Rows handed over by risk")
axis.plot(*curve[[0, -1]].T, "--", color="#7f8c99", label="Rows handed over at random")
for (name, (cost, accuracy)), marker in zip(points.items(), "sDo", strict=True):
    axis.plot(cost, accuracy, marker, color="black", label=name)
    print(f"{name}: {accuracy:.1f}% right, at {cost:.1f} times the small model's cost")
axis.set(xlabel="Cost, in passes of flan-t5-small", ylabel="Accuracy (%)")
axis.legend(loc="lower right")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/cascade.png", dpi=110)
