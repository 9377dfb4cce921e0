"""A schedule that keeps its scratch buffers and bind groups from one call to the next."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_map

from ..device.storage import storage_of, tensor_on
from ..gpu.context import Gpu
from ..gpu.native import Dispatch, Handle
from ..gpu.pool import Buffer
from ..lowering.recorder import is_view, views_in
from ..runtime.planning import torch_dtype
from ..runtime.schedule import make_schedule
from ..runtime.settings import Settings
from ..steps.view import View
from .capture import Capture


@dataclass
class _Bound:
    scratch: list[Buffer]
    table: list[Handle]
    dispatches: list[list[Dispatch]]  # For each launch.


class Program:
    def __init__(
        self, capture: Capture, inputs: int, results: Sequence[Any], gpu: Gpu, settings: Settings
    ) -> None:
        """Slots under `inputs` are the caller's tensors."""
        made = dict.fromkeys(view.slot for view in views_in(results) if view.slot >= inputs)
        self._results, self._made = results, {slot: capture.sizes[slot] for slot in made}
        self.schedule = make_schedule(
            capture.steps, [*range(inputs), *made], capture.sizes, gpu.profile, settings
        )
        self.written_inputs = sorted(
            {slot for step in capture.steps for slot in step.writes if slot < inputs}
        )
        self._users: defaultdict[int, list[int]] = defaultdict(list)
        for index, launch in enumerate(self.schedule.launches):
            for place in launch.places:
                self._users[place].append(index)

    def run(self, gpu: Gpu, inputs: Sequence[Any], handles: list[Handle]) -> list[Any]:
        """One submit. The results are new tensors, so a later call never overwrites them."""
        storages = {slot: storage_of(gpu.pool.acquire(size), size) for slot, size in self._made.items()}
        bound = self._bind(gpu, handles + [storage.buffer.handle for storage in storages.values()])
        gpu.faults.are_possible |= self.schedule.may_fault
        if bound.dispatches:
            gpu.stream.submit(*itertools.chain.from_iterable(bound.dispatches))

        def as_tensor(view: View) -> Any:
            if not is_view(view):
                return view
            storage = storages[view.slot] if view.slot in storages else inputs[view.slot].untyped_storage()
            return tensor_on(storage, torch_dtype(view.dtype), view.shape, view.strides, view.offset)

        return [
            as_tensor(r) if is_view(r) else tree_map(as_tensor, r, is_leaf=is_view) for r in self._results
        ]

    def _bind(self, gpu: Gpu, given: list[Handle]) -> _Bound:
        launches = self.schedule.launches
        bound: _Bound | None = gpu.kernels.retained.pop(
            self, None
        )  # An interruption must not keep half of it.
        if bound is None:
            scratch = [gpu.pool.acquire(size) for size in self.schedule.scratch_sizes]
            table = [*given, *(buffer.handle for buffer in scratch), gpu.faults.handle, None]
            bound, stale = _Bound(scratch, table, [[] for _ in launches]), set(range(len(launches)))
        else:
            changed = [place for place, handle in enumerate(given) if handle is not bound.table[place]]
            stale = {index for place in changed for index in self._users[place]}
            bound.table[: len(given)] = given
        for index in stale:
            bound.dispatches[index] = gpu.kernels.bind(
                launches[index].plan, launches[index].pick(bound.table)
            )
        gpu.kernels.retained[self] = bound
        return bound
