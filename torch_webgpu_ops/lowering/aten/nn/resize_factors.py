"""Torch's decompositions of resizing, told to ignore a scale factor wherever the CPU's kernels ignore it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....torch_private import OpOverload, decomposition_table, suggest_memory_format
from ...table import aten, by_name

_SMALL_IMAGE = 128  # Up to this sum of height and width, the CPU has another kernel.


def _ratios_without_factor(op: OpOverload, x: Tensor, sizes: Sequence[int]) -> tuple[int, ...]:
    """Along an axis whose size is multiplied by one of these, the CPU goes by the sizes alone."""
    if "linear" in op.name():
        return (1,)
    has_channels_last = suggest_memory_format(x) != torch.contiguous_format and x.shape[1] > 3
    return (1, 2) if has_channels_last or (len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE) else ()


def _resize(op: OpOverload, *args: object, **kwargs: object) -> Tensor:
    named = by_name(op, args, kwargs)
    x, sizes = named.pop("self"), named.pop("output_size")
    options = [named.pop("align_corners")] if "align_corners" in named else []
    names = ["scales"] if len(sizes) == 1 else ["scales_d", "scales_h", "scales_w"][-len(sizes) :]
    factors = [named.get(name) for name in names]
    for axis, factor in enumerate(factors if x.dim() == len(sizes) + 2 else ()):
        ratios = _ratios_without_factor(op, x, sizes) if factor else ()
        if any(sizes[axis] == ratio * x.shape[2 + axis] for ratio in ratios):
            factors[axis] = None
    return decomposition_table[op](x, sizes, *options, *factors)


def _resize_by_lists(op: OpOverload, x: Tensor, sizes: Sequence[int] | None, *rest: Any) -> Tensor:
    *options, factors = rest
    sizes = sizes or [torch.sym_int(size * factor) for size, factor in zip(x.shape[2:], factors, strict=True)]
    return _resize(op, x, sizes, *options, *factors or ())


_NAMES = "linear1d bilinear2d trilinear3d nearest2d nearest3d".split()
_PACKETS = [getattr(aten, f"upsample_{name}") for name in _NAMES]
RESIZES = {packet.default: functools.partial(_resize, packet.default) for packet in _PACKETS}
RESIZES |= {packet.vec: functools.partial(_resize_by_lists, packet.default) for packet in _PACKETS}
