"""Calls of one program in a row, each on what the last would have assigned.

No tensor is made and nothing is assigned in between, so a call costs the host little, and any of them can
still be made the last.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from ...gpu.native import Handle
from ...gpu.pool import Buffer
from ...planner.layout import dense_strides
from ...runtime.program import Call, Placed
from .snapshot import Snapshot


class Started(NamedTuple):
    """A call that is queued. Its results are no tensors yet, and it has assigned nothing."""

    snapshot: Snapshot
    call: Call
    made: list[Buffer]

    def returned(self, index: int) -> Placed:
        """Describes a tensor that the function returns. `index` counts from the end, and is negative."""
        return self.call.results[index]  # type: ignore[no-any-return]


Start = Callable[[Snapshot, Call, list[Handle]], Started]


class Chain:
    """It begins at the snapshot's state. `last` is an earlier call, which shows what the program assigns."""

    def __init__(self, snapshot: Snapshot, last: Call, start: Start) -> None:
        self._snapshot, self._program, self._start = snapshot, last.program, start
        self._numbers, self._handles = snapshot.numbers.copy(), snapshot.tensors.handles.copy()
        self._held: dict[int, Buffer] = {}  # The results that are arguments now, by their slots.
        state, assignments = snapshot.state, last.results[0].assignments
        self._cells = {(id(state.owners[cell]), state.keys[cell]): cell for cell in snapshot.arguments}
        self._assigned = [None if it.tree else self._cell(it.owner(state), it.key) for it in assignments]
        # A result that lies in an input could not be made into a tensor once that input is another.
        self._is_broken = any(type(result) is Placed and result.storage < 0 for result in last.results)

    def _cell(self, owner: object, key: Hashable) -> int | None:
        return self._cells.get((id(owner), key))

    def follow(self, started: Started) -> None:
        """Takes what a call of its own program has to assign."""
        for cell, result in zip(self._assigned, started.call.results[1:], strict=False):
            self._set(cell, result, started.made)

    def feed(self, owner: object, name: str, source: Started, index: int) -> None:
        """Takes a tensor that any call returns for an attribute of the state."""
        self._set(self._cell(vars(owner), name), source.returned(index), source.made)

    def _set(self, cell: int | None, result: object, made: list[Buffer]) -> None:
        if cell is None:
            self._is_broken = True
            return
        snapshot = self._snapshot
        old, start = snapshot.state.values[cell], snapshot.arguments[cell]
        if type(result) is type(old) is int:
            self._numbers[start] = result
        elif type(result) is Placed and result.storage >= 0 and self._takes(old, result, made):
            offset, shape, strides, *_ = *result.where, dense_strides(result.where[1])
            self._numbers[start : start + 2 * len(shape) + 1] = *shape, *strides, offset
        else:
            self._is_broken = True

    def _takes(self, old: object, result: Placed, made: list[Buffer]) -> bool:
        """Puts the result into the slot of `old`, if they are alike and neither shares its buffer."""
        slot, buffer = self._snapshot.sole_slot(old, result.dtype, len(result.where[1])), made[result.storage]
        if slot is None or buffer in self._held.values():
            return False
        self._held[slot], self._handles[slot] = buffer, buffer.handle
        return True

    def run(self) -> Started | None:
        """Starts the next call, or returns None if the program does not take the state as it would be."""
        if self._is_broken or not (call := self._program.call(self._numbers)):
            return None
        self.follow(started := self._start(self._snapshot, call, self._handles))
        return started
