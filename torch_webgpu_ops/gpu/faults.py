"""A word in which kernels report bad data. It comes back with the next read, so that nobody waits for it."""

from collections.abc import Sequence

import torch

from ..errors import FAULTS
from .native import COPY_DST, COPY_SRC, STORAGE, Handle, Native
from .pool import size_class
from .staging import Staging


class Faults:
    def __init__(self, native: Native, staging: Staging) -> None:
        self._native, self._staging = native, staging
        self.handle = native.create_buffer(size_class(4), STORAGE | COPY_SRC | COPY_DST)
        self.are_possible = False  # Whether a kernel that may report one was queued since the last read.

    def download(self, reads: Sequence[tuple[Handle, int, torch.Tensor]]) -> None:
        """As `Staging.download`, but raises what earlier kernels reported."""
        if not self.are_possible:
            return self._staging.download(reads)
        word = torch.empty((), dtype=torch.int32, device="cpu")
        self._staging.download([*reads, (self.handle, 0, word)])
        self.are_possible = False
        if code := int(word):
            self._native.write(self.handle, bytes(4))
            kind, cause = FAULTS[code]
            raise kind(
                f"{cause} in an op queued since the last read; wg.synchronize() after each op finds it"
            )
