"""Device tensors: ordinary torch tensors whose storage holds a pooled buffer and no host memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..errors import FOREIGN_STORAGE, InvalidArgumentError
from ..gpu.context import current_gpu
from ..gpu.pool import Buffer
from ..torch_private import cpu_kernel, new_storage, new_tensor, tree_leaves

NAME = "webgpu"
NAMES = {NAME}  # `torch-webgpu run` adds CUDA's.
DEVICE = torch.device("privateuseone", 0)
# It points a tensor at a storage, with an offset and a shape.
point = cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)
# Torch and its users tell storages apart by address. These are never reused, and no process maps them.
_next_address = [1 << 62]


def storage_of(buffer: Buffer, nbytes: int) -> UntypedStorage:
    """Returns a storage that holds the buffer as an attribute. The caller holds the GPU's lock."""
    address = _next_address[0]
    _next_address[0] += buffer.size
    storage = new_storage(address, DEVICE, nbytes)
    storage.buffer = buffer
    return storage


def allocate(nbytes: int, is_lasting: bool = False) -> UntypedStorage:
    gpu = current_gpu()
    with gpu.lock:
        return storage_of(gpu.pool.acquire(nbytes, is_lasting), nbytes)


def tensor_on(storage: UntypedStorage, dtype: torch.dtype, offset: int, *layout: Sequence[int]) -> Tensor:
    """`layout` is the shape and, unless they are the usual ones, the strides."""
    tensor: Tensor = new_tensor((), dtype)
    point(tensor, storage, offset, *layout)
    return tensor


def as_bytes(storage: UntypedStorage) -> Tensor:
    if storage.device == DEVICE:
        return tensor_on(storage, torch.uint8, 0, (storage.nbytes(),))
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def buffer_of(tensor: Tensor) -> Buffer:
    return require_ours(tensor.untyped_storage())


def require_ours(storage: UntypedStorage) -> Buffer:
    try:
        return storage.buffer  # type: ignore[attr-defined]
    except AttributeError:
        raise InvalidArgumentError(FOREIGN_STORAGE) from None


def is_ours(device: object) -> bool:
    """Whether a device, or whatever a library takes for one, is this one."""
    return str(device).partition(":")[0] in NAMES


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device == DEVICE


def touches_device(module: torch.fx.GraphModule, inputs: Sequence[object]) -> bool:
    """Whether a graph from Dynamo takes or makes a tensor on this device."""
    values = [inputs, [node.meta.get("example_value") for node in module.graph.nodes]]
    return any(map(is_on_device, tree_leaves(values)))


def names_another_device(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("device") is not None and kwargs["device"].type != NAME


def span(tensor: Tensor) -> int:
    """The number of elements from the tensor's first to its last."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def empty_like(like: Tensor) -> Tensor:
    """Returns a new device tensor with the very strides of `like`, which may be on any device."""
    return tensor_on(allocate(span(like) * like.itemsize), like.dtype, 0, like.shape, like.stride())
