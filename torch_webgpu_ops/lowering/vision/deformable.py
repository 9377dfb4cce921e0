"""`deform_conv2d`: bilinear samples become the columns of a product. Fusion joins their gathers."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import NoVariantError
from ..table import Tensors


class _Corner(NamedTuple):
    """One of the four pixels around each sample. Tensors are [images, offset groups, channels, samples]."""

    places: Tensor
    is_inside: Tensor
    values: Tensor
    down: Tensor  # Its share along each axis.
    across: Tensor
    signs: tuple[int, ...]  # How those change as the sample moves.


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def _corners(x: Tensor, weight: Tensor, offset: Tensor, geometry: tuple[int, ...]) -> Iterator[_Corner]:
    strides, paddings, dilations, bands = geometry[:2], geometry[2:4], geometry[4:6], geometry[7]
    moves, points = offset.float().unflatten(1, (bands, *weight.shape[2:], 2)), []
    for axis, (stride, padding, dilation) in enumerate(zip(strides, paddings, dilations, strict=True)):
        taps = torch.arange(weight.shape[2 + axis], device=x.device).view(-1, *[1] * (3 - axis))
        places = torch.arange(offset.shape[2 + axis], device=x.device).view(-1, *[1] * (1 - axis))
        points.append(
            (taps * dilation + places * stride - padding + moves[:, :, :, :, axis]).flatten(2).unsqueeze(2)
        )
    planes, (height, width) = x.flatten(2).unflatten(1, (bands, -1)), x.shape[2:]
    for sides in itertools.product((0, 1), repeat=2):
        row, column = (point.floor() + side for point, side in zip(points, sides, strict=True))
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        places = (row.int() * width + column.int()).where(is_inside, 0).long().expand(*planes.shape[:3], -1)
        values = planes.gather(3, places).float().where(is_inside, 0)
        shares = 1 - (points[0] - row).abs(), 1 - (points[1] - column).abs()
        yield _Corner(places, is_inside, values, *shares, tuple(2 * side - 1 for side in sides))


def _require_fit(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    geometry: tuple[int, ...],
) -> None:
    """Torchvision's shape rule checks nothing, so the CPU must say what is wrong."""
    *steps, groups, bands, has_mask = geometry
    is_usual = (
        x.dim() == weight.dim() == offset.dim() == 4
        and x.is_floating_point()
        and 0 not in (*x.shape[1:], weight.numel())
    )
    if is_usual and min(*steps[:2], *steps[4:], groups, bands) > 0 and min(steps) >= 0:
        axes = zip(x.shape[2:], weight.shape[2:], steps[:2], steps[2:4], steps[4:], strict=True)
        sizes = [
            (size + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for size, taps, stride, pad, gap in axes
        ]
        taps = bands * weight.shape[2] * weight.shape[3]
        if (
            offset.shape == (x.shape[0], 2 * taps, *sizes)
            and (not has_mask or mask.shape == (x.shape[0], taps, *sizes))
            and (x.shape[1], weight.shape[0] % groups, x.shape[1] % bands) == (weight.shape[1] * groups, 0, 0)
            and bias.shape == out.shape[1:2]
            and x.dtype == weight.dtype == offset.dtype == bias.dtype == mask.dtype
        ):
            return
    raise NoVariantError("its tensors do not fit each other")


def _columns(samples: Tensor, weight: Tensor, groups: int) -> Tensor:
    return samples.to(weight.dtype).reshape(samples.shape[0], groups, weight[0].numel(), -1)


def convolve(
    out: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *geometry: int
) -> None:
    _require_fit(out, x, weight, offset, mask, bias, geometry)
    if not out.numel():
        return
    groups, bands, has_mask = geometry[6:]
    samples = _total(it.values * (it.down * it.across) for it in _corners(x, weight, offset, geometry))
    samples = samples * mask.reshape(x.shape[0], bands, 1, -1) if has_mask else samples
    product = weight.flatten(1).unflatten(0, (groups, -1)) @ _columns(samples, weight, groups)
    out.copy_(product.reshape(out.shape) + bias.view(-1, 1, 1))


def gradients(
    outs: Tensors,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    *geometry: int,
) -> None:
    _require_fit(grad, x, weight, offset, mask, bias, geometry)
    for out in outs:
        out.zero_()
    if not grad.numel():
        return
    of_x, of_weight, of_offset, of_mask, of_bias = outs
    (groups, bands, has_mask), corners = geometry[6:], list(_corners(x, weight, offset, geometry))
    samples, by_group = (
        _total(it.values * (it.down * it.across) for it in corners),
        grad.flatten(2).unflatten(1, (groups, -1)),
    )
    slopes = (weight.flatten(1).unflatten(0, (groups, -1)).mT @ by_group).reshape(samples.shape).float()
    if has_mask:
        of_mask.copy_((slopes * samples).sum(2).view(mask.shape))
        slopes, samples = (each * mask.reshape(x.shape[0], bands, 1, -1) for each in (slopes, samples))
    of_weight.copy_((by_group @ _columns(samples, weight, groups).mT).sum(0).view(weight.shape))
    of_bias.copy_(grad.sum((0, 2, 3)))
    sums = slopes.new_zeros(*slopes.shape[:3], x.shape[2] * x.shape[3])
    for it in corners:
        sums.scatter_add_(3, it.places, (slopes * (it.down * it.across)).where(it.is_inside, 0))
    of_x.copy_(sums.view(x.shape))
    downwards = _total(it.values * (it.across * it.signs[0]) for it in corners)
    sideways = _total(it.values * (it.down * it.signs[1]) for it in corners)
    moves = [(slopes * rise).sum(2).view(x.shape[0], -1, *offset.shape[2:]) for rise in (downwards, sideways)]
    of_offset.copy_(torch.stack(moves, 2).flatten(1, 2))
