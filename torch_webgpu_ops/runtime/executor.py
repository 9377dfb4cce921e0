"""Runs a call: of an op on CPU tensors, of an eager op, or of a compiled graph."""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from ..gpu.context import Gpu
from ..gpu.kernels import Kernels
from ..gpu.native import Dispatch, Encoded, Handle
from ..gpu.pool import Buffer, size_class
from .pieces import BYTE_COST, in_pieces
from .program import Call
from .traces import TracedCall
from .transfers import transfer

_LEAST_AHEAD = 16  # For fewer dispatches, a command buffer of their own costs more than it saves.
_MEMORY = 8  # For how many calls a dispatch that has changed is expected to change again.


def run(
    gpu: Gpu,
    call: Call,
    table: list[Handle],
    host: Sequence[torch.Tensor | None] = (),
    owner: object = None,
    is_timed: bool = False,
) -> list[TracedCall]:
    """Gives its kernels. `table` has the buffers of the inputs and the results. The caller holds the lock.

    `host` has those that are CPU tensors. Work with an `owner` is expected again: it keeps its scratch
    buffers, and goes to the GPU at once.
    """
    if call.program.written_inputs and gpu.copied:
        for index in call.program.written_inputs:
            gpu.copied.pop(id(table[index]), None)
    kernels, only, replay = gpu.kernels, call.only_stage, None
    is_at_once = call.cost <= gpu.stream.budget and not is_timed
    # Nearly every eager op ends here: what follows would only find these dispatches.
    if only and is_at_once and owner is None and (bound := kernels.bound[call, only, only(table)]):
        gpu.stream.enqueue(bound, call.nbytes, call.cost)
        return call.program.kernels
    if not call.program.is_compiled:
        kernels.compile_together(call.program.shaders)
        call.program.is_compiled = True
    if owner is not None and is_at_once:
        # It is taken out meanwhile, so that an interruption keeps no half-updated state.
        replay = kernels.retained.pop(owner, None) or _Replay()
    if call.scratch:
        scratch = (
            replay.scratch_for(gpu, call.scratch) if replay else list(map(gpu.pool.acquire, call.scratch))
        )
        table += [buffer.handle for buffer in scratch]
    if call.program.may_fault:
        table.append(gpu.faults.watch())
    if not is_at_once:
        return _run_piecemeal(gpu, call, table, host, is_timed)
    dispatches = replay.rebound(kernels, call, table) if replay else []
    for pick, stage in () if dispatches else call.stages:
        if pick is None:
            gpu.stream.enqueue(dispatches, cost=call.cost if dispatches else 0)
            dispatches = []
            transfer(gpu, stage, table, host)
        elif not call.has_run:  # Most new numbers never return, so nothing is kept for them.
            for launch in stage:
                dispatches.append(kernels.bind(launch, table))
        else:
            key = (call, pick, pick(table))
            dispatches += kernels.bound[key] or kernels.bound.put(
                key, [kernels.bind(x, table) for x in stage]
            )
    call.has_run = True
    if len(call.stages) == 1 and not call.scratch and not call.program.may_fault:
        call.only_stage = call.stages[0][0]
    if replay:
        replay.submit(gpu, dispatches)
        replay.call, replay.table = call, table
        kernels.retained[owner] = replay
    else:
        gpu.stream.enqueue(dispatches, call.nbytes, call.cost)
    return call.program.kernels


def _run_piecemeal(
    gpu: Gpu, call: Call, table: list[Handle], host: Sequence[torch.Tensor | None], is_timed: bool
) -> list[TracedCall]:
    """For work that is more than one submit's, or is timed. Beside either, the host's time is little."""
    times = []
    for pick, stage in call.stages:
        if pick is None:
            transfer(gpu, stage, table, host)
        for launch in stage if pick else ():
            times.append(0.0)
            for piece, cost in in_pieces(launch, gpu.stream.budget):
                if is_timed:
                    times[-1] += gpu.timer.seconds([gpu.kernels.bind(piece, table)])
                else:
                    gpu.stream.enqueue([gpu.kernels.bind(piece, table)], int(cost // BYTE_COST), cost)
    gpu.stream.flush()
    program, remaining = call.program, iter(times)
    return [
        replace(kernel, gpu_seconds=sum(itertools.islice(remaining, count))) if is_timed else kernel
        for kernel, count in zip(program.kernels, program.launch_counts, strict=True)
    ]


def _where(flags: Iterable[bool]) -> Iterator[int]:
    return itertools.compress(itertools.count(), flags)


class _Replay:
    """Encoding takes the host longer than the work takes a GPU, so the next call's is done meanwhile."""

    def __init__(self) -> None:
        self.scratch: list[Buffer] = []
        self.call: Call | None = None  # The last one, with its table and its dispatches.
        self.table: list[Handle] = []
        self.page: object = None  # Of uniforms, when that call began.
        self._last: list[Dispatch] = []
        self._changes = deque[list[int]](maxlen=_MEMORY)  # Which dispatches differed from the call before.
        self._steady = slice(0)  # The longest run of the others.
        self._ahead: Encoded | None = None  # That run, for the next call.

    def scratch_for(self, gpu: Gpu, sizes: Sequence[int]) -> list[Buffer]:
        if list(map(size_class, sizes)) != [buffer.size for buffer in self.scratch]:
            self.scratch.clear()
            self.scratch += map(gpu.pool.acquire, sizes)
        return self.scratch

    def rebound(self, kernels: Kernels, call: Call, table: list[Handle]) -> list[Dispatch]:
        """For new numbers of the last call's program, which leave most launches as they were. Else empty."""
        page, self.page = self.page, kernels.uniforms.page
        if (
            call.has_run
            or self.call is None
            or self.call.program is not call.program
            or page is not self.page
        ):
            return []
        launches, before = (
            list(itertools.chain(*(stage for _, stage in c.stages))) for c in (call, self.call)
        )
        changed, moved = list(_where(map(operator.is_not, launches, before))), set[int]()
        for buffer in _where(map(operator.is_not, table, self.table)):
            moved.update(call.program.users.get(buffer, ()))
        dispatches = self._last.copy()
        if call.extents == self.call.extents:
            kernels.renumber(dispatches, launches, changed)
        else:
            moved.update(changed)
        for index in moved:
            dispatches[index] = kernels.bind(launches[index], table)
        return dispatches if page is kernels.uniforms.page else []

    def submit(self, gpu: Gpu, dispatches: list[Dispatch]) -> None:
        steady, last, self._last = self._steady, self._last, dispatches
        if self._ahead and dispatches[steady] == last[steady]:
            gpu.stream.submit(*dispatches[: steady.start], self._ahead, *dispatches[steady.stop :])
        elif dispatches:
            gpu.stream.submit(*dispatches)
        self._ahead = None
        if len(dispatches) == len(last):
            self._changes.append(list(_where(map(operator.ne, dispatches, last))))
            edges = [-1, *sorted(set[int]().union(*self._changes)), len(last)]
            gap, first = max(zip(map(operator.sub, edges[1:], edges), edges, strict=False))
            self._steady = slice(first + 1, first + gap)
            if gap > _LEAST_AHEAD:
                self._ahead = gpu.native.encode_ahead(dispatches[self._steady])
        else:
            self._changes.clear()
