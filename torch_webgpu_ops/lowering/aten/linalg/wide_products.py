"""A linear layer in half precision whose result keeps the float32 of its sums."""

from typing import Any

import torch

from ...custom import launch_op
from ...stand_ins import define
from ...table import lowers


def _empty(a: torch.Tensor, weight: torch.Tensor, *_: Any) -> torch.Tensor:
    return a.new_empty((*a.shape[:-1], weight.shape[0]), dtype=torch.float32)


def _in_float32(a: torch.Tensor, weight: torch.Tensor, bias: Any, format: str | None) -> Any:
    bias = None if bias is None else bias.float()
    if format is None:
        return torch.nn.functional.linear(a.float(), weight.float(), bias)
    return torch.ops.webgpu.quantized_matmul(a.float(), weight, format, bias)


def _gradients(needs: Any, grad: torch.Tensor, a: torch.Tensor, weight: Any, bias: Any, format: Any) -> Any:
    """With no format. A packed weight passes for floats where gradients are recorded."""
    rows = grad.to(a.dtype).reshape(-1, grad.shape[-1])
    return (
        (rows @ weight).view(a.shape) if needs[0] else None,
        rows.T @ a.reshape(-1, a.shape[-1]) if needs[1] else None,
        rows.sum(0) if needs[2] else None,
    )


wide_linear = define(
    "wide_linear",
    "(Tensor a, Tensor weight, Tensor? bias, str? format) -> Tensor",
    _empty,
    _in_float32,
    _gradients,
)


@lowers(wide_linear)
def _lower(
    out: torch.Tensor, a: torch.Tensor, weight: torch.Tensor, bias: Any, format: str | None = None
) -> None:
    if format is None:
        launch_op("fused_matmul", [out], a, weight, trans_b=True, bias=bias)
    else:
        launch_op("quantized_matmul", [out], a, weight, format, bias)
