"""Work waits here, in order, and goes to the GPU in batches."""

import math
from collections.abc import Iterable, Sequence

from .native import Command, Native
from .uniforms import Uniforms

# After a wait the GPU is idle, so the first batch is short. Later ones grow, to pay for their submits.
_FIRST_BATCH, _LONGEST_BATCH = 16, 256
_WORTH_A_SUBMIT = 32 << 20  # The GPU is through with fewer bytes in about the time that a submit takes.


class CommandStream:
    def __init__(self, native: Native, uniforms: Uniforms) -> None:
        self._native, self._uniforms = native, uniforms
        self._commands: list[Command] = []
        self._batch, self._bytes = _FIRST_BATCH, 0
        self.submits = 0
        self.budget, self._cost = math.inf, 0.0  # The operations that a submit may hold, and those queued.

    def enqueue(self, commands: Sequence[Command], nbytes: int = 0, cost: float = 0) -> None:
        """`nbytes` is how much memory they bind, and `cost` how many operations they take."""
        count = len(self._commands)
        if count >= self._batch and (self._bytes >= _WORTH_A_SUBMIT or count >= _LONGEST_BATCH):
            self.submit()
            self._batch = min(2 * self._batch, _LONGEST_BATCH)
        elif count and self._cost + cost > self.budget:
            self.submit()
        if (
            nbytes > _WORTH_A_SUBMIT
            and 3 * self._batch < len(commands) <= nbytes * self._batch / _WORTH_A_SUBMIT
        ):
            head, self._batch = self._batch, min(4 * self._batch, _LONGEST_BATCH)
            self.submit(*commands[:head])  # The GPU gets going while the rest of a long program is encoded.
            return self.enqueue(commands[head:], nbytes - nbytes * head // len(commands), cost)
        self._commands += commands
        self._bytes += nbytes
        self._cost += cost

    def hold(self, commands: Iterable[Command]) -> None:
        """Queues them for a submit that the caller is about to make."""
        self._commands += commands

    def submit(self, *commands: Command) -> None:
        """Send what is queued and then these, in one submit."""
        self._commands += commands
        self._uniforms.flush()
        self._native.submit(self._commands)
        self._bytes, self._cost = 0, 0.0
        self.submits += 1

    def flush(self) -> None:
        if self._commands:
            self.submit()

    def note_idle(self) -> None:
        self._batch = _FIRST_BATCH
