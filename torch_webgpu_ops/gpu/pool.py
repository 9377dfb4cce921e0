"""Storage buffers, kept for reuse up to a bound."""

from collections import defaultdict, deque
from collections.abc import Callable

from .native import COPY_DST, COPY_SRC, STORAGE, Handle, Native, OutOfMemoryError

_SMALLEST = 512


class Buffer:
    """A pooled buffer on loan. It goes back when the last reference dies.

    Work still queued on it is safe: the next borrower's work queues behind that.
    """

    __slots__ = ("_returns", "handle", "size")

    def __init__(self, handle: Handle, size: int, returns: deque[tuple[Handle, int]]) -> None:
        self.handle, self.size, self._returns = handle, size, returns

    def __del__(self) -> None:
        self._returns.append((self.handle, self.size))  # Needs no lock, so it is safe anywhere.


def size_class(nbytes: int) -> int:
    """Eight sizes between one power of two and the next, so at most an eighth is wasted."""
    step = max(1 << nbytes.bit_length() >> 4, _SMALLEST)
    return max(-(-nbytes // step), 1) * step


class Pool:
    def __init__(self, native: Native, largest: int, idle_limit: int, let_go: Callable[[], None]) -> None:
        """`let_go` must drop whatever else holds on to idle buffers."""
        self._native, self._largest, self._idle_limit, self._let_go = native, largest, idle_limit, let_go
        self._idle: defaultdict[int, list[Handle]] = defaultdict(list)
        self._returns: deque[tuple[Handle, int]] = deque()
        self.idle_bytes = self.lent_bytes = self.peak_bytes = 0

    def acquire(self, nbytes: int) -> Buffer:
        if self._returns:
            self.collect()
        size = size_class(nbytes)
        if size > self._largest:
            size = self._largest // 16 * 16
            if nbytes > size:
                raise OutOfMemoryError(f"{nbytes:,} bytes are past this GPU's largest buffer of {size:,}")
        if idle := self._idle.get(size):
            handle = idle.pop()
            self.idle_bytes -= size
        else:
            handle = self._create(size)
        self.lent_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.lent_bytes)
        return Buffer(handle, size, self._returns)

    def _create(self, size: int) -> Handle:
        try:
            return self._native.create_buffer(size, STORAGE | COPY_SRC | COPY_DST)
        except OutOfMemoryError:
            self.empty()
            return self._native.create_buffer(size, STORAGE | COPY_SRC | COPY_DST)

    def collect(self) -> None:
        """Take back the buffers whose borrowers have died."""
        while self._returns:
            handle, size = self._returns.popleft()
            self._idle[size].append(handle)
            self.lent_bytes -= size
            self.idle_bytes += size
        # A program that once held much at a time will soon want it again.
        if self.idle_bytes > max(self._idle_limit, self.peak_bytes - self.lent_bytes):
            self.empty()

    def empty(self) -> None:
        self._idle.clear()
        self.idle_bytes = 0
        self._let_go()
        while self._returns:
            self.lent_bytes -= self._returns.popleft()[1]
        self._native.release_dropped()
