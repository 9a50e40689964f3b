"""What a downloaded model brings besides its weights: its preprocessing, its class names and its task."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..data.items import Unpadded
from .copies import is_pipeline, unwrap
from .label_words import LabelWords

TEXT_PIPELINES = {"TextClassificationPipeline": None, "TokenClassificationPipeline": "tokens"}  # and their tasks
PIPELINES = TEXT_PIPELINES | {"ImageClassificationPipeline": None, "AudioClassificationPipeline": None}


def brought_by(model: Any) -> dict[str, Any]:
    """The estimator's settings that a pipeline or `LabelWords` has its own values for."""
    if isinstance(model, LabelWords):
        return {"preprocess": model.prompts, "classes": model.classes}
    if not is_pipeline(model):
        return {}
    kind = next((cls.__name__ for cls in type(model).__mro__ if cls.__name__ in PIPELINES), None)
    if kind is None:
        raise TypeError(
            f"A {type(model).__name__} cannot be wrapped. Pass a pipeline for text, token, image or audio "
            "classification or, for a language model, LabelWords(model, tokenizer, template, labels)."
        )
    several = model.model.config.problem_type == "multi_label_classification"
    names = configured_names(model)
    return {
        "preprocess": Tokenise(model) if kind in TEXT_PIPELINES else PipelineSteps(model),
        "classes": names if len(names) > 1 else None,  # one output stands for two classes
        "task": "multilabel" if several else PIPELINES[kind],
    }


def configured_names(model: Any) -> list[str]:
    """Of the outputs, by a Hugging Face configuration. Empty without one."""
    names = getattr(getattr(unwrap(model), "config", None), "id2label", None)
    return [str(names[key]) for key in sorted(names)] if isinstance(names, Mapping) else []


class Tokenise:
    """A text pipeline's tokenizer, for strings, pairs of them, or lists of words."""

    def __init__(self, pipeline: Any) -> None:
        own = pipeline._preprocess_params
        self.tokenizer, self.tags = pipeline.tokenizer, "Token" in type(pipeline).__name__
        self.options = {"truncation": True} | {key: own[key] for key in ("truncation", "max_length") if key in own}

    def __call__(self, texts: list[Any]) -> Any:
        options = self.options | {
            "return_tensors": "pt",
            "is_split_into_words": self.tags and isinstance(texts[0], list),
        }
        texts = [(text["text"], text["text_pair"]) if isinstance(text, Mapping) else text for text in texts]
        if self.tokenizer.pad_token is None:
            return Unpadded(self.tokenizer([text], **options) for text in texts)
        return self.tokenizer(texts, padding=True, **options)


class PipelineSteps:
    """An image or audio pipeline's own preprocessing, an item at a time. It keeps none of the model's weights."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = copy.copy(pipeline)
        self.pipeline.model = SimpleNamespace(config=pipeline.model.config, dtype=pipeline.model.dtype)

    def __call__(self, items: list[Any]) -> Unpadded:
        def inputs(item: Any) -> dict[str, Tensor]:
            item = dict(item) if isinstance(item, Mapping) else item  # the audio pipeline empties a dict
            item = item.__fspath__() if hasattr(item, "__fspath__") else item
            found = self.pipeline.preprocess(item, **self.pipeline._preprocess_params)
            return {key: x for key, x in found.items() if isinstance(x, Tensor)}

        return Unpadded(map(inputs, items))
