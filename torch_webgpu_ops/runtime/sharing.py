"""Lets kernels that read one tensor share a dispatch.

Each is too small to fill a GPU, and a dispatch waits for the one before it. Their shaders are linked into
one. Independent kernels, such as the projections of attention, each get a stretch of the grid. A kernel that
needs another's result only where it stores its own, as a gated layer's second product does, follows that one
in the same threads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..gpu.native import DYNAMIC_UNIFORMS
from ..ir.step import Step
from ..ir.target import Planned
from ..ir.view import View
from ..planner.fitting import FOLD_WIDTH
from ..planner.plan import Launch, Window
from .linking import MOST_MEMBERS, find_links

_REACH = 4  # The dispatches that a kernel may overtake. Its result takes memory that much sooner.


def in_groups(
    steps: Sequence[Step], plans: Sequence[Planned | None], limits: Mapping[str, int]
) -> list[list[int]]:
    """Returns the steps' places in groups that share a dispatch, in an order of the same effect."""
    groups: list[list[int]] = []
    sharers = [planned and _sharer(planned) for planned in plans]

    def group_to_join(place: int) -> list[int] | None:
        step = steps[place]
        for group in reversed(groups[-_REACH:]):
            needed = [other for other in group if step.depends_on(steps[other])]
            if needed and not (needed == group[-1:] and _can_follow(step, steps[group[-1]])):
                return None
            launches = [sharers[member] for member in (*group, place)]
            if step.reads & steps[group[0]].reads and _fit_together(launches, limits):
                return group
            if needed:
                return None
        return None

    for place, sharer in enumerate(sharers):
        if sharer and (group := group_to_join(place)):
            group.append(place)
        else:
            groups.append([place])
    return groups


def _sharer(planned: Planned) -> Launch | None:
    """Returns the plan's one launch, with windows that count storages, if it may share a dispatch."""
    plan, slots = planned
    if len(plan.launches) != 1 or plan.intermediates or not (launch := plan.launches[0]).shader.sharing:
        return None
    return launch._replace(windows=tuple(Window(slots[w.tensor], *w[1:]) for w in launch.windows))


def _form(view: View | None) -> object:
    """All of a tensor that may decide which thread stores an element. Of indices, that is their content."""
    if view is None or view.dtype in ("int32", "int64"):
        return view
    return view.layout._replace(offset=view.layout.lead)


def _can_follow(step: Step, leader: Step) -> bool:
    """Whether each of its threads needs only the elements that the same thread of the leader stores."""
    port = step.ports.get(len(step.inputs))
    if not port or any(job.pair_gap for job in (port, *leader.ports.values())):
        return False
    ours, theirs = ((it.op, it.attrs, *map(_form, it.tensors)) for it in (step, leader))
    if ours != theirs or step.writes & (leader.reads | leader.writes):
        return False
    early = replace(step, ports={index: job for index, job in step.ports.items() if job is not port})
    needed = [node.detail for node in port.loads if node.detail.slot in leader.writes]
    views = (*leader.written_views, *needed)
    is_in_order = all(view.layout.is_dense and view.extent == (0, port.numel) for view in views)
    return is_in_order and early.reads.isdisjoint(leader.writes)


def _fit_together(members: Sequence[Launch | None], limits: Mapping[str, int]) -> bool:
    launches = list(filter(None, members))
    needs = [launch.shader.sharing for launch in launches if launch.shader.sharing]
    if not (len(launches) == len(members) <= MOST_MEMBERS and (links := find_links(launches))):
        return False
    ours, theirs = launches[-1], launches[-2]
    tables = sum(binding.is_table for launch in launches for binding in launch.shader.module.bindings)
    return (
        len({need.threads for need in needs}) == 1
        and (not links.follows[-1] or (ours.shader.name, ours.grid) == (theirs.shader.name, theirs.grid))
        and sum(need.memory for need in needs) <= limits["maxComputeWorkgroupStorageSize"]
        and len(links.windows) + tables <= limits["maxStorageBuffersPerShaderStage"]
        and len(links.uniforms) < DYNAMIC_UNIFORMS
        and sum(launch.grid[0] for launch in launches) <= FOLD_WIDTH
    )
