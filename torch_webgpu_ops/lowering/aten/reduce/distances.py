"""Ops that are built on a vector's norm. Fusion keeps the differences out of memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...table import SHAPE_RULES, Tensors, aten, lowers


@lowers(aten.norm)
def _norm(
    out: Tensor, x: Tensor, order: float | None = 2, dim: Sequence[int] = (), *_: object, **options: object
) -> None:
    x = x.abs() if x.is_complex() else x
    norm = torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, dtype=out.dtype)
    out.copy_(norm.view(out.shape))


@lowers(aten._cdist_forward)
def _distances(out: Tensor, a: Tensor, b: Tensor, order: float, mode: object) -> None:
    if not a.shape[-1]:
        out.zero_()
    elif out.numel():
        out.copy_(torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1))


def _above_diagonal(square: Tensor, count: int) -> Tensor:
    return torch.ones_like(square, dtype=torch.bool).triu(1).flatten().nonzero_static(size=count)[:, 0]


@lowers(aten._pdist_forward)
def _pairwise_distances(out: Tensor, x: Tensor, order: float = 2) -> None:
    square = out.new_empty(x.shape[0], x.shape[0])
    _distances(square, x, x, order, None)
    out.copy_(square.flatten()[_above_diagonal(square, out.numel())])


@lowers(aten._cdist_backward)
def _distance_gradient(
    out: Tensor, grad: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor
) -> None:
    if not out.is_floating_point():
        raise NoVariantError("the kernels take floating-point tensors")
    gaps, distances = a.unsqueeze(-2) - b.unsqueeze(-3), distances.unsqueeze(-1)
    if order == 0 or not gaps.numel():
        out.zero_()
        return
    if order == 2:
        slopes = gaps / distances
    elif order == math.inf:
        slopes = gaps.sign() * (gaps.abs() == distances)
    else:
        slopes = gaps.sign() if order == 1 else gaps.sign() * (gaps.abs() / distances).pow(order - 1)
    out.copy_(
        (slopes.masked_fill((gaps == 0) | (distances == 0), 0) * grad.unsqueeze(-1))
        .sum(-2)
        .reshape(out.shape)
    )


@lowers(aten._pdist_backward)
def _pairwise_gradient(out: Tensor, grad: Tensor, x: Tensor, order: float, distances: Tensor) -> None:
    def as_square(condensed: Tensor) -> Tensor:
        square = x.new_zeros(x.shape[0], x.shape[0])
        square.view(-1)[_above_diagonal(square, condensed.numel())] = condensed
        return square + square.T

    _distance_gradient(out, as_square(grad), x, x, order, as_square(distances))


@lowers(aten.embedding_renorm_)
def _cap_rows(out: Tensor, _: Tensor, index: Tensor, most: float, order: float) -> None:
    if out.dim() != 2:
        raise NoVariantError("the table is not a matrix")
    rows = out[index.reshape(-1)]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    out[index.reshape(-1)] = torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)


def _other_axes(x: Tensor, dim: int) -> list[int]:
    return [axis for axis in range(x.dim()) if axis != dim % x.dim()]


def _empty_weight(v: Tensor, g: Tensor, dim: int = 0) -> Tensors:
    if v.dim() < 2 or not v.is_floating_point() or g.numel() != v.shape[dim] or g.dtype != v.dtype:
        raise NoVariantError("the lengths do not match the directions")
    return v.new_empty(v.shape), g.new_empty(g.shape, dtype=torch.promote_types(g.dtype, torch.float32))


SHAPE_RULES[aten._weight_norm_interface.default] = _empty_weight
SHAPE_RULES[aten._weight_norm_interface_backward.default] = lambda _, v, g, *rest: (
    v.new_empty(v.shape),
    g.new_empty(g.shape),
)


@lowers(aten._weight_norm_interface)
def _weight_norm(out: Tensors, v: Tensor, g: Tensor, dim: int = 0) -> None:
    norms = v.float().square().sum(_other_axes(v, dim), keepdim=True).sqrt()
    out[0].copy_(v * (g.reshape(norms.shape) / norms))
    out[1].copy_(norms.view(g.shape))


@lowers(aten._weight_norm_interface_backward)
def _weight_norm_gradients(out: Tensors, grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> None:
    along = (grad.float() * v).sum(_other_axes(v, dim), keepdim=True)
    g, norms = g.reshape(along.shape), norms.reshape(along.shape)
    out[0].copy_(g / norms * (grad - v * (along / (norms * norms))))
    out[1].copy_((along / norms).view(out[1].shape))
