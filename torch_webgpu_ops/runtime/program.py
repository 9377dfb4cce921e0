"""A program: a graph that has been fused and planned, for all numbers that pass its guards."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ..gpu.kernels import extents
from ..ir.fusion import fuse
from ..ir.graph import Graph
from ..ir.step import Step
from ..ir.target import Planned
from ..ir.view import FAULT_SLOT, NO_SLOT, View, views_in
from ..planner.late import Late, Trace, traced
from ..planner.layout import DTYPES, dense_strides
from ..planner.plan import Launch, Window
from .pieces import BYTE_COST
from .scratch import Scratch
from .sharing import in_groups, joined
from .tensors import torch_dtype
from .traces import TracedCall
from .transfers import Transfer

_STAGE = 16  # Launches that are bound together, so that one new buffer does not bind a whole model again.
_sum = traced(sum)
# One step, or those that share a dispatch. A transfer has no plan.
_Group = Sequence[tuple[Step, Planned | None]]


class Placed(NamedTuple):
    """A tensor among the results."""

    storage: int  # Among those that the call makes; if negative, the input `~storage`.
    dtype: Any
    where: tuple[Any, ...]  # Its offset, its shape and, unless they are the usual ones, its strides.


class Call:
    """A program with its numbers. `made` and `scratch` are the bytes of the buffers that it needs."""

    __slots__ = (
        "cost",
        "extents",
        "has_run",
        "made",
        "nbytes",
        "only_stage",
        "program",
        "results",
        "scratch",
        "spares",
        "stages",
        "weight",
    )

    def __init__(self, program: "Program", values: tuple[Any, ...]) -> None:
        self.program, self.weight, self.has_run = program, len(values[0]), False
        self.only_stage: Any = None  # What picks its buffers, once it has run and needed nothing else.
        self.spares: Any = ()  # Earlier results of its layout, for whoever makes its tensors.
        self.stages, self.made, self.scratch, self.nbytes, self.cost, self.extents, self.results = values


class Program:
    """It runs on a table of buffers: the inputs, the results, the scratch buffers, and the fault word."""

    def __init__(self, graph: Graph, results: Sequence[Any], trace: Trace) -> None:
        """Raises NoVariantError if a step has no kernel."""
        made = list(dict.fromkeys(view.slot for view in views_in(results) if view.slot >= graph.inputs))
        kept, scratch = [*range(graph.inputs), *made], Scratch()
        steps = _fused(graph, set(kept))
        plans = [None if step.is_transfer else graph.target.plan(step) for step in steps]
        places = in_groups(steps, [own and own.plan for own in plans], graph.target.profile.limits)
        groups = [[(steps[place], plans[place]) for place in group] for group in places]
        work = list(_placed_work(graph, groups, kept, scratch))
        stages = [(_buffers_of(stage), stage) for stage in _stages(work)]
        self.kernels, self.launch_counts = list[TracedCall](), list[int]()  # The counts are of each kernel.
        for group in groups:
            step, planned = group[0]
            if planned:
                sources = tuple(dict.fromkeys(source for member, _ in group for source in member.sources))
                self.kernels.append(TracedCall(step.op, planned.plan.variant, sources=sources))
                self.launch_counts.append(len(planned.plan.launches))
        self.written_inputs = sorted({slot for step in steps for slot in step.writes if slot < graph.inputs})
        launches = [item for item in work if isinstance(item, Launch)]
        windows = [window for launch in launches for window in launch.windows]
        self.users: dict[int, list[int]] = {}  # For each buffer of the table, the launches that bind it.
        for index, launch in enumerate(launches):
            for window in launch.windows:
                self.users.setdefault(window.tensor, []).append(index)
        self.shaders, self.is_compiled = list(dict.fromkeys(launch.shader for launch in launches)), False
        self.may_fault = -1 in self.users
        sizes = tuple(graph.sizes[slot] for slot in made)
        nbytes = _sum([window.size for window in windows])
        cost = _sum([BYTE_COST * nbytes, *(launch.cost for launch in launches)])
        placed = [_placed(result, made) for result in results]
        late = {own.name: own for launch in launches for own in extents(launch) if type(own) is Late}
        values = stages, sizes, tuple(scratch.sizes), nbytes, cost, tuple(late.values()), placed
        self._evaluate = trace.function(values)

    def call(self, numbers: Sequence[Any]) -> Call | None:
        values = self._evaluate(numbers)
        return values and Call(self, values)  # type: ignore[no-any-return]


def _fused(graph: Graph, kept: set[int]) -> list[Step]:
    """Where the planner refuses a fused kernel, fusion starts again and asks it before each join."""
    doubted = frozenset[str]()
    while True:
        steps = fuse(graph, kept, doubted)
        refused = {step.op for step in steps if not step.is_transfer and not graph.target.takes(step)}
        if refused <= doubted:
            return steps
        doubted |= refused


def _placed_work(
    graph: Graph, groups: Sequence[_Group], kept: Sequence[int], scratch: Scratch
) -> Iterator[Launch | Transfer]:
    """With places in the table for tensors."""
    slots = [
        [
            slot
            for step, planned in group
            for slot in (planned.slots if planned else [*step.reads, *step.writes])
        ]
        for group in groups
    ]
    last_use = {slot: index for index, own in enumerate(slots) for slot in own}
    places = {slot: place for place, slot in enumerate(kept)} | {FAULT_SLOT: -1, NO_SLOT: -1}
    lasting = set(places)
    for index, (group, own) in enumerate(zip(groups, slots, strict=True)):
        for slot in own:
            if slot not in places:
                places[slot] = len(kept) + scratch.take(graph.sizes[slot])
        launches, used = list[Launch](), list[int]()
        for step, planned in group:
            if planned is None:
                yield Transfer.of(step, places)
                continue
            parts = [
                scratch.take(p.span * max(DTYPES[p.dtype].itemsize, 4)) for p in planned.plan.intermediates
            ]
            table = [*(places[slot] for slot in planned.slots), *(len(kept) + part for part in parts)]
            launches += (
                launch._replace(windows=tuple(Window(table[w.tensor], *w[1:]) for w in launch.windows))
                for launch in planned.plan.launches
            )
            used += parts
        yield from [joined(launches)] if len(group) > 1 else launches
        scratch.free += used
        scratch.free += [places[slot] - len(kept) for slot in set(own) - lasting if last_use[slot] == index]


def _stages(work: Sequence[Launch | Transfer]) -> Iterator[tuple[Any, ...]]:
    for _, group in itertools.groupby(work, lambda item: getattr(item, "is_upload", None)):
        items = tuple(group)
        yield from (items[start : start + _STAGE] for start in range(0, len(items), _STAGE))


def _buffers_of(stage: tuple[Any, ...]) -> Callable[[Sequence[Any]], Any] | None:
    """Takes from the table those that a stage of launches binds."""
    if isinstance(stage[0], Transfer):
        return None
    return itemgetter(*{window.tensor for launch in stage for window in launch.windows})


def _placed(result: Any, made: list[int]) -> Any:
    if not isinstance(result, View):
        return [_placed(item, made) for item in result] if type(result) in (list, tuple) else result
    # Torch takes long to read a list, so the strides that it would choose are left out.
    is_usual = 0 not in result.shape and result.strides == dense_strides(result.shape)
    where = (result.offset, result.shape, result.strides)[: 2 if is_usual else 3]
    storage = made.index(result.slot) if result.slot in made else ~result.slot
    return Placed(storage, torch_dtype(result.dtype), where)
