"""`scaled_dot_product_attention`, as one kernel."""

import math
from typing import Any

import torch

from .emit import launch
from .stand_ins import FLOATS, STAND_INS, define, is_transformed
from .table import aten, lowers

_MAX_DEPTH = 512  # Of the kernels. Deeper heads go through torch's products, which stay on the GPU.


def _empty_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Heads lie within positions if they do in the query, so that merging them again is a view."""
    batch, heads, length, _ = query.shape
    if query.stride(3) == 1 and query.stride(1) < query.stride(2):
        return query.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2)
    return query.new_empty(batch, heads, length, value.shape[3])


def _attention_in_parts(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float,
) -> torch.Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    parts = aten._scaled_dot_product_attention_math(
        query, key, value, mask, 0.0, causal, scale=scale, enable_gqa=True
    )
    result: torch.Tensor = parts[0]
    return result


_ATTENTION = define(
    "attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, Scalar scale) -> Tensor",
    _empty_attention,
    _attention_in_parts,
)


@lowers(_ATTENTION)
def _lower_attention(out: torch.Tensor, *args: Any) -> None:
    *tensors, causal, scale = args
    launch("attention", tensors, [out], {"causal": causal, "scale": scale})


def _is_usual(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, grouped: bool) -> bool:
    """Torch's own definition takes the other calls, and raises for those that are wrong."""
    if not 2 <= query.dim() == key.dim() == value.dim() <= 4 or query.dtype not in FLOATS:
        return False
    q, k, v = ((1, 1, *tensor.shape)[-4:] for tensor in (query, key, value))
    if mask is not None:
        fitting = all(
            size == 1 or size == full
            for size, full in zip(reversed(mask.shape), (k[2], *q[2::-1]), strict=False)
        )
        if (
            not fitting
            or mask.dim() > query.dim()
            or mask.dtype not in (torch.bool, torch.float32, query.dtype)
        ):
            return False
    return (
        query.dtype == key.dtype == value.dtype
        and query.numel() * key.numel() * value.numel() > 0
        and (q[3], k[2]) == (k[3], v[2])
        and max(q[3], v[3]) <= _MAX_DEPTH
        and all(
            other[0] == q[0] and (q[1] % other[1] == 0 if grouped else other[1] in (1, q[1]))
            for other in (k, v)
        )
    )


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_plain = not dropout_p and not (is_causal and attn_mask is not None) and not is_transformed()
    if not (is_plain and _is_usual(query, key, value, attn_mask, enable_gqa)):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return aten.scaled_dot_product_attention.default.decompose(
            *arguments, scale=scale, enable_gqa=enable_gqa
        )
    tensors = [
        t if t is None or t.dim() == 4 else t[(None,) * (4 - t.dim())] for t in (query, key, value, attn_mask)
    ]
    result = _ATTENTION(*tensors, is_causal, int(query.shape[-1]) ** -0.5 if scale is None else scale)
    return result if query.dim() == 4 else result[(0,) * (4 - query.dim())]


STAND_INS[aten.scaled_dot_product_attention.default] = _attention
