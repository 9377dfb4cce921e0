"""Layer norm, RMS norm, and batch norm."""

from collections.abc import Sequence
from typing import Any

import torch

from ....errors import NoVariantError
from ....ir.node import Node, apply
from ...emit import assign, operand
from ...rows import Rows, over_row
from ...stand_ins import FLOATS, STAND_INS, define, define_whole, is_transformed
from ...table import aten, lowers

_USUAL_EPS = torch.finfo(torch.float32).eps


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


def _rms_norm_gradients(
    grad: torch.Tensor, x: torch.Tensor, shape: Sequence[int], weight: torch.Tensor | None, eps: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the input, and the terms whose sum is the weight's."""
    axes, x, grad = list(range(-len(shape), 0)), x.float(), grad.float()
    scale = ((x * x).mean(axes, keepdim=True) + (_USUAL_EPS if eps is None else eps)).rsqrt()
    normed, weighted = x * scale, grad if weight is None else grad * weight
    return (weighted - normed * (weighted * normed).mean(axes, keepdim=True)) * scale, grad * normed


def _wanted_gradients(needs: Sequence[bool], grad: torch.Tensor, x: torch.Tensor, *args: Any) -> Any:
    of_input, terms = _RMS_NORM_GRADIENTS(grad, x, *args)
    return of_input, None, terms.sum_to_size(args[0]).to(x.dtype) if needs[2] else None


_RMS_NORM_GRADIENTS = define_whole(
    "rms_norm_backward",
    "(Tensor grad, Tensor input, SymInt[] shape, Tensor? weight, Scalar? eps) -> (Tensor, Tensor)",
    lambda grad, x, *_: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.float32)),
    _rms_norm_gradients,
)
_RMS_NORM = define(
    "rms_norm",
    "(Tensor input, SymInt[] shape, Tensor? weight, Scalar? eps) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
    aten.rms_norm.default.decompose,
    _wanted_gradients,
)


@lowers(_RMS_NORM_GRADIENTS)
def _lower_gradients(outs: Sequence[torch.Tensor], *args: Any) -> None:
    for out, result in zip(outs, _rms_norm_gradients(*args), strict=True):
        out.copy_(result)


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
    result = value * apply("rsqrt", rows.mean(value * value) + (_USUAL_EPS if eps is None else eps))
    rows.emit(rows.each_element(out, result if weight is None else result * rows.load(weight, torch.float32)))


def _by_channel(x: torch.Tensor, values: torch.Tensor | None, default: float) -> Any:
    return default if values is None else values.view(-1, *[1] * (x.dim() - 2))


def _channel_rows(x: torch.Tensor) -> Rows:
    if x.dim() < 2 or not x.numel() or not x.is_floating_point():
        raise NoVariantError("the rows are empty, or the tensor has no channels of floats")
    return Rows(x, [0, *range(2, x.dim())])


def _per_channel(rows: Rows, x: torch.Tensor, values: torch.Tensor | None, default: float = 0.0) -> Node:
    return Node.of(default) if values is None else rows.load(_by_channel(x, values, default), torch.float32)


def _with_own_statistics(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    weight: Any,
    bias: Any,
    *running: Any,
    momentum: float,
    eps: float,
) -> None:
    rows = _channel_rows(x)
    mean, distance, squares = rows.centred(rows.load(x))
    scale = apply("rsqrt", squares / rows.length + eps)
    result = distance * scale * _per_channel(rows, x, weight, 1.0) + _per_channel(rows, x, bias)
    statistics = [x.new_empty(x.shape[1], dtype=torch.float32) for _ in running]
    by_row = zip((*out[1:3], *statistics), (mean, scale, mean, squares / (rows.length - 1)), strict=False)
    rows.emit(rows.each_element(out[0], result), *(rows.each_row(*pair) for pair in by_row))
    for kept, own in zip(running, statistics, strict=True):
        if kept is not None:
            kept.copy_(own * momentum + kept.float() * (1 - momentum))


@lowers(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def _batch_norm(out: Sequence[torch.Tensor], x: torch.Tensor, *args: Any) -> None:
    *by_channel, is_training, momentum, eps = args
    if any(own is not None and own.shape != x.shape[1:2] for own in by_channel):
        raise NoVariantError("the channels do not match")
    if is_training:
        return _with_own_statistics(out, x, *by_channel, momentum=momentum, eps=eps)
    if by_channel[2] is None or by_channel[3] is None:
        raise NoVariantError("there are no statistics")
    weight, bias, mean, variance = (
        operand(_by_channel(x, *own), x.shape, torch.float32)
        for own in zip(by_channel, (1, 0, 0, 1), strict=True)
    )
    assign(
        out[0], (operand(x, x.shape, torch.float32) - mean) * apply("rsqrt", variance + eps) * weight + bias
    )
    if out[1].numel():  # Some versions of torch return the statistics.
        out[1].copy_(by_channel[2])
        out[2].copy_((by_channel[3] + eps).rsqrt())


@lowers(aten._native_batch_norm_legit_no_training)
def _stored_batch_norm(out: Sequence[torch.Tensor], x: torch.Tensor, *args: Any) -> None:
    _batch_norm(out, x, *args[:4], False, *args[4:])


@lowers(aten._native_batch_norm_legit.no_stats)
def _batch_norm_alone(out: Sequence[torch.Tensor], x: torch.Tensor, *args: Any) -> None:
    _batch_norm(out, x, *args[:2], None, None, *args[2:])


@lowers(aten._native_batch_norm_legit_functional)
def _batch_norm_on_copies(out: Sequence[torch.Tensor], x: torch.Tensor, *args: Any) -> None:
    _batch_norm(out, x, *args[:2], *map(torch.Tensor.copy_, out[3:], args[2:4]), *args[4:])


@lowers(aten.native_batch_norm_backward)
def _batch_norm_gradients(out: Any, grad: torch.Tensor, x: torch.Tensor, weight: Any, *args: Any) -> None:
    *statistics, is_training, eps, wanted = args
    rows = _channel_rows(x)
    if any(own is None for own in statistics[2 * is_training :][:2]):
        raise NoVariantError("there are no statistics")
    mean, spread = (_per_channel(rows, x, own) for own in statistics[2 * is_training :][:2])
    scale = spread if is_training else apply("rsqrt", spread + eps)
    given, normed = rows.load(grad), (rows.load(x) - mean) * scale
    of_weight, of_bias = over_row("add", given * normed), over_row("add", given)
    centred = given - (of_bias + normed * of_weight) * (1 / rows.length) if is_training else given
    stores = [
        rows.each_row(own, value)
        for own, value in zip(out[1:], (of_weight, of_bias), strict=True)
        if own is not None
    ]
    if wanted[0]:
        stores.append(rows.each_element(out[0], centred * scale * _per_channel(rows, x, weight, 1.0)))
    if stores:
        rows.emit(*stores)
