"""What transformers must do otherwise for a thread that traces a model. Other threads pass through.

Models ask whether their attention is "sdpa", so ours is registered under that name, around theirs.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compiler.replay.tracer import is_tracing
from .table import Theirs, around, replaces, wrapped

if TYPE_CHECKING:
    from transformers import AttentionInterface, AttentionMaskInterface

# Models hand these on to every kind of attention, and this kind has no use for them.
_IDLE_OPTIONS = {"cache_position", "position_ids", "sliding_window", "use_cache", "return_dict"}


def _is_traced() -> bool:
    """Whether our tracer runs on this thread. Dynamo cannot follow the question, and has its own flag."""
    return not torch.compiler.is_compiling() and is_tracing()


@around(
    "transformers.utils.import_utils:is_cuda_stream_capturing",
    reason="Models leave out their looks at values only if they know that their ops are being recorded.",
)
def transformers_tracing(theirs: Theirs[bool]) -> bool:
    return theirs() or _is_traced()


def _mask(theirs: Theirs[Tensor | None], *args: object, **options: object) -> Tensor | None:
    """A window always gets its mask, so that nothing changes when it fills."""
    if args or not _is_traced() or not options.get("allow_is_causal_skip", True):
        return theirs(*args, **options)
    queries, keys = options.get("q_length"), options.get("kv_length")
    hides_more = options.get("attention_mask") is not None or options.get("local_size") is not None
    is_plain = queries is not None and not hides_more and not torch.is_tensor(options.get("q_offset"))
    if is_plain and (queries == 1 or queries == keys):
        return None
    return theirs(**options | {"allow_is_causal_skip": False})


@replaces(
    "transformers.masking_utils:AttentionMaskInterface",
    reason="When traced, it builds masks that hide nothing, or leaves a window's out until that fills.",
)
def transformers_masks(registry: "type[AttentionMaskInterface]") -> type:
    registry.register("sdpa", wrapped(_mask, registry()["sdpa"]))
    return registry


def _attend(theirs: Theirs[object], module: torch.nn.Module, *tensors: Tensor, **options: Any) -> object:
    if not _is_traced() or getattr(module, "num_key_value_groups", 1) == 1:
        return theirs(module, *tensors, **options)
    active = {name: value for name, value in options.items() if value is not None and value is not False}
    mask = tensors[3] if len(tensors) == 4 else active.pop("attention_mask", None)
    if len(tensors) not in (3, 4) or active.keys() - {"dropout", "scaling", "is_causal", *_IDLE_OPTIONS}:
        return theirs(module, *tensors, **options)
    query, key, value = tensors[:3]
    if (is_causal := options.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", True)
    is_causal = bool(mask is None and is_causal and query.shape[2] > 1)
    dropout, scale = active.get("dropout", 0.0), active.get("scaling")
    result = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=True
    )
    return result.transpose(1, 2).contiguous(), None


@replaces(
    "transformers.modeling_utils:AttentionInterface",
    reason="With a mask it copies or regroups heads, for CUDA's kernels. Ours read them in place.",
)
def transformers_attention(registry: "type[AttentionInterface]") -> type:
    registry.register("sdpa", wrapped(_attend, registry()["sdpa"]))
    return registry
