"""The ops whose result the CPU lays out otherwise than their shape rule does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..torch_private import suggest_memory_format
from .rehearsal import laid_out_as_on_cpu
from .table import LAYOUTS, aten, overloads

_ASKED_OF_THE_CPU = """
    logaddexp logical_and logical_or logical_xor xlogy log_sigmoid_forward nll_loss2d_forward
    native_batch_norm _native_batch_norm_legit_no_training constant_pad_nd roll
    hardtanh_backward mse_loss_backward _log_softmax_backward_data _softmax_backward_data
"""
for _name in _ASKED_OF_THE_CPU.split():
    LAYOUTS.update(dict.fromkeys(overloads(getattr(aten, _name)), laid_out_as_on_cpu))
LAYOUTS[aten.pow.Scalar] = laid_out_as_on_cpu


def convolution_format(x: torch.Tensor, weight: torch.Tensor, *_: Any) -> Any:
    """Channels lie last if they do in the input or in the weight."""
    own, other = map(suggest_memory_format, (x, weight))
    return other if own == torch.contiguous_format else own


def _convolution(op: Any, out: torch.Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
    if out.dim() == 3:  # It counts as an image of one row, whose input has been made contiguous.
        memory_format = suggest_memory_format(args[1].unsqueeze(2))
        return torch.empty_like(out.unsqueeze(2), memory_format=memory_format).squeeze(2)
    return torch.empty_like(out, memory_format=convolution_format(*args))


LAYOUTS[aten.convolution.default] = _convolution
