"""`scaled_dot_product_attention`, as one kernel, and its gradient."""

import functools
from typing import Any

import torch
from torch import Tensor

from ....planner.fitting import decide
from ....planner.manifest.catalog import Catalog
from ....planner.profile import DeviceProfile
from ....planner.templates.functions import least
from ....runtime.custom_ops import pulled_back
from ....runtime.settings import current_settings
from ....runtime.tensors import dtype_name
from ....symbolic.numbers import as_number, as_numbers, usual
from ...emit import launch
from ...stand_ins import FLOATS, STAND_INS, define, define_whole, is_transformed
from ...table import Tensors, aten, lowers
from ...tape import ACTIVE
from . import attention_products
from .attention_math import attention_in_parts
from .attention_products import Operands


@functools.lru_cache(maxsize=64)
def _fits_registers(catalog: Catalog, depth: int) -> bool:
    """It is asked before a device is known, as when Dynamo traces."""
    return decide(
        catalog.decider("attention", "fitsRegisters"), DeviceProfile(), "fitsRegisters", {"depth": depth}
    )


def _fits_the_kernels(depth: int) -> bool:
    """Deeper heads go through torch's products, which stay on the GPU."""
    # To hash a symbolic depth would make Dynamo compile again for each other one.
    ask = _fits_registers if type(depth) is int else _fits_registers.__wrapped__
    return ask(current_settings().catalog, depth)


def _empty_attention(query: Tensor, key: Tensor, value: Tensor, *options: object) -> Tensor:
    """Heads lie within positions if they do in the query, so that merging them again is a view."""
    batch, heads, length, _ = query.shape
    if query.stride(3) == 1 and query.stride(1) < query.stride(2):
        return query.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2)
    return query.new_empty(batch, heads, length, value.shape[3])


def _empty_gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensors:
    return tuple(_empty_attention(tensor, tensor, tensor) for tensor in (query, key, value))


def _gradients_on_cpu(grad: Tensor, *args: Any) -> Tensors:
    return pulled_back(lambda *tensors: attention_in_parts(*tensors, *args[3:]), args[:3], grad)


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, "
    "bool causal, Scalar scale, Scalar chance"
)
_GRADIENTS = define_whole(
    "attention_backward",
    f"(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _empty_gradients,
    _gradients_on_cpu,
)
_ATTENTION = define(
    "attention",
    f"({_ARGUMENTS}) -> Tensor",
    _empty_attention,
    attention_in_parts,
    lambda needs, *args: None if needs[3] else _GRADIENTS(*args),  # A mask's is as large as the scores.
)


def _runs_as_products(decision: str, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """A size that keeps changing counts as none, since the number of parts would change with it."""
    target, sizes = ACTIVE.get().graph.target, as_numbers((*query.shape[:3], key.shape[2]))
    if (
        target.variant is not None
        or key.shape[1] != value.shape[1]
        or not all(usual(size, 0) for size in sizes)
    ):
        return False
    facts = {"depth": as_number(torch.sym_max(query.shape[3], value.shape[3])), "length": least(*sizes[2:])}
    return target.decide("attention", decision, dtype=dtype_name(query.dtype), **facts)


@lowers(_ATTENTION)
def _lower_attention(out: Tensor, *args: Any) -> None:
    *tensors, seed, causal, scale, chance = args
    if seed is None and _runs_as_products("runsAsProducts", *tensors[:3]):
        return attention_products.attend(out, Operands(*args[:4], *args[5:7]))
    if seed is None:
        return launch("attention", tensors, [out], {"causal": causal, "scale": scale})
    launch("attention_dropout", [*tensors, seed], [out], {"causal": causal, "scale": scale, "chance": chance})


@lowers(_GRADIENTS)
def _lower_gradients(outs: Tensors, grad: Tensor, *args: Any) -> None:
    """Finds the statistics again, so that the forward pass saves nothing and any of its variants will do."""
    *tensors, causal, scale, chance = args
    if tensors[4] is None and _runs_as_products("gradientRunsAsProducts", *tensors[:3]):
        return attention_products.pull_back(outs, grad, Operands(*args[:4], *args[5:7]))
    attrs, (batch, heads, queries, _) = {"causal": causal, "scale": scale, "chance": chance}, grad.shape
    statistics = grad.new_empty((batch, heads, queries, 4), dtype=torch.float32)
    launch("attention_statistics", [*tensors, grad], [statistics], attrs)
    for name, out in zip(("query", "key", "value"), outs, strict=True):
        is_shared = out.shape[1] != heads
        each = out.new_empty((batch, heads, *out.shape[2:]), dtype=torch.float32) if is_shared else out
        launch("attention_gradient", [*tensors, grad, statistics], [each], attrs | {"of": name})
        if is_shared:
            out.copy_(each.unflatten(1, (out.shape[1], -1)).sum(2))


def _is_usual(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Torch's own definition takes the other calls, and raises for those that are wrong."""
    if not 2 <= query.dim() == key.dim() == value.dim() <= 4 or query.dtype not in FLOATS:
        return False
    q, k, v = ((1, 1, *tensor.shape)[-4:] for tensor in (query, key, value))
    if mask is not None:
        sizes = zip(reversed(mask.shape), (k[2], *q[2::-1]), strict=False)
        fits = all(size == 1 or size == full for size, full in sizes) and mask.dim() <= query.dim()
        if not fits or mask.dtype not in (torch.bool, torch.float32, query.dtype):
            return False
    return (
        query.dtype == key.dtype == value.dtype
        and query.numel() * key.numel() * value.numel() > 0
        and (q[3], k[2]) == (k[3], v[2])
        and _fits_the_kernels(max(q[3], v[3]))
        and all(kv[0] == q[0] and (q[1] % kv[1] == 0 if grouped else kv[1] in (1, q[1])) for kv in (k, v))
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands = query, key, value, attn_mask
    is_plain = 0 <= dropout_p < 1 and not (is_causal and attn_mask is not None) and not is_transformed()
    if not (is_plain and _is_usual(query, key, value, attn_mask, enable_gqa)):
        decompose = aten.scaled_dot_product_attention.default.decompose
        return decompose(*operands, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    tensors = [t if t is None or t.dim() == 4 else t[(None,) * (4 - t.dim())] for t in operands]
    seed = torch.randint(2**31, (2,), dtype=torch.int32, device=query.device) if dropout_p else None
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    result = _ATTENTION(*tensors, seed, is_causal, scale, dropout_p)
    return result if query.dim() == 4 else result[(0,) * (4 - query.dim())]


STAND_INS[aten.scaled_dot_product_attention.default] = _attention
