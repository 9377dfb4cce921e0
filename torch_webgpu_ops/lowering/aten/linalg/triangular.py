"""Triangular solves. A kernel substitutes within a block, and products carry its result to the next."""

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.splitting import Cut
from ...emit import launch
from ...pairs import as_reals
from ...table import Tensors, aten, lowers
from ...tape import ACTIVE
from .matrices import batched

_CUTS = Cut([0, 0], [0]), Cut([None, 2], [2])


def forward_solved(a: Tensor, b: Tensor, is_unit: bool = False) -> Tensor:
    """Solves `a @ x = b` for a lower triangular `a`. Both have one batch axis."""
    size, block = a.shape[1], ACTIVE.get().graph.target.manifest("triangular_solve").tunables["MAX_SIZE"]
    if size <= block:
        x = b.new_empty(b.shape)
        launch(
            "triangular_solve",
            [as_reals(a), as_reals(b)],
            [as_reals(x)],
            {"unit": is_unit},
            _CUTS,
        )
        return x
    half = (size + 1) // 2
    first = forward_solved(a[:, :half, :half], b[:, :half], is_unit)
    rest = forward_solved(a[:, half:, half:], b[:, half:] - a[:, half:, :half] @ first, is_unit)
    return torch.cat([first, rest], 1)


def back_solved(a: Tensor, b: Tensor, is_unit: bool = False) -> Tensor:
    """Does the same for an upper triangular `a`."""
    return forward_solved(a.flip(1, 2), b.flip(1), is_unit).flip(1)


@lowers(aten.linalg_solve_triangular)
def _solve(
    out: Tensor, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> None:
    if a.dtype != b.dtype:
        raise NoVariantError("the kernels take floating-point tensors of one dtype")
    if not left:
        return _solve(out.mT, a.mT, b.mT, not upper, True, unitriangular)
    a, b = (batched(operand, out.shape[:-2]) for operand in (a, b))
    if out.numel():
        out.copy_((back_solved if upper else forward_solved)(a, b, unitriangular).view(out.shape))


@lowers(aten.triangular_solve)
def _solve_and_keep(
    out: Tensors, b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> None:
    _solve(out[0], a.mT if transpose else a, b, upper != transpose, True, unit)
    out[1].copy_(a)
