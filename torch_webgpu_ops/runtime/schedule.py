"""Plans a list of steps, and gives their temporaries buffers by lifetime."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from torch.autograd import profiler

from ..errors import NoVariantError
from ..ir.encoding import encode
from ..ir.fusion import fuse
from ..ir.step import Step
from ..ir.view import FAULT_SLOT, NO_SLOT
from ..planner.layout import DTYPES
from ..planner.plan import Plan
from ..planner.profile import DeviceProfile
from .planning import cached_plan
from .settings import Settings, TracedCall


@dataclass(frozen=True)
class Launch:
    call: TracedCall
    plan: Plan
    places: tuple[int, ...]  # For each of the plan's tensors, its buffer's place in the table.
    pick: Callable[[Sequence[Any]], Sequence[Any]]  # Takes those buffers from the table.


@dataclass(frozen=True, eq=False)
class Schedule:
    """Its table of buffers holds the kept storages, the scratch buffers, the fault word and None."""

    launches: tuple[Launch, ...]
    scratch_sizes: tuple[int, ...]
    may_fault: bool

    def announce(self, settings: Settings) -> None:
        for launch in self.launches if settings.traces or profiler._is_profiler_enabled else ():
            with settings.record(launch.call):
                pass


def make_schedule(
    steps: Sequence[Step],
    kept: Sequence[int],
    sizes: Mapping[int, int],
    profile: DeviceProfile,
    settings: Settings,
) -> Schedule:
    """Raises NoVariantError if a step has no kernel."""
    try:
        return _schedule(fuse(steps, set(kept), sizes, profile), kept, sizes, profile, settings)
    except NoVariantError:  # A manifest that replaces ours may not know of fused work.
        return _schedule(steps, kept, sizes, profile, settings)


def plan_step(step: Step, profile: DeviceProfile, settings: Settings) -> tuple[Plan, list[int]]:
    """The plan, and the storage of each of its inputs and outputs."""
    manifest, call = settings.catalog.manifest(step.op), encode(step)
    # A forced variant means nothing to the kernels around the one that has it.
    forced = next((variant.id for variant in manifest.variants if variant.id == settings.variant), None)
    plan = cached_plan(manifest, profile, call.inputs, call.attrs, forced, call.outputs)
    inputs = [*call.input_slots, *[NO_SLOT] * len(plan.inputs)][: len(plan.inputs)]
    return plan, [*inputs, *call.output_slots]


class _Scratch:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.free: list[int] = []

    def take(self, size: int) -> int:
        """The free buffer that fits best, which grows if none is large enough."""
        if not self.free:
            self.sizes.append(size)
            return len(self.sizes) - 1
        index = min(self.free, key=lambda index: (self.sizes[index] < size, abs(self.sizes[index] - size)))
        self.free.remove(index)
        self.sizes[index] = max(self.sizes[index], size)
        return index


def _schedule(
    steps: Sequence[Step],
    kept: Sequence[int],
    sizes: Mapping[int, int],
    profile: DeviceProfile,
    settings: Settings,
) -> Schedule:
    planned = [plan_step(step, profile, settings) for step in steps]
    last_use = {slot: index for index, (_, slots) in enumerate(planned) for slot in slots}
    places = {slot: place for place, slot in enumerate(kept)} | {FAULT_SLOT: -2, NO_SLOT: -1}
    lasting, scratch, launches = set(places), _Scratch(), []
    for index, (step, (plan, slots)) in enumerate(zip(steps, planned, strict=True)):
        for slot in slots:
            if slot not in places:
                places[slot] = len(kept) + scratch.take(sizes[slot])
        own = [scratch.take(part.span * max(DTYPES[part.dtype].itemsize, 4)) for part in plan.intermediates]
        table = (*(places[slot] for slot in slots), *(len(kept) + buffer for buffer in own))
        call = TracedCall(step.op, plan.variant, sources=tuple(dict.fromkeys(step.sources)))
        launches.append(Launch(call, plan, table, itemgetter(*table, -1)))
        scratch.free += own + [
            places[slot] - len(kept) for slot in set(slots) - lasting if last_use[slot] == index
        ]
    return Schedule(tuple(launches), tuple(scratch.sizes), FAULT_SLOT in last_use)
