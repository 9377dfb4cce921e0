"""Argument checks that the ops share. They work on symbolic sizes too."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import torch

from ..errors import InvalidArgumentError
from ..ir.splitting import Cut
from ..runtime.custom_ops import Attrs, OutputShapes, Shapes
from ..runtime.tensors import dtype_name

_DEVICES = ("cpu", "webgpu", "meta")


def shape_of(tensor: torch.Tensor) -> list[int]:
    return list(tensor.shape)


def require_usable(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu and tensor.device.type not in _DEVICES:
        raise InvalidArgumentError(f"{name} is on {tensor.device}; expected a tensor on 'cpu' or 'webgpu'")
    if tensor.layout is not torch.strided:
        raise InvalidArgumentError(f"{name} is {tensor.layout}; expected a dense tensor")


def require_one_dtype(**tensors: torch.Tensor | None) -> None:
    (first_name, first), *_ = tensors.items()
    assert first is not None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        require_usable(name, tensor)
        if tensor.dtype != first.dtype:
            raise InvalidArgumentError(
                f"{first_name} is {dtype_name(first.dtype)} and {name} is {dtype_name(tensor.dtype)}; "
                "they must have the same dtype"
            )


def require_shape(name: str, tensor: torch.Tensor | None, expected: Sequence[int], meaning: str) -> None:
    if tensor is not None and shape_of(tensor) != list(expected):
        raise InvalidArgumentError(
            f"{name} is {shape_of(tensor)}; expected {list(expected)}, that is {meaning}"
        )


def choose(name: str, value: str, spellings: Mapping[str, str]) -> str:
    """The manifest's word for a choice that may come in any letter case."""
    if not isinstance(value, str) or value.lower() not in spellings:
        raise InvalidArgumentError(f"{name} is {value!r}; expected one of {', '.join(map(repr, spellings))}")
    return spellings[value.lower()]


def broadcast(a: Sequence[int], b: Sequence[int]) -> list[int] | None:
    """Returns the shape that both broadcast to, or None if there is none."""
    shape = []
    for x, y in zip_longest(reversed(a), reversed(b), fillvalue=1):
        if x != 1 and y != 1 and x != y:
            return None
        shape.append(y if x == 1 else x)
    return shape[::-1]


def require_broadcast(**tensors: torch.Tensor) -> list[int]:
    (a_name, a), (b_name, b) = tensors.items()
    shape = broadcast(a.shape, b.shape)
    if shape is None:
        raise InvalidArgumentError(
            f"{a_name} is {shape_of(a)} and {b_name} is {shape_of(b)}; to broadcast, "
            "sizes counted from the end must match or be 1"
        )
    return shape


def broadcast_cuts(inputs: Shapes, outputs: OutputShapes, attrs: Attrs) -> Iterator[Cut]:
    """An elementwise op can be cut along every axis of its result."""
    for axis in range(-len(outputs[0]), 0):
        axes = [axis if shape and len(shape) >= -axis and shape[axis] > 1 else None for shape in inputs]
        yield Cut(axes, [axis])
