"""Wrap a DistilBERT sentiment model, and flag text that is not a review. Needs transformers, and downloads 270 MB.

The sentences were written by a language model, and need no labels. Use real reviews in their place: new ones that
differ from these few patterns are flagged too.

python examples/pretrained_text.py
"""

import random
from itertools import product

from transformers import pipeline

from posthocdir import DirichletDistiller

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = ["the film", "the acting", "this story", "her script", "the ending", "the whole show", "his direction"]
VERBS = ["is", "feels", "turns out to be", "was, in the end,"]
VERDICTS = ["wonderful", "a joy to watch", "quite moving", "clever and warm", "great fun", "beautifully made"]
VERDICTS += ["very dull", "a mess", "far too slow", "awful", "tired and lifeless", "a waste of time"]
OTHERS = [
    "set an alarm for six in the morning",
    "water boils at a lower temperature on a mountain",
    "der Zug nach Hamburg hat zehn Minuten Verspätung",
    "SELECT name FROM users WHERE id = 7",
    "please add milk and eggs to my list",
]

reviews = [" ".join(words) for words in product(SUBJECTS, VERBS, VERDICTS)]
random.Random(0).shuffle(reviews)
pool, test = reviews[:240], reviews[240:]
uq = DirichletDistiller(random_state=0).fit(pipeline("text-classification", NAME), validation=pool)
print(uq.model_info_)
print(f"Flagged among {len(test)} other reviews: {uq.predict_uncertainty(test).is_ood.mean():.0%}")
print(uq.score_ood(test, OTHERS))

texts = test[:4] + OTHERS
result, causes = uq.predict_uncertainty(texts), uq.explain(texts).main_cause
print(f"\n{'text':52}{'label':10}{'epistemic':11}flagged for")
for text, label, epistemic, flagged, cause in zip(
    texts, result.label, result.epistemic, result.is_ood, causes, strict=True
):
    print(f"{text:52}{label:10}{epistemic:<11.1e}{cause if flagged else '-'}")
