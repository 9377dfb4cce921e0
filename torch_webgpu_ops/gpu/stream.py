"""Work waits here, in order, and goes to the GPU in batches."""

from collections.abc import Iterable

from .native import Command, Native

# After a wait the GPU is idle, so the first batch is short. Later ones grow, to pay for their submits.
_FIRST_BATCH, _LONGEST_BATCH = 16, 256


class Stream:
    def __init__(self, native: Native) -> None:
        self._native = native
        self._commands: list[Command] = []
        self._batch = _FIRST_BATCH
        self.submits = 0

    def enqueue(self, commands: Iterable[Command]) -> None:
        if len(self._commands) >= self._batch:
            self.submit()
            self._batch = min(2 * self._batch, _LONGEST_BATCH)
        self._commands += commands

    def submit(self, *commands: Command) -> None:
        """Send what is queued and then these, in one submit."""
        self._commands += commands
        self._native.submit(self._commands)
        self.submits += 1

    def flush(self) -> None:
        if self._commands:
            self.submit()

    def note_idle(self) -> None:
        self._batch = _FIRST_BATCH
