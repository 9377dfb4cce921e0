"""Runs a call: of an op on CPU tensors, of an eager op, or of a compiled graph."""

import itertools
import operator
from collections import deque
from collections.abc import Sequence

import torch

from ..gpu.context import Gpu
from ..gpu.native import Dispatch, Encoded, Handle
from ..gpu.pool import Buffer, size_class
from .program import Call
from .transfers import transfer

_LEAST_AHEAD = 16  # For fewer dispatches, a command buffer of their own costs more than it saves.
_MEMORY = 8  # For how many calls a dispatch that has changed is expected to change again.


def run(
    gpu: Gpu, call: Call, table: list[Handle], host: Sequence[torch.Tensor | None] = (), owner: object = None
) -> list[Buffer]:
    """Returns the buffers that it took, those of the results first. The caller holds the GPU's lock.

    `table` has the inputs' buffers, and `host` those that are CPU tensors. Work with an `owner` is expected
    again: it keeps its scratch buffers, and goes to the GPU at once.
    """
    acquire, kernels, program = gpu.pool.acquire, gpu.kernels, call.program
    buffers, replay = [*map(acquire, call.made)], None
    if owner is not None:
        # It is taken out meanwhile, so that an interruption keeps no half-updated state.
        replay = kernels.retained.pop(owner, None) or _Replay()
        buffers += replay.scratch_for(gpu, call.scratch)
    elif call.scratch:
        buffers += map(acquire, call.scratch)
    for buffer in buffers:
        table.append(buffer.handle)
    if program.may_fault:
        table.append(gpu.faults.handle)
        gpu.faults.are_possible = True
    dispatches: list[Dispatch] = []
    for pick, stage in call.stages:
        if pick is None:
            gpu.stream.enqueue(dispatches)
            dispatches = []
            transfer(gpu, stage, table, host)
        elif bound := kernels.bound.get(key := (call, pick, pick(table))):
            dispatches += bound
        else:
            bound = list(map(kernels.bind, stage, itertools.repeat(table)))
            dispatches += kernels.bound.put(key, bound) if call.has_run else bound
    call.has_run = True
    if replay:
        replay.submit(gpu, dispatches)
        kernels.retained[owner] = replay
    else:
        gpu.stream.enqueue(dispatches, call.nbytes)
    return buffers


class _Replay:
    """Encoding takes the host longer than the work takes a GPU, so the next call's is done meanwhile."""

    def __init__(self) -> None:
        self.scratch: list[Buffer] = []
        self._last: list[Dispatch] = []
        self._changes: deque[list[int]] = deque(
            maxlen=_MEMORY
        )  # Which dispatches differed from the call before.
        self._steady = slice(0)  # The longest run of the others.
        self._ahead: Encoded | None = None  # That run, for the next call.

    def scratch_for(self, gpu: Gpu, sizes: Sequence[int]) -> list[Buffer]:
        if list(map(size_class, sizes)) != [buffer.size for buffer in self.scratch]:
            self.scratch.clear()
            self.scratch += map(gpu.pool.acquire, sizes)
        return self.scratch

    def submit(self, gpu: Gpu, dispatches: list[Dispatch]) -> None:
        steady, last, self._last = self._steady, self._last, dispatches
        if self._ahead and dispatches[steady] == last[steady]:
            gpu.stream.submit(*dispatches[: steady.start], self._ahead, *dispatches[steady.stop :])
        elif dispatches:
            gpu.stream.submit(*dispatches)
        self._ahead = None
        if len(dispatches) == len(last):
            self._changes.append(
                list(itertools.compress(itertools.count(), map(operator.ne, dispatches, last)))
            )
            edges = [
                -1,
                *sorted({i for changed in self._changes for i in changed if i < len(last)}),
                len(last),
            ]
            first, end = max(itertools.pairwise(edges), key=lambda pair: pair[1] - pair[0])
            self._steady = slice(first + 1, end)
            if end - first > _LEAST_AHEAD:
                self._ahead = gpu.native.encode(dispatches[self._steady])
