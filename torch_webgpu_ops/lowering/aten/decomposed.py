"""Ops that torch's own decompositions write in terms of lowered ones. Fusion joins the parts again."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...errors import BAD_CHANCE, InvalidArgumentError, NoVariantError
from ...torch_private import (
    OpOverload,
    below_autograd,
    decomposition_table,
    has_kernel,
    is_overload,
    python_kernels,
    tree_leaves,
)
from ..emit import checked
from ..table import LOWERINGS, SHAPE_RULES, Results, aten, is_composite, lowers, overloads
from .nn import resampling  # noqa: F401  # What it lowers must not be taken apart.
from .nn.resize_factors import RESIZES

Decomposition = Callable[..., Results]
_EACH, _MEAN = 0, 1  # The codes of a loss's reductions.
_LEAST_LOG = -100  # Binary cross entropy clamps its logarithms here.
_NAMES = """
    celu elu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish softplus
    softshrink threshold _prelu_kernel

    isinf isneginf isposinf lerp logaddexp logit nan_to_num sgn xlogy
    heaviside logaddexp2 mvlgamma special_entr special_xlog1py

    diag_embed roll stack unfold_copy channel_shuffle col2im im2col pixel_shuffle pixel_unshuffle
    linalg_cross renorm tril_indices triu_indices

    aminmax count_nonzero linalg_vector_norm logsumexp mse_loss nansum native_group_norm nll_loss_forward
    nll_loss2d_forward huber_loss smooth_l1_loss

    gelu_backward leaky_relu_backward mse_loss_backward
    native_layer_norm_backward select_backward sigmoid_backward silu_backward
    slice_backward tanh_backward threshold_backward _log_softmax_backward_data _softmax_backward_data
    binary_cross_entropy_backward glu_backward hardsigmoid_backward hardswish_backward huber_loss_backward
    log_sigmoid_backward logit_backward mish_backward native_group_norm_backward
    softplus_backward unfold_backward _prelu_kernel_backward
"""


def _through(decomposition: Decomposition, out: Results, *args: object, **kwargs: object) -> None:
    for target, result in zip(tree_leaves(out), tree_leaves(decomposition(*args, **kwargs)), strict=True):
        if isinstance(target, Tensor):
            target.copy_(result)


for _name in _NAMES.split():
    for _op in overloads(getattr(aten, _name)):
        if _op in decomposition_table:
            lowers(_op)(functools.partial(_through, decomposition_table[_op]))


def _as_chances(x: Tensor) -> Tensor:
    return checked(x, (x >= 0) & (x <= 1), BAD_CHANCE)


@lowers(aten.binary_cross_entropy)
def _binary_cross_entropy(
    out: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> None:
    """Torch's decomposition checks its inputs in some releases only, and then by ops of their own."""
    x, target = _as_chances(x).float(), _as_chances(target).float()
    losses = (target - 1) * (-x).log1p().clamp(min=_LEAST_LOG) - target * x.log().clamp(min=_LEAST_LOG)
    losses = losses if weight is None else losses * weight
    out.copy_(losses if reduction == _EACH else losses.mean() if reduction == _MEAN else losses.sum())


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_gradient(out: Tensor, grad: Tensor, x: Tensor, target: Tensor, *options: object) -> None:
    """Torch's decomposition multiplies by a one-hot row, so an infinite factor would spread NaN along it."""
    op = aten.nll_loss_backward if x.dim() <= 2 else aten.nll_loss2d_backward
    axis = min(x.dim() - 1, 1)
    classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.dim() - 1 - axis))
    labels = target.unsqueeze(axis) if axis else target
    out.copy_(decomposition_table[op.default](grad, x, target, *options).where(classes == labels, 0))


@lowers(aten.special_xlog1py.self_scalar)
def _scaled_log1p(out: Tensor, factor: float, y: Tensor) -> None:
    """Torch's decomposition refuses a factor past the dtype's range."""
    out.copy_(aten.special_xlog1py(torch.ones_like(out) * factor, y))


def _gradient_at_nan(
    op: OpOverload, probe: tuple[float | None, ...], value: float, out: Tensor, *args: Any
) -> None:
    """At a NaN, newer releases give `value`, and older ones the slope. `probe` has None for the input."""
    gradient, x = decomposition_table[op](*args), args[1 + probe.index(None)]
    one, nan = torch.ones(1, device="cpu"), torch.full((1,), math.nan, device="cpu")
    gives_slope = op(one, *(nan if arg is None else arg for arg in probe)).item() == 1
    out.copy_(gradient if gives_slope else gradient.masked_fill(x.isnan(), value))


for _op, _probe, _value in (
    (aten.elu_backward.default, (1, 1, 1, False, None), math.nan),
    (aten.hardtanh_backward.default, (None, -1, 1), 0.0),
):
    lowers(_op)(functools.partial(_gradient_at_nan, _op, _probe, _value))


def _empty_dropout_gradient(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Some shape rules keep an integer's dtype, which the CPU does not."""
    return grad * mask * 1.0


SHAPE_RULES[aten.native_dropout_backward.default] = _empty_dropout_gradient


@lowers(aten.native_dropout_backward)
def _dropout_gradient(out: Tensor, grad: Tensor, mask: Tensor, scale: float) -> None:
    out.copy_(grad * mask * scale)


@lowers(aten.softshrink_backward, aten.hardshrink_backward)
def _shrink_gradient(out: Tensor, grad: Tensor, x: Tensor, limit: float) -> None:
    out.copy_(grad.where(x.abs() > limit, 0))


@lowers(aten.smooth_l1_loss_backward)
def _smooth_l1_gradient(
    out: Tensor, grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> None:
    """Torch's decomposition would hide a NaN."""
    gap = x.float() - target
    slope = torch.where(gap <= -beta, -1, torch.where(gap >= beta, 1, gap / beta))
    out.copy_(slope * grad / (x.numel() if reduction == _MEAN else 1))


def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, ...]:
    """Before 2.14, torch's decomposition counts the padding after a row's labels as class 0."""
    if x.shape != target.shape or x.dim() > 2 or 0 in x.shape[-1:]:
        raise InvalidArgumentError(
            "multilabel_margin_loss takes a vector or a matrix of scores, and labels of the same shape, "
            f"not {list(x.shape)} and {list(target.shape)}"
        )
    scores, labels = torch.atleast_2d(x, target)
    is_label = (labels == -1).cumsum(1) == 0
    times = torch.zeros_like(labels).scatter_add(1, labels.masked_fill(labels == -1, 0), is_label.long())
    hinges = (1 - scores[:, :, None] + scores[:, None]).relu() * times[:, :, None]
    losses = hinges.where((times[:, :, None] > 0) & (times[:, None] == 0), 0).mean(2).sum(1)
    if reduction != _EACH or x.dim() < 2:
        losses = losses.mean() if reduction == _MEAN else losses.sum()
    return losses, (times > 0).to(x.dtype).reshape(x.shape)


def _multi_margin(x: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Torch's decomposition gives a lone label's loss an axis."""
    losses = decomposition_table[aten.multi_margin_loss.default](x, target, *args, **kwargs)
    return losses if target.dim() else losses.reshape(())


CORRECTED: dict[OpOverload, Decomposition] = {
    aten.multilabel_margin_loss_forward.default: _multilabel_margin,
    aten.multi_margin_loss.default: _multi_margin,
}
SHAPE_RULES.update(CORRECTED)
CORRECTED |= RESIZES


def _taken_apart_when_compiled() -> Iterator[OpOverload]:
    """Yields the ops that torch's Python dispatcher decomposes before a back end sees the graph."""
    # These two are decomposed by the kernels of their callers.
    yield from (aten.upsample_linear1d.default, aten.upsample_trilinear3d.default)
    for op in decomposition_table:
        has_python_kernel = is_overload(op) and torch.DispatchKey.Autograd in python_kernels(op)
        if has_python_kernel and has_kernel(op.name()) and not is_composite(op):
            yield op


def _on_floats(
    decomposition: Decomposition, out: Results, x: Tensor, *args: object, **kwargs: object
) -> None:
    if not x.is_floating_point():  # The CPU blends integers in a fixed point of its own.
        raise NoVariantError("the kernels take floating-point tensors")
    _through(decomposition, out, x, *args, **kwargs)


def _differentiable(op: OpOverload, decomposition: Decomposition, *args: object, **kwargs: object) -> Results:
    """Runs the op in parts if it needs a gradient: its own has no kernel, but those of its parts have."""
    if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in args):
        return decomposition(*args, **kwargs)
    with below_autograd():
        return op(*args, **kwargs)


GRADIENTS: dict[OpOverload, Decomposition] = {}
for _op in _taken_apart_when_compiled():
    if _op not in LOWERINGS and "batch_norm" not in _op.name():  # Those only become another whole op.
        _parts = CORRECTED.get(_op, decomposition_table[_op])
        lowers(_op)(functools.partial(_through if "nearest" in _op.name() else _on_floats, _parts))
        GRADIENTS[_op] = functools.partial(_differentiable, _op, _parts)
