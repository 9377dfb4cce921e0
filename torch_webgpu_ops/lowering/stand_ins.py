"""Ops that torch would take apart above any device. Each gets a private op of ours, which stays whole."""

from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private
from .table import PRIVATE, SHAPE_RULES, aten

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# How the device takes an op apart, in place of torch's definition. That of `linear` will do as it is.
STAND_INS: dict[Any, Callable[..., Any]] = {aten.linear.default: aten.linear.default.decompose}


def is_transformed() -> bool:
    """Function transforms and forward-mode gradients know torch's ops, and not ours."""
    return bool(torch_private.are_transforms_active() or torch_private.is_forward_mode())


def define(name: str, signature: str, fake: Callable[..., torch.Tensor], in_parts: Callable[..., Any]) -> Any:
    """The gradient computes `in_parts` again, so the forward pass keeps nothing but its arguments."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs))
        ctx.options = [None if torch.is_tensor(value) else value for value in inputs]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        args = [
            option if tensor is None else tensor
            for tensor, option in zip(ctx.saved_tensors, ctx.options, strict=True)
        ]
        wanted = {index: args[index] for index, needed in enumerate(ctx.needs_input_grad) if needed}

        def forward(given: dict[int, torch.Tensor]) -> Any:
            return in_parts(*(given.get(index, value) for index, value in enumerate(args)))

        pull_back = torch.func.vjp(forward, wanted)[1]
        return tuple(map(pull_back(grad)[0].get, range(len(args))))

    PRIVATE.define(name + signature)
    PRIVATE.impl(name, lambda *args: fake(*args).copy_(in_parts(*args)), "CPU")
    torch.library.register_fake(f"webgpu_private::{name}", fake, lib=PRIVATE)
    torch.library.register_autograd(f"webgpu_private::{name}", backward, setup_context=save, lib=PRIVATE)
    op = getattr(torch.ops.webgpu_private, name).default
    SHAPE_RULES[op] = fake
    return op
