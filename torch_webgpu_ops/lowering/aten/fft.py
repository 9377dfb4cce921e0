"""Fourier transforms of any length. The kernel takes a short one, and the others are made of short ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import NoVariantError
from ...ir.node import Node, apply, coordinate
from ...ir.splitting import Cut
from ...symbolic.numbers import as_number, specialized
from ...torch_private import OpOverload
from ..emit import launch
from ..pairs import Pair, Pairs
from ..probes import order_on_cpu
from ..table import LAYOUTS, aten, lowers
from ..tape import ACTIVE, view_of

_CUTS = Cut([0], [0]), Cut([2], [2])


def _is_one_pass(length: int) -> bool:
    return ACTIVE.get().graph.target.decide("fft", "isOnePass", length=length)


def _in_one_pass(x: Tensor, length: int, real: str, is_inverse: bool, scale: float) -> Tensor:
    y = x.new_empty(x.shape[0], length + (real == "input"), x.shape[2], 2)
    launch("fft", [x], [y], {"length": length, "real": real, "inverse": is_inverse, "scale": scale}, _CUTS)
    return y


def _turned(steps: Node, count: int, is_inverse: bool) -> Pair:
    """Returns exp(-2 pi i steps / count). Quarter turns are taken out in integers, so the angle is small."""
    quarters = apply("round", steps.as_kind("f32") * (4 / count)).as_kind("i32")
    angle = (steps * 4 - quarters * count).as_kind("f32") * (math.pi / 2 / count)
    root = Pair(apply("cos", angle), apply("sin", angle))
    root = root.unless((quarters & 1) > 0, root.times_i())
    root = root.unless((quarters & 2) > 0, -root)
    return root if is_inverse else root.conjugate()


def _in_two_passes(x: Tensor, rows: int, is_inverse: bool, scale: float) -> Tensor:
    """Sees each line as a matrix, and transforms its columns and then its rows."""
    outer, length, inner = x.shape
    columns = _transformed(x.reshape(outer, rows, -1), is_inverse, 1.0).view(outer, rows, -1, inner)
    pairs = Pairs(twisted := torch.empty_like(columns))
    steps = (coordinate(pairs.shape, 1) * coordinate(pairs.shape, 2)).as_kind("i32")
    pairs.assign(pairs.pair(columns, x.dtype) * _turned(steps, length, is_inverse))
    whole = _transformed(twisted.flatten(0, 1), is_inverse, scale)
    return whole.view(columns.shape).transpose(1, 2).reshape(x.shape)


def _by_convolution(x: Tensor, is_inverse: bool, scale: float) -> Tensor:
    """Bluestein's method: jk = (j^2 + k^2 - (k - j)^2) / 2, so a chirp turns it into a convolution."""
    length = specialized(as_number(x.shape[1]))
    padded = 1 << (2 * length - 2).bit_length()
    steps = torch.arange(length, device=x.device).square().remainder(2 * length).view(1, -1, 1)
    pairs = Pairs(chirp := x.new_empty(steps.shape))
    pairs.assign(_turned(pairs.real(steps, torch.int32), 2 * length, is_inverse))
    gap = chirp.new_zeros(1, padded - 2 * length + 1, 1)
    response = _transformed(
        torch.cat([chirp, gap, chirp[:, 1:].flip(1)], 1).conj_physical(), False, 1 / padded
    )
    spectrum = _transformed(aten.constant_pad_nd(x * chirp, [0, 0, 0, padded - length]), False, 1.0)
    return _transformed(spectrum * response, True, scale)[:, :length] * chirp


def _transformed(x: Tensor, is_inverse: bool, scale: float) -> Tensor:
    """Transforms the middle axis of three."""
    length = specialized(as_number(x.shape[1]))
    if _is_one_pass(length):
        return torch.view_as_complex(
            _in_one_pass(torch.view_as_real(x), length, "neither", is_inverse, scale)
        )
    rows = next(rows for rows in range(math.isqrt(length), 0, -1) if length % rows == 0)
    if rows == 1 or ACTIVE.get().graph.target.decide("fft", "fitsWorkgroup", length=length):
        return _by_convolution(x, is_inverse, scale)
    return _in_two_passes(x, rows, is_inverse, scale)


def _scale(length: int, normalization: int) -> float:
    return (1.0, length**-0.5, 1 / length)[normalization]


def _along(x: Tensor, dims: Sequence[int], normalization: int, is_inverse: bool) -> Tensor:
    for dim in dims:
        order = view_of(x).memory_order
        stored, axis = x.permute(order), order.index(dim)
        lines = stored.reshape(math.prod(stored.shape[:axis]), x.shape[dim], -1)
        result = _transformed(lines, is_inverse, _scale(as_number(x.shape[dim]), normalization))
        x = result.reshape(stored.shape).movedim(tuple(range(x.dim())), order)
    return x


def _has_work(out: Tensor, x: Tensor) -> bool:
    if x.dtype not in (torch.float32, torch.complex64):
        raise NoVariantError("the kernels take float32 and complex64")
    return out.numel() > 0


@lowers(aten._fft_c2c)
def _complex_to_complex(
    out: Tensor, x: Tensor, dims: Sequence[int], normalization: int, forward: bool
) -> None:
    if _has_work(out, x):
        out.copy_(_along(x, specialized(list(map(as_number, dims))), normalization, not forward))


@lowers(aten._fft_r2c)
def _real_to_complex(out: Tensor, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> None:
    if not _has_work(out, x):
        return
    rows, length = x.movedim(dims[-1], -1), specialized(as_number(x.shape[dims[-1]]))
    if length % 2 == 0 and _is_one_pass(length // 2):
        lines, scale = rows.reshape(-1, length // 2, 1, 2), _scale(length, normalization)
        half = torch.view_as_complex(_in_one_pass(lines, length // 2, "input", False, scale))
        half = half.view(*rows.shape[:-1], -1)
    else:
        half = _along(rows.to(out.dtype), [x.dim() - 1], normalization, False)[..., : length // 2 + 1]
        half.imag[..., :: length if length % 2 else length // 2] = 0  # Noise there could flip a phase.
    spectrum = half if onesided else _both_halves(half, length)
    out.copy_(_along(spectrum.movedim(-1, dims[-1]), dims[:-1], normalization, False))


def _both_halves(half: Tensor, length: int) -> Tensor:
    return torch.cat([half, half[..., 1 : (length + 1) // 2].flip(-1).conj_physical()], -1)


@lowers(aten._fft_c2r)
def _complex_to_real(out: Tensor, x: Tensor, dims: Sequence[int], normalization: int, length: int) -> None:
    if not _has_work(out, x):
        return
    length, out = specialized(as_number(length)), out.movedim(dims[-1], -1)
    half = _along(x.narrow(dims[-1], 0, length // 2 + 1), dims[:-1], normalization, True).movedim(
        dims[-1], -1
    )
    if length % 2 == 0 and _is_one_pass(length // 2):
        lines = torch.view_as_real(half).reshape(-1, length // 2 + 1, 1, 2)
        out.copy_(
            _in_one_pass(lines, length // 2, "output", True, _scale(length, normalization)).view(out.shape)
        )
    else:
        out.copy_(_along(_both_halves(half, length), [x.dim() - 1], normalization, True).real)


def _as_on_cpu(op: OpOverload, out: Tensor, args: Sequence[Any], kwargs: object) -> Tensor:
    """The CPU's layout depends on the library that torch was built with."""
    if not _has_work(out, args[0]):
        return out
    last = min(out.shape[args[1][-1]], 2) if op is aten._fft_c2r.default else args[3]
    order = order_on_cpu(op, [*args[:3], last], {})
    return torch.empty_permuted(out.shape, order, dtype=out.dtype, device="meta")


LAYOUTS.update({packet.default: _as_on_cpu for packet in (aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)})
