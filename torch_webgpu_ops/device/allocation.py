"""The ops that give a device tensor its storage."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..gpu.context import current_gpu
from ..lowering.recorder import require_first_device
from ..lowering.table import aten
from ..torch_private import untyped
from .storage import NAME, Storage, allocate, as_bytes, empty_like, point, require_ours, span, storage_of


@functools.lru_cache(maxsize=256)
def _model(size: tuple[int, ...], dtype: torch.dtype, memory_format: Any) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format)


def _empty(
    size: Sequence[int], dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any
) -> torch.Tensor:
    require_first_device(device)
    return empty_like(_model(tuple(size), dtype or torch.get_default_dtype(), memory_format))


def _empty_strided(
    size: Sequence[int], stride: Sequence[int], dtype: Any = None, device: Any = None, **_: Any
) -> torch.Tensor:
    require_first_device(device)
    return empty_like(torch.empty_strided(size, stride, dtype=dtype, device="meta"))


def _resize(tensor: torch.Tensor, size: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    model = torch.empty(size, device="meta", memory_format=memory_format)
    return _set(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, model.stride())


def _grown(storage: Storage, nbytes: int) -> Storage:
    """Torch cannot grow such a storage in place. A new one shares its buffer, so that older views follow."""
    gpu, buffer = current_gpu(), storage.buffer
    with gpu.lock:
        gpu.spares.clear()  # One that is in use would pass for free.
        if nbytes > buffer.size:
            larger = allocate(nbytes)
            # All of the buffer, since a storage that has grown before may reach further than this one.
            as_bytes(larger)[: buffer.size] = as_bytes(storage_of(buffer, buffer.size))
            gpu.pool.exchange(buffer, larger.buffer)
        gpu.copied.clear()
        return storage_of(buffer, nbytes)


def _set(
    tensor: torch.Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    storage = untyped(storage)
    if storage.device.type != NAME:
        raise InvalidArgumentError(
            f"set_: the storage is on {storage.device}; expected one of a {NAME} tensor"
        )
    require_ours(storage)
    model = torch.empty_strided(size, stride, device="meta") if stride else torch.empty(size, device="meta")
    if model.numel() and (offset + span(model)) * tensor.itemsize > storage.nbytes():
        storage = _grown(storage, (offset + span(model)) * tensor.itemsize)
    point(tensor, storage, offset, size, model.stride())
    return tensor


def _set_whole(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def _set_like(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return _set(tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


def _set_empty(tensor: torch.Tensor) -> torch.Tensor:
    return _set_whole(tensor, allocate(0))


KERNELS: dict[Any, Any] = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    # Python cannot mark a tensor as one that needs no memory, so forward-mode gradients get real zeros.
    aten._efficientzerotensor.default: lambda size, **options: torch.zeros(size, **options),
    aten.resize_.default: _resize,
    aten.set_.source_Storage_storage_offset: _set,
    aten.set_.source_Storage: _set_whole,
    aten.set_.source_Tensor: _set_like,
    aten.set_.default: _set_empty,
}
