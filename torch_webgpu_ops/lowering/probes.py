"""Asks the CPU, on miniatures of a call's tensors, what torch's shape rules do not know."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import NoVariantError
from ..symbolic.numbers import as_number, hint, traced
from ..torch_private import OpOverload, schema_of, tree_leaves, tree_map
from .table import by_name
from .tape import view_of


def _miniature(value: Any) -> Any:
    """Zeros, at most two along each axis, and the axes in the same order in memory."""
    if not isinstance(value, torch.Tensor) or not value.is_meta:
        return value if isinstance(value, torch.Tensor) else hint(as_number(value))
    view = view_of(value)
    shape = [2 if size > 1 else 1 for size in view.shape]
    stored = [size if stride else 1 for size, stride in zip(shape, view.strides, strict=True)]
    return (
        torch.empty_permuted(stored, view.memory_order, dtype=value.dtype, device="cpu").zero_().expand(shape)
    )


def holds(dtype: torch.dtype, number: Any) -> bool:
    if dtype == torch.bool or dtype.is_complex or isinstance(number, complex):
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return bool(limits.min <= number <= limits.max)


@traced
def _overflows(op: Any, name: str, number: Any) -> int:
    try:
        op(**{name: number})
    except Exception as fault:  # Any other fault is the miniature's.
        return int("without overflow" in str(fault))
    return 0


def require_scalars_to_fit(op: OpOverload, out: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Some ops refuse a number that their dtype cannot hold, and others wrap it or round it."""
    if not args or not torch.is_tensor(args[0]) or op.namespace != "aten":
        return
    named, dtype = by_name(op, args, kwargs), next(filter(torch.is_tensor, tree_leaves([out, args]))).dtype
    if "size" in named:
        return
    if "device" in named:
        named["device"] = None
    for own in schema_of(op).arguments:
        number = as_number(named.get(own.name))
        is_scalar = "number" in str(own.type) and number is not None and not isinstance(number, bool)
        if is_scalar and not holds(args[0].dtype if dtype == torch.bool else dtype, number):
            small = functools.partial(op, **tree_map(_miniature, named))
            if _overflows(small, own.name, number):
                raise NoVariantError(f"{own.name} does not fit the dtype")


def orders_conflict(args: Sequence[Any]) -> bool:
    """Whether one operand is expanded and another permuted. Torch's shape rules then differ from the CPU."""
    views = [view_of(value) for value in args if torch.is_tensor(value) and value.is_meta]
    layouts = [[(hint(n), hint(step)) for n, step in zip(v.shape, v.strides, strict=True)] for v in views]
    steps = [[step for size, step in layout if size > 1] for layout in layouts]
    return any(0 in own for own in steps) and any(0 not in own and own != sorted(own)[::-1] for own in steps)


def laid_out_as_on_cpu(op: OpOverload, out: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For an op whose shape rule orders the axes of its first result otherwise."""
    first = out[0] if isinstance(out, tuple) else out
    if not all(value.is_contiguous() for value in tree_leaves(args) if torch.is_tensor(value)):
        with contextlib.suppress(RuntimeError, IndexError):  # Not every call can be shrunk.
            model = tree_leaves(op(*tree_map(_miniature, args), **tree_map(_miniature, kwargs)))[0]
            order = sorted(range(model.dim()), key=lambda axis: -model.stride(axis))
            first = torch.empty_permuted(first.shape, order, dtype=first.dtype, device="meta")
    return (first, *out[1:]) if isinstance(out, tuple) else first
