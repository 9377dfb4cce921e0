"""alpha * matmul(a, b) + bias, where each operand may first be transposed."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..ir.splitting import Cut
from ..runtime.custom_ops import Attrs, Op, OutputShapes, Request, Shapes
from .batching import align_ranks
from .checks import broadcast, require_one_dtype, require_shape, shape_of
from .registry import AutogradContext, register, register_gradient


def _logical_axes(rank: int, trans: bool, trans_batch: bool) -> list[int]:
    axes = list(range(rank))
    if trans_batch:
        axes.insert(-1, axes.pop(0))
    return axes[:-2] + axes[:-3:-1] if trans else axes


def _logical_shape(operand: torch.Tensor, trans: bool, trans_batch: bool) -> list[int]:
    return [operand.shape[axis] for axis in _logical_axes(operand.dim(), trans, trans_batch)]


def _logical(operand: torch.Tensor, trans: bool, trans_batch: bool) -> torch.Tensor:
    """The operand as it enters the product."""
    return operand.permute(_logical_axes(operand.dim(), trans, trans_batch))


def validate(
    a: torch.Tensor,
    b: torch.Tensor,
    alpha: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_batch_a: bool = False,
    trans_batch_b: bool = False,
    bias: torch.Tensor | None = None,
) -> Request:
    def refuse(expected: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"a is {shape_of(a)} and b is {shape_of(b)}; {expected}")

    require_one_dtype(a=a, b=b, bias=bias)
    if a.dtype == torch.bool:
        raise InvalidArgumentError("a is bool; expected numbers")
    if not (a.is_floating_point() or a.is_complex()) and alpha % 1:
        raise InvalidArgumentError(f"alpha is {alpha}; integer operands need a whole number")
    if a.dim() == 0 or b.dim() == 0:
        raise refuse("each needs at least one axis")
    if (trans_batch_a or trans_batch_b) and not a.dim() == b.dim() >= 3:
        raise refuse("trans_batch_a and trans_batch_b need equal ranks of 3 or more")
    left, right = _logical_shape(a, trans_a, trans_batch_a), _logical_shape(b, trans_b, trans_batch_b)
    inner = right[-2] if len(right) > 1 else right[0]
    if left[-1] != inner:
        hint = f" (is trans_b {'wrong' if trans_b else 'missing'}?)" if len(right) > 1 else ""
        raise refuse(f"the inner sizes {left[-1]} and {inner} must match{hint}")
    batch = broadcast(left[:-2], right[:-2])
    if batch is None:
        raise refuse(f"the batch shapes {left[:-2]} and {right[:-2]} must broadcast")
    columns = right[-1:] if len(right) > 1 else []
    require_shape("bias", bias, columns or [1], "one value a column")
    attrs = {
        "alpha": alpha,
        "transA": int(trans_a),
        "transB": int(trans_b),
        "transBatchA": int(trans_batch_a),
        "transBatchB": int(trans_batch_b),
    }
    return Request("fused_matmul", (a, b, bias), attrs, [batch + left[-2:-1] + columns], _cuts)


def _cuts(inputs: Shapes, outputs: OutputShapes, attrs: Attrs) -> Iterator[Cut]:
    """The product can be cut along its batch axes, its rows and its columns."""
    a, b, _ = inputs
    assert a is not None and b is not None
    left = _logical_axes(len(a), attrs["transA"], attrs["transBatchA"])
    right = _logical_axes(len(b), attrs["transB"], attrs["transBatchB"])
    batch = max(len(left), len(right), 2) - 2
    for axis in range(batch):
        back = batch + 2 - axis
        operand_axes = [
            axes[-back] if len(axes) >= back and shape[axes[-back]] > 1 else None
            for shape, axes in ((a, left), (b, right))
        ]
        yield Cut([*operand_axes, None], [axis])
    if len(left) > 1:
        yield Cut([left[-2], None, None], [batch])
    if len(right) > 1:
        yield Cut([None, right[-1], 0], [len(outputs[0]) - 1])


def reference(
    a: torch.Tensor,
    b: torch.Tensor,
    alpha: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_batch_a: bool = False,
    trans_batch_b: bool = False,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    if a.is_floating_point() or a.is_complex():
        wide = torch.float32 if a.element_size() < 4 else a.dtype
    else:
        wide, alpha = torch.int64, int(alpha)
    with torch.autocast("cpu", enabled=False):
        product = _logical(a, trans_a, trans_batch_a).to(wide) @ _logical(b, trans_b, trans_batch_b).to(wide)
    product = product * alpha
    if bias is not None:
        product = product + (bias if b.dim() > 1 else bias[0]).to(wide)
    return product.to(a.dtype)


def _fold(
    size: int,
    mapped: list[bool],
    a: torch.Tensor,
    b: torch.Tensor,
    alpha: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_batch_a: bool = False,
    trans_batch_b: bool = False,
    bias: torch.Tensor | None = None,
) -> list[object] | None:
    if any(mapped[2:]) or trans_batch_a or trans_batch_b:
        return None
    if a.dim() - mapped[0] == 1:
        a, trans_a = a.unsqueeze(-2), False
    if b.dim() - mapped[1] == 1:
        b, trans_b = b.unsqueeze(-1), False
    return align_ranks(size, mapped, a, b, alpha, trans_a, trans_b, False, False, bias)


def _save(ctx: AutogradContext, inputs: Sequence[Any], output: torch.Tensor) -> None:
    a, b, *ctx.non_tensors, bias = inputs
    ctx.save_for_backward(a, b, bias)


def _summed_product(
    left: torch.Tensor, right: torch.Tensor, alpha: float, like: torch.Tensor
) -> torch.Tensor:
    """Returns left @ right, summed over the batch axes along which `like` was broadcast.

    Those axes join the inner one, so that the sum happens in the kernel's float32.
    """
    batch = broadcast(left.shape[:-2], right.shape[:-2]) or []
    like_batch = [1] * (len(batch) + 2 - like.dim()) + shape_of(like)[:-2]
    summed = [axis for axis, size in enumerate(batch) if like_batch[axis] == 1 and size != 1]

    def fold(operand: torch.Tensor) -> torch.Tensor:
        operand = operand.expand(*batch, -1, -1).movedim(summed, list(range(-2 - len(summed), -2)))
        return operand.flatten(-2 - len(summed), -2)

    if summed:
        left, right = fold(left.mT).mT, fold(right)
    return torch.ops.webgpu.fused_matmul(left, right, alpha).reshape(like.shape).to(like.device)


def _backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    a, b, bias = ctx.saved_tensors
    alpha, trans_a, trans_b, trans_batch_a, trans_batch_b = ctx.non_tensors
    left, right = _logical(a, trans_a, trans_batch_a), _logical(b, trans_b, trans_batch_b)
    if b.dim() == 1:
        right, grad = right.unsqueeze(-1), grad.unsqueeze(-1)
    if a.dim() == 1:
        left, grad = left.unsqueeze(0), grad.unsqueeze(-2)

    def stored(gradient: torch.Tensor, operand: torch.Tensor, trans: bool, trans_batch: bool) -> torch.Tensor:
        gradient = gradient.mT if trans else gradient
        return (gradient.movedim(-2, 0) if trans_batch else gradient).reshape(operand.shape)

    grad_a = grad_b = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_a = stored(_summed_product(grad, right.mT.conj(), alpha, left), a, trans_a, trans_batch_a)
    if ctx.needs_input_grad[1]:
        grad_b = stored(_summed_product(left.mT.conj(), grad, alpha, right), b, trans_b, trans_batch_b)
    if bias is not None and bias.requires_grad:
        grad_bias = grad.sum_to_size(bias.shape).to(bias.device)
    return grad_a, grad_b, None, None, None, None, None, grad_bias


register(
    Op("fused_matmul", validate, reference, fold=_fold),
    "(Tensor a, Tensor b, float alpha=1.0, bool trans_a=False, bool trans_b=False, "
    "bool trans_batch_a=False, bool trans_batch_b=False, Tensor? bias=None) -> Tensor",
)
register_gradient("fused_matmul", _save, _backward)
