"""Runs a call on device tensors, and makes tensors of its results."""

from collections.abc import Sequence
from typing import Any

from ..gpu.context import Gpu
from ..gpu.native import Handle
from ..runtime import executor
from ..runtime.program import Call, Placed
from ..torch_private import new_tensor
from .storage import point, storage_of


def run_on_device(
    gpu: Gpu, call: Call, handles: list[Handle], inputs: Sequence[Any] = (), owner: object = None
) -> list[Any]:
    """The results lie in new storages, or in those of `inputs`, so a later call never overwrites them."""
    with gpu.lock:
        storages = [*map(storage_of, executor.run(gpu, call, handles, (), owner), call.made)]
    return _tensors(call.results, storages, inputs)


def _tensors(results: list[Any], storages: list[Any], inputs: Sequence[Any]) -> list[Any]:
    tensors = []
    for result in results:
        if type(result) is Placed:
            index, dtype, where = result
            result = new_tensor((), dtype)
            point(result, storages[index] if index >= 0 else inputs[~index].untyped_storage(), *where)
        elif type(result) is list:
            result = _tensors(result, storages, inputs)
        tensors.append(result)
    return tensors
