"""What the factorizations share: matrices with one batch axis, and the call of a kernel on them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.splitting import Cut
from ...emit import launch
from ...pairs import as_reals
from ...tape import ACTIVE

DTYPES = (torch.float32, torch.complex64)
_MOST_TWOS = 120  # A power of two within this has a reciprocal that no GPU flushes.


def batched(matrices: Tensor, batch: Sequence[int] | None = None) -> Tensor:
    """Broadcasts the matrices to the batch, and flattens that."""
    if matrices.dtype not in DTYPES:
        raise NoVariantError("the kernels take float32 and complex64")
    batch, shape = matrices.shape[:-2] if batch is None else batch, matrices.shape[-2:]
    return matrices.expand(*batch, *shape).reshape(math.prod(batch), *shape)


def fill(outs: Sequence[Tensor], *results: Tensor) -> None:
    """Copies results into an op's own, which are empty where the caller does not want them."""
    for out, result in zip(outs, results, strict=True):
        if out.numel():
            out.copy_(result.reshape(out.shape))


def is_panel(op: str, a: Tensor) -> bool:
    """Tells whether the kernel takes these matrices whole."""
    return ACTIVE.get().graph.target.decide(op, "isPanel", rows=a.shape[1], columns=a.shape[2])


def first_half(a: Tensor) -> int:
    """Returns how many columns to factor first. A multiple of 16 keeps the products' rows aligned."""
    rows, columns = a.shape[1:]
    return rows if rows < columns else (columns + 31) // 32 * 16


def in_place_of(op: str, a: Tensor, *others: Tensor, **attrs: object) -> Tensor:
    """Returns what the kernel makes of each matrix, and fills its other outputs."""
    result = a.new_empty(a.mT.shape)
    launch(op, [as_reals(a.mT)], [as_reals(result), *others], attrs, [Cut([0], [0] * (1 + len(others)))])
    return result.mT


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    return torch.eye(rows, columns, dtype=like.dtype, device=like.device).expand(like.shape[0], -1, -1)


def power_of_two_near(a: Tensor, dims: list[int]) -> Tensor:
    """Returns a scale that brings the largest entry near 1 exactly, so that no square overflows."""
    return torch.exp2(a.abs().amax(dims, keepdim=True).log2().floor().clamp(-_MOST_TWOS, _MOST_TWOS))


def first_place(is_bad: Tensor) -> Tensor:
    """Returns LAPACK's `info`: the first bad place of each row, counted from 1, or else 0."""
    count = is_bad.shape[-1]
    first = (
        torch.arange(1, count + 1, device=is_bad.device, dtype=torch.int32).where(is_bad, count + 1).amin(-1)
    )
    return first.masked_fill(first > count, 0)


def refuse_checking(check_errors: bool) -> None:
    """The device's kernel reads `info` back in its place."""
    if check_errors:
        raise NoVariantError("only the data tells whether it raises")
