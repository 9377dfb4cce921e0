"""A schedule that keeps its scratch buffers and bind groups from one call to the next."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils._pytree import tree_map

from ..device.storage import storage_of, tensor_on
from ..gpu.context import Gpu
from ..gpu.native import Dispatch, Encoded, Handle
from ..gpu.pool import Buffer
from ..ir.view import View
from ..lowering.recorder import is_view, views_in
from ..runtime.planning import torch_dtype
from ..runtime.schedule import make_schedule
from ..runtime.settings import Settings
from .capture import Capture

_LEAST_AHEAD = 16  # For fewer launches, a command buffer of their own costs more than it saves.
_joined = itertools.chain.from_iterable


@dataclass
class _Bound:
    scratch: list[Buffer]
    table: list[Handle]
    dispatches: list[list[Dispatch]]  # For each launch.
    calls: int = 0
    volatile: set[int] = field(default_factory=set)  # The launches whose buffers have changed between calls.
    steady: range = range(0)  # The longest run of the others.
    ahead: Encoded | None = None  # That run, for the next call.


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
        given = handles + [storage.buffer.handle for storage in storages.values()]
        # It is taken out meanwhile, so that an interruption keeps no half-updated state.
        bound = gpu.kernels.retained.pop(self, None) or self._allocate(gpu, len(given))
        stale = self._rebind(gpu, bound, given)
        gpu.faults.are_possible |= self.schedule.may_fault
        self._submit(gpu, bound, stale)
        gpu.kernels.retained[self] = bound

        def as_tensor(view: View) -> Any:
            if not is_view(view):
                return view
            storage = storages[view.slot] if view.slot in storages else inputs[view.slot].untyped_storage()
            return tensor_on(storage, torch_dtype(view.dtype), (view.shape, view.strides), view.offset)

        return [
            as_tensor(r) if is_view(r) else tree_map(as_tensor, r, is_leaf=is_view) for r in self._results
        ]

    def _allocate(self, gpu: Gpu, given: int) -> _Bound:
        scratch = [gpu.pool.acquire(size) for size in self.schedule.scratch_sizes]
        table = [*[None] * given, *(buffer.handle for buffer in scratch), gpu.faults.handle, None]
        return _Bound(scratch, table, [])

    def _rebind(self, gpu: Gpu, bound: _Bound, given: list[Handle]) -> list[int]:
        """Returns the launches whose buffers have changed."""
        launches = self.schedule.launches
        changed = itertools.compress(itertools.count(), map(operator.is_not, given, bound.table))
        stale = sorted({index for place in changed for index in self._users[place]})
        if not bound.dispatches:
            stale, bound.dispatches = list(range(len(launches))), [[] for _ in launches]
        bound.table[: len(given)] = given
        for index in stale:
            bound.dispatches[index] = gpu.kernels.bind(
                launches[index].plan, launches[index].pick(bound.table)
            )
        return stale

    def _submit(self, gpu: Gpu, bound: _Bound, stale: list[int]) -> None:
        """Encoding takes the host longer than the work takes a GPU, so the next call's is done meanwhile."""
        steady, dispatches = bound.steady, bound.dispatches
        if bound.ahead and not any(index in steady for index in stale):
            gpu.stream.submit(
                *_joined(dispatches[: steady.start]), bound.ahead, *_joined(dispatches[steady.stop :])
            )
        elif dispatches:
            gpu.stream.submit(*_joined(dispatches))
        bound.volatile.update(stale if bound.calls else ())
        bound.calls += 1
        edges = [-1, *sorted(bound.volatile), len(dispatches)]
        bound.steady = steady = max((range(a + 1, b) for a, b in itertools.pairwise(edges)), key=len)
        is_worth_it = bound.calls > 1 and len(steady) >= _LEAST_AHEAD
        bound.ahead = (
            gpu.native.encode(_joined(dispatches[steady.start : steady.stop])) if is_worth_it else None
        )
