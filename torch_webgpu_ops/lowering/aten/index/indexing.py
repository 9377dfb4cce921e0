"""Gathers and scatters. An index out of range touches nothing, and is reported at the next read.

Checking at once would make every gather wait for the GPU.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....errors import BAD_INDEX, NoVariantError
from ....ir.node import Node, load
from ....ir.view import View
from ....symbolic.numbers import as_numbers
from ....torch_private import OpOverload
from ...emit import Operand, assign, operand
from ...table import SHAPE_RULES, aten, lowers
from ...tape import view_of
from ..pointwise.copies import as_scalar_of
from .scatters import scatter

Shape = tuple[int, ...]
# Each axis of a tensor follows an axis of the job, or a tensor of indices.
Axes = Sequence[int | Tensor]


def _indexed(tensor: Tensor, axes: Axes, shape: Shape, wraps: bool) -> tuple[View, Node, Node]:
    """Returns the view, how far the indices move it, and whether they are in range.

    `wraps` allows negative indices.
    """
    view, shape, strides, reach = view_of(tensor), as_numbers(shape), [0] * len(shape), 0
    moves, checks = [], []
    for axis, size, stride in zip(axes, view.shape, view.strides, strict=True):
        if isinstance(axis, int):
            strides[axis] = stride
            continue
        if axis.dtype not in (torch.int64, torch.int32) or (size == 0 and axis.numel()):
            raise NoVariantError(f"the indices are {axis.dtype}, for an axis of {size}")
        index = operand(axis, shape, torch.int64)
        index = (index < 0).choose(index + size, index) if wraps else index
        checks.append((index >= 0) & (index < size))
        moves.append(index.as_kind("u32") * stride)
        reach += max(size - 1, 0) * stride
    is_valid = functools.reduce(Node.__and__, checks)
    moved = is_valid.choose(functools.reduce(Node.__add__, moves), 0).checked(is_valid, BAD_INDEX)
    return view._replace(shape=shape, strides=tuple(strides), reach=reach), moved, is_valid


def _gather(out: Tensor, source: Tensor, axes: Axes, wraps: bool = False) -> None:
    view, moved, _ = _indexed(source, axes, tuple(out.shape), wraps)
    assign(out, load(view, moved))


def _scatter(
    out: Tensor,
    base: Tensor,
    axes: Axes,
    shape: Shape,
    value: Node,
    combines: str | None,
    wraps: bool = False,
) -> None:
    if out is not base:
        out.copy_(base)
    scatter(torch.atleast_1d(out), lambda tensor: _indexed(tensor, axes, shape, wraps), value, combines)


def _along(rank: int, dim: int, index: Tensor) -> Axes:
    return [index if axis == dim % rank else axis for axis in range(rank)]


def _whole_slices(rank: int, dim: int, index: Tensor) -> Axes:
    if index.dim() > 1:
        raise NoVariantError("the indices are not a vector")
    return _along(rank, dim, index.view(index.numel(), *[1] * (rank - 1 - dim % rank)))


def _require_dtype(source: Operand, out: Tensor) -> None:
    if isinstance(source, Tensor) and source.dtype != out.dtype:
        raise NoVariantError("the source has another dtype")


@lowers(aten.embedding)
def _embedding(out: Tensor, weight: Tensor, index: Tensor, *_: object) -> None:
    _gather(out, weight, [index.unsqueeze(-1), index.dim()])


@lowers(aten.embedding_dense_backward)
def _embedding_gradient(
    out: Tensor, grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool
) -> None:
    sums = torch.zeros_like(out, dtype=torch.promote_types(out.dtype, torch.float32))
    terms = grad.to(sums.dtype).masked_fill((index == padding).unsqueeze(-1), 0)
    sums.index_put_((index,), terms, accumulate=True)
    if by_frequency:
        counts = index.new_zeros(rows, dtype=torch.int32)
        counts.index_put_((index,), torch.ones_like(index, dtype=torch.int32), accumulate=True)
        sums = sums / counts.clamp_min(1).unsqueeze(-1)
    out.copy_(sums.to(out.dtype))


@lowers(aten.index_select)
def _index_select(out: Tensor, source: Tensor, dim: int, index: Tensor) -> None:
    out, source = torch.atleast_1d(out, source)
    _gather(out, source, _whole_slices(source.dim(), dim, index))


@lowers(aten.gather)
def _gather_along(out: Tensor, source: Tensor, dim: int, index: Tensor, **_: object) -> None:
    if index.numel():
        out, source, index = torch.atleast_1d(out, source, index)
        _gather(out, source, _along(source.dim(), dim, index))


def _advanced(tensor: Tensor, indices: Sequence[Tensor | None]) -> tuple[Axes, Shape]:
    """By NumPy's rule, the indices' axes stand where they were, or first if they are not neighbours."""
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not by_axis or len(indices) > tensor.dim() or any(index.itemsize == 1 for index in by_axis.values()):
        raise NoVariantError("a mask selects a number of elements that only the data tells")
    try:
        common = torch.broadcast_shapes(*(index.shape for index in by_axis.values()))
    except RuntimeError as fault:
        raise NoVariantError(str(fault)) from None
    rest = [axis for axis in range(tensor.dim()) if axis not in by_axis]
    before = min(by_axis) if max(by_axis) - min(by_axis) < len(by_axis) else 0
    shape = [tensor.shape[axis] for axis in rest]
    shape[before:before] = common
    axes: dict[int, int | Tensor] = {a: at + len(common) * (at >= before) for at, a in enumerate(rest)}
    for axis, index in by_axis.items():
        axes[axis] = index.view(*index.shape, *[1] * (len(rest) - before), 1).squeeze(-1)
    return [axes[axis] for axis in range(tensor.dim())], tuple(shape)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(out: Tensor, source: Tensor, indices: Sequence[Tensor | None]) -> None:
    _gather(out, source, _advanced(source, indices)[0], wraps=True)


@lowers(aten.index_put_.default, aten.index_put.default, aten._unsafe_index_put, aten._index_put_impl_)
def _index_put(
    out: Tensor,
    base: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> None:
    _require_dtype(values, out)
    *leading, mask = indices or [None]
    if mask is not None and mask.dtype == torch.bool and values.numel() == 1 and not accumulate:
        covered = base.shape[len(leading) :][: mask.dim()]
        if all(index is None for index in leading) and mask.shape == covered:
            spread = mask.view(*covered, *[1] * (base.dim() - len(leading) - mask.dim()), 1).squeeze(-1)
            out.copy_(torch.where(spread, values.view(()), base))
            return
    axes, shape = _advanced(base, indices)
    while values.dim() > len(shape) and values.shape[0] == 1:
        values = values[0]
    value = operand(values, shape, out.dtype)
    _scatter(out, base, axes, shape, value, "add" if accumulate else None, wraps=True)


def scatter_along(
    combines: str | None, out: Tensor, base: Tensor, dim: int, index: Tensor, source: Operand
) -> None:
    _require_dtype(source, out)
    if not index.numel():
        out.copy_(base)
        return
    index = torch.atleast_1d(index)
    if isinstance(source, Tensor):
        source = torch.atleast_1d(source)[tuple(map(slice, index.shape))]
    value = operand(as_scalar_of(out.dtype, source), index.shape, out.dtype)
    _scatter(out, base, _along(index.dim(), dim, index), tuple(index.shape), value, combines)


for _packet in (aten.scatter, aten.scatter_):
    lowers(_packet.src, _packet.value)(functools.partial(scatter_along, None))
lowers(aten.scatter_add, aten.scatter_add_)(functools.partial(scatter_along, "add"))


def _scatter_slices(
    adds: bool, out: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1
) -> None:
    _require_dtype(source, out)
    source, shape = torch.atleast_1d(source), list(base.shape or (1,))
    shape[dim] = index.numel()
    if list(source.shape) != shape or (not adds and index.dtype != torch.int64):
        raise NoVariantError("the source does not match the indices")
    value = operand(source, shape, out.dtype)
    value = value if alpha == 1 else (value * alpha).cast(view_of(out).dtype)
    _scatter(out, base, _whole_slices(len(shape), dim, index), tuple(shape), value, "add" if adds else None)


lowers(aten.index_copy, aten.index_copy_)(functools.partial(_scatter_slices, False))
lowers(aten.index_add, aten.index_add_)(functools.partial(_scatter_slices, True))


@lowers(aten.index_fill, aten.index_fill_)
def _index_fill(out: Tensor, base: Tensor, dim: int, index: Tensor, value: Operand) -> None:
    shape = list(base.shape or (1,))
    shape[dim] = index.numel()
    filler = operand(as_scalar_of(out.dtype, value), shape, out.dtype)
    axes = _whole_slices(len(shape), dim, index)
    _scatter(out, base, axes, tuple(shape), filler, combines=None, wraps=True)


@lowers(aten.take)
def _take(out: Tensor, source: Tensor, index: Tensor) -> None:
    _gather(out, source.reshape(-1), [index], wraps=True)


@lowers(aten.put, aten.put_)
def _put(out: Tensor, base: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> None:
    if index.numel() != source.numel() or index.dtype != torch.int64:
        raise NoVariantError("the source does not match the indices")
    out.copy_(base.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).view(out.shape))


def _with_value_here(op: OpOverload, *args: Any) -> Tensor:
    """Torch's shape rule lets the value be a CPU tensor only for its own devices."""
    return op(*args[:-1], args[-1] if args[-1].is_meta else torch.empty_like(args[-1], device="meta"))


for _op in (
    aten.masked_fill.Tensor,
    aten.index_fill.int_Tensor,
    aten.index_fill_.int_Tensor,
    aten.copysign.Tensor,
):
    SHAPE_RULES[_op] = functools.partial(_with_value_here, _op)
