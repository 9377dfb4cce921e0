"""A word in which kernels report bad data. It comes back with the next read, so that nobody waits for it."""

import functools
from collections.abc import Callable

import torch

from ..errors import FAULTS
from .native import COPY_DST, COPY_SRC, STORAGE, Handle, Native
from .pool import size_class
from .staging import Reads, Staging


class Faults:
    def __init__(self, native: Native, staging: Staging) -> None:
        self._native, self._staging = native, staging
        self.handle = native.create_buffer(size_class(4), STORAGE | COPY_SRC | COPY_DST)
        self._queued = self._checked = 0  # Calls that may report one, and how many of them a read has seen.

    def watch(self) -> Handle:
        """The word, for a call that is about to be queued."""
        self._queued += 1
        return self.handle

    def download(self, reads: Reads) -> None:
        self.start_download(reads)()

    def start_download(self, reads: Reads) -> Callable[[], None]:
        """As `Staging.start_download`, but the finish raises what earlier kernels reported."""
        if self._queued == self._checked:
            return self._staging.start_download(reads)
        word = torch.empty((), dtype=torch.int32, device="cpu")
        land = self._staging.start_download([*reads, (self.handle, 0, word)])
        return functools.partial(self._finish, land, word, self._queued)

    def _finish(self, land: Callable[[], None], word: torch.Tensor, queued: int) -> None:
        land()
        self._checked = queued
        if code := int(word):
            self._native.write(self.handle, bytes(4))
            kind, cause = FAULTS[code]
            raise kind(
                f"{cause} in an op queued since the last read; wg.synchronize() after each op finds it"
            )
