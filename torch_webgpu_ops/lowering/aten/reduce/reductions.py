"""Sums, extremes, and softmax."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.node import Node, apply
from ....runtime.custom_ops import as_tuple
from ...emit import Operand
from ...rows import Rows, over_row
from ...table import Tensors, aten, lowers
from ..pointwise import formulas

_BY_OP = {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}
Dims = int | Sequence[int] | None


def _reduction(op: str, out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: object) -> None:
    rows = Rows(x, dim)
    if op in ("maximum", "minimum") and not rows.length:
        raise NoVariantError("an empty row has no extreme")
    if (axis := rows.too_long_along(x)) is not None:
        is_half = out.is_floating_point() and out.itemsize < 4
        halves = out.new_empty((2, *out.shape), dtype=torch.float32 if is_half else out.dtype)
        for part, half in zip(halves, x.chunk(2, axis), strict=True):
            _reduction(op, part, half, dim)
        out.copy_(getattr(halves, _BY_OP[op])(0))
        return
    rows.emit(rows.each_row(out, over_row(op, rows.load(x, out.dtype))))


lowers(aten.sum)(functools.partial(_reduction, "add"))
lowers(aten.prod)(functools.partial(_reduction, "multiply"))
lowers(aten.amax, aten.max.default)(functools.partial(_reduction, "maximum"))
lowers(aten.amin, aten.min.default)(functools.partial(_reduction, "minimum"))


def _truth(needs_all: bool, out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False) -> None:
    if dim == []:
        out.copy_(x.bool())
        return
    rows = Rows(x, dim)
    value = rows.load(x, torch.bool)
    found = over_row("maximum", ~value if needs_all else value)
    rows.emit(rows.each_row(out, ~found if needs_all else found))


lowers(aten.any)(functools.partial(_truth, False))
lowers(aten.all)(functools.partial(_truth, True))


@lowers(aten.isin)
def _is_in(
    out: Tensor, elements: Any, choices: Operand, assume_unique: bool = False, invert: bool = False
) -> None:
    if torch.is_tensor(choices):
        if out.numel() * choices.numel() > 2**30:
            raise NoVariantError("there are too many pairs to compare")
        choices = choices.flatten()
    matches = (elements.unsqueeze(-1) if torch.is_tensor(elements) else elements) == choices
    out.copy_(matches.any(-1) != invert)


@lowers(aten.trace)
def _trace(out: Tensor, x: Tensor) -> None:
    _reduction("add", out, x.diagonal())


@lowers(aten.mean)
def _mean(out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: object) -> None:
    rows = Rows(x, dim)
    rows.emit(rows.each_row(out, rows.mean(rows.load(x, torch.promote_types(out.dtype, torch.float32)))))


def _extreme(
    op: str, out: Tensor | Tensors, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> None:
    """Stores the first place of the extreme or of a NaN, and the extreme itself if `out` is a pair."""
    rows = Rows(x, dim)
    *values, indices = as_tuple(out)
    if not rows.length or (x.dtype == torch.bool and not values):
        raise NoVariantError("the row is empty, or of bools")
    value = rows.load(x)
    extreme = over_row(op, value)
    is_extreme = value.equals(extreme) | formulas.is_nan(value)
    place = over_row("minimum", is_extreme.choose(rows.position(), rows.length))
    rows.emit(rows.each_row(indices, place), *(rows.each_row(tensor, extreme) for tensor in values))


lowers(aten.argmax, aten.max.dim)(functools.partial(_extreme, "maximum"))
lowers(aten.argmin, aten.min.dim)(functools.partial(_extreme, "minimum"))


def _variance(
    takes_root: bool,
    out: Tensor | Tensors,
    x: Tensor,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> None:
    rows = Rows(x, dim)
    mean, _, squares = rows.centred(rows.load(x))
    freedom = max(rows.length - (1 if correction is None else correction), 0)
    variance = squares / freedom
    results = apply("sqrt", variance) if takes_root else variance, mean
    rows.emit(*map(rows.each_row, as_tuple(out), results))


lowers(aten.var, aten.var_mean)(functools.partial(_variance, False))
lowers(aten.std, aten.std_mean)(functools.partial(_variance, True))


def _exponentials(value: Node) -> tuple[Node, Node, Node]:
    """Returns the row's largest value, the exponentials of the distances from it, and their sum."""
    peak = over_row("maximum", value)
    weight = apply("exp", value - peak)
    return peak, weight, over_row("add", weight)


@lowers(aten._softmax)
def _softmax(out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    rows = Rows(x, dim)
    _, weight, total = _exponentials(rows.load(x))
    rows.emit(rows.each_element(out, weight * (1 / total)))


@lowers(aten._safe_softmax)
def _safe_softmax(out: Tensor, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> None:
    rows = Rows(x, dim)
    peak, weight, total = _exponentials(rows.load(x, out.dtype))
    rows.emit(rows.each_element(out, peak.equals(-math.inf).choose(0, weight * (1 / total))))


@lowers(aten._log_softmax)
def _log_softmax(out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    rows = Rows(x, dim)
    value = rows.load(x)
    peak, _, total = _exponentials(value)
    rows.emit(rows.each_element(out, value - peak - apply("log", total)))
