"""`embedding_bag` and its gradients. Each row is scattered into its bag, or else into a spare one."""

from typing import Any

import torch
from torch import Tensor

from ....errors import BAD_OFFSETS, NoVariantError
from ...emit import checked
from ...table import Tensors, aten, lowers

_SUM, _MEAN, _MAX = range(3)


def _scattered(rows: Tensor, bags: Tensor, count: int, reduction: str) -> Tensor:
    """An empty bag gets zeros."""
    totals = rows.new_zeros(count + 1, *rows.shape[1:])
    if reduction == "sum":
        return totals.index_add_(0, bags, rows)[:count]
    return totals.scatter_reduce(
        0, bags.unsqueeze(1).expand(rows.shape), rows, reduction, include_self=False
    )[:count]


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def _bags(
    outs: Tensors,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> None:
    if table.dim() != 2 or indices.dim() != 1 or not table.is_floating_point() or not offsets.numel():
        raise NoVariantError("its arguments are unusual")
    length, count = indices.shape[0], outs[0].shape[0]
    is_in_order = (offsets <= length) & (offsets >= aten.constant_pad_nd(offsets, [1, -1]))
    offsets = checked(offsets, is_in_order & (offsets[0] == 0), BAD_OFFSETS)
    places = torch.arange(length, device=table.device, dtype=offsets.dtype)
    bags = (
        (torch.searchsorted(offsets, places, right=True) - 1)
        .clamp(min=0)
        .masked_fill(indices == padding, count)
    )
    sizes = _scattered(torch.ones_like(bags, dtype=torch.int32), bags, count, "sum")
    rows = aten.embedding(table, indices).float()
    rows = rows if factors is None else rows * factors.unsqueeze(1)
    totals = _scattered(rows, bags, count, "amax" if mode == _MAX else "sum")
    outs[0].copy_(totals / sizes.clamp(min=1).unsqueeze(1) if mode == _MEAN else totals)
    outs[1].copy_(bags)
    outs[2].zero_()[:count].copy_(sizes)
    if mode == _MAX and length:
        is_largest = rows == aten.constant_pad_nd(totals, [0, 0, 0, 1])[bags]
        first = _scattered(places.int().unsqueeze(1).where(is_largest, length - 1), bags, count, "amin")
        outs[3].copy_(indices[first])
    else:
        outs[3].zero_()


def _of_each_index(grad: Tensor, bags: Tensor) -> Tensor:
    return aten.embedding(aten.constant_pad_nd(grad.float(), [0, 0, 0, 1]), bags)


@lowers(aten._embedding_bag_dense_backward)
def _table_gradient(
    out: Tensor,
    grad: Tensor,
    indices: Tensor,
    bags: Tensor,
    sizes: Tensor,
    chosen: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    factors: Tensor | None,
    padding: int = -1,
) -> None:
    sizes = sizes[: grad.shape[0]].unsqueeze(1)
    if mode == _MAX:
        out.copy_(torch.zeros_like(out).scatter_add_(0, chosen.long(), grad.masked_fill(sizes == 0, 0)))
        return
    slopes = _of_each_index(grad.float() / sizes.clamp(min=1) if mode == _MEAN else grad, bags)
    slopes = slopes if factors is None else slopes * factors.unsqueeze(1)
    out.copy_(aten.embedding_dense_backward(slopes, indices, rows, padding, by_frequency))


@lowers(aten._embedding_bag_backward)
def _dense_or_sparse(out: Tensor, grad: Tensor, indices: Tensor, offsets: Tensor, *args: Any) -> None:
    if args[6]:
        raise NoVariantError("a sparse gradient has no kernel")
    _table_gradient(out, grad, indices, *args[:6], *args[7:])


@lowers(aten._embedding_bag_per_sample_weights_backward)
def _factor_gradient(
    out: Tensor,
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    mode: int,
    padding: int = -1,
) -> None:
    out.copy_(
        (_of_each_index(grad, bags) * aten.embedding(table, indices))
        .sum(1)
        .masked_fill(indices == padding, 0)
    )
