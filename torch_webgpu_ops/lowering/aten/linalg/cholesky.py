"""Cholesky's factorization, and solves with it."""

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...table import Tensors, aten, lowers
from .matrices import batched, fill, first_half, first_place, identity, in_place_of, is_panel, refuse_checking
from .triangular import back_solved, forward_solved


def _factored(a: Tensor) -> Tensor:
    """Reads the lower triangle, and returns the factor in it. What lies above means nothing."""
    if is_panel("cholesky", a):
        return in_place_of("cholesky", a)
    half = first_half(a)
    first = _factored(a[:, :half, :half])
    beside = forward_solved(first, a[:, half:, :half].mH)
    rest = _factored(a[:, half:, half:] - beside.mH @ beside)
    return torch.cat([torch.cat([first, beside], 2), torch.cat([beside.mH, rest], 2)], 1)


@lowers(aten.linalg_cholesky_ex)
def _factor(outs: Tensors, a: Tensor, upper: bool = False, check_errors: bool = False) -> None:
    refuse_checking(check_errors)
    a = batched(a.mH if upper else a)
    if not a.numel():
        outs[1].zero_()
        return
    lower = _factored(a)
    fill(outs, lower.mH.triu() if upper else lower.tril(), first_place(~(lower.diagonal(0, 1, 2).real > 0)))


@lowers(aten._cholesky_solve_helper, aten.cholesky_solve)
def _solve(out: Tensor, b: Tensor, factor: Tensor, upper: bool = False) -> None:
    if b.dtype != factor.dtype:
        raise NoVariantError("the kernels take floating-point tensors of one dtype")
    lower, b = (batched(operand, out.shape[:-2]) for operand in (factor.mH if upper else factor, b))
    if out.numel():
        fill([out], back_solved(lower.mH, forward_solved(lower, b)))


@lowers(aten.cholesky_inverse)
def _invert(out: Tensor, factor: Tensor, upper: bool = False) -> None:
    lower = batched(factor.mH if upper else factor)
    if out.numel():
        half = forward_solved(lower, identity(lower, *out.shape[-2:]))
        fill([out], half.mH @ half)
