"""LU with partial pivoting, and what rests on it: solves, inverses and determinants."""

import torch
from torch import Tensor

from ....errors import BAD_INDEX, NoVariantError
from ...emit import checked, launch
from ...table import Tensors, aten, lowers
from .matrices import batched, fill, first_half, first_place, identity, in_place_of, is_panel, refuse_checking
from .triangular import back_solved, forward_solved


def _order(pivots: Tensor, rows: int) -> Tensor:
    """Returns, for each row after the swaps, the row that it was before."""
    if not pivots.numel():
        return torch.arange(rows, device=pivots.device).expand(pivots.shape[0], -1)
    order = pivots.new_empty(pivots.shape[0], rows)
    launch("pivot_order", [pivots], [order], {"rows": rows})
    return order.long()


def _swapped(b: Tensor, pivots: Tensor) -> Tensor:
    return b.gather(1, _order(pivots, b.shape[1]).unsqueeze(-1).expand(b.shape))


def _factored(a: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both triangles in one matrix, and the pivots."""
    pivots = a.new_empty(a.shape[0], min(a.shape[1:]), dtype=torch.int32)
    if not a.numel():
        return a, pivots
    if is_panel("lu", a):
        return in_place_of("lu", a, pivots), pivots
    half = first_half(a)
    left, pivots = _factored(a[..., :half])
    right = _swapped(a[..., half:], pivots)
    above = forward_solved(left[:, :half], right[:, :half], is_unit=True)
    top = torch.cat([left[:, :half], above], 2)
    if half == a.shape[1]:
        return top, pivots
    rest, later = _factored(right[:, half:] - left[:, half:] @ above)
    bottom = torch.cat([_swapped(left[:, half:], later), rest], 2)
    return torch.cat([top, bottom], 1), torch.cat([pivots, later + half], 1)


def _info(lu: Tensor) -> Tensor:
    diagonal = lu.diagonal(0, 1, 2)
    return first_place(diagonal == 0) if diagonal.shape[1] else lu.new_zeros(lu.shape[0], dtype=torch.int32)


def _require_pivoting(pivot: bool) -> None:
    if not pivot:
        raise NoVariantError("the CPU has no LU without pivoting")


def _given(pivots: Tensor, rows: int) -> Tensor:
    return checked(pivots, (pivots >= 1) & (pivots <= rows), BAD_INDEX)


@lowers(aten.linalg_lu_factor_ex)
def _factor(outs: Tensors, a: Tensor, pivot: bool = True, check_errors: bool = False) -> None:
    _require_pivoting(pivot)
    refuse_checking(check_errors)
    lu, pivots = _factored(batched(a))
    fill(outs, lu, pivots, _info(lu))


def _unpacked(lu: Tensor, pivots: Tensor) -> Tensors:
    rows, steps = lu.shape[1], min(lu.shape[1:])
    permutation = torch.arange(rows, device=lu.device).unsqueeze(-1) == _order(pivots, rows).unsqueeze(1)
    return permutation, lu[..., :steps].tril(-1) + identity(lu, rows, steps), lu[:, :steps].triu()


@lowers(aten.linalg_lu)
def _factor_and_unpack(outs: Tensors, a: Tensor, pivot: bool = True) -> None:
    _require_pivoting(pivot)
    fill(outs, *_unpacked(*_factored(batched(a))))


@lowers(aten.lu_unpack)
def _unpack(
    outs: Tensors, lu: Tensor, pivots: Tensor, wants_data: bool = True, wants_pivots: bool = True
) -> None:
    steps = min(lu.shape[-2:])
    if wants_pivots and pivots.shape != (*lu.shape[:-2], steps):
        raise NoVariantError("the pivots do not match the matrices")
    lu = batched(lu)
    pivots = (
        _given(pivots, lu.shape[1]).reshape(lu.shape[0], steps)
        if wants_pivots
        else lu[:, :0, :0].sum(1).int()
    )
    fill(outs, *_unpacked(lu, pivots))


def _solve_into(out: Tensor, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> None:
    """The factors keep their own batch axes, which broadcast."""
    if not out.numel():
        return
    batch = out.shape[:-2]
    lu, b = batched(lu, batch), batched(b if left else b.mH, batch)
    pivots = pivots.expand(*batch, -1).reshape(lu.shape[:2])
    if adjoint == left:
        x = back_solved(lu.mH, forward_solved(lu.mH, b), is_unit=True)
        x = torch.empty_like(x).scatter_(1, _order(pivots, x.shape[1]).unsqueeze(-1).expand(x.shape), x)
    else:
        x = back_solved(lu, forward_solved(lu, _swapped(b, pivots), is_unit=True))
    fill([out], x if left else x.mH)


@lowers(aten.linalg_lu_solve)
def _solve_factored(
    out: Tensor, lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> None:
    _solve_into(out, lu, _given(pivots, lu.shape[-1]), b, left, adjoint)


@lowers(aten._linalg_solve_ex)
def _solve(outs: Tensors, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> None:
    refuse_checking(check_errors)
    lu, pivots = _factored(batched(a))
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    x, b = (outs[0].unsqueeze(-1), b.unsqueeze(-1)) if is_vector else (outs[0], b)
    _solve_into(x, lu.view(a.shape), pivots.view(a.shape[:-1]), b, left, adjoint=False)
    fill(outs[1:], lu, pivots, _info(lu))


@lowers(aten.linalg_inv_ex)
def _invert(outs: Tensors, a: Tensor, check_errors: bool = False) -> None:
    refuse_checking(check_errors)
    lu, pivots = _factored(batched(a))
    ones = identity(lu, *a.shape[-2:])
    _solve_into(outs[0], lu.view(a.shape), pivots.view(a.shape[:-1]), ones.view(a.shape), True, False)
    fill(outs[1:], _info(lu))


def _for_determinant(a: Tensor) -> Tensors:
    """Returns the permutation's sign and the factors. Torch's gradient expects this very transpose."""
    lu, pivots = _factored(batched(a.mT if a.is_contiguous() and not a.is_complex() else a))
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(1)
    return 1 - 2 * (swaps & 1), lu, pivots


@lowers(aten._linalg_det)
def _determinant(outs: Tensors, a: Tensor) -> None:
    sign, lu, pivots = _for_determinant(a)
    fill(outs, sign * lu.diagonal(0, 1, 2).prod(1), lu, pivots)


@lowers(aten._linalg_slogdet)
def _log_determinant(outs: Tensors, a: Tensor) -> None:
    sign, lu, pivots = _for_determinant(a)
    diagonal = lu.diagonal(0, 1, 2)
    fill(outs, sign * diagonal.sgn().prod(1), diagonal.abs().log().sum(1), lu, pivots)
