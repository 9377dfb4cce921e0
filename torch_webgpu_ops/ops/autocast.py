"""Under `torch.autocast`, each op casts its tensors as torch's op of the same meaning does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..runtime.opaque import OpaqueWhenCalled
from .registry import LIBRARY

# It takes the dtypes of the floating-point tensors, and the one that autocast is set to.
Rule = Callable[[Sequence[torch.dtype], torch.dtype], torch.dtype]


def in_half(dtypes: Sequence[torch.dtype], half: torch.dtype) -> torch.dtype:
    return half


def in_float32(dtypes: Sequence[torch.dtype], half: torch.dtype) -> torch.dtype:
    return torch.float32


def _in_widest(dtypes: Sequence[torch.dtype], half: torch.dtype) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


def _is_cast(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def autocast_kernel(op: Any, rule: Rule, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    torch.set_autocast_enabled(device_type, False)
    try:
        if dtypes := [value.dtype for value in args if _is_cast(value)]:
            dtype = rule(dtypes, torch.get_autocast_dtype(device_type))
            args = tuple(value.to(dtype) if _is_cast(value) else value for value in args)
        return op(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(device_type, True)


RULES: dict[Any, Rule] = {
    torch.ops.webgpu.fused_matmul.default: in_half,
    torch.ops.webgpu.quantized_matmul.default: in_half,
    torch.ops.webgpu.grid_sample.default: in_float32,
    torch.ops.webgpu.add.default: _in_widest,
}
for _op, _rule in RULES.items():
    LIBRARY.impl(_op, OpaqueWhenCalled(autocast_kernel, _op, _rule, "cpu"), "AutocastCPU")
