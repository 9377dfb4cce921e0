"""Under `torch.autocast`, each op casts its tensors as torch's op of the same meaning does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import torch

from ..runtime.opaque import OpaqueWhenCalled
from ..torch_private import OpOverload
from .registry import LIBRARY

T = TypeVar("T")
# It takes the dtypes of the floating-point tensors, and the one that autocast is set to.
Rule = Callable[[Sequence[torch.dtype], torch.dtype], torch.dtype]


def in_half(dtypes: Sequence[torch.dtype], half: torch.dtype) -> torch.dtype:
    return half


def in_float32(dtypes: Sequence[torch.dtype], half: torch.dtype) -> torch.dtype:
    return torch.float32


def in_widest(dtypes: Sequence[torch.dtype], half: torch.dtype) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


def is_cast(value: object, device_type: str) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_floating_point() and value.dtype != torch.float64 and value.device.type == device_type


def uncast(op: Callable[..., T], device_type: str, /, *args: object, **kwargs: object) -> T:
    try:
        torch.set_autocast_enabled(device_type, False)
        return op(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(device_type, True)


def autocast_kernel(op: OpOverload, rule: Rule, device_type: str, /, *args: object, **kwargs: object) -> Any:
    def is_taken(value: object) -> TypeGuard[torch.Tensor]:  # Our ops may have tensors on both sides.
        return is_cast(value, device_type) or (op in RULES and is_cast(value, "cpu"))

    def cast(value: object) -> object:
        if type(value) is list:
            return list(map(cast, value))
        return value.to(dtype) if is_taken(value) else value

    items = (item for value in args for item in (value if type(value) is list else [value]))
    if dtypes := [item.dtype for item in items if is_taken(item)]:
        dtype = rule(dtypes, torch.get_autocast_dtype(device_type))
        args = tuple(map(cast, args))
    return uncast(op, device_type, *args, **kwargs)


RULES: dict[OpOverload, Rule] = {
    torch.ops.webgpu.fused_matmul.default: in_half,
    torch.ops.webgpu.quantized_matmul.default: in_half,
    torch.ops.webgpu.grid_sample.default: in_float32,
    torch.ops.webgpu.add.default: in_widest,
}
for _op, _rule in RULES.items():
    LIBRARY.impl(_op, OpaqueWhenCalled(autocast_kernel, _op, _rule, "cpu"), "AutocastCPU")
