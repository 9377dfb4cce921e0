"""Ops that torch would take apart above any device. Each gets a private op of ours, which stays whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..torch_private import OpOverload
from .table import PRIVATE, SHAPE_RULES, Results, aten

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# These take an op apart on the device, in place of torch's definition. That of `linear` will do as it is.
STAND_INS: dict[OpOverload, Callable[..., Results]] = {aten.linear.default: aten.linear.default.decompose}


def is_transformed() -> bool:
    """Tells whether function transforms or forward-mode gradients are on. They know only torch's ops."""
    return bool(torch_private.are_transforms_active() or torch_private.is_forward_mode())


def define_whole(
    name: str, signature: str, fake: Callable[..., Results], on_cpu: Callable[..., Results]
) -> OpOverload:
    """Defines a private op with no gradient."""

    def laid_out(*args: object) -> Results:
        return torch_private.tree_map(Tensor.copy_, fake(*args), on_cpu(*args))

    PRIVATE.define(name + signature)
    PRIVATE.impl(name, laid_out, "CPU")
    torch.library.register_fake(f"webgpu_private::{name}", fake, lib=PRIVATE)
    op = getattr(torch.ops.webgpu_private, name).default
    SHAPE_RULES[op] = fake
    return op


def define(
    name: str,
    signature: str,
    fake: Callable[..., Tensor],
    in_parts: Callable[..., Tensor],
    gradient: Callable[..., Sequence[Tensor | None] | None],
    keeps_result: bool = False,
) -> OpOverload:
    """Defines a private op whose forward pass keeps nothing but its arguments, and perhaps its result.

    `gradient` takes which of them need one, the result's, and all that was kept. Where it gives None, or
    must have a gradient itself, torch differentiates `in_parts`.
    """

    def save(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
        inputs = (*inputs, output) if keeps_result else inputs
        ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs))
        ctx.options = [None if torch.is_tensor(value) else value for value in inputs]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.options, strict=True)
        kept = [option if tensor is None else tensor for tensor, option in saved]
        args = kept[:-1] if keeps_result else kept
        is_plain = not torch.is_grad_enabled() and not is_transformed()
        if is_plain and (leading := gradient(ctx.needs_input_grad, grad, *kept)) is not None:
            return (*leading, *[None] * (len(args) - len(leading)))
        wanted = {index: args[index] for index, needed in enumerate(ctx.needs_input_grad) if needed}

        def forward(tensors: dict[int, Tensor]) -> Tensor:
            return in_parts(*(tensors.get(index, value) for index, value in enumerate(args)))

        pull_back = torch.func.vjp(forward, wanted)[1]
        return tuple(map(pull_back(grad)[0].get, range(len(args))))

    op = define_whole(name, signature, fake, in_parts)
    torch.library.register_autograd(f"webgpu_private::{name}", backward, setup_context=save, lib=PRIVATE)
    return op
