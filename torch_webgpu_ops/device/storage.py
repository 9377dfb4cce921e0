"""Device tensors: ordinary torch tensors whose storage holds a pooled buffer and no host memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import FOREIGN_STORAGE, InvalidArgumentError
from ..gpu.context import current_gpu
from ..gpu.pool import Buffer
from ..torch_private import cpu_kernel, new_storage, new_tensor, tree_leaves

NAME = "webgpu"
Storage = Any  # A torch.UntypedStorage with the attribute `buffer`.
DEVICE = torch.device("privateuseone", 0)
point = cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)  # At a storage, an offset and a shape.
# Torch and its users tell storages apart by address. These are never reused, and no process maps them.
_next_address = [1 << 62]


def storage_of(buffer: Buffer, nbytes: int) -> Storage:
    """The caller holds the GPU's lock."""
    address = _next_address[0]
    _next_address[0] += buffer.size
    storage: Storage = new_storage(address, DEVICE, nbytes)
    storage.buffer = buffer
    return storage


def allocate(nbytes: int) -> Storage:
    gpu = current_gpu()
    with gpu.lock:
        return storage_of(gpu.pool.acquire(nbytes), nbytes)


def tensor_on(storage: Any, dtype: torch.dtype, offset: int, *layout: Sequence[int]) -> torch.Tensor:
    """`layout` is the shape and, unless they are the usual ones, the strides."""
    tensor: torch.Tensor = new_tensor((), dtype)
    point(tensor, storage, offset, *layout)
    return tensor


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    if storage.device == DEVICE:
        return tensor_on(storage, torch.uint8, 0, (storage.nbytes(),))
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def buffer_of(tensor: torch.Tensor) -> Buffer:
    return require_ours(tensor.untyped_storage())


def require_ours(storage: Storage) -> Buffer:
    try:
        return storage.buffer  # type: ignore[no-any-return]
    except AttributeError:
        raise InvalidArgumentError(FOREIGN_STORAGE) from None


def is_ours(device: Any) -> bool:
    """Of a device, or of whatever a library takes for one."""
    return str(device).partition(":")[0] == NAME


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def touches_device(module: torch.fx.GraphModule, inputs: Any) -> bool:
    """Of a graph from Dynamo."""
    values = [inputs, [node.meta.get("example_value") for node in module.graph.nodes]]
    return any(map(is_on_device, tree_leaves(values)))


def names_another_device(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("device") is not None and kwargs["device"].type != NAME


def span(tensor: torch.Tensor) -> int:
    """The number of elements from its first to its last."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def empty_like(model: torch.Tensor) -> torch.Tensor:
    """With the very strides of a tensor from any device."""
    return tensor_on(allocate(span(model) * model.itemsize), model.dtype, 0, model.shape, model.stride())
