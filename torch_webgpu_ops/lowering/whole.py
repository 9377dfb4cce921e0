"""Attention and RMS norm. Torch would take them apart above any device, so each has a private op of ours."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..runtime.opaque import opaque
from .emit import launch
from .norms import rms_norm
from .table import PRIVATE, aten, lowers

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MAX_DEPTH = 512  # Of the kernels. Deeper heads go through torch's products, which stay on the GPU.


def _define(
    name: str, signature: str, fake: Callable[..., torch.Tensor], in_parts: Callable[..., Any]
) -> Any:
    """The gradient computes `in_parts` again, so the forward pass keeps nothing but its arguments."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs))
        ctx.options = [None if torch.is_tensor(value) else value for value in inputs]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        args = [
            option if tensor is None else tensor
            for tensor, option in zip(ctx.saved_tensors, ctx.options, strict=True)
        ]
        wanted = {index: args[index] for index, needed in enumerate(ctx.needs_input_grad) if needed}
        pull_back = torch.func.vjp(lambda given: in_parts(*(dict(enumerate(args)) | given).values()), wanted)[
            1
        ]
        return tuple(map(pull_back(grad)[0].get, range(len(args))))

    PRIVATE.define(name + signature)
    PRIVATE.impl(name, lambda *args: fake(*args).copy_(in_parts(*args)), "CPU")
    torch.library.register_fake(f"webgpu_private::{name}", fake, lib=PRIVATE)
    torch.library.register_autograd(f"webgpu_private::{name}", backward, setup_context=save, lib=PRIVATE)
    return getattr(torch.ops.webgpu_private, name).default


def _empty_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Heads lie within positions if they do in the query, so that merging them again is a view."""
    batch, heads, length, _ = query.shape
    if query.stride(1) < query.stride(2):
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


_ATTENTION = _define(
    "attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale) -> Tensor",
    _empty_attention,
    _attention_in_parts,
)
_RMS_NORM = _define(
    "rms_norm",
    "(Tensor input, SymInt[] shape, Tensor? weight, float? eps) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
    aten.rms_norm.default.decompose,
)
lowers(_RMS_NORM)(rms_norm)


@lowers(_ATTENTION)
def _lower_attention(out: torch.Tensor, *args: Any) -> None:
    *tensors, causal, scale = args
    launch("attention", tensors, [out], {"causal": causal, "scale": scale})


def _is_transformed() -> bool:
    """Function transforms and forward-mode gradients know torch's ops, and not ours."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _is_usual(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, grouped: bool) -> bool:
    """Torch's own definition takes the other calls, and raises for those that are wrong."""
    if not 2 <= query.dim() == key.dim() == value.dim() <= 4 or query.dtype not in _FLOATS:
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


@opaque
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
    is_plain = not dropout_p and not (is_causal and attn_mask is not None) and not _is_transformed()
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


@opaque
def _rms_norm(
    x: torch.Tensor, shape: Sequence[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> Any:
    fits = 0 < len(shape) <= x.dim() and list(x.shape[-len(shape) :]) == list(shape) and x.dtype in _FLOATS
    if (
        fits
        and (weight is None or (list(weight.shape), weight.dtype) == (list(shape), x.dtype))
        and not _is_transformed()
    ):
        return _RMS_NORM(x, shape, weight, eps)
    return aten.rms_norm.default.decompose(x, shape, weight, eps)


# What the device runs in place of torch's definitions.
KEPT_WHOLE: dict[Any, Any] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.rms_norm.default: _rms_norm,
}
