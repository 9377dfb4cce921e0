"""a @ W.T + bias, where the rows of W are packed in GGUF's blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidArgumentError
from ..ir.splitting import Cut
from ..runtime.custom_ops import Attrs, Op, OutputShapes, Request, Shapes
from ..runtime.tensors import dtype_name
from .checks import choose, require_one_dtype, require_shape, require_usable, shape_of
from .gguf_blocks import FORMATS
from .registry import AutogradContext, register, register_gradient

_ROWS_AT_ONCE = 1024  # The reference expands so many rows of the weight at a time.


def validate(
    a: Tensor, weight: Tensor, format: str, bias: Tensor | None = None, transpose: bool = True
) -> Request:
    format = choose("format", format, {name: name for name in FORMATS})
    block = FORMATS[format]
    require_one_dtype(a=a, bias=bias)
    require_usable("weight", weight)
    if not a.is_floating_point() or a.dim() == 0:
        raise InvalidArgumentError(
            f"a is {dtype_name(a.dtype)} {shape_of(a)}; expected floats with at least one axis"
        )
    if weight.dtype != torch.uint8 or weight.dim() != 2 or weight.shape[1] % block.nbytes:
        raise InvalidArgumentError(
            f"weight is {dtype_name(weight.dtype)} {shape_of(weight)}; expected uint8 [rows, bytes a row], "
            f"in whole {format} blocks of {block.nbytes} bytes"
        )
    rows, width = weight.shape[0], block.width(weight)
    inner, columns = (width, rows) if transpose else (rows, width)
    if a.shape[-1] != inner:
        raise InvalidArgumentError(
            f"a is {shape_of(a)}, and weight holds [{rows}, {width}] in {format}; "
            f"the inner sizes {a.shape[-1]} and {inner} must match"
        )
    require_shape("bias", bias, [columns], "one value a column")
    attrs = {"format": format, "transpose": int(transpose)}
    return Request("quantized_matmul", (a, weight, bias), attrs, [[*a.shape[:-1], columns]], _cuts)


def _cuts(inputs: Shapes, outputs: OutputShapes, attrs: Attrs) -> Iterator[Cut]:
    """The product can be cut along the rows of a, and those of the weight where they are the columns."""
    last = len(outputs[0]) - 1
    for axis in range(last):
        yield Cut([axis, None, None], [axis])
    if attrs["transpose"]:
        yield Cut([None, 0, 0], [last])


def reference(
    a: Tensor, weight: Tensor, format: str, bias: Tensor | None = None, transpose: bool = True
) -> Tensor:
    wide = a if a.dtype == torch.float64 else a.float()
    parts = (FORMATS[format.lower()].expand(rows).to(wide.dtype) for rows in weight.split(_ROWS_AT_ONCE))
    with torch.autocast("cpu", enabled=False):
        if transpose:
            product: Any = torch.cat([wide @ part.T for part in parts], -1)
        else:
            product = sum(x @ part for x, part in zip(wide.split(_ROWS_AT_ONCE, -1), parts, strict=True))
    return (product if bias is None else product + bias.to(wide.dtype)).to(a.dtype)


def _fold(size: int, mapped: list[bool], *args: object) -> tuple[object, ...] | None:
    return None if any(mapped[1:]) else args


def _save(ctx: AutogradContext, inputs: Sequence[Any], output: Tensor) -> None:
    _, weight, format, bias, transpose = inputs
    ctx.non_tensors = format, transpose
    ctx.save_for_backward(weight, bias)


def _backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    (weight, bias), (format, transpose) = ctx.saved_tensors, ctx.non_tensors
    grad_a = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_a = torch.ops.webgpu.quantized_matmul(grad, weight, format, None, not transpose)
    if bias is not None and bias.requires_grad:
        grad_bias = grad.sum_to_size(bias.shape).to(bias.device)
    return grad_a, None, None, grad_bias, None


register(
    Op("quantized_matmul", validate, reference, fold=_fold),
    "(Tensor a, Tensor weight, str format, Tensor? bias=None, bool transpose=True) -> Tensor",
)
register_gradient("quantized_matmul", _save, _backward)
