"""The ops whose result the CPU lays out otherwise than their shape rule does."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_private import OpOverload, suggest_memory_format
from ..probes import laid_out_as_on_cpu
from ..table import LAYOUTS, SHAPE_RULES, Results, aten, overloads

_ASKED_OF_THE_CPU = """
    floor_divide logaddexp logical_and logical_or logical_xor xlogy log_sigmoid_forward nll_loss2d_forward
    native_batch_norm _native_batch_norm_legit_no_training constant_pad_nd roll
    hardtanh_backward mse_loss_backward _log_softmax_backward_data _softmax_backward_data
    huber_loss_backward smooth_l1_loss_backward logit_backward special_xlog1py native_batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_functional copysign heaviside logaddexp2
    binary_cross_entropy native_dropout_backward softshrink_backward hardshrink_backward
"""
for _name in _ASKED_OF_THE_CPU.split():
    LAYOUTS.update(dict.fromkeys(overloads(getattr(aten, _name)), laid_out_as_on_cpu))
LAYOUTS[aten.clamp.Tensor] = LAYOUTS[aten.pow.Scalar] = LAYOUTS[aten.div.Tensor_mode] = laid_out_as_on_cpu


def _in_format_of(
    place: int | None, op: OpOverload, out: Tensor, args: Sequence[object], _: object
) -> Tensor:
    """Lays the result out with channels last if the argument at that place has them so."""
    memory_format = torch.contiguous_format if place is None else suggest_memory_format(args[place])
    return torch.empty_like(out, memory_format=memory_format)


_PADS = [f"{mode}_pad{axes}d" for mode in ("reflection", "replication") for axes in (1, 2, 3)]
_ANTIALIASED = [f"_upsample_{mode}2d_aa_backward" for mode in ("bicubic", "lanczos")]
_RESIZING_GRADIENTS = [name for name in _ANTIALIASED if hasattr(aten, name)]
for _place, _names in {
    0: ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "max_unpool2d", *_PADS],
    1: [f"{name}_backward" for name in _PADS],
    None: ["lift_fresh_copy", "nonzero_static", "max_unpool3d", "glu_backward", *_RESIZING_GRADIENTS],
}.items():
    for _name in _names:
        for _op in overloads(getattr(aten, _name)):
            LAYOUTS[_op] = functools.partial(_in_format_of, _place)


def convolution_format(x: Tensor, weight: Tensor, *_: object) -> torch.memory_format:
    """Channels lie last if they do in the input or in the weight."""
    of_input, of_weight = map(suggest_memory_format, (x, weight))
    return of_weight if of_input == torch.contiguous_format else of_input


def _as_convolved(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if out.dim() == 3:  # It counts as an image of one row, whose input has been made contiguous.
        memory_format = suggest_memory_format(weight.unsqueeze(2))
        return torch.empty_like(out.unsqueeze(2), memory_format=memory_format).squeeze(2)
    return torch.empty_like(out, memory_format=convolution_format(x, weight))


def _convolution_gradients(
    op: OpOverload, out: Sequence[Tensor | None], args: Sequence[Any], kwargs: object
) -> Results:
    return (*(None if grad is None else _as_convolved(grad, *args[1:3]) for grad in out[:2]), out[2])


LAYOUTS[aten.convolution.default] = lambda op, out, args, kwargs: _as_convolved(out, *args[:2])
LAYOUTS[aten._convolution.default] = LAYOUTS[aten.convolution.default]
LAYOUTS[aten.convolution_backward.default] = _convolution_gradients
SHAPE_RULES[aten._convolution.default] = lambda *args: aten.convolution.default(*args[:9])
