"""The few places where torch has no hook for a device written in Python. Other devices pass through."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private
from ..lowering.layouts import convolution_format
from .storage import NAME, Storage, allocate, as_bytes
from .transfer import upload


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Storage:
    if kwargs.get("device") is None or torch.device(kwargs["device"]).type != NAME:
        return torch_private.StorageBase.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return upload(as_bytes(torch.UntypedStorage(*args))).untyped_storage()
    return allocate(args[0] if args else 0)


def _read_file(storage: Storage, *args: Any) -> Storage:
    host: Any = torch.UntypedStorage(storage.nbytes())
    as_bytes(storage).copy_(as_bytes(torch_private.read_storage(host, *args)))
    return storage


def _swap_bytes(storage: Storage, itemsize: int) -> None:
    elements = as_bytes(storage).view(-1, itemsize)
    elements.copy_(elements.flip(1))


def _diverted(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Sends the calls whose first argument is on the device to `ours`."""

    @functools.wraps(theirs)
    def either(first: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if first.device.type == NAME else theirs)(first, *args, **kwargs)

    return either


_PRIVATE: dict[str, Callable[..., Any]] = {
    # Torch would read and write at the storage's address.
    "write_storage": lambda storage, *args: torch_private.write_storage(storage.cpu(), *args),
    "read_storage": _read_file,
    "swap_storage_bytes": _swap_bytes,
    # The compiler would trace every convolution's result as contiguous.
    "convolution_format": convolution_format,
    # Torch's formats numbers in float64, with an op for each question about them.
    "format_tensor": lambda tensor, indent: torch_private.format_tensor(tensor.detach().cpu(), indent),
}


def apply_patches() -> None:
    # Torch's versions need an allocator, which only C++ can register.
    storages: Any = torch.UntypedStorage
    storages.__new__, storages.new = (
        staticmethod(_new_storage),
        _diverted(storages.new, lambda _: allocate(0)),
    )
    for name, ours in _PRIVATE.items():
        torch_private.replace(name, _diverted(getattr(torch_private, name), ours))
    # nn.MultiheadAttention and nn.TransformerEncoder send the device of this name to fused CPU and CUDA
    # kernels and to nested tensors. Their usual path stays on the GPU.
    torch_private.replace("name_for_fused_layers", "privateuseone")
