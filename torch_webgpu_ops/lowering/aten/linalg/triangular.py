"""Triangular solves. A kernel substitutes within a block, and products carry its result to the next."""

import math

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...emit import launch
from ...table import Tensors, aten, lowers
from ...tape import ACTIVE


def _substituted(a: Tensor, b: Tensor, is_unit: bool) -> Tensor:
    """Solves `a @ x = b` for a lower triangular `a`. Both have one batch axis."""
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
    out: Tensor, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> None:
    if not a.dtype == b.dtype == torch.float32:
        raise NoVariantError("the kernels take float32")
    if not left:
        return _solve(out.mT, a.mT, b.mT, not upper, True, unitriangular)
    if out.numel():
        batch = out.shape[:-2]
        a, b = (t.expand(*batch, *t.shape[-2:]).reshape(math.prod(batch), *t.shape[-2:]) for t in (a, b))
        if upper:
            x = _substituted(a.flip(1, 2), b.flip(1), unitriangular).flip(1)
        else:
            x = _substituted(a, b, unitriangular)
        out.copy_(x.view(out.shape))


@lowers(aten.triangular_solve)
def _solve_and_keep(
    out: Tensors, b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> None:
    _solve(out[0], a.mT if transpose else a, b, upper != transpose, True, unit)
    out[1].copy_(a)
