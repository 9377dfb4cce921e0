"""Running sums, products and extremes. Sums have a kernel, and the rest double their reach in each step."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...emit import launch
from ...table import SHAPE_RULES, Tensors, aten, lowers


@lowers(aten.cumsum)
def _cumsum(out: Tensor, x: Tensor, dim: int, **_: object) -> None:
    shape = out.shape or (1,)
    dim %= len(shape)
    lines = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    sums = torch.empty(lines, dtype=out.dtype, device="meta")
    launch("cumsum", [x.to(out.dtype).reshape(lines)], [sums], {})
    out.copy_(sums.view(out.shape))


def scan(outs: Tensors, tensors: Tensors, dim: int, join: Callable[[Tensors, Tensors], Tensors]) -> None:
    """`join` takes what stands for an earlier stretch, and for the one right after it."""
    tensors, gap = [torch.atleast_1d(tensor) for tensor in tensors], 1
    length = tensors[0].shape[dim]
    while gap < length:
        joined = join(*([t.narrow(dim, start, length - gap) for t in tensors] for start in (0, gap)))
        pairs = zip(tensors, joined, strict=True)
        tensors = [torch.cat([old.narrow(dim, 0, gap), new], dim) for old, new in pairs]
        gap *= 2
    for out, result in zip(outs, tensors, strict=True):
        out.copy_(result.view(out.shape))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


@lowers(aten.cumprod)
def _cumprod(out: Tensor, x: Tensor, dim: int, **_: object) -> None:
    scan([out], [_widened(x.to(out.dtype))], dim, lambda earlier, later: [earlier[0] * later[0]])


@lowers(aten.logcumsumexp, aten._logcumsumexp)
def _logcumsumexp(out: Tensor, x: Tensor, dim: int) -> None:
    if x.is_complex():
        raise NoVariantError("no kernel computes in complex64 the branch of the logarithm that the CPU takes")
    scan([out], [_widened(x)], dim, lambda earlier, later: [earlier[0].logaddexp(later[0])])


def _running_extreme(holds_out: Callable[..., Tensor], out: Tensors, x: Tensor, dim: int) -> None:
    """Of equal values, and of NaNs, the last counts."""

    def join(earlier: Tensors, later: Tensors) -> Tensors:
        wins = holds_out(later[0], earlier[0]) | later[0].isnan()
        return [torch.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    x = torch.atleast_1d(x)
    places = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    scan(out, [x, places.expand(x.shape)], dim, join)


lowers(aten.cummax)(functools.partial(_running_extreme, torch.ge))
lowers(aten.cummin)(functools.partial(_running_extreme, torch.le))
SHAPE_RULES[aten._logcumsumexp.default] = aten.logcumsumexp.default
