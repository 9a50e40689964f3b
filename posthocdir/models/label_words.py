"""A language model as a classifier of strings."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..data.values import tensors_in
from .calling import first_weight
from .layers import SUPPORT_LAYERS


class Prompts:
    """From strings to the token ids of their prompts. Too long a string is cut, so that the template stays whole."""

    def __init__(self, tokenizer: Any, template: str, room: int, causal: bool) -> None:
        self.tokenizer, self.template, self.room, self.causal = tokenizer, template, room, causal

    def ids(self, text: str) -> list[int]:
        ids = self.tokenizer(self.template.replace("{}", text), verbose=False)["input_ids"]
        if (
            self.causal
            and ids[-1] == self.tokenizer.eos_token_id
            and not self.template.endswith(self.tokenizer.eos_token)
        ):
            ids = ids[:-1]  # the answer must follow the prompt
        return (
            ids if len(ids) <= self.room or not text else self.ids(text[: len(text) * self.room // len(ids) * 19 // 20])
        )

    def __call__(self, texts: list[str]) -> dict[str, Tensor]:
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("LabelWords classifies strings. Pass a list of them, or (strings, labels).")
        rows = [torch.tensor(self.ids(text)) for text in texts]
        side = "left" if self.causal else "right"
        return {
            "input_ids": pad_sequence(rows, True, self.tokenizer.pad_token_id or 0, side),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, 0, side),
        }


class LabelWords(nn.Module):
    """A causal or sequence-to-sequence language model from transformers, as a classifier of strings.

    A class's logit is the log-probability that the model answers with one of its words. Each prompt is encoded once.
    The features and the layers are the hidden states at the position that predicts the answer's first token.

    Parameters
    ----------
    model : Module
        It is shared, and not changed.
    tokenizer
    template : str
        The prompt, with one ``{}`` for the string.
    labels : dict
        From each class to its word or phrase, or to a list of them. A word may have several tokens.
    """

    def __init__(
        self, model: nn.Module, tokenizer: Any, template: str, labels: Mapping[Any, str | Sequence[str]]
    ) -> None:
        super().__init__()
        if not isinstance(template, str) or template.count("{}") != 1:
            raise ValueError(f"template={template!r} needs exactly one {{}}, where the string goes.")
        if not isinstance(labels, Mapping) or len(labels) < 2:
            raise ValueError(
                "labels must map two or more classes to their words, as {'good': 'yes', 'bad': 'no'} does."
            )
        if not getattr(model, "can_generate", bool)():
            raise TypeError(
                f"A {type(model).__name__} predicts no words. Load it with AutoModelForCausalLM or "
                "AutoModelForSeq2SeqLM."
            )
        config: Any = model.config
        self.model, self.classes, self.causal = model, list(labels), not config.is_encoder_decoder
        self.training = model.training
        # A causal tokenizer puts a space into the token that follows it, so the answer takes the template's last
        space = " " if self.causal and (template.endswith(" ") or not template[-1].isspace()) else ""
        words = [
            (i, word) for i, own in enumerate(labels.values()) for word in ([own] if isinstance(own, str) else own)
        ]
        tokens = [tokenizer(space + word.strip(), add_special_tokens=False)["input_ids"] for _, word in words]
        _check_words(words, tokens, len(labels))
        longest = min(getattr(config, "max_position_embeddings", None) or 2**20, tokenizer.model_max_length)
        room = longest - self.causal * max(map(len, tokens))
        self.prompts = Prompts(tokenizer, template.rstrip(" ") if self.causal else template, room, self.causal)
        self.lengths, device = [*map(len, tokens)], first_weight(model).device
        self.register_buffer("words", pad_sequence([torch.tensor(ids) for ids in tokens], True, -1).to(device))
        self.register_buffer(
            "owners", (torch.tensor([i for i, _ in words])[:, None] == torch.arange(len(labels))).to(device)
        )
        self.register_buffer("template", torch.tensor(list(template.encode()), device=device))  # for the fingerprint
        self.words: Tensor
        self.owners: Tensor

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
        """Score each class's words.

        Returns
        -------
        dict
            "logits", "features" and "layers".
        """
        first, rest, states = (self._continued if self.causal else self._decoded)(input_ids, attention_mask)
        scores = first.float().log_softmax(1)[:, self.words[:, 0]]
        for word, logits in rest.items():
            tokens = self._tokens(word)[1:].expand(len(scores), -1)[..., None]
            later = logits.float().log_softmax(2).gather(2, tokens).sum((1, 2))
            scores = scores + later[:, None] * (torch.arange(len(self.words), device=later.device) == word)
        logits = scores[:, :, None].masked_fill(~self.owners, -torch.inf).logsumexp(1)
        return {"logits": logits, "features": states[-1], "layers": states[:-1]}

    def _tokens(self, word: int) -> Tensor:
        return self.words[word, : self.lengths[word]]

    def _continued(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, dict[int, Tensor], list[Tensor]]:
        """A causal model's logits for the first token, those for each longer word's others, and its hidden states."""
        order = mask.argsort(dim=1, stable=True)  # padding goes to the left, wherever it was
        ids, mask = ids.gather(1, order), mask.gather(1, order)
        positions = (mask.cumsum(1) - 1).clamp_min(0)
        takes = inspect.signature(self.model.forward).parameters
        longer = [word for word, length in enumerate(self.lengths) if length > 1]

        def run(tokens: Tensor, shown: Tensor, places: Tensor, **options: Any) -> Any:
            options |= {"position_ids": places, "logits_to_keep": 1 if tokens is ids else 0}
            given = {
                key: x for key, x in options.items() if key in takes or key not in ("position_ids", "logits_to_keep")
            }
            return self.model(input_ids=tokens, attention_mask=shown, **given)

        prompt, rest = run(ids, mask, positions, output_hidden_states=True, use_cache=bool(longer)), {}
        for word in longer:
            tokens = self._tokens(word)[:-1].expand(len(ids), -1)
            shown = torch.cat([mask, torch.ones_like(tokens)], 1)
            places = positions[:, -1:] + torch.ones_like(tokens).cumsum(1)
            rest[word] = run(tokens, shown, places, past_key_values=_copied(prompt.past_key_values)).logits
        return prompt.logits[:, -1], rest, _spread([x[:, -1] for x in prompt.hidden_states], prompt.hidden_states, mask)

    def _decoded(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, dict[int, Tensor], list[Tensor]]:
        """The same for a sequence-to-sequence model."""
        model: Any = self.model
        encoded = model.get_encoder()(input_ids=ids, attention_mask=mask, output_hidden_states=True)
        start = ids.new_full((len(ids), 1), model.config.decoder_start_token_id)
        longer = [word for word, length in enumerate(self.lengths) if length > 1]
        run = partial(model, encoder_outputs=encoded, attention_mask=mask)
        answer = run(decoder_input_ids=start, output_hidden_states=True, use_cache=bool(longer))
        rest = {}
        for word in longer:
            tokens = self._tokens(word)[:-1].expand(len(ids), -1)
            rest[word] = run(decoder_input_ids=tokens, past_key_values=_copied(answer.past_key_values)).logits
        states = _spread([x[:, 0] for x in answer.decoder_hidden_states], encoded.hidden_states, mask)
        return answer.logits[:, 0], rest, states


def _spread(answer: list[Tensor], prompt: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
    """The mean over the prompt half way up, and then the states at the answer's position, up to the last."""
    shown = mask[..., None].bool()
    middle = prompt[len(prompt) // 2].where(shown, 0).sum(1) / shown.sum(1).clamp_min(1)
    depths = sorted({-(-(len(answer) - 1) * (i + 1) // SUPPORT_LAYERS) for i in range(SUPPORT_LAYERS)})
    return [middle, *(answer[depth] for depth in depths)]


def _copied(cache: Any) -> Any:
    """A cache that can be added to, and that shares the tensors that it has so far."""
    return copy.deepcopy(cache, {id(x): x for x in tensors_in(cache, depth=6)})


def _check_words(words: list[tuple[int, str]], tokens: list[list[int]], classes: int) -> None:
    if len({owner for owner, _ in words}) < classes or not all(tokens):
        raise ValueError("A class in labels has no word, or an empty one. Give each class at least one.")
    for (owner, word), own in zip(words, tokens, strict=True):
        for (other, longer), theirs in zip(words, tokens, strict=True):
            if owner != other and theirs[: len(own)] == own:
                raise ValueError(
                    f"The word {longer!r} starts with the tokens of {word!r}, so its class could never be the "
                    "likelier. Choose words of which none begins another."
                )
