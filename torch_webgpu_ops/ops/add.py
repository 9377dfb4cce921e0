"""a + b, with NumPy's broadcasting. Integers wrap."""

import torch

from ..runtime.custom_ops import Op, Request
from .batching import align_ranks
from .checks import broadcast_cuts, require_broadcast, require_one_dtype
from .registry import AutogradContext, register, register_gradient

# Torch has no arithmetic on these; their signed twins have the same bits.
SIGNED_TWINS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def validate(a: torch.Tensor, b: torch.Tensor) -> Request:
    require_one_dtype(a=a, b=b)
    return Request("add", (a, b), {}, [require_broadcast(a=a, b=b)], broadcast_cuts)


def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    twin = SIGNED_TWINS.get(a.dtype, a.dtype)
    return (a.view(twin) + b.view(twin)).view(a.dtype)


def _save(ctx: AutogradContext, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    ctx.non_tensors = [(operand.shape, operand.device) for operand in inputs]


def _backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return tuple(
        grad.sum_to_size(shape).to(device) if needed else None
        for needed, (shape, device) in zip(ctx.needs_input_grad, ctx.non_tensors, strict=True)
    )


register(Op("add", validate, reference, fold=align_ranks), "(Tensor a, Tensor b) -> Tensor")
register_gradient("add", _save, _backward)
