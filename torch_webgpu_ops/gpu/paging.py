"""Weights that lie on the host, and on the GPU too while there is room.

A weight moves in when it is used, if it fits, and those of other models then move out. A model reads its
weights in a cycle, so evicting the oldest would miss every time. Its first ones stay instead, and the rest
are streamed.
"""

import itertools
import math
import warnings
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from .native import Handle
from .pool import Buffer, Pool, size_class
from .staging import Staging

_SLACK = 16  # One part in so many of the budget may be left to idle buffers, or be freed before it is needed.
_CHURN = 4  # Once one part in so many of the budget was freed and made again, idle buffers get more slack.
_PATIENCE = 200  # Once it has streamed so many times the headroom, it tries whether less will do.


@dataclass(eq=False)
class WorkingSet:
    """The weights that are used together: those of one model, or of one part of a pipeline."""

    name: str
    nbytes: int
    limit: float = math.inf  # The most of them that may stay on the GPU.
    last_used: int = 0
    is_announced: bool = False

    def announce(self, resident: float) -> None:
        if not self.is_announced:
            self.is_announced = True
            streamed, whole = (f"{size / 2**20:,.1f}" for size in (self.nbytes - resident, self.nbytes))
            warnings.warn(
                f"{self.name}: at least {streamed} of its {whole} MiB of weights do not fit the GPU, "
                "and are streamed from the host at every pass",
                stacklevel=2,
            )


@dataclass(eq=False, slots=True)
class Page:
    """It stands where a weight's handle would, so nothing that keeps handles sees the weight move."""

    owner: WorkingSet
    nbytes: int
    host: torch.Tensor | None  # Its bytes, unless they have been changed on the GPU.
    resident: Buffer | None = None
    arrival: int = 0

    def bytes_on_host(self) -> torch.Tensor:
        assert self.host is not None
        return self.host


class Pager:
    """Callers hold the GPU's lock."""

    def __init__(self, pool: Pool, staging: Staging) -> None:
        self._pool, self._staging, self._clock = pool, staging, itertools.count(1)
        pool.make_room = self._make_room
        self.pages: set[Page] = set()
        self._active: set[WorkingSet] = set()
        self._pinned: Collection[Page] = ()
        self._headroom = 0.0  # What other tensors have needed, while the same working sets were active.
        self._streamed = 0  # The bytes since memory was last short.
        self._missed = 0  # The bytes that were freed and made again since the headroom last grew for that.
        self._tally = Counter[WorkingSet]()  # The resident bytes. It is emptied whenever they change.
        self._is_loading = False

    def add(self, host: torch.Tensor, owner: WorkingSet) -> Buffer:
        """Returns a buffer that holds these bytes, which must not change, and takes no memory yet."""
        buffer, page = Buffer(), Page(owner, host.nbytes, host)
        buffer.handle, buffer.size = page, page.nbytes
        self.pages.add(page)
        weakref.finalize(buffer, self._forget, page).atexit = False
        return buffer

    def _forget(self, page: Page) -> None:
        page.host = page.resident = None
        self.pages.discard(page)
        self._tally = Counter()

    def _resident(self) -> list[Page]:
        return [page for page in self.pages.copy() if page.resident]

    def _resident_bytes(self) -> Counter[WorkingSet]:
        """Each op on a streamed weight asks for them, and counting a large model's pages is slow."""
        if not (tally := self._tally):
            counted = Counter[WorkingSet]()  # An interruption must not leave half a count behind.
            for page in self._resident():
                counted[page.owner] += _size([page])
            tally.update(counted)
        return tally

    def admit(self, pages: Sequence[Page], written: Collection[Page]) -> None:
        """Moves in those that fit. The written ones must, and they stay until the next call."""
        active, now, self._pinned = {page.owner for page in pages}, next(self._clock), written
        if active != self._active or self._streamed > _PATIENCE * self._headroom:
            self._headroom = self._streamed = self._missed = 0
        self._active = active
        for owner in active:
            owner.last_used = now
        for page in written:
            if not page.resident:
                self._load(page)
            page.host = None
        if absent := [page for page in pages if not page.resident]:
            self._load_what_fits(absent)

    def _load_what_fits(self, pages: list[Page]) -> None:
        self._pool.collect()
        resident = self._resident_bytes()
        others = self._pool.lent_bytes - resident.total()
        held = {owner: resident[owner] for owner in self._active}
        for page in pages:
            room = self._pool.capacity - max(others, self._headroom) - sum(held.values())
            fits = self._pool.footprint(size_class(page.nbytes)) <= room
            if fits and held[page.owner] + page.nbytes <= page.owner.limit:
                held[page.owner] += self._load(page).size

    def _load(self, page: Page) -> Buffer:
        self._is_loading = True
        try:
            buffer = self._pool.acquire(page.nbytes, is_lasting=True)
        finally:
            self._is_loading = False
        self._staging.upload(page.bytes_on_host(), buffer.handle)
        page.resident, page.arrival, self._tally = buffer, next(self._clock), Counter()
        return buffer

    def note_streamed(self, pages: Collection[Page]) -> None:
        self._streamed += sum(page.nbytes for page in pages)
        for owner in {page.owner for page in pages if not page.owner.is_announced}:
            owner.announce(min(owner.nbytes - _size(pages), self._pool.budget - self._headroom))

    def _make_room(self, wanted: int, missed: int) -> None:
        resident, budget = self._resident(), self._pool.capacity
        held = _size(resident)
        others = self._pool.lent_bytes - held + wanted * (not self._is_loading)
        self._headroom, self._streamed = max(self._headroom, others + min(others / 2, budget / _SLACK)), 0
        self._missed += missed
        if self._missed > budget / _CHURN and self._headroom < budget / 2:
            self._headroom, self._missed = self._headroom + budget / _SLACK, 0
        room = budget - (others + wanted if self._is_loading else self._headroom)
        for page in sorted(resident, key=lambda page: (page.owner.last_used, -page.arrival)):
            if held <= room - (0 if page.owner in self._active else budget / _SLACK):
                break
            if page not in self._pinned:
                held -= _size([page])
                self._evict(page)

    def _evict(self, page: Page) -> None:
        if page.host is None and page.resident:
            host = torch.empty(page.nbytes, dtype=torch.uint8, device="cpu")
            self._staging.download([(page.resident.handle, 0, host)])
            page.host = host
        page.resident, self._tally = None, Counter()

    def for_writing(self, page: Page) -> Handle:
        self.admit([page], [page])
        assert page.resident
        return page.resident.handle


def _size(pages: Collection[Page]) -> int:
    return sum(page.resident.size if page.resident else page.nbytes for page in pages)
