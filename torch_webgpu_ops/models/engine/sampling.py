"""From logits to the next tokens: one program, after any processors of the user's have run in Python."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import LogitsProcessorList, TopKLogitsWarper

from ...compiler.replay.chain import Chain, Started
from ...compiler.replay.runner import Conventions, Replay
from ...device.storage import NAME
from ...errors import NoVariantError
from ...lowering.aten.pointwise.random import KEYED, draw_key
from ...lowering.table import aten

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessor

Warn = Callable[[str], None]  # It takes the reason for a slower path.
TOO_MANY_TIES = -1  # It comes in place of a token, which must then be chosen again among all.
TOKENS, IDS = -2, -1  # Their places among the results of a choice.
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
    key: int | None  # With the text's length it keys each random draw. None asks for the likeliest token.
    input_ids: Any = None
    logits: Any = None
    narrows: bool = True  # Whether top-k may leave only some candidates to the processors after it.
    finished: torch.Tensor | None = None  # A column that tells which rows must take `pad_token`.
    pad_token: int = 0
    end_tokens: Any = None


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
        tokens = KEYED[aten.multinomial.default](scores.softmax(-1), choice.key + ids.shape[1], 1)
    if candidates is not None:
        tokens = candidates.gather(-1, tokens)
        if candidates.shape[-1] < whole.shape[-1]:  # If the last one stays, more may tie with it.
            tokens = tokens.masked_fill(top[:, -1:] > -math.inf, TOO_MANY_TIES)
        if choice.keeps_scores:
            scores = torch.full_like(whole, -math.inf).scatter(-1, candidates, scores)
    if choice.finished is not None:
        tokens = tokens.masked_fill(choice.finished, choice.pad_token)
        choice.finished = choice.finished | (tokens == choice.end_tokens).any(-1, keepdim=True)
    return [*[scores] * choice.keeps_scores, tokens, torch.cat([ids, tokens.clamp(min=0)], -1)]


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
        self._warn, self._home = warn, home
        self._replay: Replay[torch.nn.Module, _Choice] | None = Replay(_choose, _NO_MODEL, _CONVENTIONS)
        custom = [index for index, processor in enumerate(processors) if not is_stock(processor)]
        if custom:
            warn(f"the logits processor {type(processors[custom[0]]).__name__} runs in Python")
        self.is_stock, cut = not custom, max(custom, default=-1) + 1
        self._in_python: Callable[..., torch.Tensor] | None = LogitsProcessorList(processors[:cut]) or None
        rest = processors[cut:]
        replayed = list(rest if home.type == NAME else map(_on_device, rest))
        keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        key = draw_key() // 2 if config.do_sample else None
        self._choice = _Choice(replayed, keeps_scores, key)
        self._has_top_k = _first_to_narrow(replayed) < len(replayed)

    @property
    def may_choose_again(self) -> bool:
        return self._has_top_k and self._choice.narrows

    def pad(self, finished: torch.Tensor, token: int, end_tokens: Collection[int]) -> None:
        """These rows take the token from now on, and so will each row that comes to an end token."""
        choice = self._choice
        choice.finished, choice.pad_token = finished[:, None].to(NAME, copy=True), token
        if choice.end_tokens is None:
            choice.end_tokens = torch.tensor([*end_tokens], dtype=torch.int64, device=NAME)

    def chain(self, input_ids: torch.Tensor) -> tuple[Chain, object] | None:
        """Returns a chain of choices that continues this text, and its state."""
        self._choice.input_ids = input_ids
        return (chain, self._choice) if self._replay and (chain := self._replay.chain()) else None

    def accept(self, started: Started) -> torch.Tensor:
        """Ends a chain with this choice, and returns the ids."""
        assert self._replay
        return self._replay.finish(started)[IDS]

    def choose(self, input_ids: torch.Tensor, logits: torch.Tensor) -> list[torch.Tensor]:
        """Returns the scores if they are wanted, the tokens as a column, and the ids with them appended."""
        if self._in_python:
            logits = self._in_python(input_ids.to(self._home), logits.to(self._home)).to(NAME)
        self._choice.input_ids, self._choice.logits = input_ids, logits
        return self._run()

    def choose_among_all(self) -> list[torch.Tensor]:
        """Makes the same choice again, after `TOO_MANY_TIES`. Later ones look at all tokens too."""
        self._choice.narrows = False
        return self._run()

    def _run(self) -> list[torch.Tensor]:
        if self._replay:
            try:
                return self._replay.run(self._choice)
            except NoVariantError as refusal:
                self._replay = None
                self._warn(f"a logits processor cannot be replayed, because {refusal}")
        return _choose(None, self._choice)
