"""Ops that move or make elements and compute nothing: copy, cast, fill, concatenate."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.node import Node, constant, coordinate, kind_of, load
from ....planner.layout import DTYPES, FLOAT8S
from ....runtime.tensors import dtype_name
from ....symbolic.numbers import as_number, traced
from ....torch_private import OpOverload, OpOverloadPacket
from ...emit import Operand, assign, operand
from ...pairs import Pairs
from ...table import aten, lowers
from ...tape import ACTIVE, view_of

_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 8: torch.int64}


def _computes_in(dtype: torch.dtype) -> bool:
    return dtype_name(dtype) in DTYPES and dtype_name(dtype) not in FLOAT8S


def _within_float8(value: Node) -> Node:
    """Newer releases of torch give e4m3's largest value for what is past it, and older ones NaN."""
    most = torch.finfo(torch.float8_e4m3fn).max
    if torch.full((1,), math.inf, device="cpu").to(torch.float8_e4m3fn).item() != most:
        return value
    return (value > most).choose(most, (value < -most).choose(-most, value))


@lowers(aten.copy_.default, aten.copy.default)
def _copy_into(out: Tensor, _: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    _copy(out, source)


@lowers(aten.clone, aten._to_copy, aten.lift_fresh_copy)
def _copy(out: Tensor, source: Tensor, **options: object) -> None:
    if source.is_meta and out.dtype == source.dtype:
        if out.is_complex():
            return _copy(torch.view_as_real(out), torch.view_as_real(source))
        if not _computes_in(out.dtype) and out.itemsize in _BY_ITEMSIZE:  # Only bits move.
            out, source = (tensor.view(_BY_ITEMSIZE[out.itemsize]) for tensor in (out, source))
        if view_of(out).same_elements(view_of(source)):
            return
    if out.dtype == torch.float8_e4m3fn and not source.is_complex():
        return assign(out, _within_float8(operand(source, out.shape, torch.float32)))
    if not (out.is_complex() or source.is_complex()):
        return assign(out, operand(source, out.shape, out.dtype))
    pairs = Pairs(out)
    value = pairs.pair(source, source.dtype if source.is_complex() else out.dtype)
    pairs.assign(value if out.is_complex() else value.is_nonzero() if out.dtype == torch.bool else value.real)


@traced
def _rounded_on_cpu(dtype: torch.dtype, value: float, count: int) -> float:
    return torch.full((count,), value, dtype=dtype, device="cpu").tolist()[0]


def as_scalar_of(dtype: torch.dtype, value: Operand, is_alone: bool = False) -> Tensor:
    """Makes a number a CPU tensor, and raises as torch does if it overflows the dtype.

    A number that fills one element alone may become a half's infinity. A tensor stays as it is.
    """
    if isinstance(value, Tensor):
        return value
    return ACTIVE.get().cpu_number(_rounded_on_cpu(dtype, as_number(value), 1 if is_alone else 2), dtype)


@lowers(aten.fill_, aten.fill, aten.full.default, aten.full_like)
def _fill(out: Tensor, _: object, value: Operand, **options: object) -> None:
    _copy(out, as_scalar_of(out.dtype, value, is_alone=out.numel() == 1))


@lowers(aten.new_full)
def _new_full(out: Tensor, like: Tensor, size: object, value: float, **options: object) -> None:
    _fill(out, like, value)


@lowers(aten.scalar_tensor)
def _scalar(out: Tensor, value: float, **options: object) -> None:
    _fill(out, None, value)


@lowers(aten.zero_, aten.zeros.default, aten.zeros_like, aten.new_zeros)
def _zeros(out: Tensor, *args: object, **options: object) -> None:
    _fill(out, None, 0)


@lowers(aten.ones.default, aten.ones_like, aten.new_ones)
def _ones(out: Tensor, *args: object, **options: object) -> None:
    _fill(out, None, 1)


@lowers(aten.eye)
def _eye(out: Tensor, *sizes: int, **options: object) -> None:
    """Torch's decomposition counts in the narrowest dtype that will do, which may have no kernel."""
    rows, columns = (torch.arange(size, device=out.device) for size in out.shape)
    out.copy_(rows.unsqueeze(1) == columns)


@lowers(aten.arange)
def _arange(out: Tensor, *bounds: float, **options: object) -> None:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if out.dtype == torch.bool or not (out.is_floating_point() or (start % 1, step % 1) == (0, 0)):
        raise NoVariantError("a range of integers has fractional bounds")
    kind = kind_of(dtype_name(out.dtype))
    assign(out, coordinate(tuple(out.shape), 0).as_kind(kind) * step + constant(start, kind))


@lowers(aten.linspace.default)
def _linspace(out: Tensor, start: float, end: float, steps: int, **options: object) -> None:
    if not out.is_floating_point():
        raise NoVariantError("a range of integers has fractional bounds")
    for bound in (start, end) if steps > 1 else ():
        as_scalar_of(out.dtype, bound)
    end = end if steps > 1 else start
    index = coordinate((steps,), 0).as_kind(kind_of(dtype_name(out.dtype)))
    step = (end - start) / max(steps - 1, 1)
    assign(out, (index < steps / 2).choose(start + index * step, end - (steps - 1 - index) * step))


@lowers(aten.logspace.default)
def _logspace(out: Tensor, start: float, end: float, steps: int, base: float = 10, **options: object) -> None:
    """The CPU computes it in float64 too. Its exponents would lose too much in float32."""
    if not out.is_floating_point():
        raise NoVariantError("a range of integers has fractional bounds")
    out.copy_(torch.pow(base, torch.linspace(start, end, steps, dtype=torch.float64, device=out.device)))


@lowers(aten.cat.default)
def _cat(out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
    parts, dim = [tensor for tensor in tensors if tensor.numel()], dim % out.dim()
    if len(parts) == 2 and parts[0].shape == parts[1].shape and _computes_in(out.dtype):
        # As one expression it fuses with its neighbours, which a rotary embedding needs.
        halves = out.unflatten(dim, (2, -1))
        first, second = (operand(part.unsqueeze(dim), halves.shape, out.dtype) for part in parts)
        assign(halves, (coordinate(tuple(halves.shape), dim) < 1).choose(first, second))
        return
    places = out.split([part.shape[dim] for part in parts], dim) if parts else ()
    for part, place in zip(parts, places, strict=True):
        _copy(place, part)


@lowers(aten.flip)
def _flip(out: Tensor, source: Tensor, dims: Sequence[int]) -> None:
    view = view_of(source)
    axes = {dim % source.dim() for dim in dims if source.dim()}
    strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(view.strides))
    last = view.offset + sum((view.shape[axis] - 1) * view.strides[axis] for axis in axes)
    assign(out, load(view._replace(strides=strides, offset=last)))


@lowers(aten.repeat)
def _repeat(out: Tensor, source: Tensor, repeats: Sequence[int]) -> None:
    shape = [1] * (len(repeats) - source.dim()) + list(source.shape)
    if out.numel():
        tiles = out.view([size for pair in zip(repeats, shape, strict=True) for size in pair])
        _copy(tiles, source.view([size for extent in shape for size in (1, extent)]))


@lowers(aten.constant_pad_nd)
def _pad(out: Tensor, source: Tensor, pad: Sequence[int], value: float = 0) -> None:
    _fill(out, None, value)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        kept = source.shape[-back] + min(before, 0) + min(after, 0)
        if kept <= 0:
            return
        source, out = source.narrow(-back, max(-before, 0), kept), out.narrow(-back, max(before, 0), kept)
    _copy(out, source)


def _lower_view_scatter(op: OpOverloadPacket, part_of: OpOverload) -> None:
    @lowers(op)
    def lowering(out: Tensor, base: Tensor, part: Tensor, *where: int | None) -> None:
        place = part_of(out, *where)
        if place.shape != part.shape:
            raise NoVariantError("the part has another shape than its place")
        _copy(out, base)
        _copy(place, part)


_lower_view_scatter(aten.slice_scatter, aten.slice.Tensor)
_lower_view_scatter(aten.select_scatter, aten.select.int)
_lower_view_scatter(aten.diagonal_scatter, aten.diagonal.default)
