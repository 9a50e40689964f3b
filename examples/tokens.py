"""Wrap BERT's entity tagger, and list its entities with their risks.

It needs transformers and pandas, and downloads 430 MB.

The sentences were written by a language model, and need no labels. Use real text in their place: new sentences that
differ from these few patterns are flagged too.

python examples/tokens.py
"""

from itertools import product

from transformers import pipeline

from posthocdir import DirichletDistiller

NAME = "dslim/bert-base-NER"
PEOPLE = ["Anna Meyer", "John Smith", "Maria Lopez", "Peter Brown", "Susan Clark", "David Miller"]
VERBS = ["flew to", "works in", "has left", "spoke in", "moved to"]
PLACES = ["Paris", "Berlin", "Canada", "Tokyo", "Spain"]
NEW = ["Anna Meyer works in Spain", "John Smith plays Minecraft", "Maria Lopez has left the Hogwarts Express"]

texts = [" ".join(words) for words in product(PEOPLE, VERBS, PLACES)]
uq = DirichletDistiller(random_state=0).fit(pipeline("token-classification", NAME), validation=texts)

spans = uq.predict_spans(NEW)
print(spans.assign(text=[NEW[span.row][span.start : span.end] for span in spans.itertuples()]))
print("Flagged sentences:", uq.predict_uncertainty(NEW).is_ood)
