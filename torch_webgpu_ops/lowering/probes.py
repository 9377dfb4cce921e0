"""Asks the CPU, on miniatures of a call's tensors, what torch's shape rules do not know.

A table would not do, since the CPU's rules differ from op to op.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import NoVariantError
from ..symbolic.numbers import as_number, hint, traced
from ..torch_private import OpOverload, schema_of, tree_leaves, tree_map
from .table import Results, by_name
from .tape import view_of


def _miniature(value: object) -> object:
    """Shrinks a meta tensor to CPU zeros, at most two along each axis, in the same order in memory."""
    if not isinstance(value, Tensor) or not value.is_meta:
        return value if isinstance(value, Tensor) else hint(as_number(value))
    view = view_of(value)
    shape = [2 if size > 1 else 1 for size in view.shape]
    stored = [size if stride else 1 for size, stride in zip(shape, view.strides, strict=True)]
    zeros = torch.empty_permuted(stored, view.memory_order, dtype=value.dtype, device="cpu").zero_()
    return zeros.expand(shape)


def holds(dtype: torch.dtype, number: complex) -> bool:
    if isinstance(number, complex):
        return dtype.is_complex and holds(dtype, number.real) and holds(dtype, number.imag)
    if dtype == torch.bool:
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return bool(limits.min <= number <= limits.max)


@traced
def _overflows(op: Callable[..., object], name: str, number: complex) -> int:
    try:
        op(**{name: number})
    except Exception as fault:  # Any other fault is the miniature's.
        return int("without overflow" in str(fault))
    return 0


def require_scalars_to_fit(
    op: OpOverload, out: Results, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """Raises if the op refuses a number that its dtype cannot hold. Other ops wrap it or round it."""
    if not args or not torch.is_tensor(args[0]) or op.namespace != "aten":
        return
    named, dtype = by_name(op, args, kwargs), next(filter(torch.is_tensor, tree_leaves([out, args]))).dtype
    if "size" in named:
        return
    if "device" in named:
        named["device"] = None
    for parameter in schema_of(op).arguments:
        number = as_number(named.get(parameter.name))
        is_scalar = "number" in str(parameter.type) and number is not None and not isinstance(number, bool)
        if is_scalar and not holds(args[0].dtype if dtype == torch.bool else dtype, number):
            small = functools.partial(op, **tree_map(_miniature, named))
            if _overflows(small, parameter.name, number):
                raise NoVariantError(f"{parameter.name} does not fit the dtype")


def orders_conflict(args: Sequence[object]) -> bool:
    """Tells whether one operand is expanded and another permuted, which shape rules lay out wrongly."""
    views = [view_of(value) for value in args if torch.is_tensor(value) and value.is_meta]
    layouts = [[(hint(n), hint(step)) for n, step in zip(v.shape, v.strides, strict=True)] for v in views]
    strides = [[step for size, step in layout if size > 1] for layout in layouts]
    is_any_permuted = any(0 not in steps and steps != sorted(steps)[::-1] for steps in strides)
    return is_any_permuted and any(0 in steps for steps in strides)


def order_on_cpu(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[int]:
    """Returns the axes of the first result, from the outermost in."""
    model = tree_leaves(op(*tree_map(_miniature, args), **tree_map(_miniature, kwargs)))[0]
    return sorted(range(model.dim()), key=lambda axis: -model.stride(axis))


def laid_out_as_on_cpu(
    op: OpOverload, out: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> Results:
    """Returns the results, with the axes of the first in the order that the CPU gives them."""
    first = out[0] if isinstance(out, tuple) else out
    if not all(value.is_contiguous() for value in tree_leaves(args) if torch.is_tensor(value)):
        with contextlib.suppress(RuntimeError, IndexError):  # Not every call can be shrunk.
            order = order_on_cpu(op, args, kwargs)
            first = torch.empty_permuted(first.shape, order, dtype=first.dtype, device="meta")
    return (first, *out[1:]) if isinstance(out, tuple) else first
