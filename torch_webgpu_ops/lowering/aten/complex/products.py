"""Complex products. One real product gives all four of the parts' products, with no operand repeated."""

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...table import aten, lowers_complex


@lowers_complex(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def _product(out: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype != b.dtype:
        raise NoVariantError("the kernels take floating-point tensors of one dtype")
    a, b = torch.atleast_2d(a), b.unsqueeze(-1) if b.dim() == 1 else b
    left, right = torch.view_as_real(a).mT.flatten(-3, -2), torch.view_as_real(b).flatten(-2)
    parts = (left @ right).unflatten(-1, (b.shape[-1], 2)).unflatten(-3, (a.shape[-2], 2))
    by_real, by_imag = parts.unbind(-3)
    product = torch.complex(by_real[..., 0] - by_imag[..., 1], by_real[..., 1] + by_imag[..., 0])
    out.copy_(product.view(out.shape))


@lowers_complex(aten.vdot)
def _inner_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    _product(out, a.conj_physical(), b)


@lowers_complex(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def _add_product(
    out: Tensor, addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> None:
    if addend.dtype != a.dtype:
        raise NoVariantError("the kernels take floating-point tensors of one dtype")
    _product(product := torch.empty_like(out), a, b)
    product = product if alpha == 1 else product * alpha
    out.copy_(product if beta == 0 else product.add(addend, alpha=beta))
