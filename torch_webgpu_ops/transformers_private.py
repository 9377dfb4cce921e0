"""Every private name of transformers' that the package uses. Without one, the stock code runs."""

import inspect
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationMixin
from transformers.generation import AssistedCandidateGenerator, PromptLookupCandidateGenerator, utils

if TYPE_CHECKING:
    from transformers import GenerationConfig

CACHE_NAMES: list[str] = getattr(utils, "ALL_CACHE_NAMES", [])
SAMPLE, BEAMS, ASSISTED = "_sample", "_beam_search", "_assisted_decoding"  # The loops that `generate` calls.
MAKE_CACHE = "_prepare_cache_for_generation"
KEPT_CACHE, MASK_LENGTH = ("_cache", "_previous_max_cache_length"), "_mask_length"
HOOK_HANDLES = "_require_grads_hook", "_require_grads_hooks"  # Gradient checkpointing leaves them.
FOR_DRAFTS = "inputs_tensor", "assistant_model", "tokenizer", "assistant_tokenizer"  # Not for the model.
# The parameters that each method must begin with, after `self`.
_METHODS = {
    SAMPLE: "input_ids logits_processor stopping_criteria generation_config synced_gpus streamer",
    BEAMS: "input_ids logits_processor stopping_criteria generation_config synced_gpus",
    ASSISTED: "input_ids logits_processor stopping_criteria generation_config synced_gpus streamer",
    "_get_candidate_generator": "generation_config input_ids inputs_tensor logits_processor model_kwargs",
    MAKE_CACHE: "generation_config model_kwargs",
    "_prefill": "input_ids generation_config model_kwargs is_first_iteration",
    "_update_model_kwargs_for_generation": "outputs model_kwargs is_encoder_decoder",
}


def missing_name() -> str | None:
    """Returns the first name that this release of transformers lacks, or has with other parameters."""
    for name, parameters in _METHODS.items():
        method, expected = getattr(GenerationMixin, name, None), parameters.split()
        if method is None or list(inspect.signature(method).parameters)[1 : len(expected) + 1] != expected:
            return name
    return None if CACHE_NAMES else "ALL_CACHE_NAMES"


def has_own_loop(kind: type, loop: str) -> bool:
    return getattr(kind, loop) is not getattr(GenerationMixin, loop)


def why_stock_beams(model: object) -> str | None:
    return "the model reorders its cache in a way of its own" if hasattr(model, "_reorder_cache") else None


def drafts_plainly(model: Any, config: "GenerationConfig", options: dict[str, Any]) -> bool:
    """Whether the stock loop would look tokens up, or ask an assistant that has the model's own tokens."""
    _, assistant, *tokenizers = map(options.get, FOR_DRAFTS)
    if assistant is not None and assistant.config.is_encoder_decoder:
        return False
    nothing = torch.zeros(1, 1, dtype=torch.int64)
    generator = model._get_candidate_generator(config, nothing, None, None, {}, assistant, *tokenizers)
    is_exact = getattr(config, "assistant_ensemble_weight", None) is None
    return is_exact and type(generator) in (PromptLookupCandidateGenerator, AssistedCandidateGenerator)


def is_users(cache: object) -> bool:
    """Whether the caller of `generate` has passed it in."""
    return getattr(cache, "_is_user_defined", False)


def new_tokens(config: "GenerationConfig", input_ids: torch.Tensor, mask: Any, cache: Any) -> int:
    """Counts the prompt's tokens that the cache lacks. It begins with the cache's if the mask is as long."""
    length = input_ids.shape[1]
    mask_length = getattr(config, MASK_LENGTH, -1) if mask is None else mask.shape[1]
    return length - int(cache.get_seq_length()) if mask_length == length else length


def prefill_options(config: "GenerationConfig", left_out: int = 0) -> SimpleNamespace:
    """Returns what the first pass reads of a generation config, whose other numbers change with each call."""
    mask_length = max(getattr(config, MASK_LENGTH, -1) - left_out, -1)
    return SimpleNamespace(prefill_chunk_size=None, is_assistant=False, _mask_length=mask_length)


def prefill(model: Any, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, object]) -> Any:
    return model._prefill(input_ids, config, model_kwargs, is_first_iteration=not config.is_assistant)


def advanced(model: Any, outputs: object, model_kwargs: dict[str, object]) -> dict[str, object]:
    """Returns the keywords for the next step."""
    return model._update_model_kwargs_for_generation(outputs, model_kwargs, model.config.is_encoder_decoder)


def activation_of(experts: Any) -> Any:
    """Returns what lies between the experts' two products, or None if they have more to them."""
    if getattr(experts, "has_post_expert_norm", False) or getattr(experts, "_is_expert_parallel", False):
        return None
    return getattr(experts, "_apply_gate" if experts.has_gate else "act_fn", None)


def keep_own_names_when_saved(model: Any) -> None:
    """Otherwise its tensors are cut back into those of the file that it came from."""
    model._weight_conversions = []
