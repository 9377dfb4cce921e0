"""`sort`, `topk` and medians."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...emit import launch
from ...table import Tensors, aten, lowers

# It takes the number of a line's NaNs, which sort last, and its length. It gives a place in the order.
Rank = Callable[[Tensor, int], Tensor]


def _first_in_order(out: Tensors, x: Tensor, dim: int, descending: bool) -> None:
    values, indices, x = (torch.atleast_1d(tensor).transpose(dim, -1) for tensor in (*out, x))
    if not values.numel():
        return
    rows, count = math.prod(x.shape[:-1]), values.shape[-1]
    dense = [it if it.is_contiguous() else it.new_empty(it.shape) for it in (values, indices)]
    attrs = {"count": count, "descending": descending}
    launch("sort", [x.reshape(rows, x.shape[-1])], [it.view(rows, count) for it in dense], attrs)
    values.copy_(dense[0])
    indices.copy_(dense[1])


@lowers(aten.sort.default, aten.sort.stable)
def _sort(out: Tensors, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> None:
    _first_in_order(out, x, dim, descending)


@lowers(aten.topk)
def _topk(out: Tensors, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> None:
    _first_in_order(out, x, dim, largest)


def _at_rank(out: Tensors, x: Tensor, dim: int, rank: Rank) -> None:
    x = torch.atleast_1d(x)
    if not x.shape[dim] or x.dtype == torch.bool:
        raise NoVariantError("the row is empty, or of bools")
    values, indices = x.sort(dim=dim, stable=True)
    places = rank(x.isnan().sum(dim, keepdim=True), x.shape[dim])
    for result, in_order in zip(out, (values, indices), strict=False):
        result.copy_(in_order.gather(dim, places).view(result.shape))


@lowers(aten.kthvalue)
def _kth(out: Tensors, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> None:
    _at_rank(out, x, dim, lambda nans, length: torch.full_like(nans, k - 1))


def _median(rank: Rank, out: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
    if dim is None:
        return _at_rank([out], x.reshape(-1), 0, rank)
    _at_rank(out, x, dim, rank)


lowers(aten.median)(
    functools.partial(_median, lambda nans, length: torch.where(nans > 0, length - nans, (length - 1) // 2))
)
lowers(aten.nanmedian)(functools.partial(_median, lambda nans, length: (length - 1 - nans).clamp(min=0) >> 1))


@lowers(aten.mode)
def _mode(out: Tensors, x: Tensor, dim: int = -1, keepdim: bool = False) -> None:
    """Gives the least of the most frequent values, at its last place."""
    x = torch.atleast_1d(x).movedim(dim, -1)
    if not x.shape[-1]:
        raise NoVariantError("the row is empty")
    values, indices = x.sort(stable=True)
    places = torch.arange(x.shape[-1], device=x.device, dtype=torch.int32)
    run_starts = places.where(values != values.roll(1, -1), 0).cummax(-1)[0]
    end_of_longest = (places - run_starts).argmax(-1, keepdim=True)
    for result, in_order in zip(out, (values, indices), strict=True):
        result.copy_(in_order.gather(-1, end_of_longest).reshape(result.shape))
