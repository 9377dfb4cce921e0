"""The accelerator that the process had before ours, such as CUDA. Torch knows only one at a time."""

import torch

from . import module

DISPLACED: list[str] = []  # The name of its device type, if there was one.


def is_in_use(kind: str) -> bool:
    accelerator = getattr(torch, kind)
    return bool(getattr(accelerator, "is_initialized", accelerator.is_available)())


def has_cuda() -> bool:
    """Whether a program that names no device means CUDA, as it did before this one was registered."""
    return "cuda" in DISPLACED and torch.cuda.is_available()


def is_the_default() -> bool:
    """Whether a program that asks for any GPU means this one."""
    return not has_cuda() and module.is_available()
