"""Storage buffers, kept for reuse up to a bound."""

import functools
import itertools
import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from heapq import heappop, heappush

from .budget import VARIABLE
from .native import COPY_DST, COPY_SRC, STORAGE, Handle, Native, OutOfMemoryError
from .staging import Staging

_SMALLEST = 512
_Block = tuple[int, Handle, int]  # Its place in the order of creation, its handle and its size.


class Buffer:
    """A pooled buffer on loan. It goes back when the last reference dies.

    Work still queued on it is safe: there is one queue, so the next borrower's work waits its turn.
    """

    __slots__ = ("__weakref__", "handle", "size")
    handle: Handle
    size: int


class _Loan(weakref.ref[Buffer]):
    """Its callback runs no Python, so it needs no lock and cannot swallow a Ctrl-C."""

    __slots__ = ("block",)
    block: _Block


@functools.lru_cache(maxsize=4096)
def size_class(nbytes: int) -> int:
    """Rounds up to one of eight sizes between two powers of two, and so wastes at most an eighth."""
    step = max(1 << nbytes.bit_length() >> 4, _SMALLEST)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """It lends its oldest idle buffer, so a loop gets the same ones, and their bind groups, each time."""

    def __init__(
        self,
        native: Native,
        staging: Staging,
        largest: int,
        budget: float,
        idle_limit: int,
        let_go: Callable[[], None],
    ) -> None:
        """`let_go` must drop whatever else holds on to idle buffers. They count towards the budget too."""
        self.budget = budget
        # It gives back buffers that are on loan. It is told the bytes wanted, and those freed in vain.
        self.make_room: Callable[[int, int], None] = lambda wanted, missed: None
        self._native, self._largest, self._idle_limit, self._let_go = native, largest, idle_limit, let_go
        self._staging, self.footprint = staging, native.footprint
        self.padding = 0  # The bytes by which the back end has rounded all buffers up.
        self._idle: defaultdict[int, list[_Block]] = defaultdict(list)
        self._loans: dict[int, _Loan] = {}
        self._returns: deque[_Loan] = deque()
        self._serials = itertools.count()
        self.exchanges = 0  # Whoever keeps the handle of a buffer must look again when this changes.
        self._trimmed = Counter[int]()  # How many buffers of each size the last trim freed.
        self._missed_bytes = 0  # The freed bytes that were wanted again.
        self.reserved_bytes = self.lent_bytes = self.peak_bytes = self.peak_reserved_bytes = 0

    @property
    def taken_bytes(self) -> int:
        """The bytes that count towards the budget: those of all buffers, and their padding."""
        return self.reserved_bytes + self.padding

    @property
    def capacity(self) -> float:
        """The part of the budget that the padding leaves to the buffers themselves."""
        return self.budget - self.padding

    def acquire(self, nbytes: int, is_lasting: bool = False) -> Buffer:
        """A lasting buffer, such as a weight's, is not rounded up, since no other size will want it."""
        if self._returns:
            self.collect()
        size = max(-(-nbytes // _SMALLEST), 1) * _SMALLEST if is_lasting else size_class(nbytes)
        if size > self._largest:
            size = self._largest // 16 * 16
            if nbytes > size:
                raise OutOfMemoryError(
                    f"{nbytes:,} bytes are past this GPU's largest buffer, maxBufferSize = {self._largest:,}"
                )
        idle = self._idle.get(size)
        block = heappop(idle) if idle else self._create(size)
        self.lent_bytes += block[2]
        if self.lent_bytes > self.peak_bytes:
            self.peak_bytes = self.lent_bytes
        buffer = Buffer()
        serial, buffer.handle, buffer.size = block
        loan = self._loans[serial] = _Loan(buffer, self._returns.append)
        loan.block = block
        return buffer

    def exchange(self, first: Buffer, second: Buffer) -> None:
        """Gives each buffer the other's memory."""
        pair = first, second
        loans = [ref for buffer in pair for ref in weakref.getweakrefs(buffer) if type(ref) is _Loan]
        blocks = loans[1].block, loans[0].block
        for buffer, loan, block in zip(pair, loans, blocks, strict=True):
            serial, buffer.handle, buffer.size = loan.block = block
            self._loans[serial] = loan
        self.exchanges += 1

    def _create(self, size: int) -> _Block:
        self._trim(size)
        footprint = self.footprint(size)
        if self.taken_bytes + footprint > self.budget:
            # Freeing waits for the GPU and drops all bind groups, so a larger idle buffer is better.
            if fitting := [other for other, idle in self._idle.items() if idle and size < other <= 2 * size]:
                return heappop(self._idle[min(fitting)])
            self._keep_to_budget(footprint)
        try:
            handle = self._native.create_buffer(size, STORAGE | COPY_SRC | COPY_DST)
        except OutOfMemoryError:
            self.empty()
            handle = self._native.create_buffer(size, STORAGE | COPY_SRC | COPY_DST)
        self.reserved_bytes += size
        self.padding += footprint - size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.taken_bytes)
        return next(self._serials), handle, size

    def _keep_to_budget(self, wanted: int) -> None:
        freed, missed = self._idle_counts(), self._missed_bytes
        self.empty()
        self.make_room(wanted, missed)
        if self._returns:
            self.empty()
        self._trimmed = freed
        if self.taken_bytes + wanted > self.budget:
            raise OutOfMemoryError(
                f"the GPU has no room for {wanted:,} bytes: {self.taken_bytes:,} of its budget of "
                f"{self.budget:,} are in use. {VARIABLE} sets that, and wg.optimize streams weights"
            )

    def _trim(self, wanted: int) -> None:
        """Frees the idle buffers if there are too many. The peak is kept, since it will soon be wanted again.

        A training step's phases need other sizes, and making them at each step is slow. So once a loop has
        missed what was freed, the pool keeps up to half more than the peak, or up to half of a known budget.
        """
        if self._trimmed[wanted]:
            self._trimmed[wanted] -= 1
            self._missed_bytes += wanted
        spare = int(self.budget) // 2 - self.peak_bytes if self.budget < math.inf else 0
        missed = min(self._missed_bytes, max(self.peak_bytes // 2, spare))
        if self.reserved_bytes > max(self.lent_bytes + self._idle_limit, self.peak_bytes + missed):
            trimmed = self._idle_counts()
            self.empty()
            self._trimmed, self._missed_bytes = trimmed, missed

    def _idle_counts(self) -> Counter[int]:
        return Counter({size: len(blocks) for size, blocks in self._idle.items()})

    def collect(self) -> None:
        """Take back the buffers whose borrowers have died."""
        returns = self._returns
        while returns:
            block = returns.popleft().block
            del self._loans[block[0]]
            heappush(self._idle[block[2]], block)
            self.lent_bytes -= block[2]

    def empty(self) -> None:
        """Frees the idle buffers, and returns once the driver has their memory back."""
        self._let_go()
        self._staging.wait_idle()  # Queued work may still use them.
        self.collect()
        self.padding -= sum((self.footprint(size) - size) * len(idle) for size, idle in self._idle.items())
        self._idle.clear()
        self._trimmed, self._missed_bytes = Counter(), 0
        self.reserved_bytes = self.lent_bytes
        self._native.release_dropped()
        # Dawn frees them in the first submit that finds the next one done.
        self._staging.wait_idle()
        self._staging.wait_idle()
