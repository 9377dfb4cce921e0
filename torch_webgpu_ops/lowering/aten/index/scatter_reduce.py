"""Scatters that combine what meets in one place by other means than a plain sum."""

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...emit import Operand
from ...table import aten, lowers
from .indexing import scatter_along

_OPS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _neutral(op: str, dtype: torch.dtype) -> float:
    is_float = dtype.is_floating_point or dtype.is_complex
    least, most = (-torch.inf, torch.inf) if is_float else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return {"add": 0, "multiply": 1, "maximum": least, "minimum": most}[op]


def _combined(op: str, start: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if start.dtype != torch.int64 or op == "add":
        result = torch.empty_like(start)
        scatter_along(op, result, start, dim, index, source)
        return result
    if op == "multiply":
        raise NoVariantError("no kernel multiplies int64 in place")
    # An atomic holds one word. So the high words go first, and then the low words of those that have won.
    highs = [(tensor >> 32).int() for tensor in (start, source)]
    lows = [(tensor - 2**31).int() for tensor in (start, source)]
    high = _combined(op, highs[0], dim, index, highs[1])
    rivals = high, high.gather(dim, index)
    lows = [
        low.masked_fill(word != best, _neutral(op, low.dtype))
        for low, word, best in zip(lows, highs, rivals, strict=True)
    ]
    return (high.long() << 32) + _combined(op, lows[0], dim, index, lows[1]) + 2**31


@lowers(aten.scatter_reduce, aten.scatter_reduce_)
def _scatter_reduce(
    out: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> None:
    if reduce not in _OPS or source.dtype != base.dtype or (reduce, base.dtype) == ("mean", torch.bool):
        raise NoVariantError("the reduction is unknown, or the source has another dtype")
    if not index.numel():
        out.copy_(base)
        return
    wide = base.dtype if base.itemsize >= 4 else torch.float32 if base.is_floating_point() else torch.int32
    start, index, source = torch.atleast_1d(base.to(wide), index, source.to(wide))
    source, op = source[tuple(map(slice, index.shape))], _OPS[reduce]
    start = start if include_self else start.scatter(dim, index, _neutral(op, wide))
    result = _combined(op, start, dim, index, source)
    if reduce == "mean":
        counts = torch.full_like(start, include_self, dtype=torch.int64)
        counts = counts.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64)).clamp(min=1)
        result = result / counts if base.is_floating_point() else result.to(base.dtype) // counts
    out.copy_(result.view(out.shape))


@lowers(aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_.reduce, aten.scatter_.value_reduce)
def _scatter(out: Tensor, base: Tensor, dim: int, index: Tensor, source: Operand, reduce: str) -> None:
    source = source if torch.is_tensor(source) else base.new_full(index.shape, source)
    _scatter_reduce(out, base, dim, index, source, {"add": "sum", "multiply": "prod"}.get(reduce, ""))


@lowers(aten.index_reduce, aten.index_reduce_)
def _index_reduce(
    out: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool
) -> None:
    source, shape = torch.atleast_1d(source), list(base.shape or (1,))
    shape[dim] = index.numel()
    if list(source.shape) != shape or index.dim() > 1 or reduce == "sum":
        raise NoVariantError("the source does not match the indices")
    index = index.view(index.numel(), *[1] * (len(shape) - 1 - dim % len(shape))).expand(shape)
    _scatter_reduce(out, base, dim, index, source, reduce, **options)
