"""Language models as classifiers, each fitted on one pool of rows and asked to flag text that is out of scope."""

from typing import Any

import torch

from posthocdir import LabelWords

from .data import Folder, Task

MODELS = {"flan-t5-small": "google/flan-t5-small", "DistilGPT-2": "distilbert/distilgpt2"}
INTENTS = {  # of CLINC150, and their words, most of which have several tokens
    "weather": "weather forecast",
    "book_flight": "flight booking",
    "recipe": "cooking recipe",
    "play_music": "music playback",
    "balance": "bank balance",
    "alarm": "alarm clock",
}
QUESTION = f"Topics: {', '.join(INTENTS.values())}.\nRequest: {{}}\nThe topic of this request is:"
LABEL_WORDS = [f"{model}, {topic}" for model in MODELS for topic in ("intents", "reviews")]
POOL = 240


def _intents(folder: Folder) -> tuple[Any, str, dict[int, str], Any]:
    table = folder.table("clinc150-train").sample(frac=1, random_state=0)
    table = table[table["label"].isin(INTENTS)].assign(label=lambda rows: rows["label"].map([*INTENTS].index))
    return table, QUESTION, dict(enumerate(INTENTS.values())), folder.table("clinc150-oos-test")


def _reviews(folder: Folder) -> tuple[Any, str, dict[int, str], Any]:
    table = folder.table("sst2-dev").sample(600, random_state=0).assign(label=lambda rows: rows["label"] == "positive")
    template = "Review: {}\nIn short, the film is:"
    return table, template, {0: "really terrible", 1: "truly great"}, folder.table("clinc150-test")


def label_words_task(name: str, folder: Folder) -> Task:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    model, topic = name.split(", ")
    table, template, words, others = (_intents if topic == "intents" else _reviews)(folder)
    network = (AutoModelForSeq2SeqLM if "t5" in model else AutoModelForCausalLM).from_pretrained(MODELS[model])
    classifier = LabelWords(network.eval(), AutoTokenizer.from_pretrained(MODELS[model]), template, words)
    pool, test = (
        (part["text"].tolist(), torch.tensor([*map(int, part["label"])])) for part in (table[:POOL], table[POOL:])
    )
    return Task(classifier, None, pool, test, {"out of scope": others.sample(300, random_state=0)["text"].tolist()})
