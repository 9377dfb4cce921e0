"""Queues one ATen op. Its steps are recorded on the first call with these shapes, and looked up after that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from ..errors import InvalidArgumentError, NoVariantError
from ..gpu.context import Gpu, current_gpu
from ..lowering.recorder import record, views_in
from ..runtime.planning import dtype_name, torch_dtype
from ..runtime.schedule import Schedule, make_schedule
from ..runtime.settings import Settings, current_settings
from ..steps.view import View
from .cpu_fallback import run_on_cpu
from .overlap import check_overlap
from .storage import is_on_device, storage_of, tensor_on

_MAX_ENTRIES = 8192


@dataclass(frozen=True)
class _Entry:
    schedule: Schedule
    sizes: tuple[int, ...]  # Of the results' storages, which come first, and of the scratch buffers.
    results: tuple[
        tuple[int, torch.dtype, Any, Any] | None, ...
    ]  # Empty if the op changes its first argument.
    is_single: bool


_entries: dict[tuple[Any, ...], _Entry | str] = {}


def _describe(values: Iterable[Any], storages: list[Any]) -> tuple[Any, ...]:
    """All that a recording depends on. Collects the storages on the way."""
    described: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            if not hasattr(storage, "buffer"):
                described.append((value.dtype, repr(_number_in(value))))
                continue
            if storage not in storages:
                storages.append(storage)
            described.append(
                (storages.index(storage), value.dtype, value.shape, value.stride(), value.storage_offset())
            )
        elif type(value) is list:
            described.append(_describe(value, storages))
        else:  # Text tells 1 from 1.0 and True, and 0.0 from -0.0.
            described.append(value if type(value) is int or value is None else repr(value))
    return tuple(described)


def _number_in(tensor: torch.Tensor) -> Any:
    if tensor.dim() or not tensor.is_cpu:
        raise InvalidArgumentError(
            f"Expected all tensors to be on the same device, but found at least two devices, webgpu:0 and {tensor.device}!"
        )
    return tensor.item()


def view_in(tensor: torch.Tensor, slot: int) -> View:
    return View(
        slot, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    )


def _prepare(
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    storages: list[Any],
    gpu: Gpu,
    settings: Settings,
) -> _Entry:
    def as_view(value: Any) -> Any:
        return view_in(value, storages.index(value.untyped_storage())) if is_on_device(value) else value

    is_in_place = op._schema.is_mutable
    if is_in_place:
        check_overlap(op, args[0], args[1:])
    recording = record(op, *tree_map(as_view, (args, kwargs)), gpu.profile, settings)
    made = [] if is_in_place else [view.slot for view in views_in(recording.results)]
    schedule = make_schedule(
        recording.steps, [*range(len(storages)), *made], recording.sizes, gpu.profile, settings
    )
    is_single = isinstance(recording.results, View)
    views = [] if is_in_place else [recording.results] if is_single else recording.results
    results = (
        view and (made.index(view.slot), torch_dtype(view.dtype), view.shape, view.strides) for view in views
    )
    return _Entry(
        schedule,
        (*map(recording.sizes.__getitem__, made), *schedule.scratch_sizes),
        tuple(results),
        is_single,
    )


def run(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    gpu, settings = current_gpu(), current_settings()
    storages: list[Any] = []
    key = (
        id(op),
        _describe(args, storages),
        (*kwargs, _describe(kwargs.values(), storages)) if kwargs else None,
        settings.catalog,
        settings.variant,
        gpu.profile,
        torch.get_default_dtype(),
    )
    entry = _entries.get(key)
    if entry is None:
        try:
            entry = _prepare(op, args, kwargs, storages, gpu, settings)
        except NoVariantError as refusal:
            entry = str(refusal)
        if len(_entries) >= _MAX_ENTRIES:
            _entries.clear()
        _entries[key] = entry
    if isinstance(entry, str):
        return run_on_cpu(op, args, kwargs, entry)

    schedule = entry.schedule
    with gpu.lock:
        made = [gpu.pool.acquire(size) for size in entry.sizes]
        table = [storage.buffer.handle for storage in storages] + [buffer.handle for buffer in made]
        table += gpu.faults.handle, None
        gpu.faults.are_possible |= schedule.may_fault
        for launch in schedule.launches:
            gpu.stream.enqueue(gpu.kernels.bind(launch.plan, launch.pick(table)))
        results = [
            result and tensor_on(storage_of(made[result[0]], entry.sizes[result[0]]), *result[1:])
            for result in entry.results
        ]
    if settings.is_watched:
        schedule.announce(settings)
    if not results:
        return args[0]
    return results[0] if entry.is_single else tuple(results)
