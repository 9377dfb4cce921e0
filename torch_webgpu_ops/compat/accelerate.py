"""Patches of accelerate."""

import torch

from ..device.displaced import has_cuda, is_the_default
from ..device.storage import NAME
from .table import Theirs, around


@around(
    "accelerate.state:PartialState.default_device",
    reason="Before release 1.16 it does not ask torch for the accelerator.",
)
def accelerate_default_device(theirs: Theirs[torch.device], state: object) -> torch.device:
    return torch.device(NAME) if is_the_default() else theirs(state)


@around(
    "accelerate.utils.imports:get_torch_accelerator_backend",
    reason="It would take this device from a program that uses CUDA.",
    is_imported_by_name=True,
)
def accelerate_beside_cuda(theirs: Theirs[object], *args: object, **kwargs: object) -> object:
    return ("cuda", torch.cuda) if has_cuda() else theirs(*args, **kwargs)
