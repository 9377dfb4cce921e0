"""A bound program: it takes new numbers and buffers, binds again what they change, and submits."""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..gpu.context import Gpu
from ..gpu.kernels import Kernels
from ..gpu.native import Dispatch, Encoded, Handle
from ..gpu.pool import Buffer, size_class
from .program import Call
from .transfers import Transfer

BoundStage = tuple[tuple[Transfer, ...], list[Dispatch], int, float]  # A stage with its dispatches.
_LEAST_AHEAD = 16  # For fewer dispatches, a command buffer of their own costs more than it saves.
_MEMORY = 8  # For how many calls a dispatch that has changed is expected to change again.


class _Bound(NamedTuple):
    call: Call
    table: list[Handle]
    page: object  # The page of uniforms when its binding began.
    dispatches: list[Dispatch]


class _Stages(list[BoundStage]):
    weight: int  # The entries of a cache that it counts as.


def _where(flags: Iterable[bool]) -> Iterator[int]:
    return itertools.compress(itertools.count(), flags)


class BoundProgram:
    """It borrows scratch buffers for one call at a time, and queues its work behind that of others."""

    _last: _Bound | None = None

    def borrow(self, gpu: Gpu, sizes: Sequence[int]) -> list[Buffer]:
        return list(map(gpu.pool.acquire, sizes))

    def bind(self, gpu: Gpu, call: Call, table: list[Handle]) -> Iterable[BoundStage]:
        """Returns the call's stages on these buffers. They are cached if the call is."""
        kernels, last, page = gpu.kernels, self._last, gpu.kernels.uniforms.page
        dispatches = None
        if last is None:
            kernels.holders.add(self)
        if last is None or last.call.program is not call.program:
            kernels.compile_together(call.program.shaders)
        elif last.page is page:
            dispatches = _rebound(kernels, last, call, table)
        if dispatches is None or page is not kernels.uniforms.page:
            dispatches = [kernels.bind(launch, table) for launch in call.launches]
        self._last = tuple.__new__(_Bound, (call, table, page, dispatches))
        stages = _Stages()
        for transfers, start, end, nbytes, cost in call.stages:
            stages.append((transfers, dispatches[start:end], nbytes, cost))
        if call.is_cached:
            stages.weight = call.weight
            kernels.bound.put((call, *table), stages)
        return stages

    def submit(self, gpu: Gpu, dispatches: list[Dispatch], nbytes: int, cost: float) -> None:
        gpu.stream.enqueue(dispatches, nbytes, cost)

    def forget_buffers(self) -> None:
        self._last = None


def _rebound(kernels: Kernels, last: _Bound, call: Call, table: list[Handle]) -> list[Dispatch]:
    """Returns the last call's dispatches, with those made anew whose numbers or buffers have changed."""
    dispatches, stale = last.dispatches.copy(), set[int]()
    for buffer in _where(map(operator.is_not, table, last.table)):
        stale.update(call.program.users.get(buffer, ()))
    renumbered = _where(map(operator.is_not, call.launches, last.call.launches))
    if call.extents == last.call.extents:
        kernels.renumber(dispatches, call.launches, renumbered)
    else:
        stale.update(renumbered)
    for index in stale:
        dispatches[index] = kernels.bind(call.launches[index], table)
    return dispatches


class TimedProgram(BoundProgram):
    """It waits for each stage, and notes the seconds that the GPU took."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def submit(self, gpu: Gpu, dispatches: list[Dispatch], nbytes: int, cost: float) -> None:
        self.seconds.append(gpu.timer.seconds(dispatches))


class RepeatedProgram(BoundProgram):
    """A program that is expected to run again. It keeps its scratch buffers, and goes to the GPU at once.

    Encoding takes the host longer than the work takes a GPU, so the next call's is done meanwhile.
    """

    is_read_next = False  # Whether a read follows soon, whose submit can take the work along.

    def __init__(self) -> None:
        self.forget_buffers()

    def forget_buffers(self) -> None:
        super().forget_buffers()
        self.scratch: list[Buffer] = []
        self._sent: list[Dispatch] = []
        self._changes = deque[list[int]](maxlen=_MEMORY)  # Which dispatches differed from the call before.
        self._ahead: tuple[slice, Encoded | None] = slice(0), None  # The longest run of the others.

    def borrow(self, gpu: Gpu, sizes: Sequence[int]) -> list[Buffer]:
        if list(map(size_class, sizes)) != [buffer.size for buffer in self.scratch]:
            self.scratch = []  # The pool may lend them again.
            self.scratch = super().borrow(gpu, sizes)
        return self.scratch

    def submit(self, gpu: Gpu, dispatches: list[Dispatch], nbytes: int, cost: float) -> None:
        gpu.kernels.holders.add(self)
        if self.is_read_next:
            return gpu.stream.hold(dispatches)
        (steady, encoded), last = self._ahead, self._sent
        self._ahead, self._sent = (slice(0), None), dispatches
        if encoded and dispatches[steady] == last[steady]:
            gpu.stream.submit(*dispatches[: steady.start], encoded, *dispatches[steady.stop :])
        else:
            gpu.stream.submit(*dispatches)
        if len(dispatches) != len(last):
            return self._changes.clear()
        self._changes.append(list(_where(map(operator.ne, dispatches, last))))
        edges = [-1, *sorted(set[int]().union(*self._changes)), len(last)]
        gap, first = max(zip(map(operator.sub, edges[1:], edges), edges, strict=False))
        if gap > _LEAST_AHEAD:
            steady = slice(first + 1, first + gap)
            self._ahead = steady, gpu.native.encode_ahead(dispatches[steady])
