"""A linear layer in half precision whose result keeps the float32 of its sums."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...custom import launch_op
from ...stand_ins import define
from ...table import lowers


def _empty(a: Tensor, weight: Tensor, *_: object) -> Tensor:
    return a.new_empty((*a.shape[:-1], weight.shape[0]), dtype=torch.float32)


def _in_float32(a: Tensor, weight: Tensor, bias: Tensor | None, format: str | None) -> Tensor:
    bias = None if bias is None else bias.float()
    if format is None:
        return torch.nn.functional.linear(a.float(), weight.float(), bias)
    return torch.ops.webgpu.quantized_matmul(a.float(), weight, format, bias)


def _gradients(
    needs: Sequence[bool], grad: Tensor, a: Tensor, weight: Tensor, *_: object
) -> Sequence[Tensor | None]:
    """No format reaches this, since a packed weight passes for floats where gradients are recorded."""
    rows = grad.to(a.dtype).reshape(-1, grad.shape[-1])
    return (
        (rows @ weight).view(a.shape) if needs[0] else None,
        rows.T @ a.reshape(-1, a.shape[-1]) if needs[1] else None,
        rows.sum(0) if needs[2] else None,
    )


_SIGNATURE = "(Tensor a, Tensor weight, Tensor? bias, str? format) -> Tensor"
wide_linear = define("wide_linear", _SIGNATURE, _empty, _in_float32, _gradients)


@lowers(wide_linear)
def _lower(out: Tensor, a: Tensor, weight: Tensor, bias: Tensor | None, format: str | None = None) -> None:
    if format is None:
        launch_op("fused_matmul", [out], a, weight, trans_b=True, bias=bias)
    else:
        launch_op("quantized_matmul", [out], a, weight, format, bias)
