"""Words in which kernels report bad data. They come back with the next read, so that no gather waits.

Each thread has its own, and hears of its own faults.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable

import torch

from ..errors import FAULTS
from ..torch_private import is_in_derivative
from .native import COPY_DST, COPY_SRC, STORAGE, Handle, Native
from .pool import size_class
from .staging import Reads, Staging


class _Owner:
    """It lives as long as its thread."""

    word: "_Word"


class _Word:
    def __init__(self, native: Native, owner: _Owner) -> None:
        self.handle = native.create_buffer(size_class(4), STORAGE | COPY_SRC | COPY_DST)
        self.owner, self.thread = weakref.ref(owner), threading.current_thread().name
        self.queued = self.checked = 0  # Calls that may report one, and how many of them a read has seen.
        self.doubted = 0  # How many had been queued with the last one whose data no earlier call has checked.
        self.code = 0  # What another thread's read has found.


class Faults:
    def __init__(self, native: Native, staging: Staging) -> None:
        self._native, self._staging = native, staging
        self._local, self._words = threading.local(), list[_Word]()

    def watch(self) -> Handle:
        """Returns this thread's word, and counts a call that is about to be queued with it."""
        try:
            word = self._local.owner.word
        except AttributeError:
            owner = _Owner()
            word = owner.word = _Word(self._native, owner)
            self._words.append(word)
            self._local.owner = owner
        word.queued += 1
        if not is_in_derivative():  # That uses the indices of its forward pass again.
            word.doubted = word.queued
        return word.handle

    def is_pending(self) -> bool:
        """Whether a call of this thread may have met a fault that it has not heard of."""
        return any((word.doubted > word.checked or word.code) and self._is_ours(word) for word in self._words)

    def download(self, reads: Reads) -> None:
        self.start_download(reads)()

    def start_download(self, reads: Reads) -> Callable[[], None]:
        """Starts a download as `Staging` does, but its finish raises what earlier kernels reported."""
        asked = [  # Under torch.func, `torch.empty` would give a wrapper with no memory.
            (word, word.queued, torch.frombuffer(bytearray(4), dtype=torch.int32))
            for word in self._words
            if word.queued != word.checked
        ]
        land = self._staging.start_download([*reads, *((word.handle, 0, code) for word, _, code in asked)])
        return functools.partial(self._finish, land, asked)

    def _finish(self, land: Callable[[], None], asked: list[tuple[_Word, int, torch.Tensor]]) -> None:
        land()
        for word, queued, code in asked:
            word.checked = queued
            if number := int(code):
                word.code = number
                self._native.write(word.handle, bytes(4))
                if not self._is_ours(word):  # This read may be of that thread's result.
                    warnings.warn(f"{FAULTS[number][1]} in an op of {word.thread}", stacklevel=2)
        for word in list(filter(self._is_ours, self._words)):
            if word.queued == word.checked and word.owner() is None:
                self._words.remove(word)
            if word.code:
                (kind, cause), word.code = FAULTS[word.code], 0
                raise kind(
                    f"{cause} in an op queued since the last read; wg.synchronize() after each op finds it"
                )

    def _is_ours(self, word: _Word) -> bool:
        """A thread that has ended leaves its faults to the next reader."""
        return word.owner() in (None, getattr(self._local, "owner", None))
