"""Ops that search, count and select by the data, where the size of the result is known beforehand."""

import math
from typing import Any

import torch
from torch import Tensor

from ....errors import BAD_COUNT, BAD_RANGE, NoVariantError
from ....symbolic.numbers import as_number, traced
from ...emit import Operand, assign, checked, operand
from ...table import SHAPE_RULES, aten, lowers


def _places_among(flags: Tensor) -> Tensor:
    """Counts, for each true entry of a vector, how many come before it."""
    return flags.cumsum(0, dtype=torch.int32) - 1


@lowers(aten.searchsorted)
def _search(
    out: Tensor, edges: Tensor, values: Operand, right: bool = False, side: str | None = None, **options: Any
) -> None:
    """Searches by halving. Each step is a gather, and fusion joins as many as fit."""
    if options.get("sorter") is not None:
        edges = edges.gather(-1, options["sorter"])
    length, dtype = edges.shape[-1], torch.result_type(edges, values)
    sought = out.new_empty(out.shape, dtype=dtype)
    assign(sought, operand(values, out.shape, dtype))
    sought, edges = sought.reshape(-1) if edges.dim() == 1 else sought, edges.to(dtype)
    low, high = (torch.full_like(sought, end, dtype=torch.int32) for end in (0, length))
    for _ in range(traced(int.bit_length)(as_number(length))):
        middle = (low + high) >> 1
        edge = edges.gather(-1, middle.clamp(max=length - 1))
        is_left = (edge > sought if right or side == "right" else edge >= sought) | (low == high)
        low, high = torch.where(is_left, low, middle + 1), torch.where(is_left, middle, high)
    out.copy_(low.view(out.shape))


@lowers(aten.bucketize)
def _bucketize(out: Tensor, values: Operand, edges: Tensor, **options: Any) -> None:
    if edges.dim() != 1:
        raise NoVariantError("the boundaries are not a vector")
    _search(out, edges, values, **options)


@lowers(aten.repeat_interleave.Tensor)
def _repeated_places(out: Tensor, repeats: Tensor, output_size: int) -> None:
    if repeats.dim() != 1 or repeats.dtype not in (torch.int64, torch.int32) or not repeats.numel():
        raise NoVariantError("the repeats are not a vector of integers")
    ends = repeats.cumsum(0)
    ends = checked(ends, (repeats >= 0) & (ends[-1] == output_size), BAD_COUNT)
    _search(out, ends, torch.arange(output_size, device=out.device), right=True)


@lowers(aten.nonzero_static)
def _nonzero(out: Tensor, x: Tensor, size: int, fill_value: int = -1) -> None:
    if x.numel() >= 2**31:
        raise NoVariantError("kernels count positions in 32 bits")
    flags, found = x.reshape(-1) != 0, out.new_full((size + 1,), -1, dtype=torch.int32)
    places = torch.where(flags, _places_among(flags).clamp(max=size), size)  # The last takes all the others.
    flat = found.scatter(0, places, torch.arange(x.numel(), dtype=torch.int32, device=x.device))[:size]
    rest = operand(flat, flat.shape, flat.dtype)
    is_found, rest = rest >= 0, rest.at_least(0)
    for axis in reversed(range(x.dim())):
        outer = rest // max(x.shape[axis], 1)
        assign(out[:, axis], is_found.choose((rest - outer * x.shape[axis]).as_kind("i64"), fill_value))
        rest = outer


@lowers(aten.masked_scatter, aten.masked_scatter_)
def _masked_scatter(out: Tensor, base: Tensor, mask: Tensor, source: Tensor) -> None:
    if mask.dtype != torch.bool or source.dtype != base.dtype or out.numel() >= 2**31:
        raise NoVariantError("the mask is not bool, or the source has another dtype")
    flags = mask.expand(out.shape)
    places = torch.where(flags, _places_among(flags.reshape(-1)).view(out.shape), 0)
    if source.numel():
        taken = aten.index.Tensor(source.reshape(-1), [places])  # Brackets would read a lone index back.
        out.copy_(torch.where(flags, taken, base))
    else:
        out.copy_(checked(base.expand(out.shape), ~flags, BAD_COUNT))


@lowers(aten.masked_scatter_backward)
def _masked_scatter_gradient(out: Tensor, grad: Tensor, mask: Tensor, sizes: object) -> None:
    flags, count = mask.expand(grad.shape).reshape(-1), out.numel()
    places = torch.where(flags, _places_among(flags), count)
    out.copy_(out.new_zeros(count + 1).scatter(0, places, grad.reshape(-1))[:count].view(out.shape))


def _empty_bins(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """As on CUDA, it counts integers too."""
    if bins < 1 or not -math.inf < low <= high < math.inf or x.dtype == torch.bool:
        raise NoVariantError("the bins or their range are unusual")
    return x.new_empty(bins)


SHAPE_RULES[aten.histc.default] = _empty_bins


@lowers(aten.histc)
def _histogram(out: Tensor, x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> None:
    x = x.reshape(-1).to(torch.float32 if x.is_floating_point() else torch.int64)
    if low == high and x.numel():
        least, most = x.amin(), x.amax()
        low = checked(least - (least == most).int(), (most - least).isfinite(), BAD_RANGE)
        high = most + (least == most).int()
    scaled = (x - low) * bins
    places = (scaled / (high - low)).long() if x.is_floating_point() else scaled // (high - low)
    counts = out.new_zeros(bins, dtype=torch.int64)
    out.copy_(counts.scatter_add(0, places.clamp(0, bins - 1), ((x >= low) & (x <= high)).long()))
