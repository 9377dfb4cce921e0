"""Gamma, Dirichlet, Poisson and binomial draws, and the gradients of the first two."""

import torch
from torch import Tensor

from ....errors import BAD_RATE, NoVariantError
from ....torch_private import OpOverload
from ...emit import checked, launch
from ...stand_ins import define_whole
from ...table import SHAPE_RULES, aten, lowers

DRAWS: dict[str, OpOverload] = {
    "gamma": aten._standard_gamma.default,
    "dirichlet": aten._sample_dirichlet.default,
    "poisson": aten.poisson.default,
    "binomial": aten.binomial.default,
}


def _empty(first: Tensor, *others: object) -> Tensor:
    if not first.is_floating_point() or any(torch.is_tensor(it) and it.dtype != first.dtype for it in others):
        raise NoVariantError("the kernels take floating-point tensors of one dtype")
    return first.new_empty(first.shape)


def _on_cpu(first: Tensor, second: Tensor | None, key: int, distribution: str) -> Tensor:
    parameters = [first] if second is None else [first, second]
    return DRAWS[distribution](*parameters, generator=torch.Generator().manual_seed(key))


drawn = define_whole(
    "drawn", "(Tensor first, Tensor? second, Scalar key, str distribution) -> Tensor", _empty, _on_cpu
)


def _for_each(op: str, like: Tensor, *tensors: Tensor | None, **attrs: object) -> Tensor:
    result = like.new_empty(like.numel(), dtype=torch.float32)
    launch(
        op,
        [None if it is None else it.float().expand(like.shape).reshape(-1) for it in tensors],
        [result],
        attrs,
    )
    return result.view(like.shape)


@lowers(drawn)
def _draw(out: Tensor, first: Tensor, second: Tensor | None, key: int, distribution: str) -> None:
    limits = torch.finfo(out.dtype)
    if distribution == "dirichlet":  # Small shapes give draws that only their logarithms can hold.
        shares = _for_each("rejection", out, first, distribution="log_gamma", key=key).softmax(-1)
        out.copy_(shares.clamp(limits.tiny, 1 - limits.eps / 2))
        return
    first = checked(first, first >= 0, BAD_RATE) if distribution == "poisson" else first
    draws = _for_each("rejection", out, first, second, distribution=distribution, key=key)
    out.copy_(draws.clamp(min=limits.tiny) if distribution == "gamma" else draws)


SHAPE_RULES[aten._standard_gamma_grad.default] = SHAPE_RULES[aten._dirichlet_grad.default] = _empty


@lowers(aten._standard_gamma_grad)
def _gamma_gradient(out: Tensor, alpha: Tensor, x: Tensor) -> None:
    alpha, x = alpha.float(), x.float()
    out.copy_(_for_each("quantile_slope", out, x, alpha, x.log() - (alpha + 1).digamma()))


@lowers(aten._dirichlet_grad)
def _dirichlet_gradient(out: Tensor, x: Tensor, alpha: Tensor, total: Tensor) -> None:
    x, alpha, total = x.float(), alpha.float(), total.float()
    shifts = x.log() - (alpha + 1).digamma() + total.digamma()
    out.copy_(_for_each("quantile_slope", out, x, alpha, shifts, total - alpha))
