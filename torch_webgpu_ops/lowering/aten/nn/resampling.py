"""Pads that repeat elements, and resizing with antialiasing. Torch's decompositions do the other resizing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.node import Node, coordinate
from ...emit import assign
from ...table import Tensors, aten, lowers
from ..pointwise import formulas
from .windows import Windows

Source = Callable[[Node, int], Node]  # Which element of an axis of this size stands at a place around it.
Filter = Callable[[Tensor], Tensor]


def _reflected(at: Node, size: int) -> Node:
    return (size - 1 - formulas.absolute(size - 1 - formulas.absolute(at))).at_least(0)


def _nearest(at: Node, size: int) -> Node:
    return at.at_least(0).at_most(size - 1)


def _pad(source: Source, out: Tensor, x: Tensor, padding: Sequence[int]) -> None:
    befores = padding[-2::-2]
    windows = Windows(out.shape, [1] * len(befores))
    places = map(source, map(Node.__sub__, windows.coordinates, befores), x.shape[-len(befores) :])
    windows.emit((out, windows.load(x, list(places))))


def _pad_gradient(source: Source, out: Tensor, grad: Tensor, x: Tensor, padding: Sequence[int]) -> None:
    grad = grad.float()
    for back, before in enumerate(padding[::2], 1):
        sources = grad.new_empty(grad.shape[-back], dtype=torch.int32)
        assign(sources, source(coordinate(tuple(sources.shape), 0) - before, x.shape[-back]))
        grad = _added_up(grad, -back, sources, x.shape[-back])
    out.copy_(grad)


def _added_up(parts: Tensor, dim: int, places: Tensor, size: int) -> Tensor:
    shape = list(parts.shape)
    shape[dim] = size
    return parts.new_zeros(shape).index_add_(dim, places, parts)


for _name, _source in (("reflection", _reflected), ("replication", _nearest)):
    for _axes in (1, 2, 3):
        lowers(getattr(aten, f"{_name}_pad{_axes}d"))(functools.partial(_pad, _source))
        lowers(getattr(aten, f"{_name}_pad{_axes}d_backward"))(functools.partial(_pad_gradient, _source))


def _cubic(x: Tensor) -> Tensor:
    """Evaluates Keys' kernel, with a = -1/2."""
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# The radius of each filter, and its weight at a distance inside that.
_FILTERS: dict[str, tuple[int, Filter]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: x.sinc() * (x / 3).sinc()),
}


def _taps(mode: str, size: int, count: int, aligns: bool, factor: float | None) -> Tensors:
    """Returns, for each of `count` results along an axis, the elements that it blends and their weights."""
    radius, weigh = _FILTERS[mode]
    if aligns:
        scale = (size - 1) / (count - 1) if count > 1 else 0
    else:
        scale = 1 / factor if factor else size / count
    stretch = max(scale, 1)
    centres = (torch.arange(count, dtype=torch.float32, device="meta")[:, None] + 0.5) * scale
    taps = torch.arange(min(int(2 * radius * stretch) + 2, size), dtype=torch.int32, device="meta")
    places = (centres - (radius * stretch - 0.5)).int().clamp(min=0) + taps
    distances = ((places - centres + 0.5) / stretch).abs()
    weights = torch.where((distances < radius) & (places < size), weigh(distances), 0)
    total = weights.sum(-1, keepdim=True)
    return places.clamp(max=size - 1), weights / torch.where(total == 0, 1, total)


def _resize(
    mode: str, out: Tensor, x: Tensor, sizes: Sequence[int], aligns: bool, *factors: float | None
) -> None:
    if not x.is_floating_point():  # The CPU blends integers in a fixed point of its own.
        raise NoVariantError("the kernels take floating-point tensors")
    x = x.float()
    for axis in (1, 0):
        if x.shape[-1] != sizes[axis]:
            places, weights = _taps(mode, x.shape[-1], sizes[axis], aligns, (*factors, None, None)[axis])
            x = torch.where(weights == 0, 0, x[..., places] * weights).sum(-1)
        x = x.mT
    out.copy_(x)


def _resize_gradient(mode: str, out: Tensor, grad: Tensor, *options: Any) -> None:
    _, _, aligns, *factors = options
    grad = grad.float()
    for axis in (1, 0):
        size = out.shape[2 + axis]
        places, weights = _taps(mode, size, grad.shape[-1], aligns, (*factors, None, None)[axis])
        parts = torch.where(weights == 0, 0, grad.unsqueeze(-1) * weights)
        grad = _added_up(parts.flatten(-2), -1, places.flatten(), size).mT
    out.copy_(grad)


for _mode in _FILTERS:
    if hasattr(aten, _name := f"_upsample_{_mode}2d_aa"):  # Older versions of torch have no Lanczos.
        lowers(getattr(aten, _name))(functools.partial(_resize, _mode))
        lowers(getattr(aten, f"{_name}_backward"))(functools.partial(_resize_gradient, _mode))
