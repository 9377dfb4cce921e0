"""A model's steps in one call of `generate`: replayed where they can be, and else in plain Python."""

import contextlib
import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from ...compiler.replay.runner import Conventions, Replay
from ...errors import NoVariantError
from . import transformers_private as private
from .kv_cache import PreallocatedCache

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

NOTICES = "_webgpu_notices"  # An optimized model's attribute: the warnings that it has given.
_BY_TOKEN = """
input_ids attention_mask position_ids token_type_ids mm_token_type_ids
decoder_attention_mask decoder_position_ids
""".split()
_CONVENTIONS = Conventions(
    growing={
        **dict.fromkeys(_BY_TOKEN, -1),
        **dict.fromkeys(["keys", "values", "inputs_embeds", "last_hidden_state"], -2),
        **dict.fromkeys(["key_buffer", "value_buffer", "length", "first", "capacity"], 0),
        **dict.fromkeys(["cumulative_length", "cumulative_length_int", private.MASK_LENGTH], 0),
    },
    appended=("key_buffer", "value_buffer"),
    skipped=("generation_config", *private.KEPT_CACHE, *private.HOOK_HANDLES, NOTICES),
    pure_hooks=("transformers.", "torch.nn.utils.", "torch_webgpu_ops."),
)


def warn_once(model: torch.nn.Module, reason: str) -> None:
    if reason not in (notices := getattr(model, NOTICES)):
        notices.add(reason)
        warnings.warn(f"generate() takes a slower path: {reason}", stacklevel=2)


@dataclass
class _StepInputs:
    input_ids: torch.Tensor
    model_kwargs: dict[str, Any]
    prefill: "GenerationConfig | SimpleNamespace | None"  # The options of the first pass, and then None.


def _forward(model: Any, step: _StepInputs) -> list[torch.Tensor]:
    kwargs = step.model_kwargs
    if step.prefill is None:
        fresh = 1 if kwargs["use_cache"] else None
        inputs = model.prepare_inputs_for_generation(step.input_ids, next_sequence_length=fresh, **kwargs)
        outputs = model(**inputs, return_dict=True)
    else:
        outputs = private.prefill(model, step.input_ids, step.prefill, kwargs)
    step.model_kwargs = private.advanced(model, outputs, kwargs)
    return [outputs.logits[:, -1].to(copy=True, dtype=torch.float32)]


class Stepper(contextlib.ExitStack):
    """Each step gives the logits of the next token. Leaving the block puts the cache into its usual form."""

    def __init__(self, model: "PreTrainedModel", config: "GenerationConfig", kwargs: dict[str, Any]) -> None:
        super().__init__()
        self._model, self._config = model, config
        self._step = _StepInputs(torch.empty(0), kwargs, None)
        self._replay: Replay[PreTrainedModel, _StepInputs] | None = Replay(_forward, model, _CONVENTIONS)
        self._preallocated: PreallocatedCache | None = None
        self._ahead: list[torch.Tensor] | None = None
        self._is_reserved = False
        self._is_cache_kept = bool(config.return_dict_in_generate) or private.is_users(self.cache)
        self.callback(self._leave)

    @property
    def cache(self) -> object:
        kwargs = self._step.model_kwargs
        return next((kwargs[name] for name in private.CACHE_NAMES if name in kwargs), None)

    def _leave(self) -> None:
        self.take_back()
        if self._is_cache_kept:
            self._vacate()

    def _vacate(self) -> None:
        if self._preallocated:
            self._preallocated.vacate()
        self._preallocated = None

    def _left(self) -> int:
        return max(self._config.max_length - self._step.input_ids.shape[1], 1)

    def first(self, input_ids: torch.Tensor) -> torch.Tensor:
        step, kwargs, logits = self._step, self._step.model_kwargs, None
        step.input_ids, mask = input_ids, kwargs.get("attention_mask")
        # A mask that hides nothing would only keep attention from its fastest form.
        is_idle = mask is not None and not self._model.config.is_encoder_decoder and bool(mask.cpu().all())
        if is_idle and not private.is_users(self.cache):  # Or its length tells which tokens are new.
            kwargs["attention_mask"] = None
        if self._replay and self._config.prefill_chunk_size is None:
            step.prefill = private.prefill_options(self._config)
            embeds = kwargs.get("inputs_embeds")
            count = max(input_ids.shape[1], 0 if embeds is None else embeds.shape[1])
            self._preallocated = PreallocatedCache(self.cache, count, count + self._left())
            with contextlib.suppress(NoVariantError):  # It runs once, so plain Python costs little.
                (logits,) = self._replay.run(step)
        if logits is None:
            self._vacate()
            step.prefill = self._config
            (logits,) = _forward(self._model, step)
        step.prefill = None
        if is_idle:
            step.model_kwargs["attention_mask"] = None
        return logits

    def _take(self, input_ids: torch.Tensor) -> None:
        self._step.input_ids = input_ids
        if self._replay and not self._is_reserved:
            self._preallocated = self._preallocated or PreallocatedCache(self.cache, 1, self._left())
            self._preallocated.reserve_one(self._left())
            self._is_reserved = True

    def queue(self, input_ids: torch.Tensor) -> None:
        """Starts the step that `next` may ask for, if it can be taken back."""
        if self._replay:
            self._take(input_ids)
            self._ahead = self._replay.run_ahead(self._step, self._is_cache_kept)

    def look_again(self) -> None:
        """Takes the queued step back if code of the user's has changed the model meanwhile."""
        if self._replay and not self._replay.is_current():
            self.take_back()

    def take_back(self) -> None:
        """Forgets the step that was queued, if there is one."""
        if self._ahead and self._replay:
            self._replay.undo()
        self._ahead = None

    def next(self, input_ids: torch.Tensor) -> torch.Tensor:
        self._take(input_ids)
        results, self._ahead, self._is_reserved = self._ahead, None, False
        if self._replay and not results:
            try:
                results = self._replay.run(self._step)
            except NoVariantError as refusal:
                self._vacate()
                self._replay = None
                warn_once(self._model, f"the model's step cannot be replayed, because {refusal}")
        return (results or _forward(self._model, self._step))[0]
