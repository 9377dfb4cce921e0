"""From logits to the next tokens, as one program if transformers' own processors are all that there is."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import LogitsProcessorList, TopKLogitsWarper

from ...compiler.replay.runner import Conventions, Replay
from ...device.storage import NAME
from ...errors import NoVariantError
from ...lowering.aten.pointwise.random import KEYED, draw_key
from ...lowering.table import aten

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessor

Warn = Callable[[str], None]  # It takes the reason for a slower path.
TOO_MANY_TIES = -1  # It comes in place of a token, which must then be chosen again among all.
_LEAST_CANDIDATES = 128  # Top-k passes on 2k or this many, since transformers keeps ties with the k-th.
# They look at scores alone, and not at which tokens have them.
_BLIND = {
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.LogitNormalization,
    transformers.MinPLogitsWarper,
    transformers.TemperatureLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.TypicalLogitsWarper,
}
_LENGTHS = "min_length min_new_tokens prompt_length_to_skip max_length begin_index key".split()
_CONVENTIONS = Conventions(growing={"input_ids": -1, **dict.fromkeys(_LENGTHS, 0)}, is_read_next=True)
_NO_MODEL = torch.nn.Identity()


@dataclass
class _Choice:
    processors: list[Any]
    keeps_scores: bool
    input_ids: Any = None
    logits: Any = None
    key: int | None = None  # The key of the random draw, or None for the likeliest token.
    narrows: bool = True  # Whether top-k may leave only some candidates to the processors after it.
    padding: torch.Tensor | None = None  # For each row the token that it must take, or -1.


def _first_to_narrow(processors: list["LogitsProcessor"]) -> int:
    """Finds the top-k that leaves so few tokens that the rest need not sort and sum the whole vocabulary."""
    for index, processor in enumerate(processors):
        if type(processor) is TopKLogitsWarper and all(type(p) in _BLIND for p in processors[index + 1 :]):
            return index if processor.filter_value == -math.inf else len(processors)
    return len(processors)


def _choose(_: torch.nn.Module | None, choice: _Choice) -> list[torch.Tensor]:
    ids, processors, candidates = choice.input_ids, choice.processors, None
    cut = _first_to_narrow(processors) if choice.narrows else len(processors)
    scores = whole = LogitsProcessorList(processors[:cut])(ids, choice.logits)
    if cut < len(processors):
        count = torch.sym_max(2 * processors[cut].top_k, _LEAST_CANDIDATES)
        scores, candidates = whole.topk(torch.sym_min(count, whole.shape[-1]))
        scores = top = LogitsProcessorList(processors[cut : cut + 1])(ids, scores)
        scores = LogitsProcessorList(processors[cut + 1 :])(ids, scores)
    if choice.key is None:
        tokens = scores.argmax(-1, keepdim=True)
    else:
        tokens = KEYED[aten.multinomial.default](scores.softmax(-1), choice.key, 1)
    if candidates is not None:
        tokens = candidates.gather(-1, tokens)
        if candidates.shape[-1] < whole.shape[-1]:  # If the last one stays, more may tie with it.
            tokens = tokens.masked_fill(top[:, -1:] > -math.inf, TOO_MANY_TIES)
        if choice.keeps_scores:
            scores = torch.full_like(whole, -math.inf).scatter(-1, candidates, scores)
    if choice.padding is not None:
        tokens = torch.where(choice.padding < 0, tokens, choice.padding)
    return [tokens, torch.cat([ids, tokens], -1), *[scores] * choice.keeps_scores]


def is_stock(part: object) -> bool:
    """Whether a processor or a criterion is transformers', holds no code, and is bound to no device."""
    if not type(part).__module__.startswith("transformers.generation.") or hasattr(part, "device"):
        return False
    return not any(callable(value) or isinstance(value, torch.Generator) for value in vars(part).values())


def tensors_to_device(values: dict[str, object]) -> dict[str, object]:
    return {name: value.to(NAME) if torch.is_tensor(value) else value for name, value in values.items()}


def _on_device(processor: "LogitsProcessor") -> "LogitsProcessor":
    moved = copy.copy(processor)
    vars(moved).update(tensors_to_device(vars(processor)))
    return moved


class Sampler:
    def __init__(
        self, processors: LogitsProcessorList, config: "GenerationConfig", home: torch.device, warn: Warn
    ) -> None:
        """`home` is where the caller's tokens are, and where the caller's own processors expect theirs."""
        self._draws, self._warn = bool(config.do_sample), warn
        self._replay: Replay[torch.nn.Module, _Choice] | None = Replay(_choose, _NO_MODEL, _CONVENTIONS)
        self._device = torch.device(NAME)
        if custom := [type(processor).__name__ for processor in processors if not is_stock(processor)]:
            self._replay, self._device = None, home
            warn(f"the logits processor {custom[0]} runs in Python")
        elif home.type != NAME:
            processors = LogitsProcessorList(map(_on_device, processors))
        self.is_stock = not custom
        keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        self._choice = _Choice(list(processors), keeps_scores, narrows=self.is_stock)

    def pad(self, finished: torch.Tensor, token: int) -> None:
        self._choice.padding = torch.where(finished, token, -1)[:, None].to(self._device)

    def choose(self, input_ids: torch.Tensor, logits: torch.Tensor) -> list[torch.Tensor]:
        """Returns the tokens as a column, the ids with them appended, and the scores if they are wanted."""
        self._choice.key = draw_key() if self._draws else None
        return self._run(input_ids, logits)

    def choose_among_all(self, input_ids: torch.Tensor, logits: torch.Tensor) -> list[torch.Tensor]:
        """Makes the same choice again, after `TOO_MANY_TIES`. Later ones look at all tokens too."""
        self._choice.narrows = False
        return self._run(input_ids, logits)

    def _run(self, input_ids: torch.Tensor, logits: torch.Tensor) -> list[torch.Tensor]:
        choice = self._choice
        choice.input_ids, choice.logits = input_ids, logits
        if self._replay:
            try:
                return self._replay.run(choice)
            except NoVariantError as refusal:
                self._replay = None
                self._warn(f"a logits processor cannot be replayed, because {refusal}")
        choice.input_ids, choice.logits = input_ids.to(self._device), logits.to(self._device)
        return [result.to(NAME) for result in _choose(None, choice)]
