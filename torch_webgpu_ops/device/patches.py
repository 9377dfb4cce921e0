"""The few places where torch has no hook for a device written in Python. Other devices pass through."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .storage import NAME, Storage, allocate, as_bytes


def _clone(storage: Storage) -> Storage:
    return as_bytes(storage).clone().untyped_storage()


def _divert(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Sends the calls whose first argument is on the device to `ours`."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def either(first: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if first.device.type == NAME else theirs)(first, *args, **kwargs)

    setattr(owner, name, either)


def apply_patches() -> None:
    # Torch's versions need an allocator, which only C++ can register.
    _divert(torch.UntypedStorage, "clone", _clone)
    _divert(torch.UntypedStorage, "new", lambda storage: allocate(0))
    # Torch's formats numbers in float64, with an op for each question about them.
    formatter = torch._tensor_str._tensor_str
    _divert(torch._tensor_str, "_tensor_str", lambda tensor, indent: formatter(tensor.detach().cpu(), indent))
