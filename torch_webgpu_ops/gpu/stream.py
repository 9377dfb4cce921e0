"""Work waits here, in order, and goes to the GPU in batches."""

from collections.abc import Iterable

from .native import Command, Native
from .uniforms import Uniforms

# After a wait the GPU is idle, so the first batch is short. Later ones grow, to pay for their submits.
_FIRST_BATCH, _LONGEST_BATCH = 16, 256
_WORTH_A_SUBMIT = 32 << 20  # Bytes bound. The GPU is through with less in about the time that a submit takes.


class Stream:
    def __init__(self, native: Native, uniforms: Uniforms) -> None:
        self._native, self._uniforms = native, uniforms
        self._commands: list[Command] = []
        self._batch, self._bytes = _FIRST_BATCH, 0
        self.submits = 0

    def enqueue(self, commands: Iterable[Command], nbytes: int = 0) -> None:
        """`nbytes` is how much memory they bind, which stands for how long they take."""
        count = len(self._commands)
        if count >= self._batch and (self._bytes >= _WORTH_A_SUBMIT or count >= _LONGEST_BATCH):
            self.submit()
            self._batch = min(2 * self._batch, _LONGEST_BATCH)
        self._commands += commands
        self._bytes += nbytes

    def submit(self, *commands: Command) -> None:
        """Send what is queued and then these, in one submit."""
        self._commands += commands
        self._uniforms.flush()
        self._native.submit(self._commands)
        self._bytes = 0
        self.submits += 1

    def flush(self) -> None:
        if self._commands:
            self.submit()

    def note_idle(self) -> None:
        self._batch = _FIRST_BATCH
