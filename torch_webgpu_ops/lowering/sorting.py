"""`sort` and `topk`. A kernel finds the order, and a gather takes the values."""

import math
from collections.abc import Sequence

import torch

from .emit import launch
from .table import aten, lowers


def _first_in_order(out: Sequence[torch.Tensor], x: torch.Tensor, dim: int, descending: bool) -> None:
    values, indices, x = (torch.atleast_1d(tensor).transpose(dim, -1) for tensor in (*out, x))
    if not values.numel():
        return
    rows, count = math.prod(x.shape[:-1]), values.shape[-1]
    order = indices if indices.is_contiguous() else indices.new_empty(indices.shape)
    launch(
        "sort",
        [x.reshape(rows, x.shape[-1])],
        [order.view(rows, count)],
        {"count": count, "descending": descending},
    )
    indices.copy_(order)
    values.copy_(x.gather(-1, order))


@lowers(aten.sort.default, aten.sort.stable)
def _sort(
    out: Sequence[torch.Tensor], x: torch.Tensor, dim: int = -1, descending: bool = False, stable: bool = True
) -> None:
    _first_in_order(out, x, dim, descending)


@lowers(aten.topk)
def _topk(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> None:
    _first_in_order(out, x, dim, largest)
