"""Every private name of transformers' that the package uses. Tested with 5.17 and 5.27."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from transformers import GenerationMixin, masking_utils
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.integrations import sdpa_attention
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

__all__ = ["ALL_CACHE_NAMES", "GGUF_CONFIG_MAPPING"]

SAMPLE, BEAMS, ASSISTED = "_sample", "_beam_search", "_assisted_decoding"  # The loops that `generate` calls.
KEPT_CACHE, MASK_LENGTH = "_cache", "_mask_length"
HOOK_HANDLES = "_require_grads_hook", "_require_grads_hooks"  # Gradient checkpointing leaves them.


def divert(owner: type, name: str, ours: Callable[..., Any]) -> None:
    """`ours` gets transformers' method and then its arguments. `generate` looks its loop up on the class."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs)

    setattr(owner, name, method)


def has_own_loop(model: Any) -> bool:
    return getattr(type(model), SAMPLE) is not getattr(GenerationMixin, SAMPLE)


def pad_token(config: Any) -> torch.Tensor:
    return config._pad_token_tensor  # type: ignore[no-any-return]


def is_users(cache: Any) -> bool:
    """Whether the caller of `generate` has passed it in."""
    return getattr(cache, "_is_user_defined", False)


def prefill_options(config: Any) -> SimpleNamespace:
    """What the first pass reads of a generation config, whose other numbers change with each call."""
    return SimpleNamespace(
        prefill_chunk_size=None, is_assistant=False, _mask_length=getattr(config, MASK_LENGTH, -1)
    )


def prefill(model: Any, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, config, model_kwargs, is_first_iteration=not config.is_assistant)


def advanced(model: Any, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords for the next step."""
    is_encoder_decoder = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder)  # type: ignore[no-any-return]


def _needs_no_mask(
    padding: Any, queries: int, keys: int, query_offset: Any, key_offset: Any, window: int | None = None
) -> bool:
    """A window always gets its mask, so that nothing changes when it fills."""
    is_plain = padding is None and window is None and not torch.is_tensor(query_offset)
    return bool(is_plain and (queries == 1 or queries == keys))


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """When traced, transformers builds masks that say nothing, and copies keys for each head of a group."""
    with (
        mock.patch.object(masking_utils, "_ignore_causal_mask_sdpa", _needs_no_mask),
        mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", return_value=True),
    ):
        yield
