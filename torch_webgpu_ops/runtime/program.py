"""A program: a graph that has been fused and planned, for all numbers that pass its guards."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..gpu.kernels import extents
from ..ir.fusion import fuse
from ..ir.graph import Graph
from ..ir.step import Step
from ..ir.target import Planned
from ..ir.view import FAULT_SLOT, NO_SLOT, View, views_in
from ..planner.layout import DTYPES, dense_strides
from ..planner.plan import Launch, Window
from ..symbolic.numbers import Symbolic, SymbolicTrace, traced
from .linking import joined
from .scratch import Scratch
from .sharing import in_groups
from .tensors import torch_dtype
from .traces import TracedCall
from .transfers import Transfer

BYTE_COST = 16  # The operations that a GPU does while it moves a byte.
_sum = traced(sum)
# One step, or those that share a dispatch. A transfer has no plan.
_Group = Sequence[tuple[Step, Planned | None]]


class Placed(NamedTuple):
    """A tensor among the results."""

    storage: int  # An index into those that the call makes. If negative, it is the input `~storage`.
    dtype: torch.dtype
    where: tuple[Any, ...]  # Its offset, its shape and, unless they are the usual ones, its strides.


class Stage(NamedTuple):
    """Either transfers that go one way, or the launches from `start` up to `end`."""

    transfers: tuple[Transfer, ...]
    start: int
    end: int
    nbytes: int  # The bytes that the launches bind.
    cost: float


class Call(NamedTuple):
    """A program with its numbers. It is hashed by identity, since hashing its parts would take too long."""

    program: "Program"
    is_cached: bool  # Most new numbers never return, so nothing is kept for a call that the cache drops.
    launches: tuple[Launch, ...]
    stages: tuple[Stage, ...]
    cost: float
    made: tuple[int, ...]  # The bytes of each result's buffer.
    scratch: tuple[int, ...]
    extents: tuple[int, ...]  # The symbolic numbers that its bind groups depend on.
    results: list[Any]

    __hash__ = object.__hash__  # type: ignore[misc]

    @property
    def weight(self) -> int:
        """The entries of a cache that it counts as."""
        return -(-len(self.launches) // 16)


class Program:
    """It runs on a table of buffers: the inputs, the results, the scratch buffers, and the fault word."""

    def __init__(self, graph: Graph, results: Sequence[object], trace: SymbolicTrace) -> None:
        """Raises NoVariantError if a step has no kernel."""
        made = list(dict.fromkeys(view.slot for view in views_in(results) if view.slot >= graph.inputs))
        kept, scratch = [*range(graph.inputs), *made], Scratch()
        steps = _fused(graph, set(kept))
        plans = [None if step.is_transfer else graph.target.plan(step) for step in steps]
        places = in_groups(steps, plans, graph.target.profile.limits)
        groups = [[(steps[place], plans[place]) for place in group] for group in places]
        work = list(_placed_work(graph, groups, kept, scratch))
        self.kernels, self.kernel_of = list[TracedCall](), list[int]()  # For each launch, its kernel.
        for group in groups:
            step, planned = group[0]
            if planned:
                sources = tuple(dict.fromkeys(source for member, _ in group for source in member.sources))
                self.kernel_of += [len(self.kernels)] * len(planned.plan.launches)
                self.kernels.append(TracedCall(step.op, planned.plan.variant, sources=sources))
        self.written_inputs = sorted({slot for step in steps for slot in step.writes if slot < graph.inputs})
        launches, stages = tuple(item for item in work if isinstance(item, Launch)), tuple(_stages(work))
        self.users: dict[int, list[int]] = {}  # For each buffer of the table, the launches that bind it.
        for index, launch in enumerate(launches):
            for window in launch.windows:
                self.users.setdefault(window.tensor, []).append(index)
        self.shaders = list(dict.fromkeys(launch.shader for launch in launches))
        self.may_fault = -1 in self.users
        sizes = tuple(graph.sizes[slot] for slot in made)
        cost = sum(stage.cost for stage in stages)
        placed = [_placed(result, made) for result in results]
        symbolic = {n.name: n for launch in launches for n in extents(launch) if type(n) is Symbolic}
        values = launches, stages, cost, sizes, tuple(scratch.sizes), tuple(symbolic.values()), placed
        self._evaluate = trace.function(values)

    def call(self, numbers: Sequence[float], is_cached: bool = False) -> Call | None:
        """Returns the call for these numbers, or None if they fail a guard."""
        values = self._evaluate(numbers)
        return tuple.__new__(Call, (self, is_cached, *values)) if values else None


def _fused(graph: Graph, kept: set[int]) -> list[Step]:
    """Where the planner refuses a fused kernel, fusion starts again and asks it before each join."""
    doubted = frozenset[str]()
    while True:
        steps = fuse(graph, kept, doubted)
        refused = {step.op for step in steps if not step.is_transfer and not graph.target.takes(step)}
        if refused <= doubted:
            return steps
        doubted |= refused


def _slots(group: _Group) -> Iterator[int]:
    for step, planned in group:
        yield from planned.slots if planned else (*step.reads, *step.writes)


def _placed_work(
    graph: Graph, groups: Sequence[_Group], kept: Sequence[int], scratch: Scratch
) -> Iterator[Launch | Transfer]:
    """Yields the launches and transfers, with each tensor's slot replaced by its place in the table."""
    last_use = {slot: index for index, group in enumerate(groups) for slot in _slots(group)}
    places = {slot: place for place, slot in enumerate(kept)} | {FAULT_SLOT: -1, NO_SLOT: -1}
    lasting = set(places)
    for index, group in enumerate(groups):
        slots = list(_slots(group))
        for slot in slots:
            if slot not in places:
                places[slot] = len(kept) + scratch.take(graph.sizes[slot])
        launches, used = list[Launch](), list[int]()
        for step, planned in group:
            if planned is None:
                yield Transfer.of(step, places)
                continue
            layouts = planned.plan.intermediates
            parts = [scratch.take(layout.span * max(DTYPES[layout.dtype].itemsize, 4)) for layout in layouts]
            table = [*(places[slot] for slot in planned.slots), *(len(kept) + part for part in parts)]
            launches += (
                launch._replace(windows=tuple(Window(table[w.tensor], *w[1:]) for w in launch.windows))
                for launch in planned.plan.launches
            )
            used += parts
        yield from [joined(launches)] if len(group) > 1 else launches
        scratch.free += used
        scratch.free += [places[slot] - len(kept) for slot in set(slots) - lasting if last_use[slot] == index]


def _stages(work: Sequence[Launch | Transfer]) -> Iterator[Stage]:
    start = 0
    for _, run in itertools.groupby(work, lambda item: getattr(item, "is_upload", None)):
        items = list(run)
        transfers = tuple(item for item in items if isinstance(item, Transfer))
        launches = [item for item in items if isinstance(item, Launch)]
        nbytes = _sum([window.size for launch in launches for window in launch.windows])
        cost = _sum([BYTE_COST * nbytes, *(launch.cost for launch in launches)])
        yield Stage(transfers, start, start := start + len(launches), nbytes, cost)


def _placed(result: Any, made: list[int]) -> object:
    if not isinstance(result, View):
        return [_placed(item, made) for item in result] if type(result) in (list, tuple) else result
    # Torch takes long to read a list, so the strides that it would choose are left out.
    is_usual = 0 not in result.shape and result.strides == dense_strides(result.shape)
    where = (result.offset, result.shape, result.strides)[: 2 if is_usual else 3]
    storage = made.index(result.slot) if result.slot in made else ~result.slot
    return Placed(storage, torch_dtype(result.dtype), where)
