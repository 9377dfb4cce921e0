"""ATen ops that go to fused_matmul and grid_sample."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ..errors import NoVariantError
from .custom import launch_op
from .emit import assign, operand
from .table import aten, lowers
from .tape import ACTIVE

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def _product(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    launch_op("fused_matmul", [out], a, b)


def _unrounded(out: torch.Tensor) -> torch.Tensor:
    """Room for a product that more is to be added to. Copies of older manifests cannot widen theirs."""
    widens = ACTIVE.get().graph.target.manifest("fused_matmul").outputs[0].widens
    return out.new_empty(out.shape, dtype=torch.float32 if widens else out.dtype)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def _add_product(
    out: torch.Tensor,
    addend: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> None:
    if addend.dtype != out.dtype or not out.is_floating_point():
        raise NoVariantError("the kernels take floating-point tensors of one dtype")
    if beta == 0 or (beta == 1 and b.dim() > 1 and addend.shape == out.shape[-1:]):
        return launch_op("fused_matmul", [out], a, b, alpha, bias=addend if beta else None)
    product = _unrounded(out)
    launch_op("fused_matmul", [product], a, b, alpha)
    assign(out, operand(product, out.shape, torch.float32) + operand(addend, out.shape, out.dtype) * beta)


@lowers(aten.convolution)
def _convolution(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    """A product of the weights with the input's windows, which are laid out as columns first."""
    kernel, axes = weight.shape[2:], x.dim() - 2
    if transposed or not x.numel() * weight.numel() or min(padding) < 0:
        raise NoVariantError("the convolution is transposed or empty")
    if (
        x.shape[1] != weight.shape[1] * groups
        or weight.shape[0] % groups
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        raise NoVariantError("the channels do not match")
    stride, padding, dilation = (
        list(values) * (axes // len(values)) for values in (stride, padding, dilation)
    )
    if any(padding):
        x = F.pad(x, [size for size in reversed(padding) for _ in range(2)])
    taps, places = (
        [a * b for a, b in zip(x.stride()[2:], steps, strict=True)] for steps in (dilation, stride)
    )
    windows = x.as_strided((*x.shape[:2], *kernel, *out.shape[2:]), (*x.stride()[:2], *taps, *places))
    columns = windows.reshape(x.shape[0], groups, -1, math.prod(out.shape[2:]))
    rows = weight.reshape(groups, weight.shape[0] // groups, -1)
    product = out.new_empty(out.shape) if bias is None else _unrounded(out)
    launch_op("fused_matmul", [product.view(x.shape[0], *rows.shape[:2], columns.shape[-1])], rows, columns)
    value = operand(product, out.shape, product.dtype)
    assign(out, value if bias is None else value + operand(bias.view(-1, *[1] * axes), out.shape, out.dtype))


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def _grid_sample(
    out: torch.Tensor, x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align: bool
) -> None:
    if x.dim() == 5 and _MODES[mode] == "bicubic":
        raise NoVariantError("torch has no bicubic sampling of volumes")
    launch_op("grid_sample", [out], x, grid, _MODES[mode], _PADDINGS[padding], align)
