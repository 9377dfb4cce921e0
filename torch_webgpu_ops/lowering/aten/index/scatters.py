"""Stores at places that indices give, in any order or, where torch asks for that, repeatably."""

from collections.abc import Callable

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.job import Job, Store
from ....ir.node import Node, apply, load, position
from ....ir.view import View
from ....planner.layout import dense_strides
from ...emit import assign, emit, operand

# It gives the view of a tensor like the result, how far the indices move it, and whether they are in range.
Places = Callable[[Tensor], tuple[View, Node, Node]]
_DIGITS = 30  # The largest term of a sum in fixed point has this many, so that 2^31 terms fit an int64.
_EXPONENT_OF_INFINITY = 255


def scatter(out: Tensor, places: Places, value: Node, combines: str | None) -> None:
    if combines and out.dtype == torch.float64:
        raise NoVariantError("no kernel scatters sums in float64")
    if combines == "add" and out.dtype in (torch.float16, torch.bfloat16):  # A sum is rounded once.
        sums = out.float()
        scatter(sums, places, value, combines)
        out.copy_(sums)
        return
    is_exact = combines in ("minimum", "maximum") or (combines and not out.is_floating_point())
    if is_exact or not torch.are_deterministic_algorithms_enabled():
        _store(out, places, value, combines)
    elif combines == "add":
        _add_in_fixed_point(out, places, value)
    elif combines is None:
        _keep_the_last(out, places, value)
    else:
        raise NoVariantError("scattered products are not repeatable")


def _store(out: Tensor, places: Places, value: Node, combines: str | None, only: Node | None = None) -> None:
    view, moved, is_valid = places(out)
    emit(Job((Store.of(view, value, (moved, is_valid if only is None else is_valid & only), combines),)))


def _largest(out: Tensor, places: Places, value: Node) -> tuple[Tensor, Node]:
    """Returns the largest of the integers that meet in each place: as a tensor, and as each one sees it."""
    peaks = out.new_zeros(out.shape, dtype=torch.int32)
    _store(peaks, places, value, "maximum")
    return peaks, load(*places(peaks)[:2])


def _keep_the_last(out: Tensor, places: Places, value: Node) -> None:
    shape = places(out)[0].shape
    turn = position(shape, dense_strides(shape))
    _store(out, places, value, None, only=turn.equals(_largest(out, places, turn)[1]))


def _power_of_two(biased_exponent: Node) -> Node:
    return (biased_exponent * 2**23).bits_as("f32")


def _add_in_fixed_point(out: Tensor, places: Places, value: Node) -> None:
    """Each place has a unit of its own, from its largest term. Infinities and NaNs add up in any order."""
    exponent = (value.bits_as("i32") & (2**31 - 1)) // 2**23
    is_finite = exponent < _EXPONENT_OF_INFINITY
    peaks, peak = _largest(out, places, is_finite.choose(exponent, 0))
    units = value * _power_of_two(254 + _DIGITS - peak.at_least(_DIGITS + 1))
    sums = out.new_zeros(out.shape, dtype=torch.int64)
    _store(sums, places, apply("round", units), "add", only=is_finite)
    _store(out, places, value, "add", only=~is_finite)
    unit = _power_of_two(operand(peaks, out.shape, torch.int32).at_least(_DIGITS + 1) - _DIGITS)
    assign(out, operand(out, out.shape, torch.float32) + operand(sums, out.shape, torch.float32) * unit)
