"""The ops whose size only the data tells. Each reads back one count, and the data stays on the GPU."""

from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidArgumentError
from ..lowering.table import aten
from ..torch_private import OpOverload
from .cpu_fallback import run_on_cpu
from .eager import Kernel

_Runs = tuple[Tensor, Tensor, Tensor]  # The values, the inverse and the counts.
_MASKS = (torch.bool, torch.uint8)
_UNUSUAL = "its arguments are unusual"


def _places_of(x: Tensor) -> Tensor:
    return torch.nonzero_static(x, size=int(x.count_nonzero()))


def _nonzero(x: Tensor) -> Tensor:
    """Lays the result out by columns, as the CPU does, so that `torch.where(mask)` gives contiguous ones."""
    return _places_of(x).t().contiguous().t()


def _masked_select(x: Tensor, mask: Tensor) -> Tensor | NotImplementedType:
    if mask.dtype != torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def with_places_for_masks(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Tensor:
    """Runs an indexing op that no kernel takes as it is, with integer indices in place of its masks."""
    x, indices, *rest = args
    if not any(index is not None and index.dtype in _MASKS for index in indices):
        return run_on_cpu(op, args, kwargs, reason)
    places: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            places.append(index)
        elif index.dim() and index.shape == x.shape[len(places) : len(places) + index.dim()]:
            places += _places_of(index).unbind(1)
        else:
            return run_on_cpu(op, args, kwargs, _UNUSUAL)
    return op(x, places, *rest, **kwargs)


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor | NotImplementedType:
    if x.dim() != 1 or x.is_floating_point() or x.is_complex() or x.dtype == torch.bool or minlength < 0:
        return NotImplemented
    if weights is not None and (weights.shape != x.shape or weights.dtype != torch.float32):
        return NotImplemented  # Other weights give a result in float64.
    if not x.numel():
        return x.new_zeros(minlength, dtype=torch.int64)
    x = x.long()
    if (most := int(torch.where(x.amin() < 0, -1, x.amax()))) < 0:
        raise InvalidArgumentError("bincount only supports 1-d non-negative integral inputs.")
    weights = torch.ones_like(x) if weights is None else weights
    return weights.new_zeros(max(most + 1, minlength)).scatter_add_(0, x, weights)


def _runs(
    x: Tensor, has_inverse: bool = False, has_counts: bool = False, dim: int | None = None
) -> _Runs | NotImplementedType:
    if dim is not None and not (-x.dim() <= dim < x.dim() and x.numel()):
        return NotImplemented
    items, nothing = x.reshape(-1) if dim is None else x.movedim(dim, 0), x.new_empty(0, dtype=torch.int64)
    differs = (items[1:] != items[:-1]).unsqueeze(-1).flatten(1).any(1)
    is_first = torch.cat([differs.new_ones(min(len(items), 1)), differs])
    firsts = is_first.nonzero()[:, 0]
    inverse = (is_first.cumsum(0) - 1).view(x.shape if dim is None else -1) if has_inverse else nothing
    counts = firsts.diff(append=firsts.new_full((1,), len(items))) if has_counts else nothing.clone()
    return items[firsts].contiguous().movedim(0, dim or 0), inverse, counts


def _unique(x: Tensor, is_sorted: bool = True, has_inverse: bool = False, has_counts: bool = False) -> _Runs:
    in_order, order = x.reshape(-1).sort()
    values, inverse, counts = _runs(in_order, has_inverse or has_counts, has_counts)
    if has_inverse or has_counts:
        inverse = torch.empty_like(order).scatter_(0, order, inverse).view(x.shape)
    return values, inverse, counts


def or_on_cpu(op: OpOverload, kernel: Kernel) -> Kernel:
    """The CPU takes what `kernel` does not, and words the errors."""

    def either(x: Tensor, *args: object, **kwargs: object) -> object:
        if (results := kernel(x, *args, **kwargs)) is not NotImplemented:
            return results
        is_filled = all(it.numel() for it in (x, *args) if isinstance(it, Tensor))
        return run_on_cpu(op, (x, *args), kwargs, _UNUSUAL if is_filled else "its rows are empty")

    return either


def repeated_places(run: Kernel) -> Kernel:
    """Wraps the kernel of `repeat_interleave`, which must be told the size of its result."""

    def kernel(repeats: Tensor, output_size: int | None = None) -> Tensor:
        if output_size is None:
            output_size = int(torch.where((repeats < 0).any(), -1, repeats.sum()))
        if output_size < 0:
            raise InvalidArgumentError("repeats can not be negative")
        return run(repeats, output_size=output_size)

    return kernel


_COUNTED: dict[OpOverload, Kernel] = {
    aten.nonzero.default: _nonzero,
    aten.masked_select.default: _masked_select,
    aten.bincount.default: _bincount,
    aten.unique_consecutive.default: _runs,
    aten._unique2.default: _unique,
    aten._unique.default: lambda *args: _unique(*args)[:2],
}
KERNELS = {op: or_on_cpu(op, kernel) for op, kernel in _COUNTED.items()}
