"""A model's steps in one call of `generate`: replayed where they can be, and else in plain Python."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ... import transformers_private as private
from ...compiler.replay.chain import Chain, Started
from ...compiler.replay.runner import Replay, forgive
from ...errors import NoVariantError
from .kv_cache import PreallocatedCache, asks_for_packing
from .kv_layers import PackedLayer, PreallocatedLayer
from .notices import warn_once
from .step import CONVENTIONS, MASK, Step, forward, without_last

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

PROMPT_CHUNK = 1024  # An 8B model's activations for so many tokens take about 100 MB.


@functools.cache
def _last_places(count: int) -> tuple[int, ...]:
    """It returns the same object each time, in which a replay finds no change at a glance."""
    return tuple(range(-count, 0))


def _is_causal(model: "PreTrainedModel") -> bool:
    return all(getattr(part, "is_causal", True) for part in (model.config, *model.get_decoder().modules()))


class StepChain(NamedTuple):
    first: Started
    chain: Chain
    state: Step
    most: int  # The steps that the cache has room for.


class Stepper(contextlib.ExitStack):
    """It is given the whole text at each step, and runs the tokens that the cache lacks.

    Leaving the block puts the cache into its usual form.
    """

    def __init__(self, model: "PreTrainedModel", config: "GenerationConfig", kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model, self._config = model, config
        self._step = Step(torch.empty(0), kwargs)
        self._replay: Replay[PreTrainedModel, Step] | None = Replay(forward, model, CONVENTIONS)
        self._preallocated: PreallocatedCache | None = None
        self._kind = PackedLayer if asks_for_packing(config) else PreallocatedLayer
        self._ahead: Started | None = None
        self.seen = 0  # The tokens of the text that the cache holds.
        self._sized = 0  # The length of text that the mask and the positions fit.
        self._is_cache_kept = bool(config.return_dict_in_generate) or private.is_users(self.cache)
        self.callback(self._leave)

    @property
    def cache(self) -> Any:
        return self._step.cache

    @property
    def model_kwargs(self) -> dict[str, Any]:
        return self._step.model_kwargs

    def _leave(self) -> None:
        self.take_back()
        if self._is_cache_kept:
            self._vacate()
            self._step.reorder()

    def _vacate(self) -> None:
        if self._preallocated:
            self._preallocated.vacate()
        self._preallocated = None

    def _left(self) -> int:
        return max(self._config.max_length - self._step.input_ids.shape[1], 1)

    def first(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Runs the prompt. Returns the logits of the next token, as every step does."""
        step, kwargs, logits = self._step, self._step.model_kwargs, None
        step.input_ids, mask, self._sized = input_ids, kwargs.get(MASK), input_ids.shape[1]
        # A mask that hides nothing would only keep attention from its fastest form.
        is_idle = mask is not None and not self.model.config.is_encoder_decoder and bool(mask.cpu().all())
        if is_idle and not private.is_users(self.cache):  # Or its length tells which tokens are new.
            kwargs[MASK] = None
        with contextlib.suppress(NoVariantError):  # It runs once, so plain Python costs little.
            logits = self._replay_prompt(input_ids)
        if logits is None:
            self._vacate()
            step.prefill = self._config
            (logits,) = forward(self.model, step)
        step.prefill = None
        self._note_run(input_ids)
        if is_idle:
            step.model_kwargs[MASK] = None
        return logits

    def _replay_prompt(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        assert self._replay
        step, asked = self._step, self._config.prefill_chunk_size
        embeds, chunk = step.model_kwargs.get("inputs_embeds"), asked or PROMPT_CHUNK
        count = max(input_ids.shape[1], 0 if embeds is None else embeds.shape[1])
        if count > chunk and step.is_text and self.cache is not None and (asked or _is_causal(self.model)):
            count = private.new_tokens(self._config, input_ids, step.model_kwargs.get(MASK), self.cache)
            if count > chunk and (logits := self._in_chunks(input_ids, count, chunk)) is not None:
                return logits
            self._vacate()
        if asked and count > asked:
            return None
        step.prefill = private.prefill_options(self._config)
        self._preallocated = PreallocatedCache(self.cache, self._kind, count, count + self._left())
        return self._replay.run(step)[0]

    def _in_chunks(self, input_ids: torch.Tensor, count: int, chunk: int) -> torch.Tensor | None:
        """Returns None, with nothing done, if the model keeps more than keys and values.

        Such a model may take each step of several tokens for the start of a text.
        """
        assert self._replay
        step, whole, logits = self._step, self._step.by_token(), None
        self._preallocated = PreallocatedCache(self.cache, self._kind, count, count + self._left(), chunk)
        if not self._preallocated.is_whole:
            return None

        def up_to(rest: int) -> torch.Tensor:
            step.model_kwargs.update({name: without_last(values, rest) for name, values in whole.items()})
            self._sized = input_ids.shape[1] - rest
            return without_last(input_ids, rest)

        rest = count - chunk
        step.input_ids, step.prefill = up_to(rest), private.prefill_options(self._config, rest)
        is_divisible = False
        with contextlib.suppress(NoVariantError):
            self._replay.run_undoably(step)
            if not (is_divisible := self._only_appended(self._replay)):
                self._replay.swap()
        if not is_divisible:
            step.input_ids = up_to(0)
            return None
        step.prefill = None
        self._note_run(step.input_ids)
        while rest:
            rest = max(rest - chunk, 0)
            logits = Stepper.next(self, up_to(rest))
        return logits

    def _only_appended(self, replay: "Replay[PreTrainedModel, Step]") -> bool:
        """Whether all that its last step left behind is more positions, of which any may be given up."""
        if not (self._preallocated and self._preallocated.is_whole and self._step.is_text):
            return False
        layers = (layer.__dict__ for layer in self._preallocated.layers)
        return replay.only_appended_to([self._step.model_kwargs, *layers])

    def reserve(self, count: int) -> None:
        """Makes room for so many more tokens. Windows keep what they hold until that is used up."""
        if self._replay:
            wanted = self._left() + count
            self._preallocated = self._preallocated or PreallocatedCache(
                self.cache, self._kind, count, wanted
            )
            self._preallocated.reserve(count, wanted)

    def _take(self, input_ids: torch.Tensor, is_scored: bool = False) -> None:
        step, length = self._step, input_ids.shape[1]
        step.input_ids, fresh = input_ids, length - self.seen
        step.scored = _last_places(fresh if is_scored else 1)
        step.chunk = fresh if fresh > len(step.scored) else None
        if length != self._sized:
            step.resize(length - self._sized)
            self._sized = length
        self.reserve(fresh)

    def _note_run(self, input_ids: torch.Tensor) -> None:
        self.seen = input_ids.shape[1]
        self._sized = self.seen + 1

    def queue(self, input_ids: torch.Tensor, may_run_again: bool) -> None:
        """Starts the step that `next` may ask for, if it can be taken back. Until then nobody sees it."""
        if self._replay:
            self._take(input_ids)
            self._ahead = self._replay.run_ahead(self._step, self._is_cache_kept or may_run_again)

    def chain(self) -> StepChain | None:
        """Returns the step that is queued with a way to queue more, if all of them can be taken back."""
        if not (self._replay and self._ahead and self._preallocated and (chain := self._replay.chain())):
            return None
        chain.follow(self._ahead)
        return StepChain(self._ahead, chain, self._step, self._preallocated.spare + 1)

    def accept(self, started: Started, count: int) -> None:
        """Ends a chain with this step, which is its `count`-th."""
        assert self._replay and self._preallocated
        self._ahead = None
        self._replay.finish(started)
        self._preallocated.spare -= count - 1
        self.seen += count
        self._sized = self.seen + 1

    def look_again(self) -> None:
        """Takes the queued step back if code of the user's has changed the model meanwhile."""
        if self._replay and not self._replay.is_current():
            self.take_back()

    def take_back(self) -> None:
        """Forgets the step that was queued, if there is one."""
        ahead, self._ahead = self._ahead, None
        if ahead:
            forgive()

    def note(self, tokens: torch.Tensor) -> None:
        """Learns, on the CPU, the column of tokens with which the next step's text will end."""

    def next(self, input_ids: torch.Tensor) -> torch.Tensor:
        ahead, self._ahead = self._ahead, None
        if ahead and self._replay:
            results = self._replay.finish(ahead)
        else:
            self._take(input_ids)
            results = self._run()
        self._note_run(input_ids)
        return results[0]

    def _run(self) -> list[torch.Tensor]:
        if self._replay:
            try:
                return self._replay.run(self._step)
            except NoVariantError as refusal:
                self._vacate()
                self._replay = None
                warn_once(self.model, f"the model's step cannot be replayed, because {refusal}")
        return forward(self.model, self._step)

    def reorder(self, order: torch.Tensor) -> None:
        """Row i of the next step continues row `order[i]` of the last."""
        self._step.order = order

    @property
    def can_rewind(self) -> bool:
        return self._replay is not None and self._only_appended(self._replay)

    def rewind(self, length: int) -> None:
        """Leaves so many tokens in the cache. Those given up can be had again until the next step."""
        assert self._preallocated
        self._preallocated.shift(length - self.seen)
        self.seen = length
