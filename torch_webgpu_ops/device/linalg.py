"""Linear algebra whose errors or whose steps only the data tells. Each reads back one number."""

import functools
import math
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from ..lowering.aten.linalg.matrices import DTYPES
from ..lowering.stand_ins import FLOATS
from ..lowering.table import aten
from ..torch_private import OpOverload
from .counted import or_on_cpu
from .cpu_fallback import run_on_cpu
from .dispatch import lowered
from .eager import Kernel

_TAYLOR_NORM, _TAYLOR_TERMS = 2, 16  # The first term that is left out is under 4e-9.
_CHECKING = {
    aten.linalg_lu_factor_ex.default: "torch.linalg.lu_factor_ex",
    aten._linalg_solve_ex.default: "torch.linalg.solve_ex",
    aten.linalg_inv_ex.default: "linalg.inv_ex",
    aten.linalg_cholesky_ex.default: "linalg.cholesky_ex",
}


def _checking(op: OpOverload, name: str) -> Kernel:
    run = lowered(op)

    def kernel(a: Tensor, *args: Tensor, check_errors: bool = False, **options: bool) -> object:
        results = run(a, *args, **options)
        if check_errors:
            aten._linalg_check_errors(results[-1], name, is_matrix=a.dim() == 2)
        return results

    return kernel


def _converging(op: OpOverload, place: int) -> Kernel:
    """The values, which are the result at that place, are NaN where the CPU may raise. It then says so."""
    run = lowered(op)

    def kernel(*args: object, **kwargs: object) -> object:
        results = run(*args, **kwargs)
        if results[place].isnan().any():
            return run_on_cpu(op, args, kwargs, "a matrix is not finite")
        return results

    return kernel


def _inverse_of_factor(factor: Tensor, *args: bool) -> Tensor | NotImplementedType:
    is_singular = factor.dim() > 1 and (factor.diagonal(0, -2, -1) == 0).any()
    return NotImplemented if is_singular else _invert_factor(factor, *args)


def _exponential(a: Tensor) -> Tensor | NotImplementedType:
    """Halves each matrix until a Taylor series is exact, and squares the sum as often."""
    if a.dim() < 2 or a.shape[-1] != a.shape[-2] or a.dtype not in (*FLOATS, *DTYPES):
        return NotImplemented
    if a.shape[-1] <= 1 or not a.numel():
        return a.exp()
    x = a.to(torch.promote_types(a.dtype, torch.float32))
    norms = x.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = (norms / _TAYLOR_NORM).log2().ceil().nan_to_num(0, 0, 0).clamp(min=0)
    x = x * torch.exp2(-halvings)
    powers = [torch.eye(a.shape[-1], device=a.device), x, square := x @ x, square @ x]
    fourth = square @ square
    total = fourth / math.factorial(_TAYLOR_TERMS)
    for first in reversed(range(0, _TAYLOR_TERMS, len(powers))):
        for degree in reversed(range(len(powers))):
            total = total.add(powers[degree], alpha=1 / math.factorial(first + degree))
        total = total @ fourth if first else total
    for done in range(int(halvings.max())):
        total = torch.where(halvings > done, total @ total, total)
    return total.to(a.dtype)


def _by_singular_values(a: Tensor, b: Tensor, cutoff: float) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = torch.linalg.svd(a, full_matrices=False)
    counts = values > cutoff * values[..., :1]
    return (
        right.mH @ (torch.where(counts, 1 / values, 0).unsqueeze(-1) * (left.mH @ b)),
        counts.sum(-1),
        values,
    )


def _by_reflections(a: Tensor, b: Tensor, cutoff: float) -> tuple[Tensor, Tensor, Tensor] | None:
    """Returns None unless every matrix surely has full rank."""
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = torch.linalg.qr(a if is_tall else a.mH)
    solved = functools.partial(torch.linalg.solve_triangular, upper=True)
    inverse = solved(r, torch.eye(r.shape[-1], dtype=r.dtype, device=r.device))
    if not (torch.linalg.matrix_norm(r) * torch.linalg.matrix_norm(inverse) * cutoff < 1).all():
        return None
    x = solved(r, q.mH @ b) if is_tall else q @ solved(r, b.mH, left=False).mH
    return x, a.new_full(a.shape[:-2], r.shape[-1], dtype=torch.int64), a.real.new_empty(0)


def _least_squares(a: Tensor, b: Tensor, rcond: float | None = None, driver: str | None = None) -> Any:
    """Gives what the CPU's drivers give: the shortest solution where a matrix lacks full rank."""
    driver = (driver or "gelsy").lower()
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    sides = b.unsqueeze(-1) if is_vector else b
    is_usual = a.dim() == sides.dim() > 1 and a.shape[-2] == sides.shape[-2] and a.numel() and b.numel()
    if (
        not is_usual
        or a.dtype != b.dtype
        or a.dtype not in DTYPES
        or driver not in ("gels", "gelsy", "gelsd", "gelss")
    ):
        return NotImplemented
    rows, columns = a.shape[-2:]
    a = a.expand(*torch.broadcast_shapes(a.shape[:-2], sides.shape[:-2]), rows, columns)
    least = torch.finfo(a.dtype).eps
    cutoff = (
        0
        if driver == "gels"
        else least * max(rows, columns)
        if rcond is None
        else least
        if rcond < 0
        else rcond
    )
    found = _by_reflections(a, sides, cutoff) if driver in ("gels", "gelsy") else None
    if found is None and driver == "gels":
        return NotImplemented
    x, rank, values = found or _by_singular_values(a, sides, cutoff)
    has_residuals = rows > columns and (driver == "gels" or (driver != "gelsy" and (rank == columns).all()))
    residuals = (a @ x - sides).abs().square().sum(-2) if has_residuals else values.new_empty(0)
    x = x.squeeze(-1) if is_vector else x.mT.contiguous().mT
    return (
        x,
        residuals,
        rank.new_empty(0) if driver == "gels" else rank,
        values.new_empty(0) if driver == "gelsy" else values,
    )


_invert_factor = lowered(aten.cholesky_inverse.default)
_WHOLE: dict[OpOverload, Kernel] = {
    aten.cholesky_inverse.default: _inverse_of_factor,
    aten.linalg_matrix_exp.default: _exponential,
    aten.linalg_lstsq.default: _least_squares,
}
KERNELS = {op: or_on_cpu(op, kernel) for op, kernel in _WHOLE.items()}
KERNELS |= {op: _checking(op, name) for op, name in _CHECKING.items()}
KERNELS |= {
    op: _converging(op, place)
    for place, op in enumerate([aten._linalg_eigh.default, aten._linalg_svd.default])
}
