"""Layer norm, RMS norm, and batch norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.node import Node, apply
from ...emit import assign, operand
from ...rows import Rows, over_row
from ...stand_ins import FLOATS, STAND_INS, define, define_whole, is_transformed
from ...table import Tensors, aten, lowers

_USUAL_EPS = torch.finfo(torch.float32).eps


@lowers(aten.native_layer_norm)
def _layer_norm(
    out: Tensors, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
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
    grad: Tensor, x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    """Returns the input's gradient, and the terms whose sum is the weight's."""
    axes, x, grad = list(range(-len(shape), 0)), x.float(), grad.float()
    scale = ((x * x).mean(axes, keepdim=True) + (_USUAL_EPS if eps is None else eps)).rsqrt()
    normed, weighted = x * scale, grad if weight is None else grad * weight
    return (weighted - normed * (weighted * normed).mean(axes, keepdim=True)) * scale, grad * normed


def _wanted_gradients(
    needs: Sequence[bool], grad: Tensor, x: Tensor, shape: Sequence[int], *options: object
) -> Sequence[Tensor | None]:
    of_input, terms = _RMS_NORM_GRADIENTS(grad, x, shape, *options)
    return of_input, None, terms.sum_to_size(shape).to(x.dtype) if needs[2] else None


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
def _lower_gradients(outs: Tensors, *args: Any) -> None:
    for out, result in zip(outs, _rms_norm_gradients(*args), strict=True):
        out.copy_(result)


def _rms_norm_or_its_parts(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    fits = 0 < len(shape) <= x.dim() and list(x.shape[-len(shape) :]) == list(shape) and x.dtype in FLOATS
    fits = fits and (weight is None or (list(weight.shape), weight.dtype) == (list(shape), x.dtype))
    if fits and not is_transformed():
        return _RMS_NORM(x, shape, weight, eps)
    return aten.rms_norm.default.decompose(x, shape, weight, eps)


STAND_INS[aten.rms_norm.default] = _rms_norm_or_its_parts


@lowers(_RMS_NORM)
def _rms_norm(out: Tensor, x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> None:
    rows = Rows(x, range(-len(shape), 0))
    value = rows.load(x)
    result = value * apply("rsqrt", rows.mean(value * value) + (_USUAL_EPS if eps is None else eps))
    rows.emit(rows.each_element(out, result if weight is None else result * rows.load(weight, torch.float32)))


def _by_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _channel_rows(x: Tensor) -> Rows:
    if x.dim() < 2 or not x.numel() or not x.is_floating_point():
        raise NoVariantError("the rows are empty, or the tensor has no channels of floats")
    return Rows(x, [0, *range(2, x.dim())])


def _per_channel(rows: Rows, x: Tensor, values: Tensor | None, default: float = 0.0) -> Node:
    return Node.of(default) if values is None else rows.load(_by_channel(x, values), torch.float32)


def _with_batch_statistics(
    out: Tensors, x: Tensor, by_channel: Sequence[Tensor | None], momentum: float, eps: float
) -> None:
    weight, bias, *running = by_channel
    rows = _channel_rows(x)
    mean, distance, squares = rows.centred(rows.load(x))
    scale = apply("rsqrt", squares / rows.length + eps)
    result = distance * scale * _per_channel(rows, x, weight, 1.0) + _per_channel(rows, x, bias)
    statistics = [x.new_empty(x.shape[1], dtype=torch.float32) for _ in running]
    by_row = zip((*out[1:3], *statistics), (mean, scale, mean, squares / (rows.length - 1)), strict=False)
    rows.emit(rows.each_element(out[0], result), *(rows.each_row(*pair) for pair in by_row))
    for kept, statistic in zip(running, statistics, strict=True):
        if kept is not None:
            kept.copy_(statistic * momentum + kept.float() * (1 - momentum))


@lowers(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def _batch_norm(out: Tensors, x: Tensor, *args: Any) -> None:
    *by_channel, is_training, momentum, eps = args
    if any(tensor is not None and tensor.shape != x.shape[1:2] for tensor in by_channel):
        raise NoVariantError("the channels do not match")
    if is_training:
        return _with_batch_statistics(out, x, by_channel, momentum, eps)
    if by_channel[2] is None or by_channel[3] is None:
        raise NoVariantError("there are no statistics")
    weight, bias, mean, variance = (
        operand(default if values is None else _by_channel(x, values), x.shape, torch.float32)
        for values, default in zip(by_channel, (1, 0, 0, 1), strict=True)
    )
    normed = (operand(x, x.shape, torch.float32) - mean) * apply("rsqrt", variance + eps)
    assign(out[0], normed * weight + bias)
    if out[1].numel():  # Some versions of torch return the statistics.
        out[1].copy_(by_channel[2])
        out[2].copy_((by_channel[3] + eps).rsqrt())


@lowers(aten._native_batch_norm_legit_no_training)
def _stored_batch_norm(out: Tensors, x: Tensor, *args: object) -> None:
    _batch_norm(out, x, *args[:4], False, *args[4:])


@lowers(aten._native_batch_norm_legit.no_stats)
def _batch_norm_alone(out: Tensors, x: Tensor, *args: object) -> None:
    _batch_norm(out, x, *args[:2], None, None, *args[2:])


@lowers(aten._native_batch_norm_legit_functional)
def _batch_norm_on_copies(out: Tensors, x: Tensor, *args: Any) -> None:
    _batch_norm(out, x, *args[:2], *map(Tensor.copy_, out[3:], args[2:4]), *args[4:])


@lowers(aten.native_batch_norm_backward)
def _batch_norm_gradients(out: Tensors, grad: Tensor, x: Tensor, weight: Tensor | None, *args: Any) -> None:
    *statistics, is_training, eps, wanted = args
    rows = _channel_rows(x)
    statistics = statistics[2:] if is_training else statistics[:2]  # The saved ones follow the running ones.
    if any(tensor is None for tensor in statistics):
        raise NoVariantError("there are no statistics")
    mean, spread = (_per_channel(rows, x, tensor) for tensor in statistics)
    scale = spread if is_training else apply("rsqrt", spread + eps)
    slope, normed = rows.load(grad), (rows.load(x) - mean) * scale
    of_weight, of_bias = over_row("add", slope * normed), over_row("add", slope)
    centred = slope - (of_bias + normed * of_weight) * (1 / rows.length) if is_training else slope
    sums = zip(out[1:], (of_weight, of_bias), strict=True)
    stores = [rows.each_row(tensor, value) for tensor, value in sums if tensor is not None]
    if wanted[0]:
        stores.append(rows.each_element(out[0], centred * scale * _per_channel(rows, x, weight, 1.0)))
    if stores:
        rows.emit(*stores)
