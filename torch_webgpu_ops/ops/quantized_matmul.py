"""a @ W.T + bias, where the rows of W are packed in GGUF's blocks."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..ir.splitting import Cut
from ..runtime.custom_ops import Op, Request, Shapes
from ..runtime.tensors import dtype_name
from .checks import choose, require_one_dtype, require_shape, require_usable, shape_of
from .gguf_blocks import FORMATS
from .registry import register, register_gradient

_ROWS_AT_ONCE = 1024  # That the reference expands.


def validate(
    a: torch.Tensor,
    weight: torch.Tensor,
    format: str,
    bias: torch.Tensor | None = None,
    transpose: bool = True,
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


def _cuts(inputs: Shapes, outputs: Any, attrs: Mapping[str, Any]) -> Iterator[Cut]:
    """The rows of a, and those of the weight where they are the columns."""
    last = len(outputs[0]) - 1
    for axis in range(last):
        yield Cut([axis, None, None], [axis])
    if attrs["transpose"]:
        yield Cut([None, 0, 0], [last])


def reference(
    a: torch.Tensor,
    weight: torch.Tensor,
    format: str,
    bias: torch.Tensor | None = None,
    transpose: bool = True,
) -> torch.Tensor:
    wide = a if a.dtype == torch.float64 else a.float()
    parts = (FORMATS[format.lower()].expand(rows).to(wide.dtype) for rows in weight.split(_ROWS_AT_ONCE))
    with torch.autocast("cpu", enabled=False):
        if transpose:
            product: Any = torch.cat([wide @ part.T for part in parts], -1)
        else:
            product = sum(own @ part for own, part in zip(wide.split(_ROWS_AT_ONCE, -1), parts, strict=True))
    result: torch.Tensor = product if bias is None else product + bias.to(wide.dtype)
    return result.to(a.dtype)


def _fold(size: int, mapped: list[bool], *args: Any) -> tuple[Any, ...] | None:
    return None if any(mapped[1:]) else args


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, weight, ctx.format, bias, ctx.transpose = inputs
    ctx.save_for_backward(weight, bias)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    weight, bias = ctx.saved_tensors
    grad_a = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_a = torch.ops.webgpu.quantized_matmul(grad, weight, ctx.format, None, not ctx.transpose)
    if bias is not None and bias.requires_grad:
        grad_bias = grad.sum_to_size(bias.shape).to(bias.device)
    return grad_a, None, None, grad_bias, None


register(
    Op("quantized_matmul", validate, reference, fold=_fold),
    "(Tensor a, Tensor weight, str format, Tensor? bias=None, bool transpose=True) -> Tensor",
)
register_gradient("quantized_matmul", _save, _backward)
