"""QR by Householder's reflections. Many of them are applied at once, as products."""

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...pairs import as_reals
from ...table import SHAPE_RULES, Tensors, aten, lowers
from .matrices import batched, fill, first_half, identity, in_place_of, is_panel, power_of_two_near
from .triangular import back_solved, forward_solved


def _reflected(packed: Tensor, factors: Tensor, c: Tensor, is_adjoint: bool) -> Tensor:
    """Returns Q @ c, or the same with its adjoint. Q is I - V @ inv(I + F @ triu(V.mH @ V, 1)) @ F @ V.mH."""
    count, factors = factors.shape[1], factors.unsqueeze(-1)
    if not count or not c.numel():
        return c
    vectors = packed[..., :count].tril(-1) + identity(packed, packed.shape[1], count)
    factors, solved = (factors.conj(), forward_solved) if is_adjoint else (factors, back_solved)
    return c - vectors @ solved(factors * (vectors.mH @ vectors), factors * (vectors.mH @ c), is_unit=True)


def _in_panels(a: Tensor) -> tuple[Tensor, Tensor]:
    if is_panel("householder", a):
        factors = a.new_empty(a.shape[0], min(a.shape[1:]))
        return in_place_of("householder", a, as_reals(factors)), factors
    half = first_half(a)
    left, factors = _in_panels(a[..., :half])
    right = _reflected(left, factors, a[..., half:], is_adjoint=True)
    if half == a.shape[1]:
        return torch.cat([left, right], 2), factors
    rest, later = _in_panels(right[:, half:])
    return torch.cat([left, torch.cat([right[:, :half], rest], 1)], 2), torch.cat([factors, later], 1)


def factored(a: Tensor) -> tuple[Tensor, Tensor]:
    """Returns R with the reflections under it, and their factors. A column's scale changes only R."""
    if not a.numel():
        return a, a.new_empty(a.shape[0], min(a.shape[1:]))
    scales = power_of_two_near(a, [1])
    packed, factors = _in_panels(a * (1 / scales))
    return packed.tril(-1) + packed.triu() * scales, factors


def orthogonal(packed: Tensor, factors: Tensor, columns: int) -> Tensor:
    return _reflected(packed, factors, identity(packed, packed.shape[1], columns), is_adjoint=False)


def _empty_factors(a: Tensor) -> Tensors:
    return a.new_empty(a.mT.shape).mT, a.new_empty(*a.shape[:-2], min(a.shape[-2], a.shape[-1]))


SHAPE_RULES[aten.geqrf.default] = _empty_factors
lowers(aten.geqrf)(lambda outs, a: fill(outs, *factored(batched(a))))


@lowers(aten.linalg_qr)
def _qr(outs: Tensors, a: Tensor, mode: str = "reduced") -> None:
    (packed, factors), rows = factored(batched(a)), outs[1].shape[-2]
    fill(outs, orthogonal(packed, factors, 0 if mode == "r" else rows), packed[:, :rows].triu())


def _given(packed: Tensor, factors: Tensor) -> Tensors:
    if packed.dtype != factors.dtype:
        raise NoVariantError("the kernels take floating-point tensors of one dtype")
    return batched(packed), batched(factors.unsqueeze(-1)).squeeze(-1)


@lowers(aten.linalg_householder_product)
def _product(out: Tensor, packed: Tensor, factors: Tensor) -> None:
    packed, factors = _given(packed, factors)
    fill([out], orthogonal(packed, factors, out.shape[-1]))


@lowers(aten.ormqr)
def _multiply(
    out: Tensor, packed: Tensor, factors: Tensor, c: Tensor, left: bool = True, transpose: bool = False
) -> None:
    packed, factors = _given(packed, factors)
    product = _reflected(packed, factors, batched(c if left else c.mH), is_adjoint=transpose == left)
    fill([out], product if left else product.mH)
