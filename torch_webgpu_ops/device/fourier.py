"""FFTs in half precision, which torch's definitions refuse on all devices but those that it knows."""

import functools
from typing import Any

import torch

from ..lowering.table import aten

_NAMES = [f"fft_{i}{kind}fft{axes}" for i in ("", "i") for kind in ("", "r", "h") for axes in ("", "2", "n")]


def _transform(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """It gives the dtypes that CUDA gives."""
    if x.dtype not in (torch.float16, torch.complex32):
        return op.decompose(x, *args, **kwargs)
    result = op.decompose(x.to(torch.complex64 if x.is_complex() else torch.float32), *args, **kwargs)
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


KERNELS = {op: functools.partial(_transform, op) for op in (getattr(aten, name).default for name in _NAMES)}
