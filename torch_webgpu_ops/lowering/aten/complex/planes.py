"""Ops that move or add up elements, and so treat the real plane and the imaginary one alike."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....runtime.custom_ops import as_tuple
from ....torch_private import OpOverload, schema_of
from ...pairs import parts_of
from ...sym_nodes import for_torch
from ...table import LOWERINGS, Tensors, aten, is_in_place, lowers_complex, overloads
from ...tape import ACTIVE
from ..pointwise.random import KEYED

_MOVING = """
    flip tril triu embedding index_select gather index _unsafe_index take masked_scatter
    index_put _unsafe_index_put _index_put_impl put scatter scatter_add index_copy index_fill
""".split()
_MOVING += [
    f"{mode}_pad{axes}d{suffix}"
    for mode in ("reflection", "replication")
    for axes in (1, 2, 3)
    for suffix in ("", "_backward")
]


def _plane(value: Any, part: int, is_value: bool) -> object:
    if isinstance(value, Tensor) and value.is_meta and value.is_complex():
        return torch.view_as_real(value)[..., part]
    if isinstance(value, Tensor) and value.is_meta and value.is_floating_point():
        raise NoVariantError("complex and real tensors are mixed")
    if isinstance(value, Tensor) and not value.is_meta:
        return ACTIVE.get().cpu_number(parts_of(ACTIVE.get().number_in(value))[part], value.dtype.to_real())
    return for_torch(parts_of(ACTIVE.get().number_in(value))[part]) if is_value else value


def _on_each_plane(op: OpOverload, out: Tensor, *args: object, **kwargs: object) -> None:
    if not out.is_complex():
        raise NoVariantError("complex and real tensors are mixed")
    if kwargs.get("reduce") == "multiply":
        raise NoVariantError("no kernel computes in complex64 a scattered product")
    are_values = [str(argument.type) == "number" for argument in schema_of(op).arguments]
    planes = [op(*map(_plane, args, [part] * len(args), are_values), **kwargs) for part in range(2)]
    if not is_in_place(op):
        out.copy_(torch.complex(*planes))


for _packet in (getattr(aten, name + end, None) for name in _MOVING for end in ("", "_")):
    for _op in filter(LOWERINGS.__contains__, overloads(_packet) if _packet else ()):
        lowers_complex(_op)(functools.partial(_on_each_plane, _op))


@lowers_complex(aten.index_add, aten.index_add_)
def _index_add(out: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> None:
    op = aten.index_add_ if out is base else aten.index_add
    _on_each_plane(op.default, out, base, dim, index, source if alpha == 1 else source * alpha)


@lowers_complex(aten.linspace.default)
def _linspace(out: Tensor, start: complex, end: complex, steps: int, **options: object) -> None:
    ends = (map(for_torch, parts_of(ACTIVE.get().number_in(bound))) for bound in (start, end))  # type: ignore[arg-type]
    for plane, first, last in zip(torch.view_as_real(out).unbind(-1), *ends, strict=True):
        plane.copy_(torch.linspace(first, last, steps, dtype=plane.dtype, device=out.device))


def _axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """Counts them from the front, so that they hold with the parts' axis too."""
    rank = max(x.dim(), 1)
    return [axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))]


def _summed(op: OpOverload, out: Tensor, x: Tensor, dim: Any = None, *_: object, **options: object) -> None:
    x, axes = torch.atleast_1d(x.to(out.dtype)), _axes(x, dim)
    if out.is_complex():
        x, out = torch.view_as_real(x), torch.view_as_real(out)
    out.copy_(op(x, axes[0] if op is aten.cumsum.default else axes).view(out.shape))


lowers_complex(aten.sum)(functools.partial(_summed, aten.sum.dim_IntList))
lowers_complex(aten.mean)(functools.partial(_summed, aten.mean.dim))
lowers_complex(aten.cumsum)(functools.partial(_summed, aten.cumsum.default))
lowers_complex(aten.trace)(lambda out, x: out.copy_(x.diagonal().sum()))
for _op in (*overloads(aten.any), *overloads(aten.all)):
    lowers_complex(_op)(functools.partial(lambda op, out, x, *args: out.copy_(op(x.bool(), *args)), _op))


@lowers_complex(aten.prod)
def _product(out: Tensor, x: Tensor, dim: int | None = None, *_: object, **options: object) -> None:
    x = x.to(out.dtype).reshape(-1) if dim is None else torch.atleast_1d(x.to(out.dtype)).movedim(dim, 0)
    while x.shape[0] > 1:
        half = x.shape[0] // 2
        x = torch.cat([x[:half] * x[half : 2 * half], x[2 * half :]])
    out.copy_(x.reshape(out.shape)) if x.shape[0] else out.fill_(1)


def _variance(takes_root: bool, out: Tensor | Tensors, x: Tensor, dim: Any = None, **options: Any) -> None:
    spread, *mean = as_tuple(out)
    variance = x.real.var(dim, **options) + x.imag.var(dim, **options)
    spread.copy_(variance.sqrt() if takes_root else variance)
    for result in mean:
        _summed(aten.mean.dim, result, x, dim)


lowers_complex(aten.var, aten.var_mean)(functools.partial(_variance, False))
lowers_complex(aten.std, aten.std_mean)(functools.partial(_variance, True))


@lowers_complex(KEYED[aten.uniform_.default])
def _uniform(out: Tensor, _: Tensor, *options: float) -> None:
    KEYED[aten.uniform_.default](torch.view_as_real(out), *options)


@lowers_complex(KEYED[aten.normal_.default])
def _normal(out: Tensor, _: Tensor, key: int, mean: float = 0.0, std: float = 1.0) -> None:
    KEYED[aten.normal_.default](torch.view_as_real(out), key, mean, std * math.sqrt(0.5))
