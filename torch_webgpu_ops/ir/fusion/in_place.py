"""Writes a result where it would be copied to.

A traced graph changes an input by copying it, changing the copy, and copying that back.
"""

from ..step import Step
from .flow import Flow


def write_in_place(flow: Flow) -> None:
    for place in reversed(list(flow.steps)):
        if place in flow.steps and (pair := _copied_slots(flow.steps[place], flow)):
            _coalesce(flow, place, *pair)


def _copied_slots(step: Step, flow: Flow) -> tuple[int, int] | None:
    """The source and target, if the step copies all of a temporary to the same bytes of another storage."""
    if not step.job or not step.job.is_copy:
        return None
    source, target = step.job.loads[0].detail, step.job.stores[0].view
    if flow.is_whole_temporary(source) and source._replace(slot=target.slot).same_elements(target):
        return source.slot, target.slot
    return None


def _is_idle(step: Step) -> bool:
    return bool(step.job and step.job.is_copy and step.read_views[0].same_elements(step.written_views[0]))


def _coalesce(flow: Flow, copy: int, source: int, target: int) -> None:
    users = flow.users(source)
    first, last = min(users), max(users)
    if any(first < place < copy for place in flow.users(target)):
        return
    if flow.are_written([source, target], copy, last + 1):
        return
    renamed = {place: flow.steps[place].renamed({source: target}) for place in users}
    if all(map(flow.fits, renamed.values())):
        for place, step in renamed.items():
            if _is_idle(step):
                flow.remove(place)
            else:
                flow.put(place, step)
