"""ATen ops that go to fused_matmul and grid_sample."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...custom import launch_op
from ...emit import assign, operand
from ...table import aten, lowers

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
def _product(out: Tensor, a: Tensor, b: Tensor) -> None:
    launch_op("fused_matmul", [out], a, b)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def _add_product(
    out: Tensor, addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> None:
    if addend.dtype != out.dtype or not out.is_floating_point():
        raise NoVariantError("the kernels take floating-point tensors of one dtype")
    if beta == 0 or (beta == 1 and b.dim() > 1 and addend.shape == out.shape[-1:]):
        return launch_op("fused_matmul", [out], a, b, alpha, bias=addend if beta else None)
    product = out.new_empty(out.shape, dtype=torch.float32)
    launch_op("fused_matmul", [product], a, b, alpha)
    assign(out, operand(product, out.shape, torch.float32) + operand(addend, out.shape, out.dtype) * beta)


@lowers(aten.addbmm)
def _add_products(out: Tensor, addend: Tensor, a: Tensor, b: Tensor, **factors: float) -> None:
    out.copy_(aten.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors))


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def _grid_sample(out: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align: bool) -> None:
    if x.dim() == 5 and _MODES[mode] == "bicubic":
        raise NoVariantError("torch has no bicubic sampling of volumes")
    launch_op("grid_sample", [out], x, grid, _MODES[mode], _PADDINGS[padding], align)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def _grid_sample_gradients(outs: Sequence[Tensor | None], *args: Any) -> None:
    *tensors, mode, padding, align, _ = args
    for out, of in zip(outs, ("x", "grid"), strict=True):
        if out is not None:
            launch_op("_grid_sample_gradient", [out], *tensors, of, _MODES[mode], _PADDINGS[padding], align)
