"""Guesses at the next tokens: from the text so far, or from a smaller model."""

import contextlib
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from ... import transformers_private as private
from ...device.storage import DEVICE, NAME
from .notices import NOTICES, warn_once
from .sampling import IDS, Sampler
from .step import without_last
from .stepping import Stepper

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FIRST_GUESSES = 3
_MOST_GUESSES = 7  # A longer run of right ones is rare, and each costs the check a row.


def positions_of(model: "PreTrainedModel") -> float:
    """The longest text that it is sure to take. No guess may go past the end of a table of positions."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or float("inf")


class Drafter(contextlib.ExitStack):
    most: int  # The guesses that it is ever to make at once.

    def has_guess(self, text: list[int]) -> bool:
        """Tells, at little cost, whether `guess` may be asked. The text only ever grows."""
        raise NotImplementedError

    def guess(self, text: list[int], input_ids: torch.Tensor, count: int) -> list[int]:
        """Returns at most `count` tokens. `input_ids` is the text on the device."""
        raise NotImplementedError

    def learn(self, accepted: int) -> None:
        """Hears how many of its last guesses were right."""


class Lookup(Drafter):
    """It expects what followed the last time that the text ended in the same tokens."""

    def __init__(self, most: int, longest: int) -> None:
        super().__init__()
        self.most, self._sizes = most, range(longest, 0, -1)
        self._followers: dict[tuple[int, ...], int] = {}  # For each n-gram, the place that came after it.
        self._indexed = 0

    def _source(self, text: list[int]) -> int | None:
        for size in self._sizes:
            places = range(max(self._indexed, size), len(text))
            self._followers.update((tuple(text[place - size : place]), place) for place in places)
        self._indexed = len(text)
        return next(filter(None, (self._followers.get(tuple(text[-size:])) for size in self._sizes)), None)

    def has_guess(self, text: list[int]) -> bool:
        return self._source(text) is not None

    def guess(self, text: list[int], input_ids: torch.Tensor, count: int) -> list[int]:
        source = self._source(text)
        assert source
        return (text[source : source + count] * count)[:count]  # A short stretch is expected to repeat.


def _prepared(
    model: object,
    input_ids: object,
    logits_processor: object,
    stopping_criteria: object,
    generation_config: GenerationConfig,
    **model_kwargs: object,
) -> object:
    return generation_config, model_kwargs


class Assistant(Drafter):
    """It takes another model's likeliest tokens: more of them while they are right, and fewer when not."""

    def __init__(
        self, model: "PreTrainedModel", most: int, mask: torch.Tensor | None, max_length: int
    ) -> None:
        super().__init__()
        self.most, self._count, self._positions = most, min(_FIRST_GUESSES, most), positions_of(model)
        self._model, self._mask, self._max_length = model, mask, max_length
        self._stepper: Stepper | None = None
        self._known = 0  # The length of the text at its last guess.

    def has_guess(self, text: list[int]) -> bool:
        return self._count > 0 and len(text) + self.most < self._positions

    def _start(self, input_ids: torch.Tensor) -> tuple[Stepper, torch.Tensor]:
        """Its own `generate` knows which cache and keywords it needs."""
        mask = torch.ones_like(input_ids)
        if self._mask is not None:
            mask[:, : self._mask.shape[1]] = self._mask
        options = {"max_length": self._max_length, "max_new_tokens": None, "do_sample": False, "num_beams": 1}
        model: Any = self._model
        config, kwargs = model.generate(input_ids, attention_mask=mask, custom_generate=_prepared, **options)
        self._stepper = self.enter_context(Stepper(model, config, kwargs))
        self._sampler = Sampler(LogitsProcessorList(), config, DEVICE, partial(warn_once, model))
        return self._stepper, self._stepper.first(input_ids)

    def guess(self, text: list[int], input_ids: torch.Tensor, count: int) -> list[int]:
        if stepper := self._stepper:
            if len(text) - stepper.seen == 2:  # The program for a chunk is tuned for hundreds of tokens.
                stepper.next(without_last(input_ids, 1))
            logits = stepper.next(input_ids)
        else:
            stepper, logits = self._start(input_ids)
        self._known, count = len(text), min(count, self._count)
        stepper.reserve(count)
        input_ids = self._sampler.choose(input_ids, logits)[IDS]
        for _ in range(count - 1):
            input_ids = self._sampler.choose(input_ids, stepper.next(input_ids))[IDS]
        return input_ids.tolist()[0][len(text) :]  # type: ignore[no-any-return]

    def learn(self, accepted: int) -> None:
        assert self._stepper
        self._count = min(accepted + 2 if accepted >= self._count else accepted + 1, self.most)
        if self._stepper.can_rewind:
            self._stepper.rewind(min(self._stepper.seen, self._known + accepted))
        else:
            self._count = 0
            warn_once(self._model, "this assistant cannot take tokens back, so it stops drafting")


def drafter_for(
    model: "PreTrainedModel", config: GenerationConfig, options: dict[str, Any], mask: Any
) -> Drafter | str:
    """Returns the drafter that the options of `generate` ask for, or why only the stock loop has it."""
    assistant: Any = options.get("assistant_model")
    if model.config.is_encoder_decoder or not private.drafts_plainly(model, config, options):
        return "this kind of assisted decoding runs the model's Python"
    if (count := config.prompt_lookup_num_tokens) is not None:
        return Lookup(min(count, _MOST_GUESSES), config.max_matching_ngram_size or 2)
    if not hasattr(assistant, NOTICES) or assistant.device.type != NAME:
        return "the assistant has not been through wg.optimize"
    count = assistant.generation_config.num_assistant_tokens or _MOST_GUESSES
    return Assistant(assistant, min(int(count), _MOST_GUESSES), mask, config.max_length)
