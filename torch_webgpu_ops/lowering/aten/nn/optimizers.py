"""Fused Adam, AdamW and SGD, and the ops of `GradScaler`. Each passes over a tensor once, in float32."""

import functools
import math

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.job import Job, Store
from ....ir.node import Node, apply, constant
from ....symbolic.numbers import as_number, as_numbers, traced
from ...emit import Operand, broadcast, emit, operand
from ...stand_ins import FLOATS
from ...table import ON_LISTS, Tensors, aten
from ...tape import view_of
from ..pointwise.foreach import entries

Scaling = dict[str, Tensor | None]  # A `GradScaler`'s "found_inf" and "grad_scale".
_log = traced(lambda x: math.log(x) if x > 0 else -math.inf)


class _Update:
    """New values for a parameter and its state. Nothing is stored if the scaler found an infinity."""

    def __init__(self, param: Tensor, grad: Tensor, scaling: Scaling, maximize: bool):
        self._param, self._stores = param, list[Store]()
        found, scale = scaling.get("found_inf"), scaling.get("grad_scale")
        self._is_skipped = None if found is None else self.number(found).equals(1)
        self.value, self.grad = self.load(param), self.load(grad)
        if scale is not None:
            self.grad = self.store(grad, self.grad / self.number(scale))
        self.grad = -self.grad if maximize else self.grad

    def number(self, value: Operand) -> Node:
        if torch.is_tensor(value) and value.numel() != 1:
            raise NoVariantError("a step, a rate or a scale is more than one number")
        value = value.view(()) if torch.is_tensor(value) and value.dim() else value
        return operand(value, self._param.shape, torch.float32)

    def load(self, tensor: Tensor) -> Node:
        if tensor.shape != self._param.shape or not tensor.is_meta or tensor.dtype not in FLOATS:
            raise NoVariantError("the kernels take floating-point tensors of a parameter's shape")
        return operand(tensor, tensor.shape, torch.float32)

    def store(self, tensor: Tensor, value: Node, if_skipped: float | None = None) -> Node:
        old = self.load(tensor) if if_skipped is None else if_skipped
        stored = value if self._is_skipped is None else self._is_skipped.choose(old, value)
        self._stores.append(Store.of(view_of(tensor), stored))
        return value

    def finish(self, value: Node) -> None:
        self.store(self._param, value)
        emit(Job(tuple(self._stores)))


def _adam(
    is_decoupled: bool,
    *lists: Tensors,
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Tensor | None,
) -> None:
    for param, grad, mean, square, peak, step in entries(*lists[:4], lists[4] if amsgrad else None, lists[5]):
        update = _Update(param, grad, scaling, maximize)
        value, slope, number = update.value, update.grad, update.number
        if weight_decay != 0 and is_decoupled:
            value = value - value * (number(lr) * number(weight_decay))
        elif weight_decay != 0:
            slope = slope + value * number(weight_decay)
        first = update.store(mean, update.load(mean) * number(beta1) + slope * number(1 - beta1))
        second = update.store(square, update.load(square) * number(beta2) + slope * slope * number(1 - beta2))
        if amsgrad:
            second = update.store(peak, second.at_least(update.load(peak)))
        # 1 - beta ** step would cancel in float32.
        first_share = -apply("expm1", number(step) * _log(as_number(beta1)))
        second_share = -apply("expm1", number(step) * _log(as_number(beta2)))
        spread = apply("sqrt", second / second_share) + number(eps)
        update.finish(value - first * number(lr) / (spread * first_share))


def _sgd(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    **scaling: Tensor | None,
) -> None:
    for param, grad, velocity in entries(params, grads, velocities or None):
        update = _Update(param, grad, scaling, maximize)
        value, slope, number = update.value, update.grad, update.number
        slope = slope + value * number(weight_decay) if weight_decay != 0 else slope
        if velocity is not None:
            if is_first_step:  # Torch makes the velocities unset, and a skipped step must not leave them so.
                speed = update.store(velocity, slope, if_skipped=0)
            else:
                kept = update.load(velocity) * number(momentum)
                speed = update.store(velocity, kept + slope * number(1 - dampening))
            slope = slope + speed * number(momentum) if nesterov else speed
        update.finish(value - slope * number(lr))


def _check_and_unscale(grads: Tensors, found: Tensor, factor: Tensor) -> None:
    if not found.is_meta or any(t.numel() != 1 or t.dtype != torch.float32 for t in (found, factor)):
        raise NoVariantError("the flag or the factor is not one float32")
    for grad in grads:
        if grad.dtype not in FLOATS or not grad.is_meta:
            raise NoVariantError("the kernels take floating-point tensors")
        value = operand(grad, grad.shape, torch.float32)
        is_bad = (value.bits_as("i32") & 0x7F800000).equals(0x7F800000)
        flag = broadcast(view_of(found.view(())), as_numbers(grad.shape))
        unscaled = Store.of(view_of(grad), value * operand(factor.view(()), grad.shape, torch.float32))
        emit(Job((unscaled, Store.of(flag, Node.of(1.0), (constant(0, "u32"), is_bad)))))


for _overload in ("default", "tensor_lr"):
    ON_LISTS[getattr(aten._fused_adam_, _overload)] = functools.partial(_adam, False)
    ON_LISTS[getattr(aten._fused_adamw_, _overload)] = functools.partial(_adam, True)
    ON_LISTS[getattr(aten._fused_sgd_, _overload)] = _sgd
ON_LISTS[aten._amp_foreach_non_finite_check_and_unscale_.default] = _check_and_unscale
