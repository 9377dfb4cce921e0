"""Halves a step until each of its tensors fits one binding. If it cannot, the planner refuses the step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..planner.layout import DTYPES
from .job import Job
from .node import constant, load
from .step import Step, bound_buffers, window_bytes
from .view import NO_SLOT, View, window


class Cut(NamedTuple):
    """An axis along which a kernel's work is independent: where it lies in each tensor that has it."""

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]  # The first has it. One without it takes the last piece's value.
    lookback: int = 0  # How many earlier positions each result needs.


def split(step: Step, limit: int, cuts: Sequence[Cut] = (), least_itemsize: int = 1) -> Iterator[Step]:
    """A job may be cut along any axis but its rows', and a hand-written kernel along `cuts`."""
    if step.outputs:
        halves = _halve_kernel(step, limit, cuts, least_itemsize)
    else:
        halves = [Step.generated([job], step.sources) for job in _halve_job(step.jobs[0], limit)]
    if not halves:
        yield step
    for half in halves:
        yield from split(half, limit, cuts, least_itemsize)


def _middle(size: int) -> int:
    """The place of a cut near the middle that keeps tiles whole if it can, or else groups of four."""
    return size // 128 * 64 or size // 8 * 4 or size // 2


def _halve_kernel(step: Step, limit: int, cuts: Sequence[Cut], least_itemsize: int) -> list[Step]:
    """A piece that does not lie in one stretch is copied, so only the number of its elements counts."""
    for index, view in enumerate(step.tensors):
        if view is None or view.numel * max(DTYPES[view.dtype].itemsize, least_itemsize) <= limit:
            continue
        for cut in cuts:
            axis = (*cut.inputs, *cut.outputs)[index]
            if axis is not None and (half := _middle(view.shape[axis])) > cut.lookback:
                # The second half goes first. It gets the positions that it only looks back on wrong.
                start = half - cut.lookback
                return [_piece(step, cut, start, view.shape[axis] - start), _piece(step, cut, 0, half)]
    return []


def _piece(step: Step, cut: Cut, start: int, size: int) -> Step:
    def narrow(view: View, axis: int | None) -> View:
        return view if axis is None else view.narrow(axis % len(view.shape), start, size)

    inputs = (view and narrow(view, axis) for view, axis in zip(step.inputs, cut.inputs, strict=True))
    outputs = (
        view._replace(slot=NO_SLOT) if axis is None and start == 0 else narrow(view, axis)
        for view, axis in zip(step.outputs, cut.outputs, strict=True)
    )
    return replace(step, jobs=(), inputs=tuple(inputs), outputs=tuple(outputs))


def _halve_job(job: Job, limit: int) -> list[Job]:
    views = next((views for views in bound_buffers([job]).values() if window_bytes(views) > limit), None)
    if views is None:
        return []
    view = max(views, key=lambda view: view.extent[1] - view.extent[0])
    spans = [(view.shape[axis] - 1) * abs(view.strides[axis]) for axis in range(job.outer_axes)]
    widest = max((view.reach, *spans))
    if widest * 64 < window(views).numel:  # A cut must matter, or halving would go on to single elements.
        return []
    if widest == view.reach:
        if job.row_axes or len(job.stores) > 1 or sum(node.detail == view for node in job.loads) > 1:
            return []  # The parts would have to be joined.
        half = view.reach // 2 + 1
        return [_within_reach(job, view, 0, half), _within_reach(job, view, half, view.reach + 1)]
    axis = spans.index(widest)
    half = _middle(job.shape[axis])
    return [
        job.map_views(lambda view: view.narrow(axis, 0, half)),
        job.map_views(lambda view: view.narrow(axis, half, job.shape[axis] - half)),
    ]


def _within_reach(job: Job, view: View, first: int, end: int) -> Job:
    """The part of a gather or scatter whose indices move the view by `first` up to `end`."""
    (target,) = job.stores
    near = view._replace(offset=view.offset + first, reach=end - first - 1)
    moved, is_valid = target.scatter or (constant(0, "u32"), constant(1, "u32"))
    if target.view == view:
        scatter = moved - first, is_valid & (moved - first < end - first)
        return Job((replace(target, view=near, scatter=scatter),))
    (gather,) = (node for node in job.loads if node.detail == view)
    index = gather.args[0] - first
    is_near = index < end - first
    value = load(near, is_near.choose(index, 0))
    (stored,) = job.rewrite(lambda node: value if node is gather else node).stores
    return Job((replace(stored, scatter=(moved, is_valid & is_near)),))
