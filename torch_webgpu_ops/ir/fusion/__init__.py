"""Passes that turn a list of steps into a shorter one with the same effect. One file each."""

from collections.abc import Mapping, Sequence

from ...planner.profile import DeviceProfile
from ..step import Step
from .dead import drop_dead_work
from .epilogue import attach_epilogues
from .flow import Flow
from .forward import forward_copies
from .in_place import write_in_place
from .inline import inline_into_elementwise, inline_producers
from .merge import merge_small_steps

_PASSES = (
    drop_dead_work,
    inline_into_elementwise,
    inline_into_elementwise,  # A shared producer may have become cheap by taking in its own.
    forward_copies,
    drop_dead_work,
    write_in_place,
    attach_epilogues,
    inline_producers,  # Last, because a reduction computes what it takes in once for each phase.
    drop_dead_work,
    merge_small_steps,
)


def fuse(
    steps: Sequence[Step], kept: set[int], sizes: Mapping[int, int], profile: DeviceProfile
) -> list[Step]:
    """`kept` are the storages that others see afterwards, and `sizes` the bytes of those that steps make."""
    flow = Flow(steps, kept, sizes, profile)
    for rewrite in _PASSES:
        rewrite(flow)
    return list(flow.steps.values())
