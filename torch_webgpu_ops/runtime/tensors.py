"""Torch's dtypes and layouts, in the words of the pure layers."""

import functools

import torch

from ..errors import NoVariantError
from ..ir.view import View
from ..symbolic.numbers import as_number, as_numbers

aten = torch.ops.aten


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def is_flagged(tensor: torch.Tensor) -> bool:
    """Torch marks a view as conjugated or negated, and leaves its bytes alone."""
    return tensor.is_conj() or tensor.is_neg()


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of the same bytes without those marks."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return aten._neg_view(tensor) if tensor.is_neg() else tensor


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy without those marks, or the tensor itself if it has none."""
    values = as_stored(tensor).conj_physical() if tensor.is_conj() else as_stored(tensor)
    return -values if tensor.is_neg() else values


def view_in(tensor: torch.Tensor, slot: int) -> View:
    if is_flagged(tensor):
        raise NoVariantError("a view is conjugated or negated")
    shape, strides = as_numbers(tensor.shape), as_numbers(tensor.stride())
    return View(slot, dtype_name(tensor.dtype), shape, strides, as_number(tensor.storage_offset()))


def is_block(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one block of memory, as those of `weight.t()` do."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
