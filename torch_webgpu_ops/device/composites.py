"""Ops for which torch expects something particular of a device that is not the CPU."""

from typing import Any

import torch

from ..lowering.table import aten

# Torch's own definitions of these only call a kernel that the device is to bring. The CPU has them whole.
FOR_OTHER_BACK_ENDS = [aten.convolution_backward.default, aten._convolution.default]


def _can_share_identity(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Lets `Module.to` keep each parameter's object, and so keep tied weights tied."""
    return all(
        t.layout == torch.strided
        and t.device.type in ("cpu", "cuda", "webgpu")
        and not t.is_quantized
        and not torch._C._dispatch_keys(t).has(torch.DispatchKey.Python)
        for t in (tensor, other)
    )


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Any, from_hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Any, from_hidden: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    x, h = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (hidden - candidate), candidate


def _histogram(values: torch.Tensor, *args: Any) -> torch.Tensor:
    """Libraries count integers on every device but the CPU, which cannot."""
    wide = values if values.is_floating_point() else values.double()
    return torch.histc(wide.detach(), *args, out=wide.new_empty(0)).to(values.dtype)


KERNELS: dict[Any, Any] = {
    aten.histc.default: _histogram,
    # It asks whether a batch may become a nested tensor, which the device does not have.
    aten._nested_tensor_from_mask_left_aligned.default: lambda batch, mask: False,
    aten._has_compatible_shallow_copy_type.default: _can_share_identity,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
}


def pin_for_cuda(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """Torch would ask the newest device for pinned memory, and ours has none."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
