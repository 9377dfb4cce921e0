"""Eigenvalues of Hermitian matrices, and singular values, by Jacobi's rotations."""

import torch
from torch import Tensor

from ...table import LAYOUTS, Tensors, aten, lowers
from . import qr
from .matrices import batched, fill, identity, in_place_of, power_of_two_near


def _rotated(a: Tensor, is_hermitian: bool) -> Tensors:
    """Returns what the rotations leave of the square matrices, and their product."""
    size = a.shape[1]
    stacked = torch.cat([a, identity(a, size, size)], 1)
    return in_place_of("jacobi", stacked, hermitian=is_hermitian).split(size, 1)


def _in_order(values: Tensor, vectors: Tensor, descending: bool) -> Tensors:
    values, order = values.sort(descending=descending)
    vectors = vectors.gather(2, order.unsqueeze(1).expand(vectors.shape))
    return values, vectors * (1 / torch.linalg.vector_norm(vectors, dim=1, keepdim=True))


def _spoiling(a: Tensor) -> Tensor:
    """Returns NaN for a matrix that is not finite, and else 0. No rotation would spread the NaN."""
    return torch.where(a.isfinite().all((1, 2)), 0.0, torch.nan).unsqueeze(-1)


@lowers(aten._linalg_eigh)
def _eigh(outs: Tensors, a: Tensor, triangle: str = "L", compute_v: bool = True) -> None:
    lower = batched(a if triangle.upper() == "L" else a.mH)
    if not a.numel():
        return
    a = lower.tril(-1) + lower.mH.triu(1) + lower.diagonal(0, 1, 2).real.diag_embed()
    scale = power_of_two_near(a, [1, 2])
    diagonal, vectors = _rotated(a * (1 / scale), is_hermitian=True)
    values, vectors = _in_order(diagonal.diagonal(0, 1, 2).real, vectors, descending=False)
    fill(outs, values * scale[:, 0] + _spoiling(a), vectors)


def _of_tall(a: Tensor, columns: int) -> Tensors:
    """Returns that many left vectors, the values and the right vectors."""
    size, scale = a.shape[2], power_of_two_near(a, [1, 2])
    scaled = a * (1 / scale)
    square = scaled if a.shape[1] == size else qr.factored(scaled)[0][:, :size].triu()
    stretched, right = _rotated(square, is_hermitian=False)
    values, right = _in_order(torch.linalg.vector_norm(stretched, dim=1), right, descending=True)
    # A QR gives the left vectors unit length and right angles even where a value is zero.
    packed, factors = qr.factored(scaled @ right)
    signs = aten.constant_pad_nd(
        torch.where(packed.diagonal(0, 1, 2).real < 0, -1.0, 1.0), [0, columns - size], 1
    )
    return (
        qr.orthogonal(packed, factors, columns) * signs.unsqueeze(1),
        values * scale[:, 0] + _spoiling(a),
        right,
    )


@lowers(aten._linalg_svd)
def _svd(
    outs: Tensors, a: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: None = None
) -> None:
    a, (rows, columns) = batched(a), a.shape[-2:]
    count = max(rows, columns) if full_matrices and compute_uv else min(rows, columns)
    if not a.numel():
        fill([outs[0], outs[2]], identity(a, rows, rows), identity(a, columns, columns))
    elif rows >= columns:
        left, values, right = _of_tall(a, count)
        fill(outs, left, values, right.mH)
    else:
        right, values, left = _of_tall(a.mH, count)
        fill(outs, left, values, right.mH)


def _by_columns(matrices: Tensor) -> Tensor:
    return matrices.new_empty(matrices.mT.shape).mT if matrices.dim() > 1 else matrices


# Torch's shape rule has the layout of CUDA's library.
LAYOUTS[aten._linalg_svd.default] = lambda op, outs, *_: (outs[0], outs[1], _by_columns(outs[2]))


def _polar(outs: Tensors, a: Tensor) -> None:
    left, values, right = aten._linalg_svd(batched(a))
    stretch = (right.mH * values.unsqueeze(1)) @ right
    fill(outs, left @ right, (stretch + stretch.mH) * 0.5)


if hasattr(aten, "linalg_polar"):
    lowers(aten.linalg_polar)(_polar)
