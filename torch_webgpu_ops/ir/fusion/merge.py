"""Lets small, independent elementwise steps share a dispatch, which costs more than their work."""

from ...symbolic.numbers import usual
from ..step import Step
from .flow import Flow

_SMALL = 1 << 18  # Elements that a large GPU gets through in the time of one dispatch.
_MAX_JOBS = 8


def _is_small(step: Step) -> bool:
    return bool(step.jobs) and all(not job.row_axes and usual(job.numel) <= _SMALL for job in step.jobs)


def merge_small_steps(flow: Flow) -> None:
    host: int | None = None  # The last small step.
    since: list[Step] = []
    for place, step in list(flow.steps.items()):
        if not _is_small(step):
            since.append(step)
            continue
        if host is not None and not any(map(step.depends_on, since)):
            earlier = flow.steps[host]
            merged = Step.generated(earlier.jobs + step.jobs, earlier.sources + step.sources)
            shares_data = step.reads & earlier.writes or step.writes & earlier.reads
            if not shares_data and len(merged.jobs) <= _MAX_JOBS and flow.fits(merged):
                flow.remove(place)
                flow.put(host, merged)
                continue
        host, since = place, []
