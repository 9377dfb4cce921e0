"""A model's step as it is traced: some new tokens in, and the logits of what follows out."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from ... import transformers_private as private
from ...compiler.replay.runner import Conventions
from .kv_layers import PackedLayer
from .notices import NOTICES

if TYPE_CHECKING:
    from transformers import GenerationConfig

MASK, POSITIONS = "attention_mask", "position_ids"
_BY_TOKEN = """
input_ids attention_mask position_ids token_type_ids mm_token_type_ids
decoder_attention_mask decoder_position_ids
""".split()
_PLAIN_KINDS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float}
CONVENTIONS = Conventions(
    growing={
        **dict.fromkeys(_BY_TOKEN, -1),
        **dict.fromkeys(["keys", "values", "inputs_embeds", "last_hidden_state"], -2),
        **dict.fromkeys([*PackedLayer.BUFFERS, "length", "first", "capacity", "chunk"], 0),
        **dict.fromkeys(["cumulative_length", "cumulative_length_int", private.MASK_LENGTH], 0),
    },
    appended=PackedLayer.BUFFERS,
    skipped=("generation_config", *private.KEPT_CACHE, *private.HOOK_HANDLES, NOTICES),
    pure_hooks=("transformers.", "torch.nn.utils.", "torch_webgpu_ops."),
)


@dataclass
class Step:
    """By default the last of `input_ids` is new. Each other kind of step has a program of its own."""

    input_ids: torch.Tensor
    model_kwargs: dict[str, Any]
    prefill: "GenerationConfig | SimpleNamespace | None" = None  # The options of the first pass.
    chunk: int | None = None  # So many tokens are new, and the number keeps changing.
    scored: tuple[int, ...] = (-1,)  # The places that get logits. Without `chunk`, they are the new tokens.
    order: torch.Tensor | None = None  # For each row, the row of the cache that it continues.

    @property
    def cache(self) -> Any:
        kwargs = self.model_kwargs
        return next((kwargs[name] for name in private.CACHE_NAMES if name in kwargs), None)

    @property
    def is_text(self) -> bool:
        """Whether it has a cache, and no input for each token but those that `resize` knows."""
        kwargs = self.model_kwargs
        given = {name for name, value in kwargs.items() if value is not None and value is not False}
        is_known = given <= {MASK, POSITIONS, "use_cache", "logits_to_keep", *private.CACHE_NAMES}
        return is_known and "use_cache" in given and (MASK not in given or kwargs[MASK].dim() == 2)

    def by_token(self) -> dict[str, torch.Tensor]:
        kwargs = self.model_kwargs
        return {name: kwargs[name] for name in (MASK, POSITIONS) if kwargs.get(name) is not None}

    def resize(self, change: int) -> None:
        """Continues the mask and the positions by so many tokens, or cuts them if that is negative."""
        for name, values in self.by_token().items():
            if change < 0:
                self.model_kwargs[name] = without_last(values, -change)
                continue
            if name == MASK:
                more = values.new_ones(len(values), change)
            else:
                more = values[..., -1:] + torch.arange(1, change + 1, device=values.device)
            self.model_kwargs[name] = torch.cat([values, more.to(values.dtype)], -1)

    def reorder(self) -> None:
        if self.order is not None:
            self.cache.reorder_cache(self.order)
            self.order = None


def without_last(values: torch.Tensor, count: int) -> torch.Tensor:
    """Returns a dense copy, since other strides would need another program."""
    return values[..., : values.shape[-1] - count].clone(memory_format=torch.contiguous_format)


def forward(model: Any, step: Step) -> list[torch.Tensor]:
    kwargs = step.model_kwargs
    for name, value in kwargs.items():
        if kind := _PLAIN_KINDS.get(type(value)):  # A model asks whether `logits_to_keep` is an int.
            kwargs[name] = kind(value)
    step.reorder()
    if step.prefill is None:
        fresh = (step.chunk or len(step.scored)) if kwargs["use_cache"] else None
        inputs = model.prepare_inputs_for_generation(step.input_ids, next_sequence_length=fresh, **kwargs)
        if len(step.scored) > 1 and "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = len(step.scored)
        outputs = model(**inputs, return_dict=True)
    else:
        outputs = private.prefill(model, step.input_ids, step.prefill, kwargs)
    step.model_kwargs = private.advanced(model, outputs, kwargs)
    return [outputs.logits[:, place].to(copy=True, dtype=torch.float32) for place in step.scored]
