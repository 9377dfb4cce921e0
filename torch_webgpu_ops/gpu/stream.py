"""Work waits here, in order, and goes to the GPU in batches."""

from collections.abc import Iterable

from .native import Copy, Dispatch, Native

_BATCH = 64  # Long enough to pay for a submit, short enough to keep the GPU fed.


class Stream:
    def __init__(self, native: Native) -> None:
        self._native = native
        self._commands: list[Dispatch | Copy] = []
        self.submits = 0

    def enqueue(self, commands: Iterable[Dispatch | Copy]) -> None:
        if len(self._commands) >= _BATCH:
            self.flush()
        self._commands.extend(commands)

    def submit(self, *commands: Dispatch | Copy) -> None:
        """Send what is queued and then these, in one submit."""
        self._commands.extend(commands)
        self._native.submit(self._commands)
        self.submits += 1

    def flush(self) -> None:
        if self._commands:
            self.submit()
