"""Kernels that replace what torch defines on top of the device, gradient and all.

`nn.LSTM` and `nn.GRU` call the fused cells on every device but the CPU. Torch's FFTs refuse half precision
on all devices but those that it knows.
"""

import functools

import torch
from torch import Tensor

from ..lowering.table import aten
from ..torch_private import OpOverload, dispatch_keys
from .eager import Kernel

_FFTS = [f"fft_{i}{kind}fft{axes}" for i in ("", "i") for kind in ("", "r", "h") for axes in ("", "2", "n")]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    x_gates: Tensor, h_gates: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(x_gates, x_bias) + _biased(h_gates, h_bias)
    admit, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    x_gates: Tensor, h_gates: Tensor, hx: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x, h = _biased(x_gates, x_bias).chunk(3, 1), _biased(h_gates, h_bias).chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (hx - candidate), candidate


def _fft(op: OpOverload, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Transforms half precision in single precision, and gives the dtypes that CUDA gives."""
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
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
}
KERNELS |= {op: functools.partial(_fft, op) for op in (getattr(aten, name).default for name in _FFTS)}
