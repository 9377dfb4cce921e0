"""Gives a call real buffers for its paged weights. Those on the host pass through a few shared ones.

The host fills staging buffers while the GPU is still at earlier launches, and the one queue keeps the order.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..gpu.context import Gpu
from ..gpu.native import Handle
from ..gpu.paging import Page
from ..gpu.pool import Buffer
from ..ir.view import View
from .program import Call, Stage
from .transfers import Transfer

Host = Sequence[torch.Tensor | None]


class Streamed(NamedTuple):
    call: Call
    host: Host
    borrowed: list[Buffer]  # They must be held until the call is queued.


def with_weights(gpu: Gpu, call: Call, table: list[Handle], host: Host) -> Streamed:
    """Replaces the pages in the table by handles. The call that comes back has stages for the uploads."""
    pages = {
        slot: page for slot, page in enumerate(table) if type(page) is Page and slot in call.program.users
    }
    if not pages:
        return Streamed(call, host, [])
    gpu.pager.admit(
        list(pages.values()), {pages[slot] for slot in call.program.written_inputs if slot in pages}
    )
    for slot, page in pages.items():
        if not page.resident:
            return _streamed(gpu, call, table, host, pages)
        table[slot] = page.resident.handle
    return Streamed(call, host, [])


def _streamed(gpu: Gpu, call: Call, table: list[Handle], host: Host, pages: Mapping[int, Page]) -> Streamed:
    absent, lanes, borrowed = dict[int, Page](), dict[int, int](), list[Buffer]()
    while len(absent) < sum(not page.resident for page in pages.values()):  # Borrowing may evict more.
        absent = {slot: page for slot, page in pages.items() if not page.resident}
        lanes, borrowed = _lanes(call, absent), []
        for lane in sorted(set(lanes.values())):
            borrowed.append(
                gpu.pool.acquire(max(absent[slot].nbytes for slot in lanes if lanes[slot] == lane))
            )
    for slot, page in pages.items():
        table[slot] = (page.resident or borrowed[lanes[slot]]).handle
    gpu.pager.note_streamed(absent.values())
    uploads = {slot: _upload(page, len(host) + at, slot) for at, (slot, page) in enumerate(absent.items())}
    streamed = call._replace(is_cached=False, stages=tuple(_stages(call, uploads, lanes)))
    return Streamed(streamed, [*host, *(page.host for page in absent.values())], borrowed)


def _lanes(call: Call, pages: Mapping[int, Page]) -> dict[int, int]:
    """Gives each slot the first buffer that no other slot of any of its launches has."""
    lanes, taken = {}, defaultdict[int, set[int]](set)
    for slot in sorted(pages, key=lambda slot: -pages[slot].nbytes):
        users = call.program.users[slot]
        lanes[slot] = next(lane for lane in itertools.count() if all(lane not in taken[at] for at in users))
        for at in users:
            taken[at].add(lanes[slot])
    return lanes


def _upload(page: Page, place_on_host: int, slot: int) -> Transfer:
    whole = View(place_on_host, "uint8", (page.nbytes,), (1,))
    return Transfer(True, whole, whole._replace(slot=slot))


def _stages(call: Call, uploads: Mapping[int, Transfer], lanes: Mapping[int, int]) -> Iterator[Stage]:
    """Cuts the stages wherever a launch needs a weight that its buffer does not hold."""
    holding: dict[int, int] = {}
    for stage in call.stages:
        start = stage.start
        for index in range(stage.start, stage.end):
            slots = {window.tensor for window in call.launches[index].windows}
            if missing := [slot for slot in slots & uploads.keys() if holding.get(lanes[slot]) != slot]:
                if start < index:
                    yield _part_of(stage, start, index)
                yield Stage(tuple(uploads[slot] for slot in missing), index, index, 0, 0)
                holding |= {lanes[slot]: slot for slot in missing}
                start = index
        yield stage if start == stage.start else _part_of(stage, start, stage.end)


def _part_of(stage: Stage, start: int, end: int) -> Stage:
    share = (end - start) / (stage.end - stage.start)
    return Stage((), start, end, int(stage.nbytes * share), stage.cost * share)
