"""The steps under rewriting, and who reads and writes each storage."""

from collections import defaultdict
from collections.abc import Iterable

from ...planner.layout import DTYPES
from ...planner.ports import PortOffer
from ..graph import Graph
from ..step import Step
from ..view import View


class Flow:
    def __init__(self, graph: Graph, kept: set[int], doubted: frozenset[str]) -> None:
        self.target, self.sizes, self.kept, self._doubted = graph.target, graph.sizes, kept, doubted
        self.add_storage = graph.add_storage
        self.steps: dict[int, Step] = {}  # The keys are places in the order, which steps keep.
        self.readers: defaultdict[int, set[int]] = defaultdict(set)
        self.writers: defaultdict[int, set[int]] = defaultdict(set)
        for place, step in enumerate(graph.steps):
            self.put(place, step)

    def fits(self, step: Step) -> bool:
        return step.fits(self.target.profile) and (step.op not in self._doubted or self.target.takes(step))

    def offer(self, kernel: Step, tensor: str) -> PortOffer:
        """Tells what the variant that takes the kernel now does with this port."""
        ports = self.target.plan(kernel).plan.ports if self.target.takes(kernel) else {}
        return ports.get(tensor, PortOffer(0, 0, takes_pairs=False))

    def put(self, place: int, step: Step) -> None:
        self._unlink(place)
        self.steps[place] = step
        for slot in step.reads:
            self.readers[slot].add(place)
        for slot in step.writes:
            self.writers[slot].add(place)

    def remove(self, place: int) -> None:
        self._unlink(place)
        del self.steps[place]

    def _unlink(self, place: int) -> None:
        if step := self.steps.get(place):
            for slot in step.reads | step.writes:
                self.readers[slot].discard(place)
                self.writers[slot].discard(place)

    def is_whole_temporary(self, view: View) -> bool:
        """Whether it has each byte, once, of a storage that nobody sees afterwards."""
        nbytes = view.numel * DTYPES[view.dtype].itemsize
        return view.slot not in self.kept and view.is_block and nbytes == self.sizes.get(view.slot)

    def users(self, slot: int) -> set[int]:
        return self.readers[slot] | self.writers[slot]

    def are_written(self, slots: Iterable[int], after: int, before: int) -> bool:
        return any(after < place < before for slot in slots for place in self.writers[slot])

    def sole_consumers(self, place: int) -> list[int]:
        """The steps that read this one's result, if it could as well be computed where each of them is."""
        step = self.steps[place]
        if len(step.written_views) != 1:
            return []
        (slot,) = step.writes
        readers = sorted(self.readers[slot])
        if slot in self.kept or self.writers[slot] != {place} or not readers or readers[0] <= place:
            return []
        return [] if self.are_written(step.reads, place, readers[-1]) else readers
