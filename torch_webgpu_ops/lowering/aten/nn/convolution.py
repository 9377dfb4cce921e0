"""Convolution, its transpose and their gradients, as products of an image's windows and a matrix.

The manifest extends the product's, so tiles are written and tuned once, and no window is written out.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....errors import NoVariantError
from ....symbolic.numbers import as_number, as_numbers
from ...custom import launch_op
from ...emit import assign, launch, operand
from ...rows import Rows, over_row
from ...table import SHAPE_RULES, Results, Tensors, aten, lowers
from ...tape import ACTIVE, view_of


class Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]  # It comes before each axis. The size of the result tells what comes after.
    dilation: list[int]
    groups: int

    @classmethod
    def of(cls, axes: int, groups: int, *lists: Sequence[int]) -> "Geometry":
        stride, padding, dilation = (list(values) * (axes // len(values)) for values in lists)
        if min(padding) < 0 or min(*stride, *dilation) < 1:
            raise NoVariantError("a padding is negative, or a step is not positive")
        return cls(stride, padding, dilation, groups)

    def decide(self, decision: str, x: Tensor, weight: Tensor, y: Tensor) -> bool:
        """The answer of specs/convolution.json, for these tensors of a forward convolution."""
        extents, kernel, sizes = (list(view_of(tensor).shape[2:]) for tensor in (x, weight, y))
        filters, channels = view_of(weight).shape[:2]
        lists = {name: list(as_numbers(getattr(self, name))) for name in ("stride", "padding", "dilation")}
        facts: dict[str, object] = {"extents": extents, "kernel": kernel, "sizes": sizes, **lists}
        facts |= {"groups": as_number(self.groups), "filters": filters, "channels": channels}
        facts["isWithinImage"] = all(n * k <= end for n, k, end in zip(sizes, kernel, extents, strict=True))
        facts["hasChannelsLast"] = view_of(x).steps[1] == 1
        return ACTIVE.get().graph.target.decide("convolution", decision, **facts)


def _patches(x: Tensor, weight: Tensor, y: Tensor) -> Tensor:
    """Returns the windows of `x` as [images, positions, a filter's elements]."""
    for axis in range(2, y.dim()):
        x = x.narrow(axis, 0, y.shape[axis] * weight.shape[axis]).unfold(axis, *[weight.shape[axis]] * 2)
    return x.movedim(1, y.dim() - 1).flatten(y.dim() - 1).flatten(1, -2)


def _lines(image: Tensor) -> Tensor:
    """Returns the image as [images, positions, channels]."""
    return image.flatten(2).transpose(1, 2)


def _launch(y: Tensor, x: Tensor, matrix: Tensor, geometry: Geometry, packs: bool, **attrs: object) -> None:
    image = x.movedim(1, -1).contiguous() if packs else x.movedim(1, -1)
    operands = [image, matrix] if view_of(y).steps[2] == 1 else [matrix, image]
    launch("convolution", operands, [y], geometry._asdict() | attrs)


def _is_too_large(*tensors: Tensor) -> bool:
    return any(t.numel() * t.itemsize > ACTIVE.get().graph.target.binding_limit for t in tensors)


def _halves(x: Tensor, y: Tensor, reach: int, geometry: Geometry) -> list[tuple[Tensor, Tensor, Geometry]]:
    """Halves the images, or else the rows of `y`, each half with the rows of `x` that it needs."""
    if x.shape[0] > 1:
        return [(*pair, geometry) for pair in zip(x.chunk(2), y.chunk(2), strict=True)]
    halves, first = [], -geometry.padding[0]
    for rows in y.chunk(2, 2) if y.shape[2] > 1 else ():
        start = min(max(first, 0), x.shape[2] - 1)
        end = max(first + (rows.shape[2] - 1) * geometry.stride[0] + reach, start + 1)
        shifted = Geometry(geometry.stride, [start - first, *geometry.padding[1:]], *geometry[2:])
        halves.append((x[:, :, start:end], rows, shifted))
        first += rows.shape[2] * geometry.stride[0]
    return halves


def convolution(out: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> None:
    reach = (weight.shape[2] - 1) * geometry.dilation[0] + 1
    if _is_too_large(x, out) and (halves := _halves(x, out, reach, geometry)):
        for half_x, half_out, half_geometry in halves:
            convolution(half_out, half_x, weight, half_geometry)
        return
    if geometry.decide("runsAsProduct", x, weight, out):
        if _lines(out).is_contiguous():
            return launch_op("fused_matmul", [_lines(out)], _patches(x, weight, out), weight.flatten(1).t())
        if out.is_contiguous():
            return launch_op("fused_matmul", [out.flatten(2)], weight.flatten(1), _patches(x, weight, out).mT)
    if geometry.decide("packsFilters", x, weight, out):
        matrix = weight.movedim(1, -1).movedim(0, -1).contiguous().flatten(0, -2)
    else:
        matrix = weight.movedim(1, -1).flatten(1).t()
    shapes = {"kernel": list(weight.shape[2:]), "sizes": list(out.shape[2:])}
    _launch(_lines(out), x, matrix, geometry, geometry.decide("packsChannels", x, weight, out), **shapes)


def _phase_filters(weight: Tensor, geometry: Geometry) -> Tensor:
    """Along a stride of s, the results that lie s apart take every s-th tap, backwards.

    Each of these phases becomes channels of its own: [groups * phases * out, in, *taps].
    """
    axes = weight.dim() - 2
    for stride, dilation in zip(geometry.stride, geometry.dilation, strict=True):
        weight = weight.movedim(2, -1)
        if stride > 1 and dilation > 1:
            weight = F.pad(weight.unsqueeze(-1), (0, dilation - 1)).flatten(-2)
        if missing := -weight.shape[-1] % stride:
            weight = F.pad(weight, (0, missing))
        weight = weight.unflatten(-1, (-1, stride))
    taps, phases = range(3, 3 + 2 * axes, 2), range(4, 4 + 2 * axes, 2)
    filters = weight.unflatten(0, (geometry.groups, -1)).flip(*taps).permute(0, *phases, 2, *taps, 1)
    return filters.contiguous().flatten(0, axes + 1).movedim(-1, 1)


def transposed_convolution(out: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> None:
    """Computes the transpose of `convolution`. No window is spent on the gaps that a stride leaves."""
    filters, axes, strides = _phase_filters(weight, geometry), x.dim() - 2, geometry.stride
    steps = [step if stride == 1 else 1 for stride, step in zip(strides, geometry.dilation, strict=True)]
    firsts, skipped = zip(*map(divmod, geometry.padding, strides), strict=True)
    kernel = filters.shape[2:]
    padding = [(taps - 1) * step - first for taps, step, first in zip(kernel, steps, firsts, strict=True)]
    unstrided = Geometry([1] * axes, padding, steps, geometry.groups)
    if max(strides) == 1:
        return convolution(out, x, filters, unstrided)
    sizes = [(n + skip + s - 1) // s for n, skip, s in zip(out.shape[2:], skipped, strides, strict=True)]
    phases = out.new_empty((out.shape[0], *sizes, filters.shape[0]))
    convolution(phases.movedim(-1, 1), x, filters, unstrided)
    order = [axis for place in range(1, axes + 1) for axis in (place, place + axes + 1)]
    woven = phases.unflatten(-1, (geometry.groups, *strides, -1)).permute(0, *order, axes + 1, -1)
    whole = woven.reshape(out.shape[0], *(n * s for n, s in zip(sizes, strides, strict=True)), out.shape[1])
    for axis, skip in enumerate(skipped, 1):
        whole = whole.narrow(axis, skip, out.shape[axis + 1])
    out.copy_(whole.movedim(-1, 1))


@lowers(aten.convolution, aten._convolution.default)
def _lower(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> None:
    *steps, transposed, extras, groups = options[:6]
    geometry = Geometry.of(x.dim() - 2, groups, *steps)
    for extra, stride, dilation in zip(itertools.cycle(extras), geometry.stride, geometry.dilation):
        if transposed and not 0 <= extra < max(stride, dilation):
            raise NoVariantError("output padding must be smaller than either stride or dilation")
    if not x.shape[1] * weight.numel() or (out.numel() and not x.numel()):
        raise NoVariantError("the convolution has no channels")
    if (
        x.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups)
        or weight.shape[0] % groups
        or (bias is not None and (bias.shape, bias.dtype) != (out.shape[1:2], out.dtype))
    ):
        raise NoVariantError("the channels do not match")
    if not out.numel():
        return
    sums = out if bias is None else torch.empty_like(out, dtype=torch.float32)
    (transposed_convolution if transposed else convolution)(sums, x, weight, geometry)
    if bias is not None:
        by_channel = operand(bias.view(-1, *[1] * (x.dim() - 2)), out.shape, out.dtype)
        assign(out, operand(sums, out.shape, sums.dtype) + by_channel)


def _weight_gradient(out: Tensor, x: Tensor, grad: Tensor, geometry: Geometry) -> None:
    """Computes the gradient of `convolution`'s weight."""
    reach = (out.shape[2] - 1) * geometry.dilation[0] + 1
    if _is_too_large(x, grad) and (halves := _halves(x, grad, reach, geometry)):
        parts = [torch.empty_like(out, dtype=torch.float32) for _ in halves]
        for part, half in zip(parts, halves, strict=True):
            _weight_gradient(part, *half)
        out.copy_(parts[0] + parts[1])
        return
    if geometry.decide("sumsEachTap", x, out, grad):
        return _depthwise_weight_gradient(out, x, grad, geometry)
    matrix = grad.movedim(1, -1).contiguous().flatten(0, -2)
    sums = out.movedim(1, -1)
    sums = sums if sums.is_contiguous() else out.new_empty(sums.shape)
    shapes = {"kernel": list(out.shape[2:]), "sizes": list(grad.shape[2:]), "sumsPixels": True}
    packs = geometry.decide("packsChannels", x, out, grad)
    _launch(sums.flatten(1).t().unsqueeze(0), x, matrix, geometry, packs, **shapes)
    out.copy_(sums.movedim(-1, 1))


def _depthwise_weight_gradient(out: Tensor, x: Tensor, grad: Tensor, geometry: Geometry) -> None:
    kernel, sizes, axes = out.shape[2:], grad.shape[2:], x.dim() - 2
    edges: list[int] = []
    for extent, size, taps, stride, before, dilation in zip(
        x.shape[2:], sizes, kernel, *geometry[:3], strict=True
    ):
        edges[:0] = before, max((size - 1) * stride + (taps - 1) * dilation + 1 - extent - before, 0)
    x = F.pad(x, edges)
    taps, places = ([a * b for a, b in zip(x.stride()[2:], steps, strict=True)] for steps in geometry[2::-2])
    windows = x.as_strided((*x.shape[:2], *kernel, *sizes), (*x.stride()[:2], *taps, *places))
    rows = Rows(windows, [0, *range(-axes, 0)])
    products = rows.load(windows) * rows.load(grad[:, :, *[None] * axes])
    rows.emit(rows.each_row(out.squeeze(1), over_row("add", products)))


def _empty_gradients(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Results:
    """Torch's rule asks C++ for a back end, which has crashed on tensors with no memory."""
    shapes = zip((x.shape, weight.shape, grad.shape[1:2]), options[-1], strict=True)
    return tuple(grad.new_empty(shape) if is_wanted else None for shape, is_wanted in shapes)


SHAPE_RULES[aten.convolution_backward.default] = _empty_gradients


@lowers(aten.convolution_backward)
def _gradients(out: Tensors, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> None:
    _, *steps, transposed, _, groups, wanted = options
    geometry = Geometry.of(x.dim() - 2, groups, *steps)
    if not grad.numel() * x.numel() * weight.numel():
        raise NoVariantError("the convolution has no channels")
    if wanted[0]:
        (convolution if transposed else transposed_convolution)(out[0], grad, weight, geometry)
    if wanted[1]:
        _weight_gradient(out[1], *((grad, x) if transposed else (x, grad)), geometry)
    if wanted[2]:
        out[2].copy_(grad.sum([0, *range(2, grad.dim())]))
