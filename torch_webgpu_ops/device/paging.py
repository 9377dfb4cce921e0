"""Moves models to the device. Where they would crowd it, their large weights are paged."""

import itertools
import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ..gpu.context import current_gpu
from ..gpu.paging import WorkingSet
from ..runtime.tensors import is_block
from ..torch_private import storage_address, storage_use_count
from .storage import NAME, allocate, as_bytes, storage_of, tensor_on

_CROWDED = (
    0.6  # With more of the free memory in weights, a decoder's or a long text's activations may not fit.
)
_LEAST_PAGE = 64 << 10  # A smaller weight is not worth an upload of its own.


def working_sets(sizes: Mapping[str, int], limit: float = math.inf) -> dict[str, WorkingSet]:
    """Returns one for each of the models that have these bytes on the host, or none if all fit with ease."""
    gpu = current_gpu()
    with gpu.lock:
        gpu.pool.collect()
        free = gpu.pool.budget - gpu.pool.lent_bytes
        if sum(sizes.values()) <= min(_CROWDED * free, limit):
            return {}
    sets = {name: WorkingSet(name, nbytes, limit) for name, nbytes in sizes.items()}
    for weights in sets.values():
        if weights.nbytes > (room := min(gpu.pool.budget, limit)):
            weights.announce(room)
    return sets


def placed(tensor: Tensor, owner: WorkingSet | None) -> Tensor:
    """Returns a weight on the device. If it is paged, nothing may change the host's tensor any more."""
    if owner is None or not tensor.is_cpu or tensor.nbytes < _LEAST_PAGE:
        return tensor_on(allocate(tensor.nbytes, is_lasting=True), tensor.dtype, 0, tensor.shape).copy_(
            tensor
        )
    return _paged(tensor.contiguous(), owner)


def _paged(block: Tensor, owner: WorkingSet) -> Tensor:
    gpu, first = current_gpu(), int(block.storage_offset()) * block.itemsize
    host = as_bytes(block.untyped_storage())[first : first + block.nbytes]
    with gpu.lock:
        storage = storage_of(gpu.pager.add(host, owner), block.nbytes)
    return tensor_on(storage, block.dtype, 0, block.shape, block.stride())


def tensors_of(module: torch.nn.Module) -> list[Tensor]:
    return list(itertools.chain(module.parameters(), module.buffers()))


def _uses(tensor: Tensor) -> int:
    return storage_use_count(storage_address(tensor.untyped_storage()))


def _can_be_paged(weight: Tensor) -> bool:
    is_plain = weight.is_cpu and not hasattr(weight, "__tensor_flatten__") and weight.grad is None
    return is_plain and weight.nbytes >= _LEAST_PAGE and is_block(weight)


def move(module: torch.nn.Module, owner: WorkingSet | None, kept: Collection[int] = ()) -> None:
    """Does as `module.to` does. Weights whose ids are `kept` are not paged."""
    for weight in module.parameters():
        if owner and id(weight) not in kept and _can_be_paged(weight):
            # Whoever else has its memory, as a state dict does, must not reach the weight through that.
            is_shared = _uses(weight) > _uses(torch.empty(1, device="cpu"))
            values = weight.detach().as_subclass(Tensor)
            weight.data = _paged(values.clone() if is_shared else values, owner)
    module.to(NAME)


def move_together(modules: Mapping[str, torch.nn.Module], limit: float = math.inf) -> None:
    sizes = {name: sum(it.nbytes for it in tensors_of(each) if it.is_cpu) for name, each in modules.items()}
    owners = working_sets(sizes, limit)
    for name, module in modules.items():
        move(module, owners.get(name))


def modules_of(model: object) -> dict[str, torch.nn.Module]:
    """Returns the model by its name, or the parts of one of diffusers' pipelines by theirs."""
    if isinstance(model, torch.nn.Module):
        return {type(model).__name__: model}
    parts = getattr(model, "components", None)
    found = parts.items() if isinstance(parts, Mapping) else ()
    return {name: part for name, part in found if isinstance(part, torch.nn.Module)}
