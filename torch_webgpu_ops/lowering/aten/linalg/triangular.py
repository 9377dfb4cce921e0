"""Triangular solves. A kernel substitutes within a block, and products carry its result to the next."""

import math
from typing import Any

import torch

from ....errors import NoVariantError
from ...emit import launch
from ...table import aten, lowers
from ...tape import ACTIVE


def _substituted(a: torch.Tensor, b: torch.Tensor, is_unit: bool) -> torch.Tensor:
    """`a` is lower triangular. Both have one batch axis."""
    size, block = a.shape[1], ACTIVE.get().graph.target.manifest("triangular_solve").tunables["MAX_SIZE"]
    if size <= block:
        x = b.new_empty(b.shape)
        launch("triangular_solve", [a, b], [x], {"unit": is_unit})
        return x
    half = (size + 1) // 2
    first = _substituted(a[:, :half, :half], b[:, :half], is_unit)
    rest = _substituted(a[:, half:, half:], b[:, half:] - a[:, half:, :half] @ first, is_unit)
    return torch.cat([first, rest], 1)


@lowers(aten.linalg_solve_triangular)
def _solve(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> None:
    if not a.dtype == b.dtype == torch.float32:
        raise NoVariantError("the kernels take float32")
    if not left:
        return _solve(out.mT, a.mT, b.mT, not upper, True, unitriangular)
    if out.numel():
        batch = out.shape[:-2]
        a, b = (
            own.expand(*batch, *own.shape[-2:]).reshape(math.prod(batch), *own.shape[-2:]) for own in (a, b)
        )
        x = (
            _substituted(a.flip(1, 2), b.flip(1), unitriangular).flip(1)
            if upper
            else _substituted(a, b, unitriangular)
        )
        out.copy_(x.view(out.shape))


@lowers(aten.triangular_solve)
def _solve_and_keep(
    out: Any,
    b: torch.Tensor,
    a: torch.Tensor,
    upper: bool = True,
    transpose: bool = False,
    unit: bool = False,
) -> None:
    _solve(out[0], a.mT if transpose else a, b, upper != transpose, True, unit)
    out[1].copy_(a)
