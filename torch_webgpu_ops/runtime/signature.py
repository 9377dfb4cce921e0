"""A call's arguments as one flat tuple. A program is made from that alone, so it can depend on nothing else.

Its ints, floats and tuples of ints are the call's numbers. All else is the call's structure.
Every eager op is described here, so the code avoids calls and comprehensions.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Size, Tensor, dtype
from torch.nn import Parameter

from ..errors import FOREIGN_STORAGE, InvalidArgumentError
from ..gpu.native import Handle
from ..ir.view import View
from .tensors import dtype_name

Signature = tuple[Any, ...]


class Slot:
    """It begins a tensor: a dtype, a shape, strides and an offset follow."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Text:
    """It begins a float that equality would confuse with another, or not find again: a zero or a NaN."""


class _ComplexText:
    """It begins a complex number, whose parts may be such floats."""


class CpuNumber(NamedTuple):
    """A CPU tensor of no axes, which torch lets mix with tensors of any device."""

    dtype: dtype
    value: Any


slot = functools.cache(Slot)
_END = object()
_PLAIN = frozenset({int, float, bool, list, type(None), dtype})  # Asking whether one is a tensor is slow.


def describe(values: Iterable[Any], tokens: list[Any], slots: dict[Handle, Slot]) -> None:
    """Appends the values' tokens. `slots` numbers the buffers of device tensors in the order they come."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter or (kind not in _PLAIN and isinstance(value, Tensor)):
            try:
                handle = value.untyped_storage().buffer.handle
            except AttributeError:
                _describe_cpu_number(value, tokens)
                continue
            place = slots.setdefault(handle, slot(len(slots)))
            tokens += place, value.dtype, value.shape, value.stride(), value.storage_offset()
        elif kind is list:
            tokens.append(list)
            describe(value, tokens, slots)
            tokens.append(_END)
        elif kind is float and (not value or value != value):
            tokens += _Text, repr(value)
        elif kind is complex:
            tokens += _ComplexText, repr(value)
        else:  # The type tells 1 from 1.0 and True.
            tokens += kind, value


def _describe_cpu_number(tensor: Tensor, tokens: list[object]) -> None:
    if tensor.device.type == "webgpu":
        raise InvalidArgumentError(FOREIGN_STORAGE)
    if tensor.dim() or not tensor.is_cpu:
        raise InvalidArgumentError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"webgpu:0 and {tensor.device}!"
        )
    tokens += CpuNumber, tensor.dtype
    describe([tensor.item()], tokens, {})


def describe_tensor(tensor: Tensor, index: int, offset: int) -> Signature:
    return slot(index), tensor.dtype, tensor.shape, tensor.stride(), offset


def arguments(tokens: Iterator[Any]) -> Iterator[Any]:
    """Yields the described values, with views for tensors. Tokens that begin no value are passed over."""
    for token in tokens:
        if token is _END:
            return
        if isinstance(token, Slot):
            yield View(token.index, dtype_name(next(tokens)), next(tokens), next(tokens), next(tokens))
        elif token is list:
            yield list(arguments(tokens))
        elif token is CpuNumber:
            yield CpuNumber(next(tokens), next(arguments(tokens)))
        elif token is _Text:
            yield float(next(tokens))
        elif token is _ComplexText:
            yield complex(next(tokens))
        elif isinstance(token, type):
            yield next(tokens)


def separate(signature: Signature) -> tuple[Signature, list[float]]:
    """Returns the signature's structure and its numbers."""
    structure: list[object] = [separate]  # No signature begins so, and one cache holds both.
    numbers: list[float] = []
    for token in signature:
        kind = type(token)
        if kind is int or kind is float:
            numbers.append(token)
        elif kind is tuple or kind is Size:
            numbers += token
            structure.append(len(token))
        else:
            structure.append(token)
    return tuple(structure), numbers


def with_numbers(signature: Signature, numbers: Sequence[object]) -> Iterator[object]:
    remaining = iter(numbers)
    for token in signature:
        if type(token) in (tuple, Size):
            yield tuple(next(remaining) for _ in token)
        else:
            yield next(remaining) if type(token) in (int, float) else token
