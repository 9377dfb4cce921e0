"""Layer norm, RMS norm, and batch norm with stored statistics."""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import NoVariantError
from ..ir.node import apply
from .emit import assign, operand
from .rows import Rows
from .stand_ins import FLOATS, STAND_INS, define, is_transformed
from .table import aten, lowers


@lowers(aten.native_layer_norm)
def _layer_norm(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> None:
    rows = Rows(x, range(-len(shape), 0))
    if not rows.length:
        raise NoVariantError("the rows are empty")
    mean, distance, squares = rows.centred(rows.load(x))
    scale = apply("rsqrt", squares / rows.length + eps)
    result = distance * scale
    result = result if weight is None else result * rows.load(weight, torch.float32)
    result = result if bias is None else result + rows.load(bias, torch.float32)
    rows.emit(rows.each_element(out[0], result), rows.each_row(out[1], mean), rows.each_row(out[2], scale))


_RMS_NORM = define(
    "rms_norm",
    "(Tensor input, SymInt[] shape, Tensor? weight, Scalar? eps) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
    aten.rms_norm.default.decompose,
)


def _rms_norm_or_its_parts(
    x: torch.Tensor, shape: Sequence[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> Any:
    fits = 0 < len(shape) <= x.dim() and list(x.shape[-len(shape) :]) == list(shape) and x.dtype in FLOATS
    if (
        fits
        and (weight is None or (list(weight.shape), weight.dtype) == (list(shape), x.dtype))
        and not is_transformed()
    ):
        return _RMS_NORM(x, shape, weight, eps)
    return aten.rms_norm.default.decompose(x, shape, weight, eps)


STAND_INS[aten.rms_norm.default] = _rms_norm_or_its_parts


@lowers(_RMS_NORM)
def _rms_norm(
    out: torch.Tensor, x: torch.Tensor, shape: Sequence[int], weight: torch.Tensor | None, eps: float | None
) -> None:
    rows = Rows(x, range(-len(shape), 0))
    value = rows.load(x)
    result = value * apply(
        "rsqrt", rows.mean(value * value) + (torch.finfo(torch.float32).eps if eps is None else eps)
    )
    rows.emit(rows.each_element(out, result if weight is None else result * rows.load(weight, torch.float32)))


@lowers(aten._native_batch_norm_legit_no_training)
def _stored_batch_norm(out: Sequence[torch.Tensor], x: torch.Tensor, *args: Any) -> None:
    _batch_norm(out, x, *args[:4], False, *args[4:])


@lowers(aten.native_batch_norm)
def _batch_norm(out: Sequence[torch.Tensor], x: torch.Tensor, *args: Any) -> None:
    *by_channel, is_training, _, eps = args
    if is_training or by_channel[2] is None:
        raise NoVariantError("it takes the batch's own statistics")
    weight, bias, mean, variance = (
        operand(default if values is None else values.view(-1, *[1] * (x.dim() - 2)), x.shape, torch.float32)
        for values, default in zip(by_channel, (1, 0, 0, 1), strict=True)
    )
    assign(
        out[0], (operand(x, x.shape, torch.float32) - mean) * apply("rsqrt", variance + eps) * weight + bias
    )
    if out[1].numel():  # Some versions of torch return the statistics.
        out[1].copy_(by_channel[2])
        out[2].copy_((by_channel[3] + eps).rsqrt())
