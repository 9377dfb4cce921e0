"""Pooling of every kind. A gradient gathers from the windows that cover an element."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.node import Node, apply
from ....runtime.custom_ops import as_tuple
from ...rows import least_of
from ...stand_ins import STAND_INS
from ...table import SHAPE_RULES, Lowering, Tensors, aten, lowers
from ..pointwise import formulas
from .windows import Place, Windows, all_inside, flat_index


@dataclass(frozen=True)
class _Sliding:
    """Where the windows lie along one axis."""

    size: int
    taps: int
    stride: int
    padding: int
    dilation: int = 1

    @property
    def overlap(self) -> int:
        """The most windows that cover one element."""
        return ((self.taps - 1) * self.dilation + self.stride) // self.stride

    def start(self, window: Node) -> Node:
        return window * self.stride - self.padding

    def end(self, window: Node) -> Node:
        return (self.start(window) + (self.taps - 1) * self.dilation + 1).at_most(self.size + self.padding)

    def last_covering(self, element: Node) -> Node:
        return (element + self.padding) // self.stride


@dataclass(frozen=True)
class _Adaptive:
    size: int
    count: int  # The number of windows.
    dilation = 1

    def __post_init__(self) -> None:
        if not 0 < (self.size + 1) * (self.count + 1) < 2**31:
            raise NoVariantError("kernels count positions in 32 bits")

    @property
    def taps(self) -> int:
        return min(self.size // self.count + (2 if self.size % self.count else 0), self.size)

    @property
    def overlap(self) -> int:
        return _Adaptive(self.count, self.size).taps if self.size % self.count else 1

    def start(self, window: Node) -> Node:
        return window * self.size // self.count

    def end(self, window: Node) -> Node:
        return ((window + 1) * self.size + (self.count - 1)) // self.count

    def last_covering(self, element: Node) -> Node:
        return ((element + 1) * self.count - 1) // self.size


Axes = Sequence[_Sliding | _Adaptive]
Sizes = Sequence[int]


def _sliding(
    axes: int, x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), *rest: Sizes
) -> Axes:
    lists = (list(values) * (axes // len(values)) for values in (kernel, stride or kernel, padding, *rest))
    return list(map(_Sliding, x.shape[-axes:], *lists))


def _adaptive(axes: int, x: Tensor, pooled: Tensor) -> Axes:
    return list(map(_Adaptive, x.shape[-axes:], pooled.shape[-axes:]))


def _in_windows(out: Tensor, axes: Axes) -> tuple[Windows, list[tuple[Place, ...]]]:
    windows = Windows(out.shape, [axis.taps for axis in axes])
    starts = [axis.start(at) for axis, at in zip(axes, windows.coordinates, strict=True)]
    ends = [axis.end(at) for axis, at in zip(axes, windows.coordinates, strict=True)]

    def place(axis: int, tap: Node) -> Place:
        at = starts[axis] + tap * axes[axis].dilation
        return Place.within(at, axes[axis].size, at < ends[axis])

    return windows, windows.taps(place)


def _covering(out: Tensor, grad: Tensor, axes: Axes) -> tuple[Windows, list[tuple[Place, ...]]]:
    windows, counts = Windows(out.shape, [axis.overlap for axis in axes]), grad.shape[-len(axes) :]
    lasts = [axis.last_covering(at) for axis, at in zip(axes, windows.coordinates, strict=True)]

    def place(axis: int, tap: Node) -> Place:
        window = lasts[axis] - tap
        return Place.within(window, counts[axis], windows.coordinates[axis] < axes[axis].end(window))

    return windows, windows.taps(place)


def _largest(out: Tensors, x: Tensor, windows: Windows, taps: list[tuple[Place, ...]]) -> None:
    """Stores each window's maximum and its index: as in torch, the first of equal values, or the last NaN."""
    values = [windows.at(x, places) for places in taps]
    inside, sizes = list(map(all_inside, taps)), x.shape[-len(taps[0]) :]
    terms = [is_in.choose(value, least_of(value.kind)) for is_in, value in zip(inside, values, strict=True)]
    peak = windows.combine("maximum", terms)
    ranks = []
    for places, is_in, value in zip(taps, inside, values, strict=True):
        index = flat_index([place.at for place in places], sizes)
        rank = formulas.is_nan(value).choose(-1 - index, index)
        ranks.append((is_in & (value.equals(peak) | formulas.is_nan(value))).choose(rank, 2**31 - 1))
    best = windows.combine("minimum", ranks)
    windows.emit((out[0], peak), (out[1], (best < 0).choose(-1 - best, best)))


def _max_pool(out: Tensors, x: Tensor, axes: Axes) -> None:
    if x.dtype == torch.bool:
        raise NoVariantError("it takes no bools")
    _largest(out, x, *_in_windows(out[0], axes))


def _max_pool_gradient(out: Tensor, grad: Tensor, indices: Tensor, axes: Axes) -> None:
    windows, taps = _covering(out, grad, axes)
    index = flat_index(windows.coordinates, out.shape[-len(axes) :])
    were_largest = (all_inside(at) & windows.at(indices, at).as_kind("i32").equals(index) for at in taps)
    terms = [was.choose(windows.at(grad, at), 0) for was, at in zip(were_largest, taps, strict=True)]
    windows.emit((out, windows.combine("add", terms)))


def _divisor(
    axes: Axes, window: Sequence[Node], counts_padding: bool = True, fixed: int | None = None
) -> Node | int:
    if fixed == 0:  # Not every release's shape rule refuses it.
        raise NoVariantError("the divisor is zero")
    if fixed is not None:
        return fixed
    lengths = (
        axis.end(at) - axis.start(at)
        if counts_padding
        else axis.end(at).at_most(axis.size) - axis.start(at).at_least(0)
        for axis, at in zip(axes, window, strict=True)
    )
    return functools.reduce(Node.__mul__, lengths).at_least(1).as_kind("f32")


def _average(out: Tensor, x: Tensor, axes: Axes, *divisor: Any) -> None:
    if not x.is_floating_point():
        raise NoVariantError("the kernels take floating-point tensors")
    windows, taps = _in_windows(out, axes)
    total = windows.combine("add", [all_inside(at).choose(windows.at(x, at), 0) for at in taps])
    windows.emit((out, total / _divisor(axes, windows.coordinates, *divisor)))


def _average_gradient(out: Tensor, grad: Tensor, axes: Axes, *divisor: Any) -> None:
    windows, taps = _covering(out, grad, axes)
    terms = [
        all_inside(at).choose(windows.at(grad, at) / _divisor(axes, [place.at for place in at], *divisor), 0)
        for at in taps
    ]
    windows.emit((out, windows.combine("add", terms)))


def _fractional(out: Tensors, x: Tensor, kernel: Sizes, sizes: Sizes, draws: Tensor) -> None:
    """The draws shift a grid of windows whose stride is no whole number."""
    axes, extents = len(kernel), x.shape[-len(kernel) :]
    windows, starts = Windows(out[0].shape, kernel), []
    draws = draws[: x.shape[0]] if x.dim() == axes + 2 else draws[0]
    for axis, (extent, taps, count) in enumerate(zip(extents, kernel, sizes, strict=True)):
        draw = draws[..., 1 - axis if axes == 2 else axis]  # The width comes first in two axes alone.
        shift = windows.at_result(draw[..., *[None] * axes].expand(out[0].shape))
        at, stride = windows.coordinates[axis], (extent - taps) / max(count - 1, 1)
        start = apply("trunc", (at.as_kind("f32") + shift) * stride) - apply("trunc", shift * stride)
        starts.append((at < count - 1).choose(start.as_kind("i32"), extent - taps))
    _largest(out, x, windows, windows.taps(lambda axis, tap: Place.within(starts[axis] + tap, extents[axis])))


def _put_back(adds: bool, axes: int, out: Tensor, values: Tensor, indices: Tensor) -> None:
    flat = out.new_zeros((*out.shape[:-axes], math.prod(out.shape[-axes:])))
    put = flat.scatter_add if adds else flat.scatter
    out.copy_(put(-1, indices.flatten(-axes), values.flatten(-axes)).view(out.shape))


def _unless_empty(lowering: Lowering, out: Tensor | Tensors, *args: object) -> None:
    if as_tuple(out)[0].numel():
        lowering(out, *args)


def _lower(axes: int) -> None:
    def named(pattern: str) -> Callable[[Lowering], Lowering]:
        return lowers(getattr(aten, pattern.format(axes)))

    @named("max_pool{}d_with_indices")
    def max_pool(out: Tensors, x: Tensor, *options: Any) -> None:
        _max_pool(out, x, _sliding(axes, x, *options[:4]))

    @named("max_pool{}d_with_indices_backward")
    def max_pool_gradient(out: Tensor, grad: Tensor, x: Tensor, *options: Any) -> None:
        _max_pool_gradient(out, grad, options[-1], _sliding(axes, x, *options[:4]))

    @named("avg_pool{}d")
    def average(out: Tensor, x: Tensor, *options: Any) -> None:
        _average(out, x, _sliding(axes, x, *options[:3]), *options[4:])

    @named("avg_pool{}d_backward")
    def average_gradient(out: Tensor, grad: Tensor, x: Tensor, *options: Any) -> None:
        _average_gradient(out, grad, _sliding(axes, x, *options[:3]), *options[4:])

    lowerings: dict[str, Lowering] = {
        "adaptive_max_pool{}d": lambda out, x, _: _max_pool(out, x, _adaptive(axes, x, out[0])),
        "adaptive_max_pool{}d_backward": lambda out, grad, x, indices: _max_pool_gradient(
            out, grad, indices, _adaptive(axes, x, grad)
        ),
        "_adaptive_avg_pool{}d": lambda out, x, _: _average(out, x, _adaptive(axes, x, out)),
        "_adaptive_avg_pool{}d_backward": lambda out, grad, x: _average_gradient(
            out, grad, _adaptive(axes, x, grad)
        ),
        "fractional_max_pool{}d": _fractional,
        "fractional_max_pool{}d_backward": lambda out, grad, *args: _put_back(
            True, axes, out, grad, args[-1]
        ),
        "max_unpool{}d": lambda out, values, indices, *_: _put_back(False, axes, out, values, indices),
    }
    for pattern, lowering in lowerings.items():
        named(pattern)(functools.partial(_unless_empty, lowering))
    # Left whole, this op writes no indices.
    whole = getattr(aten, f"max_pool{axes}d").default
    STAND_INS[whole] = whole.decompose


_lower(2)
_lower(3)
SHAPE_RULES[aten.fractional_max_pool3d_backward.default] = lambda grad, x, *_: x.new_empty(x.shape)
