"""The ops that give a device tensor its storage."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from ..errors import InvalidArgumentError
from ..gpu.context import current_gpu
from ..gpu.paging import Page
from ..lowering.recorder import require_first_device
from ..lowering.table import aten
from ..torch_private import OpOverload, untyped
from .eager import Kernel
from .storage import NAME, allocate, as_bytes, empty_like, point, require_ours, span, storage_of

_Dtype = torch.dtype | None
_Device = torch.device | None
_Format = torch.memory_format | None
_Storage = UntypedStorage | TypedStorage


@functools.lru_cache(maxsize=256)
def _meta_tensor(size: tuple[int, ...], dtype: torch.dtype, memory_format: _Format) -> Tensor:
    return torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format)


def _empty(
    size: Sequence[int], dtype: _Dtype = None, device: _Device = None, memory_format: _Format = None, **_: Any
) -> Tensor:
    require_first_device(device)
    return empty_like(_meta_tensor(tuple(size), dtype or torch.get_default_dtype(), memory_format))


def _empty_strided(
    size: Sequence[int], stride: Sequence[int], dtype: _Dtype = None, device: _Device = None, **_: object
) -> Tensor:
    require_first_device(device)
    return empty_like(torch.empty_strided(size, stride, dtype=dtype, device="meta"))


def _resize(tensor: Tensor, size: Sequence[int], memory_format: _Format = None) -> Tensor:
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    meta = torch.empty(size, device="meta", memory_format=memory_format)
    return _set(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, meta.stride())


def _grown(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
    """Returns a new storage, as torch cannot grow ours. It shares the buffer, so that older views follow."""
    gpu, buffer = current_gpu(), require_ours(storage)
    if type(buffer.handle) is Page:
        raise InvalidArgumentError("a streamed weight cannot grow in place; give its module a new parameter")
    with gpu.lock:
        gpu.spares.clear()  # A spare that is in use would pass for free.
        if nbytes > buffer.size:
            larger = allocate(nbytes)
            # Copy the whole buffer, since a storage that has grown before may reach further than this one.
            as_bytes(larger)[: buffer.size] = as_bytes(storage_of(buffer, buffer.size))
            gpu.pool.exchange(buffer, require_ours(larger))
        return storage_of(buffer, nbytes)


def _set(
    tensor: Tensor, storage: _Storage, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> Tensor:
    storage = untyped(storage)
    if storage.device.type != NAME:
        raise InvalidArgumentError(
            f"set_: the storage is on {storage.device}; expected one of a {NAME} tensor"
        )
    require_ours(storage)
    meta = torch.empty_strided(size, stride, device="meta") if stride else torch.empty(size, device="meta")
    if meta.numel() and (offset + span(meta)) * tensor.itemsize > storage.nbytes():
        storage = _grown(storage, (offset + span(meta)) * tensor.itemsize)
    point(tensor, storage, offset, size, meta.stride())
    return tensor


def _set_whole(tensor: Tensor, storage: _Storage) -> Tensor:
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def _set_like(tensor: Tensor, source: Tensor) -> Tensor:
    return _set(tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


KERNELS: dict[OpOverload, Kernel] = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    # Python cannot mark a tensor as one that needs no memory, so forward-mode gradients get real zeros.
    aten._efficientzerotensor.default: lambda size, **options: torch.zeros(size, **options),
    aten.resize_.default: _resize,
    aten.set_.source_Storage_storage_offset: _set,
    aten.set_.source_Storage: _set_whole,
    aten.set_.source_Tensor: _set_like,
    aten.set_.default: lambda tensor: _set_whole(tensor, allocate(0)),
}
