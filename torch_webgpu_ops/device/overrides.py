"""Kernels that replace what torch defines on top of the device, gradient and all."""

import functools

import torch
from torch import Tensor

from ..lowering.table import aten
from ..torch_private import OpOverload, dispatch_keys
from .eager import Kernel

_FFTS = [f"fft_{i}{kind}fft{axes}" for i in ("", "i") for kind in ("", "r", "h") for axes in ("", "2", "n")]


def _fft(op: OpOverload, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Torch refuses half precision on devices that it does not know. This gives CUDA's dtypes."""
    if x.dtype not in (torch.float16, torch.complex32):
        return op.decompose(x, *args, **kwargs)
    result = op.decompose(x.to(torch.complex64 if x.is_complex() else torch.float32), *args, **kwargs)
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


def _can_share_identity(tensor: Tensor, other: Tensor) -> bool:
    """Lets `Module.to` keep each parameter's object, and so keep tied weights tied."""
    return dispatch_keys(tensor) == dispatch_keys(other) or all(
        t.layout == torch.strided
        and t.device.type in ("cpu", "cuda", "webgpu")
        and not t.is_quantized
        and not dispatch_keys(t).has(torch.DispatchKey.Python)
        for t in (tensor, other)
    )


KERNELS: dict[OpOverload, Kernel] = {
    aten._has_compatible_shallow_copy_type.default: _can_share_identity,
    # It asks whether a batch may become a nested tensor, which the device does not have.
    aten._nested_tensor_from_mask_left_aligned.default: lambda batch, mask: False,
}
KERNELS |= {op: functools.partial(_fft, op) for op in (getattr(aten, name).default for name in _FFTS)}
