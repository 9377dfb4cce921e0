"""Makes the tensors that a call returns. They lie in storages of their own, or in those of its inputs."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage, is_inference_mode_enabled

from ..gpu.context import Gpu
from ..gpu.native import Handle
from ..gpu.pool import Buffer
from ..runtime.program import Call, Placed
from ..torch_private import storage_address, storage_use_count
from .storage import buffer_of, storage_of, tensor_on

_SMALL = 64 << 10  # The bytes of the largest spare. So all hold at most 32 MiB, which `empty_cache()` frees.


def new_results(gpu: Gpu, call: Call, table: list[Handle], inputs: Sequence[Any] = ()) -> list[Any]:
    """Returns the call's results, and adds their buffers to the table. The caller holds the GPU's lock."""
    return results_in(new_buffers(gpu, call, table), call, inputs)


def new_buffers(gpu: Gpu, call: Call, table: list[Handle]) -> list[Buffer]:
    buffers = list(map(gpu.pool.acquire, call.made))
    table += [buffer.handle for buffer in buffers]
    return buffers


def results_in(buffers: list[Buffer], call: Call, inputs: Sequence[Any]) -> list[Any]:
    return _tensors(call.results, list(map(storage_of, buffers, call.made)), inputs)


def _tensors(results: list[Any], storages: list[UntypedStorage], inputs: Sequence[Any]) -> list[object]:
    tensors = []
    for result in results:
        if type(result) is Placed:
            index, dtype, where = result
            storage = storages[index] if index >= 0 else inputs[~index].untyped_storage()
            result = tensor_on(storage, dtype, *where)
        elif type(result) is list:
            result = _tensors(result, storages, inputs)
        tensors.append(result)
    return tensors


class _Spare:
    """An earlier result, whose storage is free again once nothing else refers to it in C++ or in Python."""

    __slots__ = ("address", "handle", "is_inference", "references", "storage", "tensor", "uses")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.is_inference = tensor, tensor.is_inference()
        self.storage = tensor.untyped_storage()
        self.address, self.handle = storage_address(self.storage), buffer_of(tensor).handle
        self.uses, self.references = storage_use_count(self.address), sys.getrefcount(self.storage)


def single_result(gpu: Gpu, call: Call, table: list[Handle]) -> Tensor:
    """Aliases a free spare if there is one, since a new storage and tensor cost a third of an op's time."""
    is_inference = is_inference_mode_enabled()
    for spare in gpu.spares.by_layout.get(call.results[0], ()):
        if (
            storage_use_count(spare.address) == spare.uses
            and sys.getrefcount(spare.storage) == spare.references
            and spare.is_inference is is_inference
        ):
            table.append(spare.handle)
            return spare.tensor.data
    result: Tensor = new_results(gpu, call, table)[0]
    if call.made[0] > _SMALL or (spares := gpu.spares.note_miss(call.results[0])) is None:
        return result
    spares.append(_Spare(result))
    return result.data
