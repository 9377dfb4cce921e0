"""The few places where torch has no hook for a device written in Python. Other devices pass through."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .storage import NAME, Storage, allocate, as_bytes
from .transfer import upload


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Storage:
    if kwargs.get("device") is None or torch.device(kwargs["device"]).type != NAME:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return upload(as_bytes(torch.UntypedStorage(*args))).untyped_storage()
    return allocate(args[0] if args else 0)


def _read_file(storage: Storage, *args: Any) -> Storage:
    host: Any = torch.UntypedStorage(storage.nbytes())
    as_bytes(storage).copy_(as_bytes(host._set_from_file(*args)))
    return storage


def _swap_bytes(storage: Storage, itemsize: int) -> None:
    elements = as_bytes(storage).view(-1, itemsize)
    elements.copy_(elements.flip(1))


def _divert(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Sends the calls whose first argument is on the device to `ours`."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def either(first: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if first.device.type == NAME else theirs)(first, *args, **kwargs)

    setattr(owner, name, either)


def apply_patches() -> None:
    # Torch's versions need an allocator, which only C++ can register.
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)  # type: ignore[assignment, method-assign]
    _divert(torch.UntypedStorage, "new", lambda storage: allocate(0))
    # Torch would read and write at the storage's address.
    _divert(torch.UntypedStorage, "_write_file", lambda storage, *args: storage.cpu()._write_file(*args))
    _divert(torch.UntypedStorage, "_set_from_file", _read_file)
    _divert(torch.UntypedStorage, "_byteswap", _swap_bytes)
    # nn.MultiheadAttention and nn.TransformerEncoder send the device of this name to fused CPU and CUDA
    # kernels and to nested tensors. Their usual path stays on the GPU.
    torch.utils.backend_registration._privateuse1_backend_name = "privateuseone"
    # Torch's formats numbers in float64, with an op for each question about them.
    formatter = torch._tensor_str._tensor_str
    _divert(torch._tensor_str, "_tensor_str", lambda tensor, indent: formatter(tensor.detach().cpu(), indent))
