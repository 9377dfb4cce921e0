"""Queues one ATen op. Its steps are recorded on the first call with these layouts, and looked up later.

Every op of a model passes through here, so the code avoids calls and comprehensions.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, get_default_dtype
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from ..errors import InvalidArgumentError, NoVariantError
from ..gpu.context import Gpu, current_gpu
from ..gpu.native import Dispatch
from ..gpu.pool import Buffer
from ..ir.view import View
from ..lowering.recorder import record
from ..runtime.planning import dtype_name, torch_dtype
from ..runtime.schedule import Schedule, make_schedule
from ..runtime.settings import current_settings
from .cpu_fallback import run_on_cpu
from .overlap import check_overlap
from .storage import buffer_of, is_on_device, placement, storage_of, tensor_on

_MAX_ENTRIES = 8192


@dataclass(frozen=True, slots=True)
class _Entry:
    schedule: Schedule
    # The bytes, dtype and placement of each. There are none if the op changes its first argument.
    results: tuple[tuple[int, Any, Any] | None, ...]
    is_single: bool


_entries: dict[tuple[Any, ...], _Entry | str] = {}


def _describe(values: Iterable[Any], key: list[Any], buffers: list[Buffer]) -> None:
    """Adds to the key all that a recording depends on, and collects the buffers."""
    for value in values:
        if isinstance(value, Tensor):
            try:
                buffer = value.untyped_storage().buffer  # type: ignore[attr-defined]
            except AttributeError:
                key.append((value.dtype, repr(_number_in(value))))
                continue
            if buffer in buffers:
                key.append(("same as", buffers.index(buffer)))
            else:
                buffers.append(buffer)
            key += value.dtype, value.shape, value.stride(), value.storage_offset()
        elif type(value) is list:
            key.append((list, len(value)))
            _describe(value, key, buffers)
        else:  # Text tells 1 from 1.0 and True, and 0.0 from -0.0.
            key.append(repr(value))


def _number_in(tensor: Tensor) -> Any:
    if tensor.dim() or not tensor.is_cpu:
        raise InvalidArgumentError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"webgpu:0 and {tensor.device}!"
        )
    return tensor.item()


def view_in(tensor: Tensor, slot: int) -> View:
    return View(
        slot, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    )


def _prepare(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], buffers: list[Buffer]) -> _Entry:
    def as_view(value: Any) -> Any:
        return view_in(value, buffers.index(buffer_of(value))) if is_on_device(value) else value

    profile, settings = current_gpu().profile, current_settings()
    if op._schema.is_mutable:
        check_overlap(op, args[0], args[1:])
    args, kwargs = tree_map(as_view, (args, kwargs))
    recording = record(op, args, kwargs, profile, settings)
    is_single = isinstance(recording.results, View)
    views = [] if op._schema.is_mutable else [recording.results] if is_single else recording.results
    kept = [*range(len(buffers)), *(view.slot for view in views if view)]
    results = (
        view and (recording.sizes[view.slot], torch_dtype(view.dtype), placement(view.shape, view.strides))
        for view in views
    )
    return _Entry(
        make_schedule(recording.steps, kept, recording.sizes, profile, settings), tuple(results), is_single
    )


def _bind(gpu: Gpu, key: tuple[Any, ...]) -> list[Dispatch]:
    schedule, table = key[0], [*key[1:], gpu.faults.handle, None]
    return gpu.kernels.bind_under(key, [(launch.plan, launch.pick(table)) for launch in schedule.launches])


def run(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], fall_back: Callable[..., Any] = run_on_cpu
) -> Any:
    gpu, settings = current_gpu(), current_settings()
    key = [id(op), settings.catalog, settings.variant, gpu.profile, get_default_dtype()]
    buffers: list[Buffer] = []
    _describe(args, key, buffers)
    if kwargs:
        key.append((*kwargs,))
        _describe(kwargs.values(), key, buffers)
    entry = _entries.get(frozen := tuple(key))
    if entry is None:
        try:
            entry = _prepare(op, args, kwargs, buffers)
        except NoVariantError as refusal:
            entry = str(refusal)
        if len(_entries) >= _MAX_ENTRIES:
            _entries.clear()
        _entries[frozen] = entry
    if isinstance(entry, str):
        return fall_back(op, args, kwargs, entry)

    schedule = entry.schedule
    results: list[Tensor | None] = []
    with gpu.lock:
        for result in entry.results:
            if result is None:
                results.append(None)
                continue
            nbytes, dtype, placed = result
            buffers.append(buffer := gpu.pool.acquire(nbytes))
            results.append(tensor_on(storage_of(buffer, nbytes), dtype, placed))
        for nbytes in schedule.scratch_sizes:
            buffers.append(gpu.pool.acquire(nbytes))
        if schedule.may_fault:
            gpu.faults.are_possible = True
        key = [schedule]
        for buffer in buffers:
            key.append(buffer.handle)
        dispatches = gpu.kernels.bound.get(frozen := tuple(key))
        gpu.stream.enqueue(_bind(gpu, frozen) if dispatches is None else dispatches)
    schedule.announce(settings)
    if not results:
        return args[0]
    return results[0] if entry.is_single else tuple(results)
