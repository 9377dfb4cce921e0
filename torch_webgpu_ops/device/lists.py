"""The kernels of the ops on lists of tensors, which optimizers, clipping and `GradScaler` call."""

from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..errors import InvalidArgumentError
from ..lowering.table import ON_LISTS, aten, is_in_place
from ..torch_private import OpOverload, general_kernel, has_kernel_for_key
from .cpu_fallback import run_on_cpu
from .eager import Kernel, eager_kernel


def _on_lists(op: OpOverload) -> Kernel:
    """Torch's loop over the entries takes what one program cannot, such as tensors of several devices."""
    has_loop, writes = has_kernel_for_key(op.name(), "CompositeExplicitAutograd"), is_in_place(op)

    def one_by_one(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> object:
        return general_kernel(op)(*args, **kwargs)

    run = eager_kernel(op, one_by_one if has_loop else run_on_cpu)

    def kernel(*args: Any, **kwargs: object) -> object:
        try:
            results = run(*args, **kwargs)
        except InvalidArgumentError as fault:
            if not has_loop:
                raise
            return one_by_one(op, args, kwargs, str(fault))
        if writes:
            increment_version(args[0])  # For a list, the dispatcher leaves that to the kernel.
            return None
        return [results] if torch.is_tensor(results) else list(results)

    return kernel


def _update_scale(
    scale: torch.Tensor, streak: torch.Tensor, found: torch.Tensor, growth: float, backoff: float, every: int
) -> torch.Tensor:
    has_failed, is_due, grown = found.view(()) != 0, streak.view(()) + 1 == every, scale * growth
    scale.copy_(torch.where(has_failed, scale * backoff, grown.where(is_due & grown.isfinite(), scale)))
    streak.add_(1).masked_fill_(has_failed | is_due, 0)
    return scale


KERNELS = {op: _on_lists(op) for op in ON_LISTS}
KERNELS[aten._amp_update_scale_.default] = _update_scale
